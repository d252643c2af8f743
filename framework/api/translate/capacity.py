"""The parts of a create request whose meaning depends on what the cluster's nodes have."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stower.common.docker.mounts import named_volumes
from stower.common.model.protocol import CPU_LIMIT, HOST, MEMORY_LIMIT, VOLUME
from stower.common.model.resources import WHOLE
from stower.common.model.values import replace
from stower.common.text.units import MIB, parse_bytes, plural, show_bytes, some
from stower.framework.core.model.spec import Spec
from stower.framework.core.queries.queries import Queries

Json = dict[str, Any]
DEFAULT_SHM_SIZE = 64 * MIB  # Every container has this much, and some clients spell it out.
_TMPFS_SIZE = re.compile(r"(?:^|,)size=([0-9]{1,18})([kmgt%]?)(?:,|$)", re.IGNORECASE)


def fitted(queries: Queries, spec: Spec, host: Json) -> tuple[Spec, list[str]]:
    """Return the spec with its shared memory booked, and what its user should be warned of."""
    spec, warnings = _with_memory_files(queries, spec, host)
    if spec.all_gpus:
        warnings.append(_about_all_gpus(queries, spec))
    if spec.image != HOST:
        warnings += _unenforced_limits(queries, spec, host)
    return spec, warnings


def _with_memory_files(queries: Queries, spec: Spec, host: Json) -> tuple[Spec, list[str]]:
    """Files in /dev/shm or in a tmpfs are memory, which the kernel charges to the container."""
    sizes = list(_memory_files(queries, host))
    if not (size := sum(each for _, each in sizes)):
        return spec, []
    options = " and ".join(dict.fromkeys(option for option, _ in sizes))
    unbacked = f"{show_bytes(size)} of {options} cannot be backed"
    memory = spec.resources.memory
    if spec.flavors or host.get("Memory"):
        over = f"{unbacked}: it counts toward the container's memory, {show_bytes(memory)}"
        return spec, [over] if size > memory else []
    most = queries.nodes.most_memory_for(spec, enough=memory + size)
    over = f"{unbacked}: no node, or no quota, gives this container more than {show_bytes(most)}"
    if host.get("MemoryReservation"):  # Its user has said how much to reserve.
        return spec, [over] if size > most else []
    spec = replace(spec, resources=replace(spec.resources, memory=min(memory + size, most)))
    over += ". All of that is reserved for it; give -m to reserve less"
    return spec, [over] if size > most else []


def _memory_files(queries: Queries, host: Json) -> Iterator[tuple[str, int]]:
    """Yield the option and the size of each file system in memory that was given a size."""
    if (host.get("ShmSize") or 0) > DEFAULT_SHM_SIZE and host.get("IpcMode") != "host":
        yield "--shm-size", host["ShmSize"]
    for mount in host.get("Mounts") or ():
        if size := (mount.get("TmpfsOptions") or {}).get("SizeBytes"):
            yield "tmpfs", size
    for options in (*(host.get("Tmpfs") or {}).values(), *_tmpfs_volumes(queries, host)):
        if not (match := _TMPFS_SIZE.search(options or "")):
            continue
        number, unit = int(match[1]), match[2].lower()
        if unit == "%":
            yield "tmpfs", queries.nodes.largest_memory() * number // 100
        else:
            yield "tmpfs", parse_bytes(f"{number}{unit}")


def _tmpfs_volumes(queries: Queries, host: Json) -> Iterator[str]:
    """Yield the mount options of each named volume that the local driver keeps in memory."""
    for mount in named_volumes(host):
        record = queries.shared.record((VOLUME, mount.name))
        config = msgspec.json.decode(record.config.data or b"{}") if record else mount.config
        if (options := config.get("DriverOpts") or {}).get("type") == "tmpfs":
            yield options.get("o", "")


def _about_all_gpus(queries: Queries, spec: Spec) -> str:
    most = queries.queue.gpu_limit(spec)
    within = ""
    if most is not None:
        within = f", up to the {plural(most // WHOLE, 'GPU')} that the quota of {spec.user} allows"
    return (
        f"'all' GPUs means all those of the node that it gets{within}, so it waits until they are "
        "free; a number, such as --gpus 1, may start sooner"
    )


def _unenforced_limits(queries: Queries, spec: Spec, host: Json) -> Iterator[str]:
    limits = {
        MEMORY_LIMIT: ("memory", spec.flavors or host.get("Memory")),
        CPU_LIMIT: ("CPUs", spec.flavors or host.get("NanoCpus") or host.get("CpuQuota")),
    }
    for ability, (what, is_asked) in limits.items():
        if is_asked and (nodes := queries.nodes.engines_lacking(ability)):
            yield f"the engine cannot limit {what} on {some(nodes)}"
