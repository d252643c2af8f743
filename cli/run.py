"""`stower run`, `create` and `exec`."""

import argparse
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from stower.cli.api import Api, ApiError, add_host_option, container_path
from stower.cli.main import Parser, UsageError, complain
from stower.cli.terminal import converse
from stower.common.errors import StowerError
from stower.common.failures import start_exit_code
from stower.common.images import full_name
from stower.common.units import parse_bytes, parse_int, parse_milli


def create(parser: Parser, argv: list[str]) -> None:
    _add_options(parser)
    args = parser.parse(argv)
    if args.detach:
        raise UsageError("-d is an option of `stower run`")
    print(_create(Api.chosen(args), args))


def _pull(api: Api, image: str) -> None:
    """Without credentials. After a `docker pull` with them, the cluster has the image."""
    for message in api.lines(api.open("POST", "/images/create", fromImage=full_name(image))):
        if "error" in message:
            raise StowerError(f"cannot pull {image}: {message['error']}")
        if not message.get("progressDetail"):
            complain(": ".join(filter(None, (message.get("id"), message.get("status")))))


def _create(api: Api, args: argparse.Namespace) -> str:
    config = _config(args)
    try:
        created = api.call("POST", "/containers/create", config, name=args.name)
    except ApiError as error:
        if error.status != 404:
            raise
        _pull(api, args.image)
        created = api.call("POST", "/containers/create", config, name=args.name)
    for warning in created["Warnings"]:
        complain(f"warning: {warning}")
    return str(created["Id"])


def run(parser: Parser, argv: list[str]) -> int:
    _add_options(parser)
    args = parser.parse(argv)
    _check_terminal(args)
    api = Api.chosen(args)
    container = _create(api, args)
    if args.detach:
        print(container, flush=True)
        return _start(api, container)
    stdin = int(args.interactive)
    stream = api.upgrade(
        container_path(container, "attach"), stream=1, stdout=1, stderr=1, stdin=stdin
    )
    condition = "removed" if args.rm else "next-exit"
    ended = api.open("POST", container_path(container, "wait"), condition=condition)
    _forward_signals(api, container)
    if failure := _start(api, container):
        return failure
    converse(stream, args.interactive, args.tty, _resizer(api, container_path(container)))
    status: int = next(api.lines(ended))["StatusCode"]
    return status


def exec(parser: Parser, argv: list[str]) -> int:
    _add_process_options(parser)
    parser.add_argument("container", metavar="CONTAINER")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    args = parser.parse(argv)
    _check_terminal(args)
    api, attached = Api.chosen(args), not args.detach
    config = _process_config(args) | {"AttachStdout": attached, "AttachStderr": attached}
    config["AttachStdin"] = attached and args.interactive
    path = "/exec/" + api.call("POST", container_path(args.container, "exec"), config)["Id"]
    if args.detach:
        api.call("POST", f"{path}/start", {"Detach": True})
        return 0
    stream = api.upgrade(f"{path}/start", {"Tty": args.tty})
    converse(stream, args.interactive, args.tty, _resizer(api, path))
    return int(api.call("GET", f"{path}/json")["ExitCode"] or 0)


def _resizer(api: Api, path: str) -> Callable[[int, int], None]:
    def resize(lines: int, columns: int) -> None:
        with contextlib.suppress(StowerError):
            api.call("POST", f"{path}/resize", h=lines, w=columns)

    return resize


def _process_config(args: argparse.Namespace) -> dict[str, Any]:
    config = {
        "Cmd": args.command or None,
        "Env": _environment(args.env),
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


def _add_process_options(parser: Parser) -> None:
    """Those that `run` and `exec` share."""
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="return at once")
    add("-i", "--interactive", action="store_true", help="pass standard input on")
    add("-t", "--tty", action="store_true", help="give it a terminal")
    add("-e", "--env", action="append", default=[], metavar="NAME[=VALUE]")
    add("-w", "--workdir", metavar="DIR")
    add("-u", "--user")
    add_host_option(parser)


def _check_terminal(args: argparse.Namespace) -> None:
    if args.tty and args.interactive and not args.detach and not sys.stdin.isatty():
        raise UsageError("the input device is not a TTY")


def _environment(entries: list[str]) -> list[str]:
    """As in Docker, a name alone takes its value from our own environment."""
    return [f"{e}={os.environ[e]}" if "=" not in e and e in os.environ else e for e in entries]


def _add_options(parser: Parser) -> None:
    _add_process_options(parser)
    add = parser.add_argument
    add("--name")
    add("--rm", action="store_true", help="remove it when it has ended")
    add("-l", "--label", action="append", default=[], metavar="KEY[=VALUE]")
    add("--entrypoint")
    add("-p", "--publish", action="append", default=[], metavar="[HOST_PORT:]PORT")
    add("-v", "--volume", action="append", default=[], metavar="NAME:PATH")
    add("--network")
    add("--restart", metavar="POLICY", help="no, always, unless-stopped or on-failure[:TIMES]")
    add("--cpus", type=_checked(parse_milli), help="CPUs to reserve, and the limit")
    add("-c", "--cpu-shares", type=_checked(parse_int), help="up to 64: CPUs; above: 1024ths")
    add("-m", "--memory", type=_checked(parse_bytes), help="memory to reserve, and the limit")
    add("--memory-reservation", type=_checked(parse_bytes), metavar="MEMORY")
    add("--gpus", type=_checked(parse_int), help="how many GPUs")
    add("--priority", help="higher goes first (default: 0)")
    add("--queue-timeout", metavar="TIME", help="give up waiting for room after this long")
    add(
        "--reschedule", metavar="on-node-failure", help="replace it if its node fails or is drained"
    )
    add("image", metavar="IMAGE", help="an image, or 'host' for a plain process on the node")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND").required = False


def _checked(parse: Callable[[str], int]) -> Callable[[str], int]:
    def checked(text: str) -> int:
        try:
            return parse(text)
        except StowerError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _config(args: argparse.Namespace) -> dict[str, Any]:
    labels = dict(entry.partition("=")[::2] for entry in args.label)
    scheduling = {
        "stower.priority": args.priority,
        "stower.queue-timeout": args.queue_timeout,
        "stower.reschedule": args.reschedule,
    }
    labels |= {label: value for label, value in scheduling.items() if value is not None}
    policy, _, times = (args.restart or "no").partition(":")
    if times and not times.isdecimal():
        raise UsageError(f"--restart: {times!r} is not a number of times")
    ports = _port_bindings(args.publish)
    return {
        "Image": args.image,
        **_process_config(args),
        "Entrypoint": None if args.entrypoint is None else [args.entrypoint],
        "Labels": labels,
        "ExposedPorts": {port: {} for port in ports},
        "OpenStdin": args.interactive,
        "StdinOnce": args.interactive and not args.detach,
        "HostConfig": {
            "AutoRemove": args.rm,
            "PortBindings": ports,
            "Binds": args.volume,
            "NetworkMode": args.network,
            "RestartPolicy": {"Name": policy, "MaximumRetryCount": int(times or 0)},
            "NanoCpus": (args.cpus or 0) * 1_000_000,
            "CpuShares": args.cpu_shares,
            "Memory": args.memory,
            "MemoryReservation": args.memory_reservation,
            "DeviceRequests": (args.gpus and [{"Count": args.gpus, "Capabilities": [["gpu"]]}])
            or None,
        },
    }


def _start(api: Api, container: str) -> int:
    """Return 0, or the exit status for a start that failed."""
    try:
        api.call("POST", container_path(container, "start"))
    except ApiError as error:
        complain(error)
        return code if (code := start_exit_code(str(error))) in (126, 127) else 125
    with contextlib.suppress(ApiError):
        waiting = api.call("GET", "/containers/json", filters=f'{{"id": ["{container}"]}}')
        if waiting and waiting[0]["Status"].startswith("Queued"):
            complain(waiting[0]["Status"])
    return 0


def _forward_signals(api: Api, container: str) -> None:
    """As `docker run` does. A third Ctrl-C leaves a container that ignores them."""
    interrupts = 0

    def forward(number: int, _frame: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts >= 3:
            raise KeyboardInterrupt
        with contextlib.suppress(StowerError):
            api.call("POST", container_path(container, "kill"), signal=signal.Signals(number).name)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
