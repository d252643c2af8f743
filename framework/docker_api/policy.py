"""Options that are refused: those that need the operator's leave, and those that `host` lacks."""

from collections.abc import Iterator, Mapping
from typing import Any

from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError
from stower.framework.docker_api.config import HostConfigForm, is_set

NO_BUILDKIT = "Stower has no BuildKit: set DOCKER_BUILDKIT=0 to use the classic builder"
_NAMESPACES = ("NetworkMode", "PidMode", "IpcMode", "UTSMode", "UsernsMode", "CgroupnsMode")
_HOST_SUPPORTS = frozenset(
    "Image Cmd Entrypoint Env Labels WorkingDir Tty OpenStdin StdinOnce AttachStdin AttachStdout "
    "AttachStderr StopSignal StopTimeout ArgsEscaped HostConfig NanoCpus CpuShares CpuQuota "
    "CpuPeriod Memory MemoryReservation RestartPolicy AutoRemove DeviceRequests ConsoleSize "
    "ContainerIDFile".split()
)
_UNSET = {"NetworkMode": ("default", "host"), "MemorySwappiness": (-1,)}


def check_powers(host: HostConfigForm, allowed: frozenset[str]) -> None:
    for power, option in _powers(host):
        require(power, option, allowed)


def require(power: str, option: str, allowed: frozenset[str]) -> None:
    if power not in allowed:
        raise HttpError(
            403,
            f"{option} needs the operator's leave: start Stower with --allow {power}, "
            "or list that under `allow` in the [framework] table",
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


def mounts_host_path(options: Mapping[str, str] | None) -> bool:
    """The local volume driver passes its options to mount(2), which can bind any path."""
    options = options or {}
    plain_tmpfs = options.get("type") == "tmpfs" and "bind" not in options.get("o", "")
    return "device" in options and not plain_tmpfs


def check_host_runtime(body: Mapping[str, Any]) -> None:
    for name, value in (*body.items(), *body["HostConfig"].items()):
        # For these two, the keys are the request and the values are always empty.
        given = value if name in ("Volumes", "ExposedPorts") else is_set(value)
        if given and name not in _HOST_SUPPORTS and value not in _UNSET.get(name, ()):
            raise StowerError(
                f"{name[:80]} is not supported for the image 'host', "
                "which runs a plain process on the node"
            )
