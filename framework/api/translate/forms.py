"""The body of a create request: the fields that we read, checked; all others, untouched."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec.inspect
from msgspec import Meta, Struct

from stower.common.docker.words import Words
from stower.common.errors import StowerError

Amount = Annotated[int, Meta(ge=0, lt=1 << 62)] | None
Form = TypeVar("Form", bound=Struct)


class RestartPolicyForm(Struct):
    Name: str | None = None
    MaximumRetryCount: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None


class PortBinding(Struct):
    HostIp: str | None = None
    HostPort: str | None = None


class DeviceRequest(Struct):
    Driver: str | None = None
    Count: Annotated[int, Meta(ge=-1, le=1024)] | None = None
    DeviceIDs: list[str] | None = None
    Capabilities: list[list[str]] | None = None


class DriverConfigForm(Struct):
    Name: str | None = None
    Options: dict[str, str] | None = None


class VolumeOptionsForm(Struct):
    Labels: dict[str, str] | None = None
    DriverConfig: DriverConfigForm | None = None


class TmpfsOptionsForm(Struct):
    SizeBytes: Amount = None


class Device(Struct):
    PathOnHost: str | None = None


class Mount(Struct):
    Type: str | None = None
    Source: str | None = None
    Target: str | None = None
    ReadOnly: bool | None = None
    BindOptions: dict[str, Any] | None = None
    VolumeOptions: VolumeOptionsForm | None = None
    TmpfsOptions: TmpfsOptionsForm | None = None


class Limits(Struct):
    """These can also be changed later, with `docker update`."""

    NanoCpus: Amount = None
    CpuShares: Amount = None
    CpuQuota: Annotated[int, Meta(ge=-1, lt=1 << 50)] | None = None
    CpuPeriod: Amount = None
    CpusetCpus: str | None = None
    CpuRealtimeRuntime: int | None = None
    CpuRealtimePeriod: int | None = None
    CpuCount: int | None = None
    CpuPercent: int | None = None
    Memory: Amount = None
    MemoryReservation: Amount = None
    MemorySwap: int | None = None
    PidsLimit: int | None = None
    BlkioWeight: int | None = None
    RestartPolicy: RestartPolicyForm | None = None


class LogConfigForm(Struct):
    Type: str | None = None
    Config: dict[str, str] | None = None


class Ulimit(Struct):
    Name: str | None = None


class HostConfigForm(Limits):
    LogConfig: LogConfigForm | None = None
    Ulimits: list[Ulimit] | None = None
    Runtime: str | None = None
    OomScoreAdj: int | None = None
    OomKillDisable: bool | None = None
    AutoRemove: bool | None = None
    PortBindings: dict[str, list[PortBinding] | None] | None = None
    DeviceRequests: list[DeviceRequest] | None = None
    Binds: list[str] | None = None
    Mounts: list[Mount] | None = None
    VolumesFrom: list[str] | None = None
    VolumeDriver: str | None = None
    Links: list[str] | None = None
    NetworkMode: str | None = None
    PidMode: str | None = None
    IpcMode: str | None = None
    UTSMode: str | None = None
    UsernsMode: str | None = None
    CgroupnsMode: str | None = None
    Privileged: bool | None = None
    ReadonlyRootfs: bool | None = None
    GroupAdd: list[str] | None = None
    CapAdd: Words = None
    Capabilities: list[str] | None = None
    Devices: list[Device] | None = None
    DeviceCgroupRules: list[str] | None = None
    SecurityOpt: list[str] | None = None
    MaskedPaths: list[str] | None = None
    ReadonlyPaths: list[str] | None = None
    CgroupParent: str | None = None
    ShmSize: Amount = None
    Tmpfs: dict[str, str | None] | None = None
    Annotations: dict[str, str] | None = None


class Endpoint(Struct):
    Aliases: list[str] | None = None
    Links: list[str] | None = None


class NetworkingConfigForm(Struct):
    EndpointsConfig: dict[str, Endpoint | None] | None = None


class Config(Struct):
    Image: str | None = None
    Cmd: Words = None
    Entrypoint: Words = None
    Env: list[str] | None = None
    Labels: dict[str, str] | None = None
    WorkingDir: str | None = None
    Hostname: str | None = None
    User: str | None = None
    Tty: bool | None = None
    OpenStdin: bool | None = None
    StdinOnce: bool | None = None
    StopSignal: str | None = None
    StopTimeout: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)] | None = None
    HostConfig: HostConfigForm | None = None
    NetworkingConfig: NetworkingConfigForm | None = None


def read(body: dict[str, Any], form: type[Form]) -> Form:
    """Check `body`, and respell in place the names that we read.

    An engine matches names in any letter case. Were we to miss "memory" where it takes it for
    "Memory", it would enforce what we had not accounted for, or allow what we had not checked.
    """
    _respeller_of(form)(body)
    try:
        return msgspec.convert(body, form)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise StowerError(f"{place.rstrip('`')}: {problem.replace('`', '')}") from None


@functools.cache
def _respeller_of(form: type[Struct]) -> Callable[[Any], None]:
    return _respeller(msgspec.inspect.type_info(form))


def _respeller(shape: msgspec.inspect.Type) -> Callable[[Any], None]:
    kinds = msgspec.inspect
    options = shape.types if isinstance(shape, kinds.UnionType) else (shape,)
    in_list = [_respeller(each.item_type) for each in options if isinstance(each, kinds.ListType)]
    in_dict = [_respeller(each.value_type) for each in options if isinstance(each, kinds.DictType)]
    zero = next(filter(None, map(_zero_of_items, options)), None)
    fields = {
        field.name.casefold(): (field.name, _respeller(field.type))
        for each in options
        if isinstance(each, kinds.StructType)
        for field in each.fields
    }

    def respell(value: Any) -> None:
        if zero and isinstance(value, list | dict):
            for place in range(len(value)) if isinstance(value, list) else value:
                if value[place] is None:
                    value[place] = zero()
        if isinstance(value, list):
            for inner, item in itertools.product(in_list, value):
                inner(item)
        elif isinstance(value, dict):
            for inner, item in itertools.product(in_dict, value.values()):
                inner(item)
            if not fields:
                return
            for given in list(value):
                if (field := fields.get(given.casefold())) is not None:
                    name, inner = field
                    value[name] = value.pop(given)
                    inner(value[name])

    return respell


def _zero_of_items(shape: msgspec.inspect.Type) -> Callable[[], object] | None:
    """An engine reads a null in a list or a map as an empty string or an empty structure."""
    kinds = msgspec.inspect
    item = None
    if isinstance(shape, kinds.ListType):
        item = shape.item_type
    elif isinstance(shape, kinds.DictType):
        item = shape.value_type
    if isinstance(item, kinds.StrType):
        return str
    return dict if isinstance(item, kinds.StructType) else None


def is_set(value: object) -> bool:
    """Clients send null, 0, "" and empty structures for the options that were not given."""
    if isinstance(value, Mapping):
        return any(map(is_set, value.values()))
    return any(map(is_set, value)) if isinstance(value, list) else bool(value)
