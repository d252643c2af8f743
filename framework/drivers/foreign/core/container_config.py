"""The options of a create request that another kind of cluster can be given."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from stower.common.docker.gpu_requests import VISIBLE_DEVICES
from stower.common.docker.words import Words, words
from stower.common.errors import StowerError, Unsupported
from stower.common.model.protocol import Task
from stower.common.model.values import Payload

# The framework handles these options itself, or they concern only the client.
FRAMEWORK_OPTIONS = frozenset(
    "Image Labels HostConfig AttachStdin AttachStdout AttachStderr StopTimeout ArgsEscaped "
    "NanoCpus CpuShares CpuQuota CpuPeriod Memory MemoryReservation RestartPolicy AutoRemove "
    "DeviceRequests ConsoleSize ContainerIDFile ExposedPorts".split()
)
FOREVER = 365 * 86400  # An endless grace period, for clusters that need a number.


class PublishedPort(NamedTuple):
    address: str
    host: int
    inside: int
    protocol: str


class Bind(NamedTuple):
    source: str
    target: str
    read_only: bool


class _Binding(msgspec.Struct):
    HostIp: str | None = None
    HostPort: str | None = None


class _Host(msgspec.Struct):
    NanoCpus: int | None = None
    CpuQuota: int | None = None
    Memory: int | None = None
    NetworkMode: str | None = None
    PortBindings: dict[str, list[_Binding] | None] | None = None
    Binds: list[str] | None = None
    Privileged: bool | None = None
    ReadonlyRootfs: bool | None = None
    CapAdd: Words = None
    CapDrop: Words = None


class ContainerConfig(msgspec.Struct):
    Entrypoint: Words = None
    Cmd: Words = None
    Env: list[str] | None = None
    WorkingDir: str | None = None
    Hostname: str | None = None
    User: str | None = None
    Tty: bool | None = None
    OpenStdin: bool | None = None
    StdinOnce: bool | None = None
    StopTimeout: int | None = None
    HostConfig: _Host = msgspec.field(default_factory=_Host)

    @classmethod
    def of(cls, payload: Payload) -> "ContainerConfig":
        return msgspec.json.decode(payload.data or b"{}", type=cls)

    @classmethod
    def checked(cls, body: Mapping[str, Any]) -> "ContainerConfig":
        try:
            return msgspec.convert(body, cls)
        except msgspec.ValidationError as error:
            raise StowerError(str(error).replace("`", "")) from None

    def check(self) -> None:
        """Raise now for anything that would make a launch fail."""
        ports = list(self.ports())
        list(self.binds())  # This raises for a mount that is not supported.
        network = self.HostConfig.NetworkMode
        if ports and network in ("host", "none"):
            raise Unsupported(f"a published port with --network {network}")
        if self.Hostname and network == "host":
            raise Unsupported("--hostname with --network host")

    @property
    def grace(self) -> int:
        return 10 if self.StopTimeout is None else whole_grace(self.StopTimeout)

    def command(self) -> tuple[list[str], list[str]]:
        """Return the entry point that replaces the image's, if there is one, and the arguments."""
        entry = words(self.Entrypoint)
        arguments = words(self.Cmd)
        return (arguments[:1], arguments[1:]) if entry == [""] else (entry, arguments)

    def environment(self, task: Task) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in (*(self.Env or ()), *task.env))
        variables = {name: value for name, equals, value in pairs if equals}
        # CUDA's images set this to "all", and NVIDIA's runtime obeys it whatever was booked. With
        # GPUs, it is for the cluster to set: a value of ours would overrule the cluster's.
        variables.pop(VISIBLE_DEVICES, None)
        if not task.claim.resources.milli_gpus:
            variables[VISIBLE_DEVICES] = "void"
        return variables

    def limits(self, task: Task) -> tuple[bool, bool]:
        """Return whether the claimed CPUs are also a limit, and whether the claimed memory is."""
        host = self.HostConfig
        cpus = bool(host.NanoCpus or (host.CpuQuota or 0) > 0)
        return task.limited or cpus, task.limited or bool(host.Memory)

    def ports(self) -> Iterator[PublishedPort]:
        for exposed, bindings in (self.HostConfig.PortBindings or {}).items():
            inside, _, protocol = exposed.partition("/")
            for each in bindings or [_Binding()]:
                host = each.HostPort or ""
                if not (inside.isdecimal() and host.isdecimal() and int(host)):
                    raise Unsupported("a published port without one host port")
                yield PublishedPort(
                    each.HostIp or "", int(host), int(inside), protocol.lower() or "tcp"
                )

    def binds(self) -> Iterator[Bind]:
        for bind in self.HostConfig.Binds or ():
            source, _, rest = bind.partition(":")
            target, _, mode = rest.partition(":")
            if not target or mode not in ("", "ro", "rw"):
                raise Unsupported(f"the mount {bind[:200]!r}; give HOST_PATH:PATH[:ro]")
            yield Bind(source, target, mode == "ro")

    def details(self) -> Payload:
        """Return the published ports, in the form of `Update.details`."""
        ports = [
            {"IP": address or "0.0.0.0", "PublicPort": host, "PrivatePort": inside, "Type": kind}
            for address, host, inside, kind in self.ports()
        ]
        return Payload(msgspec.json.encode({"Ports": ports}) if ports else b"")


def allow_only(given: Iterable[str], supported: Iterable[str], where: str = "") -> None:
    if unsupported := set(given) - FRAMEWORK_OPTIONS - set(supported):
        raise Unsupported(f"{min(unsupported)[:80]}{where}")


def whole_grace(seconds: float | None) -> int:
    return FOREVER if seconds is None or seconds < 0 else min(math.ceil(seconds), FOREVER)
