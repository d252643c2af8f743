"""The options of `stower run`, and the request that they come to."""

import argparse
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from stower.cli.base.connection import add_host_option
from stower.cli.base.parser import Parser, UsageError, checked
from stower.cli.jobs.engine_options import add_engine_options, apply_engine_options
from stower.common.api.job_flags import JOB_FLAGS
from stower.common.api.job_labels import merge_labels
from stower.common.docker.gpu_requests import parse_gpus
from stower.common.errors import StowerError
from stower.common.text.files import open_text
from stower.common.text.units import parse_bytes, parse_int, parse_milli


def process_config(args: argparse.Namespace) -> dict[str, Any]:
    config = {
        "Cmd": args.command or None,
        "Env": _environment([*chain(*map(_read_env_file, args.env_file)), *args.env]),
        "WorkingDir": args.workdir,
    }
    for word in (*args.command, *config["Env"], args.workdir or ""):
        if any("\udc80" <= char <= "\udcff" for char in word):
            raise UsageError(
                f"{word.partition('=')[0][:40]!a} is not UTF-8, as Docker's API demands"
            )
    return config | {"User": args.user, "Tty": args.tty}


def _port_bindings(entries: list[str]) -> dict[str, list[dict[str, str]]]:
    bindings: dict[str, list[dict[str, str]]] = {}
    for entry in entries:
        if not (match := re.fullmatch(r"(?:(?:\[?(.*?)\]?:)?(\d*):)?(\d+)(/\w+)?", entry)):
            raise UsageError(f"--publish: {entry!r} is not [[ADDRESS:]HOST_PORT:]PORT[/PROTOCOL]")
        binding = {"HostIp": match[1] or "", "HostPort": match[2] or ""}
        bindings.setdefault(match[3] + (match[4] or "/tcp"), []).append(binding)
    return bindings


def _exposed(text: str) -> str:
    port, _, protocol = text.partition("/")
    return f"{parse_int(port, 1, 65535)}/{protocol.lower() or 'tcp'}"


def add_process_options(parser: Parser) -> None:
    """Add the options that `run` and `exec` share."""
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="return at once")
    add("-i", "--interactive", action="store_true", help="pass standard input on")
    add("-t", "--tty", action="store_true", help="give it a terminal")
    add("-e", "--env", action="append", default=[], metavar="NAME[=VALUE]")
    add("--env-file", action="append", default=[], type=Path, metavar="FILE")
    add("-w", "--workdir", metavar="DIR")
    add("-u", "--user")
    add_host_option(parser)


def _read_env_file(path: Path) -> Iterator[str]:
    """As in Docker, a value is the rest of its line, with any quotes."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            entry = line.lstrip().removesuffix("\n")
            if not entry or entry.startswith("#"):
                continue
            if not re.fullmatch(r"[^\s=]+", entry.partition("=")[0]):
                raise StowerError(
                    f"{path}, line {number}: write NAME=VALUE, with no `export` and no space "
                    "before the equals sign"
                )
            yield entry


def _environment(entries: list[str]) -> list[str]:
    """As in Docker, a name alone takes its value from our own environment. The last value wins."""
    by_name = {}
    for entry in entries:
        name, equals, _ = entry.partition("=")
        if not equals and name in os.environ:
            by_name[name] = f"{name}={os.environ[name]}"
        else:
            by_name[name] = entry
    return list(by_name.values())


def add_options(parser: Parser) -> None:
    add_process_options(parser)
    add = parser.add_argument
    add("--name")
    add("--rm", action="store_true", help="remove it when it has ended")
    add("-l", "--label", action="append", default=[], metavar="KEY[=VALUE]")
    add("--entrypoint")
    add("--platform", help="such as linux/arm64")
    add("--pull", choices=("missing", "always", "never"), default="missing")
    add("--expose", action="append", default=[], type=checked(_exposed), metavar="PORT")
    add("-p", "--publish", action="append", default=[], metavar="[HOST_PORT:]PORT")
    add("--restart", metavar="POLICY", help="no, always, unless-stopped or on-failure[:TIMES]")
    add("--cpus", type=checked(parse_milli), help="CPUs to reserve, and the limit")
    add("-c", "--cpu-shares", type=checked(parse_int), help="up to 64: CPUs; above: 1024ths")
    add("-m", "--memory", type=checked(parse_bytes), help="memory to reserve, and the limit")
    add("--memory-reservation", type=checked(parse_bytes), metavar="MEMORY")
    add(
        "--gpus",
        action="append",
        type=checked(parse_gpus),
        help="a number, all (of its node), or device=UUID,...",
    )
    _add_job_options(parser)
    add_engine_options(parser)
    add("image", metavar="IMAGE", help="an image, or 'host' for a plain process on the node")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND").required = False


def _add_job_options(parser: Parser) -> None:
    for option in JOB_FLAGS:
        if option.metavar:
            how: dict[str, Any] = {"action": "append", "metavar": option.metavar}
        else:
            how = {"action": "append_const", "const": "true"}
        parser.add_argument(option.flag, default=[], help=option.help.replace("%", "%%"), **how)


def _labels(args: argparse.Namespace) -> dict[str, str]:
    given = []
    for entry in args.label:
        label, _, text = entry.partition("=")
        given.append((label, text))
    for option in JOB_FLAGS:
        given += [(option.label, text) for text in getattr(args, option.keyword)]
    return merge_labels(given, getattr(args, "count", None))


def container_config(args: argparse.Namespace) -> dict[str, Any]:
    labels = _labels(args)
    policy, _, times = (args.restart or "no").partition(":")
    if times and not times.isdecimal():
        raise UsageError(f"--restart: {times!r} is not a number of times")
    ports = _port_bindings(args.publish)
    config = {
        "Image": args.image,
        **process_config(args),
        "Entrypoint": None if args.entrypoint is None else [args.entrypoint],
        "Labels": labels,
        "ExposedPorts": {port: {} for port in (*ports, *args.expose)},
        "OpenStdin": args.interactive,
        "StdinOnce": args.interactive and not args.detach,
        "HostConfig": {
            "AutoRemove": args.rm,
            "PortBindings": ports,
            "RestartPolicy": {"Name": policy, "MaximumRetryCount": int(times or 0)},
            "NanoCpus": (args.cpus or 0) * 1_000_000,
            "CpuShares": args.cpu_shares,
            "Memory": args.memory,
            "MemoryReservation": args.memory_reservation,
            "DeviceRequests": args.gpus,
        },
    }
    apply_engine_options(args, config)
    return config
