"""Options that are refused: those that need a permission, and those that `host` lacks."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stower.common.docker.mounts import named_volumes
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError
from stower.common.text.units import GIB, parse_bytes, parse_int, show_bytes
from stower.framework.api.translate.forms import Config, HostConfigForm, Limits, is_set

_NAMESPACES = ("NetworkMode", "PidMode", "IpcMode", "UTSMode", "UsernsMode", "CgroupnsMode")
_HOST_SUPPORTS = frozenset(
    "Image Cmd Entrypoint Env Labels WorkingDir Tty OpenStdin StdinOnce AttachStdin AttachStdout "
    "AttachStderr StopSignal StopTimeout ArgsEscaped HostConfig NanoCpus CpuShares CpuQuota "
    "CpuPeriod Memory MemoryReservation RestartPolicy AutoRemove DeviceRequests ConsoleSize "
    "ContainerIDFile Binds Mounts".split()
)
_TMPFS_OPTIONS = re.compile(r"((size|uid|gid|mode|nr_inodes)=\w+(,|$))*")
_MOST_LOG_BYTES = GIB
_USUAL_BLKIO_WEIGHT = 500
_UNSET = (("NetworkMode", "default"), ("MemorySwappiness", -1))


def check_powers(config: Config, allowed: frozenset[str], confined: bool) -> list[str]:
    """Return the options that needed a permission."""
    host = config.HostConfig or HostConfigForm()
    if (config.Image or "").startswith("moby/buildkit") and host.Privileged:
        require(
            "privileged", "The builder `default` is the cluster's. A builder of your own", allowed
        )
    needed = [*_powers(host), *(_lesser_powers(host) if confined else ())]
    for power, option in needed:
        require(power, option, allowed)
    return [option[:200] for _, option in needed]


def require(power: str, option: str, allowed: frozenset[str]) -> None:
    if power not in allowed:
        raise HttpError(
            403,
            f"{option} needs the operator's permission: --allow {power} gives it to all, and "
            f"--user-allow NAME={power} to one, as do those settings in the [framework] table",
        )


def _powers(host: HostConfigForm) -> Iterator[tuple[str, str]]:
    if host.Privileged:
        yield "privileged", "--privileged"
    if host.CapAdd or host.Capabilities:
        yield "capabilities", "--cap-add"
    if host.Devices or host.DeviceCgroupRules:
        yield "devices", "--device"
    for name in _NAMESPACES:
        if getattr(host, name) == "host":
            yield "host-namespaces", f"{name}=host"
    if host.CgroupParent:
        yield "host-namespaces", "--cgroup-parent"
    loosens = (each for each in host.SecurityOpt or () if not each.startswith("no-new-privileges"))
    if any(loosens) or host.MaskedPaths is not None or host.ReadonlyPaths is not None:
        yield "unconfined", "--security-opt"
    for bind in host.Binds or ():
        if bind.startswith("/") and ":" in bind:
            yield "host-mounts", f"mounting the node's {bind.partition(':')[0]}"
    for mount in host.Mounts or ():
        driver = mount.VolumeOptions.DriverConfig if mount.VolumeOptions else None
        if mount.Type == "bind":
            yield "host-mounts", f"mounting the node's {mount.Source}"
        elif driver and mounts_host_path(driver.Options):
            yield "host-mounts", "a volume with a device"


def _lesser_powers(host: HostConfigForm) -> Iterator[tuple[str, str]]:
    """Yield the options for which only an ordinary user needs a permission."""
    if host.Runtime not in (None, "", "runc", "nvidia"):
        yield "unconfined", "--runtime"
    if host.OomKillDisable or (host.OomScoreAdj or 0) < 0:
        yield "unconfined", "shelter from the OOM killer"
    yield from unbooked_powers(host)
    if host.LogConfig and _log_bytes(host.LogConfig.Config or {}) > _MOST_LOG_BYTES:
        yield "unconfined", f"a log of more than {show_bytes(_MOST_LOG_BYTES)}"
    if any(each.Name in ("rtprio", "nice") for each in host.Ulimits or ()):
        yield "capabilities", "--ulimit rtprio or nice"
    if host.LogConfig and host.LogConfig.Type not in (None, "", "json-file", "local", "none"):
        yield "host-namespaces", "a log driver that sends from the node"
    yield from volume_powers(host.VolumeDriver, None)
    for mount in host.Mounts or ():
        if mount.Type not in ("bind", "volume", "tmpfs"):
            yield "host-mounts", f"a mount of the type {mount.Type!r:.40}"
        if driver := mount.VolumeOptions and mount.VolumeOptions.DriverConfig:
            yield from volume_powers(driver.Name, driver.Options)


def unbooked_powers(limits: Limits) -> Iterator[tuple[str, str]]:
    """Yield the limits, of a create or an update, that take from neighbours what nobody books."""
    swap, memory = limits.MemorySwap or 0, limits.Memory or 0
    if memory and (swap < 0 or swap > 2 * memory):
        yield "unconfined", "--memory-swap beyond twice the memory"
    if (limits.BlkioWeight or 0) > _USUAL_BLKIO_WEIGHT:
        yield "unconfined", f"--blkio-weight above {_USUAL_BLKIO_WEIGHT}"


def _log_bytes(options: Mapping[str, str]) -> int:
    """Without max-size, the node chooses the size."""
    files = parse_int(options.get("max-file", "1"), low=1)
    return files * parse_bytes(options.get("max-size", "0"))


def volume_powers(
    driver: str | None, options: Mapping[str, str] | None
) -> Iterator[tuple[str, str]]:
    if driver not in (None, "", "local"):
        yield "host-mounts", f"the volume driver {driver!r:.80}"
    options = options or {}
    tmpfs = options.get("type") == "tmpfs" and _TMPFS_OPTIONS.fullmatch(options.get("o", ""))
    if set(options) - ({"type", "device", "o"} if tmpfs else {"size"}):
        yield "host-mounts", "a volume with driver options"


def mounts_host_path(options: Mapping[str, str] | None) -> bool:
    """The local volume driver passes its options to mount(2), which can bind any path."""
    options = options or {}
    plain_tmpfs = options.get("type") == "tmpfs" and "bind" not in options.get("o", "")
    return "device" in options and not plain_tmpfs


def check_host_runtime(body: Mapping[str, Any]) -> None:
    host = body["HostConfig"]
    mounts = list(named_volumes(host))
    if len(mounts) < len(host.get("Binds") or ()) + len(host.get("Mounts") or ()):
        raise StowerError("the image 'host' can mount named volumes only; it sees its node's files")
    for mount in mounts:
        if mount.config["Driver"] != "local" or set(mount.config.get("DriverOpts") or ()) - {
            "size"
        }:
            raise StowerError("the image 'host' takes no volume driver, and no option but size")
    for name in given_options(body):
        if name not in _HOST_SUPPORTS and (name, host.get(name)) != ("NetworkMode", "host"):
            raise StowerError(
                f"{name[:80]} is not supported for the image 'host', "
                "which runs a plain process on the node"
            )


def given_options(body: Mapping[str, Any]) -> list[str]:
    """Return the names of the options that a create request really asks for."""
    return [
        name
        for name, value in (*body.items(), *body["HostConfig"].items())
        # For these, the keys are the request and the values may be empty.
        if (
            value if name in ("Volumes", "ExposedPorts", "Tmpfs", "PortBindings") else is_set(value)
        )
        and (name, value) not in _UNSET
    ]
