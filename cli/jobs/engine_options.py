"""The options of `docker run` that say how an engine is to set a container up."""

import argparse
import csv
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from stower.cli.base.parser import Parser, checked
from stower.common.errors import StowerError, unknown
from stower.common.text.units import parse_bool, parse_bytes, parse_int, parse_seconds

Json = dict[str, Any]
_LARGEST_LIMIT = (1 << 63) - 1


def _local_path(source: str) -> str:
    """Resolve a source that begins with a dot against the current folder, as Docker does."""
    return os.path.abspath(source) if source.startswith(".") else source


def _bind(text: str) -> str:
    source, colon, rest = text.partition(":")
    return _local_path(source) + colon + rest if colon else text


def _size_or_unlimited(text: str) -> int:
    return -1 if text.strip() == "-1" else parse_bytes(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise StowerError(f"{text!r} is not KEY=VALUE")
    return key, value


def _tmpfs(text: str) -> tuple[str, str]:
    path, _, options = text.partition(":")
    return path, options


def _ulimit(text: str) -> Json:
    name, limits = _pair(text)
    soft, _, hard = limits.partition(":")
    return {
        "Name": name,
        "Soft": parse_int(soft, -1, _LARGEST_LIMIT),
        "Hard": parse_int(hard or soft, -1, _LARGEST_LIMIT),
    }


def _device(text: str) -> Json:
    if not text.startswith("/"):  # This is a CDI name, which may hold a colon.
        return {"PathOnHost": text}
    outside, *rest = text.split(":")
    inside = rest.pop(0) if rest and rest[0].startswith("/") else outside
    if len(rest) > 1 or set("".join(rest)) - set("rwm"):
        raise StowerError(f"{text!r} is not PATH[:PATH][:rwm]")
    return {
        "PathOnHost": outside,
        "PathInContainer": inside,
        "CgroupPermissions": "".join(rest) or "rwm",
    }


def _extra_host(text: str) -> str:
    return text.replace("=", ":", 1)


def _nanoseconds(text: str) -> int:
    return round(parse_seconds(text) * 1e9)


def _mode(text: str) -> int:
    if not text or set(text) - set("01234567"):
        raise StowerError(f"{text!r} is not a mode such as 1777")
    return int(text, 8)


# Each key of --mount: where its value goes in the API's Mount, and how the value is read.
_MOUNT_KEYS: dict[str, tuple[str, Callable[[str], object]]] = {
    "type": ("Type", str.lower),
    **dict.fromkeys(("source", "src"), ("Source", _local_path)),
    **dict.fromkeys(("target", "dst", "destination"), ("Target", str)),
    **dict.fromkeys(("readonly", "ro"), ("ReadOnly", parse_bool)),
    "consistency": ("Consistency", str.lower),
    "bind-propagation": ("BindOptions.Propagation", str.lower),
    "volume-nocopy": ("VolumeOptions.NoCopy", parse_bool),
    "volume-subpath": ("VolumeOptions.Subpath", str),
    "volume-driver": ("VolumeOptions.DriverConfig.Name", str),
    "volume-opt": ("VolumeOptions.DriverConfig.Options", _pair),
    "volume-label": ("VolumeOptions.Labels", _pair),
    "tmpfs-size": ("TmpfsOptions.SizeBytes", parse_bytes),
    "tmpfs-mode": ("TmpfsOptions.Mode", _mode),
}


def _mount(text: str) -> Json:
    mount: Json = {"Type": "volume"}
    for entry in next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), []):
        key, equals, value = entry.partition("=")
        if key.lower() not in _MOUNT_KEYS:
            raise unknown("key", key, _MOUNT_KEYS)
        place, parse = _MOUNT_KEYS[key.lower()]
        if not equals and parse is not parse_bool:
            raise StowerError(f"{key} needs a value")
        _put(mount, place, parse(value if equals else "true"))
    if not mount.get("Target"):
        raise StowerError("it needs a target, as in type=volume,source=data,target=/data")
    return mount


def _put(config: Json, place: str, value: object) -> None:
    """Set the field that a dotted path names. A pair is added to the table at that place."""
    *parents, name = place.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    if isinstance(value, tuple):
        config.setdefault(name, {}).update([value])
    else:
        config[name] = value


class _Option(NamedTuple):
    flags: str
    place: str  # The dotted path of the field in a create request.
    metavar: str = ""  # A switch has no metavar.
    parse: Callable[[str], object] = str
    repeats: bool = False

    @property
    def name(self) -> str:
        return self.place.replace(".", "_")


_OPTIONS = (
    _Option("-v --volume", "HostConfig.Binds", "SOURCE:PATH", _bind, repeats=True),
    _Option("--mount", "HostConfig.Mounts", "KEY=VALUE,...", _mount, repeats=True),
    _Option("--tmpfs", "HostConfig.Tmpfs", "PATH[:OPTIONS]", _tmpfs, repeats=True),
    _Option("--volumes-from", "HostConfig.VolumesFrom", "CONTAINER", repeats=True),
    _Option("--read-only", "HostConfig.ReadonlyRootfs"),
    _Option("--shm-size", "HostConfig.ShmSize", "SIZE", parse_bytes),
    _Option("--memory-swap", "HostConfig.MemorySwap", "SIZE", _size_or_unlimited),
    _Option("--cpuset-cpus", "HostConfig.CpusetCpus", "0-3,8"),
    _Option("--pids-limit", "HostConfig.PidsLimit", "N", lambda text: parse_int(text, -1, 1 << 22)),
    _Option("--ulimit", "HostConfig.Ulimits", "NAME=SOFT[:HARD]", _ulimit, repeats=True),
    _Option("--sysctl", "HostConfig.Sysctls", "KEY=VALUE", _pair, repeats=True),
    _Option("--runtime", "HostConfig.Runtime", "NAME"),
    _Option("--device", "HostConfig.Devices", "DEVICE", _device, repeats=True),
    _Option("--network --net", "HostConfig.NetworkMode", "NETWORK"),
    _Option("-P --publish-all", "HostConfig.PublishAllPorts"),
    _Option("--add-host", "HostConfig.ExtraHosts", "NAME:ADDRESS", _extra_host, repeats=True),
    _Option("--dns", "HostConfig.Dns", "ADDRESS", repeats=True),
    _Option("--hostname", "Hostname", "NAME"),
    _Option("--ipc", "HostConfig.IpcMode", "MODE"),
    _Option("--pid", "HostConfig.PidMode", "MODE"),
    _Option("--userns", "HostConfig.UsernsMode", "MODE"),
    _Option("--group-add", "HostConfig.GroupAdd", "GROUP", repeats=True),
    _Option("--cap-add", "HostConfig.CapAdd", "CAPABILITY", repeats=True),
    _Option("--cap-drop", "HostConfig.CapDrop", "CAPABILITY", repeats=True),
    _Option("--security-opt", "HostConfig.SecurityOpt", "OPTION", repeats=True),
    _Option("--privileged", "HostConfig.Privileged"),
    _Option("--init", "HostConfig.Init"),
    _Option("--stop-signal", "StopSignal", "SIGNAL"),
    _Option("--stop-timeout", "StopTimeout", "SECONDS", lambda text: parse_int(text, -1)),
    _Option("--health-cmd", "Healthcheck.Test", "COMMAND", lambda text: ["CMD-SHELL", text]),
    _Option("--health-interval", "Healthcheck.Interval", "TIME", _nanoseconds),
    _Option("--health-timeout", "Healthcheck.Timeout", "TIME", _nanoseconds),
    _Option("--health-start-period", "Healthcheck.StartPeriod", "TIME", _nanoseconds),
    _Option("--health-retries", "Healthcheck.Retries", "N", parse_int),
    _Option("--log-driver", "HostConfig.LogConfig.Type", "DRIVER"),
    _Option("--log-opt", "HostConfig.LogConfig.Config", "KEY=VALUE", _pair, repeats=True),
)


def add_engine_options(parser: Parser) -> None:
    add = parser.add_argument_group("as in `docker run`").add_argument
    for option in _OPTIONS:
        if not option.metavar:
            add(*option.flags.split(), dest=option.name, action="store_true", default=None)
            continue
        add(
            *option.flags.split(),
            dest=option.name,
            action="append" if option.repeats else "store",
            metavar=option.metavar,
            type=checked(option.parse),
        )


def apply_engine_options(args: argparse.Namespace, config: Json) -> None:
    for option in _OPTIONS:
        if (value := getattr(args, option.name)) is None:
            continue
        are_pairs = option.repeats and isinstance(value[0], tuple)
        _put(config, option.place, dict(value) if are_pairs else value)
