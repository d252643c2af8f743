"""The volumes that a create request mounts, as the scheduler needs to know them."""

from collections.abc import Iterator

from msgspec.structs import replace

from stower.common.errors import StowerError, unknown
from stower.common.mounts import Json, named_volumes
from stower.common.protocol import DOCKER, HOST, VOLUME, runtime_for
from stower.framework import scheduling
from stower.framework.core.container import Spec
from stower.framework.core.shared import Access, SharedRecord
from stower.framework.docker_api import shared
from stower.framework.docker_api.gateway import Gateway


def with_volumes(gateway: Gateway, spec: Spec, host: Json) -> tuple[Spec, tuple[SharedRecord, ...]]:
    """With the records of those that are to be created, unless they exist."""
    if not (host.get("Binds") or host.get("Mounts") or host.get("VolumesFrom") or spec.labels):
        return spec, ()
    mounts, options = list(named_volumes(host)), scheduling.volume_options(spec.labels)
    paths = (each.name for each in mounts if each.name.startswith((".", "~")) or "/" in each.name)
    if path := next(paths, None):
        raise StowerError(
            f"-v {path[:300]!a}: to mount a folder, give the absolute path that it has on the node"
        )
    configs = {shared.checked_name(VOLUME, m.name, spec.image != HOST): m.config for m in mounts}
    for name in sorted(set(options.sticky) - set(configs)):
        raise StowerError(f"label stower.sticky: {unknown('mounted volume', name, configs, True)}")
    if options.size and not configs:
        raise StowerError("label stower.volume-size: it mounts no named volume")
    records, sticky, spares = [], [], []
    for name, config in configs.items():
        if name in options.sticky:
            sticky.append(_sized(_template(gateway, spec, name, config), options.size))
            spares += _made_directly(gateway, spec, name)
        elif gateway.core.catalog.exists((VOLUME, name)):
            records.append(_existing(gateway, name, config))
        else:
            records.append(_sized(shared.new_record(gateway, VOLUME, name, config), options.size))
    inherited = list(_inherited(gateway, host))
    uses = (*spec.uses, *(each.key for each in records), *((VOLUME, name) for name, _ in inherited))
    writes = [each.name for each in mounts if each.writes] + [
        n for n, writes in inherited if writes
    ]
    spec = replace(
        spec,
        uses=tuple(dict.fromkeys(uses)),
        writes=tuple(dict.fromkeys(writes)),
        sticky=tuple(sticky),
    )
    return spec, (*records, *spares)


def warnings(gateway: Gateway, spec: Spec, host: Json, named: bool) -> Iterator[str]:
    if not (spec.uses or spec.sticky):
        return
    if spec.image == HOST and not all(each.writes for each in named_volumes(host)):
        yield "nothing keeps a plain process from writing to a volume that it mounts read-only"
    if spec.sticky and not (named or spec.group or spec.gang):
        yield "with neither a name nor stower.group, no later container will take over its claim"
    size = scheduling.volume_options(spec.labels).size
    for record in filter(None, map(gateway.core.catalog.shared.get, spec.uses)):
        if size and record.kind == VOLUME and record.terms.size != size:
            yield f"volume {record.name} exists, and keeps the size that it has"


def _sized(record: SharedRecord, size: int) -> SharedRecord:
    return replace(record, terms=replace(record.terms, size=record.terms.size or size))


def _existing(gateway: Gateway, name: str, config: Json) -> SharedRecord:
    """One that has no record yet belongs to the runtime that made it."""
    record = shared.new_record(gateway, VOLUME, name, config)
    found = shared.look_up(gateway, VOLUME, name)
    if found and not found.record:
        return replace(record, runtime=HOST if found.listed.get("Driver") == HOST else DOCKER)
    return record


def _made_directly(gateway: Gateway, spec: Spec, name: str) -> list[SharedRecord]:
    """A volume of that name on an engine gets a record, so that it can be claimed."""
    found = shared.look_up(gateway, VOLUME, name)
    if found is None or found.record or not found.nodes:
        return []
    record = _existing(gateway, name, {})
    return [replace(record, node=found.nodes[0], owner=spec.user, made=True, used=True)]


def _template(gateway: Gateway, spec: Spec, name: str, config: Json) -> SharedRecord:
    """The same for all who ask the same, so that they wait in one line."""
    record = shared.unchecked_record(gateway, VOLUME, name, config, "")
    if record.terms.access is Access.READ_ONLY or record.terms.sticky not in ("", name):
        raise StowerError(f"the sticky volume {name} cannot be read-only, or have another name")
    return replace(
        record,
        created_at=0.0,
        owner=spec.user,
        runtime=runtime_for(spec.image),
        terms=replace(record.terms, sticky=name),
    )


def _inherited(gateway: Gateway, host: Json) -> Iterator[tuple[str, bool]]:
    """The volumes of `--volumes-from`, and whether it may write to each."""
    for entry in host.get("VolumesFrom") or ():
        key, _, mode = entry.partition(":")
        other = gateway.core.registry.by_key[key]
        if other.unclaimed:
            raise StowerError(f"{other.name} has no sticky volumes to share until it has started")
        for kind, name in other.uses:
            if kind == VOLUME:
                yield name, mode != "ro" and name in other.writes
