"""How a container's config asks for GPUs. The framework and the executor both use this."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stower.common.errors import StowerError, unknown

CDI = "cdi"  # The driver of a device request that names devices as `nvidia.com/gpu=0` does.
CDI_PREFIX = "nvidia.com/gpu="
NVIDIA = "nvidia"  # The name of NVIDIA's runtime, and of its driver for device requests.
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
ALL = "all"
# An engine hands a request with any of these capabilities to NVIDIA's driver.
_CAPABILITIES = frozenset(
    ("gpu", "nvidia", "compute", "compat32", "graphics", "utility", "video", "display")
)
_GPU_FIELDS = ("count", "device", "capabilities", "driver")
_DEVICE_FILE = re.compile(r"/dev/nvidia([0-9]+)")

Json = Mapping[str, Any]


class GpuRequest(NamedTuple):
    unnamed: int = 0  # The number of GPUs that are asked for by count.
    names: tuple[str, ...] = ()  # Indexes, UUIDs or "all", as they were given.

    @property
    def wants_all(self) -> bool:
        return ALL in self.names

    @property
    def number(self) -> int:
        return self.unnamed + len(self.names)


def requested_gpus(config: Json, host: Json) -> GpuRequest:
    """Return what a config asks for. A device request overrules NVIDIA's variable."""
    requests = [each for each in host.get("DeviceRequests") or () if is_for_gpus(each)]
    unnamed = sum(max(each.get("Count") or 0, 0) for each in requests)
    names = [name for each in requests for name in _names_in(each)]
    if not (unnamed or names) and host.get("Runtime") == NVIDIA:
        names = list(visible_devices(config) or ())
    return GpuRequest(unnamed, tuple(dict.fromkeys(names)))


def is_for_gpus(request: Json) -> bool:
    if request.get("Driver") == CDI:
        return any(name.startswith(CDI_PREFIX) for name in request.get("DeviceIDs") or ())
    wanted = {name for names in request.get("Capabilities") or () for name in names or ()}
    return request.get("Driver") == NVIDIA or not _CAPABILITIES.isdisjoint(wanted)


def _names_in(request: Json) -> Iterator[str]:
    if (request.get("Count") or 0) < 0:
        yield ALL
    for entry in request.get("DeviceIDs") or ():
        if request.get("Driver") != CDI or entry.startswith(CDI_PREFIX):
            yield from _split(entry.removeprefix(CDI_PREFIX))


def visible_devices(config: Json) -> tuple[str, ...] | None:
    """Return the devices that NVIDIA's variable names, or None if the variable is not set."""
    for entry in reversed(config.get("Env") or ()):
        name, equals, value = entry.partition("=")
        if name == VISIBLE_DEVICES and equals:
            return _split(value)
    return None


def _split(text: str) -> tuple[str, ...]:
    names = (name.strip() for name in text.split(","))
    return tuple(name for name in names if name not in ("", "none", "void"))


def device_file_numbers(host: Json) -> list[int]:
    """Return N for each `--device /dev/nvidiaN`. That is a card's minor number, not its index."""
    paths = (each.get("PathOnHost") or "" for each in host.get("Devices") or ())
    return [int(match[1]) for path in paths if (match := _DEVICE_FILE.fullmatch(path))]


def is_uuid(name: str) -> bool:
    return name.upper().startswith(("GPU-", "MIG-"))


def names_card(name: str, card_id: str) -> bool:
    """Whether `name` means this card. As in NVIDIA's tools, a prefix of a UUID is enough."""
    return card_id.lower().startswith(name.lower()) if is_uuid(name) else name == card_id


def parse_gpus(text: str) -> dict[str, Any]:
    """Read the value of `--gpus` as a device request: N, all, or fields such as device=0,2.

    Docker needs a second pair of quotes around a list. Here they may be left out, since a word
    without a key continues the list before it.
    """
    fields: dict[str, list[str]] = {}
    key = "count"
    for word in text.replace('"', "").split(","):
        name, equals, value = word.strip().rpartition("=")
        if equals:
            key = name.lower()
        elif key not in ("device", "capabilities") or value.lower() == ALL:
            key = "count"
        if key not in _GPU_FIELDS:
            raise unknown("key", key, _GPU_FIELDS)
        fields.setdefault(key, []).append(value)
    counts = [each.lower() for each in fields.get("count", [] if "device" in fields else ["1"])]
    if len(counts) > 1 or not all(re.fullmatch(r"all|[0-9]{1,4}", each) for each in counts):
        raise StowerError(f"{text[:80]!r} is not a number, all, or devices such as device=0,2")
    return {
        "Driver": fields.get("driver", [""])[-1],
        "Count": -1 if ALL in counts else int(counts[0] if counts else 0),
        "DeviceIDs": fields.get("device"),
        "Capabilities": [list(dict.fromkeys([*fields.get("capabilities", ()), "gpu"]))],
    }
