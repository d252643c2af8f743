"""The volumes that a create request mounts, as the scheduler needs to know them."""

from collections.abc import Iterator

from stower.common.docker.mounts import Json, named_volumes, with_volumes_renamed
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import DOCKER, HOST, VOLUME, runtime_for
from stower.common.model.values import replace
from stower.common.text.units import some
from stower.framework.api.docker import shared
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import job_options
from stower.framework.core.model.shared import Access, SharedRecord
from stower.framework.core.model.spec import Spec


def with_volumes(
    context: RequestContext, spec: Spec, host: Json
) -> tuple[Spec, tuple[SharedRecord, ...], list[str]]:
    """Return the spec with its volumes, the records that may have to be created, and warnings.

    Afterwards `host` names the volumes as a node knows them, except for the sticky ones.
    """
    if not (host.get("Binds") or host.get("Mounts") or host.get("VolumesFrom") or spec.labels):
        return spec, (), []
    options = job_options.volume_options(spec.labels)
    given = dict.fromkeys(each.name for each in named_volumes(host))
    for name in sorted(set(options.sticky_names) - set(given)):
        raise StowerError(f"label stower.sticky: {unknown('mounted volume', name, given, True)}")
    if options.volume_size and not given:
        raise StowerError("label stower.volume-size: it mounts no named volume")
    on_nodes = {
        name: _name_on_nodes(context, spec, name)
        for name in given
        if name not in options.sticky_names
    }
    if renamed := {name: new for name, new in on_nodes.items() if name != new}:
        changed = with_volumes_renamed(host, renamed)
        host.update((field, changed[field]) for field in ("Binds", "Mounts") if host.get(field))
    mounts = list(named_volumes(host))
    configs = {each.name: each.config for each in mounts}
    records, sticky, spares = [], [], []
    for name, config in configs.items():
        if name in options.sticky_names:
            sticky.append(_sized(_template(context, spec, name, config), options.volume_size))
            spares += _made_directly(context, spec, name)
        elif context.queries.shared.exists((VOLUME, name)):
            records.append(_existing(context, name, config))
        else:
            records.append(
                _sized(shared.new_record(context, VOLUME, name, config), options.volume_size)
            )
    inherited = list(_inherited(context, host))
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
    return spec, (*records, *spares), list(_about_namesakes(context, on_nodes))


def _name_on_nodes(context: RequestContext, spec: Spec, name: str) -> str:
    """A plain name means the caller's own volume, or else that of the user whom the job is for."""
    found = shared.find_exactly(context, VOLUME, name)
    if found := found or shared.owned_by(context, VOLUME, spec.user, name):
        return found.name
    if name.startswith((".", "~")) or "/" in name:
        raise StowerError(
            f"-v {name[:300]!a}: to mount a folder, give the absolute path that it has on the node"
        )
    return shared.name_for_new(
        context, VOLUME, shared.checked_name(VOLUME, name, spec.image != HOST)
    )


def _about_namesakes(context: RequestContext, on_nodes: dict[str, str]) -> Iterator[str]:
    """Warn an operator who gets a new volume where another user's may have been meant."""
    for name, on_node in on_nodes.items():
        is_new = not context.queries.shared.exists((VOLUME, on_node))
        if is_new and (theirs := shared.others_named(context, VOLUME, name)):
            choices = some([shared.shown(context, each) for each in theirs])
            yield f"volume {name} is new and your own; to mount another user's, write {choices}"


def warnings(context: RequestContext, spec: Spec, host: Json, named: bool) -> Iterator[str]:
    if not (spec.uses or spec.sticky):
        return
    if spec.image == HOST and not all(each.writes for each in named_volumes(host)):
        yield "nothing keeps a plain process from writing to a volume that it mounts read-only"
    if spec.sticky and not (named or spec.group or spec.gang):
        yield "with neither a name nor stower.group, no later container will take over its claim"
    size = job_options.volume_options(spec.labels).volume_size
    for record in filter(None, map(context.queries.shared.record, spec.uses)):
        if size and record.kind == VOLUME and record.terms.size != size:
            yield f"volume {record.given_name} exists, and keeps the size that it has"


def _sized(record: SharedRecord, size: int) -> SharedRecord:
    return replace(record, terms=replace(record.terms, size=record.terms.size or size))


def _existing(context: RequestContext, name: str, config: Json) -> SharedRecord:
    """A volume that has no record yet belongs to the runtime that made it."""
    record = shared.new_record(context, VOLUME, name, config)
    found = shared.look_up(context, VOLUME, name)
    if found and not found.record:
        return replace(record, runtime=HOST if found.listed.get("Driver") == HOST else DOCKER)
    return record


def _made_directly(context: RequestContext, spec: Spec, name: str) -> list[SharedRecord]:
    """A volume of that name on an engine gets a record, so that it can be claimed."""
    found = shared.find_exactly(context, VOLUME, name)
    if found is None or found.record or not found.nodes:
        return []
    record = _existing(context, found.name, {})
    return [replace(record, node=found.nodes[0], owner=spec.user, made=True, used=True)]


def _template(context: RequestContext, spec: Spec, name: str, config: Json) -> SharedRecord:
    """Equal requests get equal templates, so that their containers wait in one class."""
    shared.checked_name(VOLUME, name, spec.image != HOST)
    record = shared.unchecked_record(context, VOLUME, name, config, "")
    if record.terms.access is Access.READ_ONLY or record.terms.sticky not in ("", name):
        raise StowerError(f"the sticky volume {name} cannot be read-only, or have another name")
    return replace(
        record,
        created_at=0.0,
        owner=spec.user,
        runtime=runtime_for(spec.image),
        terms=replace(record.terms, sticky=name),
    )


def _inherited(context: RequestContext, host: Json) -> Iterator[tuple[str, bool]]:
    """Yield the volumes of `--volumes-from`, and whether the container may write to each."""
    for entry in host.get("VolumesFrom") or ():
        key, _, mode = entry.partition(":")
        other = context.queries.containers.by_key(key)
        assert other is not None  # `References` has just found it.
        if other.unclaimed:
            raise StowerError(f"{other.name} has no sticky volumes to share until it has started")
        for kind, name in other.uses:
            if kind == VOLUME:
                yield name, mode != "ro" and name in other.writes
