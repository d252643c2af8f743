"""Gives a container its claimed GPUs, and finds the GPUs that an outside container has taken."""

from collections.abc import Mapping
from typing import Any

from stower.common.docker.gpu_requests import (
    CDI,
    CDI_PREFIX,
    NVIDIA,
    VISIBLE_DEVICES,
    device_file_numbers,
    is_for_gpus,
    is_uuid,
    requested_gpus,
)
from stower.executor.gpus import NodeGpus
from stower.executor.runtimes import with_env
from stower.executor.runtimes.docker.capabilities import Capabilities

Json = dict[str, Any]


def with_gpus(config: Json, devices: list[str], gpus: NodeGpus, engine: Capabilities) -> Json:
    """Narrow whatever the config asks for to these devices, by the means that its user chose."""
    host = dict(config["HostConfig"])
    asked = [each for each in host.get("DeviceRequests") or () if is_for_gpus(each)]
    others = [each for each in host.get("DeviceRequests") or () if not is_for_gpus(each)]
    by_runtime = host.get("Runtime") == NVIDIA and engine.has_nvidia_runtime
    if host.get("Runtime") == NVIDIA and not by_runtime:
        del host["Runtime"]  # The toolkit serves a device request without its runtime.
    if devices and gpus.has_driver and (asked or not by_runtime):
        host["DeviceRequests"] = [*others, _device_request(asked, devices, engine)]
    elif asked:
        host["DeviceRequests"] = others
    config = config | {"HostConfig": host}
    if gpus.offered or gpus.has_driver or engine.has_nvidia_runtime:
        # CUDA's images set this variable to "all", and NVIDIA's runtime obeys it.
        return with_env(config, f"{VISIBLE_DEVICES}={','.join(devices) or 'void'}")
    return config


def _device_request(asked: list[Json], devices: list[str], engine: Capabilities) -> Json:
    if engine.has_cdi and asked and all(each.get("Driver") == CDI for each in asked):
        return {"Driver": CDI, "DeviceIDs": [CDI_PREFIX + device for device in devices]}
    plain = (each for each in asked if each.get("Driver") != CDI)
    request = next(plain, {})
    capabilities = request.get("Capabilities") or [["gpu"]]
    return request | {"Count": 0, "DeviceIDs": devices, "Capabilities": capabilities}


def taken_gpus(inspection: Mapping[str, Any], gpus: NodeGpus) -> tuple[int, ...]:
    """Return the positions of the offered cards that a container which is not ours can use."""
    host = inspection["HostConfig"]
    request = requested_gpus(inspection["Config"], host)
    # If the cards' UUIDs are not known, a UUID could be that of any of them.
    is_unclear = any(map(is_uuid, request.names)) and not all(card.uuid for card in gpus.offered)
    if request.wants_all or is_unclear:
        return tuple(range(len(gpus.offered)))
    # An engine answers a number with the machine's first cards.
    taken = gpus.positions_of([*request.names, *map(str, range(request.unnamed))])
    files = device_file_numbers(host)
    for position, card in enumerate(gpus.offered):
        if (card.number if card.minor is None else card.minor) in files:
            taken.add(position)
    return tuple(sorted(taken))
