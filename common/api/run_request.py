"""The options of `stower run`, and the request that they come to.

The `stower` command makes its flags from these tables, and the Python client its keywords. Both
then hold the values that were given by keyword, parsed, with a list where an option repeats.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from stower.common.api.engine_options import ENGINE_OPTIONS, RunOption, apply_engine_options
from stower.common.api.job_flags import JOB_FLAGS
from stower.common.api.job_labels import merge_labels
from stower.common.api.reconnecting import Connection
from stower.common.docker.gpu_requests import parse_gpus
from stower.common.errors import StowerError, unknown
from stower.common.text.files import open_text
from stower.common.text.units import parse_bytes, parse_int, parse_milli

Json = dict[str, Any]
Values = Mapping[str, Any]
PREVIEW_PATH = "/stower/v1/preview"
DETACH_TIMEOUT = "5m"  # An interactive container is stopped so long after its client has gone.
UPLOAD_PATH = "/code"
PULL_POLICIES = ("missing", "always", "never")


def _published(text: str) -> tuple[str, Json]:
    if not (match := re.fullmatch(r"(?:(?:\[?(.*?)\]?:)?(\d*):)?(\d+)(/\w+)?", text)):
        raise StowerError(f"{text!r} is not [[ADDRESS:]HOST_PORT:]PORT[/PROTOCOL]")
    return match[3] + (match[4] or "/tcp"), {"HostIp": match[1] or "", "HostPort": match[2] or ""}


def _exposed(text: str) -> str:
    port, _, protocol = text.partition("/")
    return f"{parse_int(port, 1, 65535)}/{protocol.lower() or 'tcp'}"


def _restart_policy(text: str) -> Json:
    policy, _, times = (text or "no").partition(":")
    if times and not times.isdecimal():
        raise StowerError(f"{times!r} is not a number of times")
    return {"Name": policy, "MaximumRetryCount": int(times or 0)}


def _pull_policy(text: str) -> str:
    if text not in PULL_POLICIES:
        raise unknown("policy", text, PULL_POLICIES, listed=True)
    return text


def _upload(text: str) -> tuple[Path, str]:
    folder, colon, path = text.rpartition(":")
    if not colon:
        folder, path = text, UPLOAD_PATH
    if not (folder and path.startswith("/")):
        raise StowerError(f"{text!r} is not DIR or DIR:PATH, with a PATH that begins with /")
    return Path(os.path.expanduser(folder)), path


def _download(text: str) -> tuple[str, Path]:
    path, _, folder = text.partition(":")
    if not path:
        raise StowerError(f"{text!r} is not PATH or PATH:DIR")
    return path, Path(os.path.expanduser(folder))


def _count(text: str) -> int:
    return parse_int(text, -(10**17), 10**17)  # The cluster knows its own limit.


# `stower exec` has these options too.
PROCESS_OPTIONS = (
    RunOption("-d --detach", help="return at once"),
    RunOption("-i --interactive", help="pass standard input on"),
    RunOption("-t --tty", help="give it a terminal"),
    RunOption("-e --env", metavar="NAME[=VALUE]", repeats=True),
    RunOption("--env-file", metavar="FILE", parse=Path, repeats=True),
    RunOption("-w --workdir", metavar="DIR"),
    RunOption("-u --user", metavar="USER"),
)
CONTAINER_OPTIONS = (
    RunOption("--name", metavar="NAME"),
    RunOption("--rm", help="remove it when it has ended"),
    RunOption("-l --label", metavar="KEY[=VALUE]", repeats=True),
    RunOption(
        "--upload",
        metavar="DIR[:PATH]",
        parse=_upload,
        repeats=True,
        help=f"send a folder to PATH (default: {UPLOAD_PATH}); the first is the working directory",
    ),
    RunOption("--entrypoint", metavar="PROGRAM"),
    RunOption("--platform", metavar="PLATFORM", help="such as linux/arm64"),
    RunOption("--pull", metavar="WHEN", parse=_pull_policy, help="missing, always or never"),
    RunOption("--expose", metavar="PORT", parse=_exposed, repeats=True),
    RunOption("-p --publish", metavar="[HOST_PORT:]PORT", parse=_published, repeats=True),
    RunOption(
        "--restart",
        metavar="POLICY",
        parse=_restart_policy,
        help="no, always, unless-stopped or on-failure[:TIMES]",
    ),
    RunOption("--cpus", metavar="CPUS", parse=parse_milli, help="CPUs to reserve, and the limit"),
    RunOption(
        "-c --cpu-shares", metavar="N", parse=parse_int, help="up to 64: CPUs; above: 1024ths"
    ),
    RunOption(
        "-m --memory", metavar="MEMORY", parse=parse_bytes, help="memory to reserve, and the limit"
    ),
    RunOption("--memory-reservation", metavar="MEMORY", parse=parse_bytes),
    RunOption(
        "--gpus",
        metavar="GPUS",
        parse=parse_gpus,
        repeats=True,
        help="a number, all (of its node), or device=UUID,...",
    ),
)
ARRAY_OPTIONS = (
    RunOption("--count", metavar="N", parse=_count, help="an array of N, each with STOWER_INDEX"),
    RunOption(
        "--each",
        metavar="FILE",
        help="an array with a member for each row of a CSV file, whose columns become "
        "variables; - is standard input",
    ),
    RunOption(
        "--each-line",
        metavar="FILE",
        help="an array with a member for each line of a file, which it gets in STOWER_LINE",
    ),
)
DOWNLOAD_OPTION = RunOption(
    "--download",
    metavar="PATH[:DIR]",
    parse=_download,
    repeats=True,
    help="at the end, copy a file or folder of the container into DIR (default: here)",
)
# The job options are apart from these, since they travel as labels that the cluster reads.
RUN_OPTIONS = (
    *PROCESS_OPTIONS,
    *CONTAINER_OPTIONS,
    *ARRAY_OPTIONS,
    DOWNLOAD_OPTION,
    *ENGINE_OPTIONS,
)


def process_config(values: Values) -> Json:
    from_files = chain.from_iterable(map(_read_env_file, values.get("env_file", ())))
    uploaded_to = [path for _, path in values.get("upload", ())]
    config: Json = {
        "Cmd": values["command"] or None,
        "Env": _environment([*from_files, *values.get("env", ())]),
        "WorkingDir": values.get("workdir") or next(iter(uploaded_to), None),
    }
    for word in (*values["command"], *config["Env"], config["WorkingDir"] or "", *uploaded_to):
        if any("\udc80" <= char <= "\udcff" for char in word):
            raise StowerError(
                f"{word.partition('=')[0][:40]!a} is not UTF-8, as Docker's API demands"
            )
    return config | {"User": values.get("user"), "Tty": bool(values.get("tty"))}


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


def _labels(values: Values, count: int | None) -> dict[str, str]:
    given = []
    for entry in values.get("label", ()):
        label, _, text = entry.partition("=")
        given.append((label, text))
    for option in JOB_FLAGS:
        given += [(option.label, text) for text in values.get(option.keyword, ())]
    return merge_labels(given, count)


def is_array(values: Values) -> bool:
    return any(values.get(option.keyword) is not None for option in ARRAY_OPTIONS)


def _sweep_fields(values: Values, on_note: Callable[[str], object]) -> tuple[Json, int | None]:
    """Return what a sweep adds to the request, and the array's size."""
    given = [each.flags for each in ARRAY_OPTIONS if values.get(each.keyword) is not None]
    if len(given) > 1:
        raise StowerError(f"{given[0]} and {given[1]} each give the array's size; leave one out")
    if given in ([], ["--count"]):
        return {}, values.get("count")
    from stower.common.api import sweeps  # Importing this late lets other runs start faster.

    keyword, read = (
        ("each", sweeps.read_csv) if given == ["--each"] else ("each_line", sweeps.read_lines)
    )
    sweep = values[keyword]
    if not isinstance(sweep, sweeps.Sweep):
        sweep = read(None if sweep == "-" else Path(sweep))
    for note in sweep.notes:
        on_note(note)
    return {sweeps.FIELD: {"Columns": sweep.columns, "Rows": sweep.rows}}, len(sweep.rows)


def container_config(values: Values, on_note: Callable[[str], object] = lambda _: None) -> Json:
    """Return the body of the request that creates the container, or the array."""
    sweep_fields, count = _sweep_fields(values, on_note)
    ports: dict[str, list[Json]] = {}
    for port, binding in values.get("publish", ()):
        ports.setdefault(port, []).append(binding)
    is_interactive, entrypoint = bool(values.get("interactive")), values.get("entrypoint")
    config = {
        "Image": values["image"],
        **process_config(values),
        "Entrypoint": None if entrypoint is None else [entrypoint],
        "Labels": _labels(values, count),
        "ExposedPorts": {port: {} for port in (*ports, *values.get("expose", ()))},
        "OpenStdin": is_interactive,
        "StdinOnce": is_interactive and not values.get("detach"),
        "HostConfig": {
            # After a download, the client removes the container.
            "AutoRemove": bool(values.get("rm")) and not values.get("download"),
            "PortBindings": ports,
            "RestartPolicy": values.get("restart") or _restart_policy("no"),
            "NanoCpus": (values.get("cpus") or 0) * 1_000_000,
            "CpuShares": values.get("cpu_shares"),
            "Memory": values.get("memory"),
            "MemoryReservation": values.get("memory_reservation"),
            "DeviceRequests": values.get("gpus") or None,
        },
    }
    apply_engine_options(values, config)
    return config | sweep_fields


def post_request(
    connection: Connection, path: str, values: Values, on_progress: Callable[[str], object]
) -> Any:
    """Post the request that the values come to, with a pull of its image if that is needed."""
    config = container_config(values, on_progress)
    query = {name: values.get(name) for name in ("name", "platform", "count")}
    pull = values.get("pull") or "missing"
    if uploads := values.get("upload"):
        from stower.common.api.uploads import send_folders  # Other runs start faster without it.

        config |= send_folders(connection, uploads, only_check=path == PREVIEW_PATH)
    return connection.once(
        lambda: connection.api.call_with_image(path, config, on_progress, pull, **query)
    )


def for_attached_run(values: Values) -> Values:
    """Nobody else will end a shell whose client has been killed, so it gets a detach time-out."""
    is_given = "stower.detach-timeout" in _labels(values, None)
    if values.get("interactive") and values.get("tty") and not is_given:
        return {**values, "detach_timeout": [DETACH_TIMEOUT]}
    return values
