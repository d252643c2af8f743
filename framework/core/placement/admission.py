"""Refuses what could never run, and what clashes with what exists. These checks change nothing."""

from collections import Counter
from collections.abc import Iterable

from stower.common.docker.names import given_name
from stower.common.errors import with_notes
from stower.common.model.protocol import NETWORK, FreezerState
from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import replace
from stower.common.text.units import some
from stower.framework.core.model.container import (
    ID_LENGTH,
    SHORT_ID_LENGTH,
    Definition,
    key_of,
    member_index,
)
from stower.framework.core.model.events import Code, CreateContainer, Refusal
from stower.framework.core.model.option_values import Gang, GangFailure
from stower.framework.core.model.policy import show_quota
from stower.framework.core.model.shared import Key, SharedRecord, Terms
from stower.framework.core.model.spec import Spec
from stower.framework.core.model.status import Phase, Status
from stower.framework.core.placement.colocation import (
    Member,
    companions,
    conflict,
    fit_together,
    show_key,
    stack_of,
    tied_members,
    with_location,
)
from stower.framework.core.placement.never import why_never, why_never_together
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.placement.projection import latest_end
from stower.framework.core.placement.reservations import check_clear_of_reservations
from stower.framework.core.placement.resolve import requirements_of, resolve
from stower.framework.core.placement.volumes import check_gang_mounts, check_mounts, movable_volumes
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.equivalence_class import class_key
from stower.framework.core.state.requirements import Requirements
from stower.framework.core.state.start_order import prerequisites


def draft_of(state: ClusterState, command: CreateContainer, now: float) -> Container:
    """Return the container that a command would create."""
    spec, key = command.spec, key_of(command.name, command.id)
    check_name(state, spec.array, spec)
    check_name(state, command.name, spec)
    # Tasks and names on nodes are made from the start of an id, so that start must be unique.
    short_id = command.id[:SHORT_ID_LENGTH]
    similar = (each.id[:SHORT_ID_LENGTH] for each in state.containers.with_id_prefix(short_id))
    if short_id in similar or key in state.containers.by_key:
        raise Refusal(Code.CONFLICT, f"another id begins with {short_id}")
    for volume in command.volumes:
        if spec.confined:
            _check_owner(state, volume.key, spec.user)
        if volume.key in state.catalog.shared:
            _check_terms(state, volume)
    if not spec.resources:
        raise Refusal(Code.INVALID, "a container must reserve some room")
    if spec.max_parallel or spec.max_failures:
        check_array_limits(spec)
    return Container(Definition(command.id, command.name, key, now, spec), Status())


def check_array_limits(spec: Spec) -> None:
    label = "label stower.max-parallel" if spec.max_parallel else "label stower.max-failures"
    if not spec.array:
        raise Refusal(Code.INVALID, f"{label}: it goes with an array; see `stower run --count`")
    if spec.gang and not spec.gang_indexes:
        raise Refusal(Code.INVALID, f"{label}: the array is only a part of its gang")
    if spec.gang and 0 < spec.max_parallel < spec.gang.size:
        raise Refusal(Code.INVALID, f"{label}: a gang of {spec.gang.size} could never start")


def check_name(state: ClusterState, name: str, spec: Spec) -> None:
    if (spec.user, name) in state.containers.arrays:
        raise Refusal(Code.CONFLICT, f'Conflict. The name "{name}" is that of an array.')
    if (holder := state.containers.named(spec.user, name)) is None:
        return
    if holder.removal_due and holder.status.readers:
        raise Refusal(
            Code.CONFLICT,
            f'Conflict. The container name "/{name}" is still in use: that container has '
            "ended, and is removed once a `logs -f` or an attached client has read its output.",
        )
    raise Refusal(
        Code.CONFLICT,
        f'Conflict. The container name "/{name}" is already in use by container '
        f'"{holder.id}". You have to remove (or rename) that container to be able to '
        "reuse that name.",
    )


def check_member_names(state: ClusterState, spec: Spec) -> None:
    """Check the names of all of an array's members at once, by those that its user has."""
    for name in state.containers.names_of(spec.user):
        index = member_index(name, spec.array)
        if index is not None and index < spec.count:
            check_name(state, name, spec)


def check_new(
    view: Overlay, alike: list[Container], mounted: Iterable[SharedRecord], starting: bool = False
) -> list[SharedRecord]:
    """Return the volumes to store with new containers: new ones, and empty ones that must move.

    Those volumes are left assumed in the overlay.
    """
    volumes = [each for each in mounted if each.key not in view.state.catalog.shared]
    view.assume_records(volumes)
    try:
        check_runnable(view, alike, starting)
    except Refusal:
        if not (movable := movable_volumes(view.state, alike[0])):
            raise
        view.assume_records(movable)
        check_runnable(view, alike, starting)
        volumes += movable
    return volumes


def check_runnable(view: Overlay, alike: list[Container], starting: bool = False) -> None:
    first, spec = alike[0], alike[0].spec
    if first.status.broken_link:
        raise Refusal(Code.CONFLICT, f"{first.status.broken_link}; create {first.name} again")
    need = Requirements.of(first)
    if reason := conflict(view, need) or why_never(resolve(view, need, first), view.state.ledger):
        is_about_size = str(spec.resources) in reason
        raise Refusal(Code.INVALID, with_notes(reason, spec.size_notes if is_about_size else ()))
    check_mounts(view, first)
    together = [first]
    if spec.gang is not None:
        _check_gang_agrees(view.state, first, spec.gang)
        _check_gang_links(view.state, first, spec.gang)
    if starting:
        for each in alike:
            check_slot(view.state, each)
        if spec.gang is not None and (gang := _completed_gang(view.state, alike, spec.gang)):
            _check_gang_fits(view, together := gang)
        if first.project and first.uses:
            _check_stack_fits(view, first)
    asked = sum((each.spec.least for each in together), NOTHING)
    if view.caches.shares.exceeds_quota(spec.user, asked):
        quota = show_quota(view.state.policy.quota(spec.user))
        message = f"{asked} can never fit the quota of {spec.user}, which is {quota}"
        raise Refusal(Code.INVALID, with_notes(message, spec.size_notes))


def check_slot(state: ClusterState, container: Container) -> None:
    """Refuse to start a second container in the slot of a sticky volume."""
    slot = state.sticky.fixed_slot(container) if container.spec.sticky else None
    if slot and (other := state.sticky.filler(slot, but=container)):
        message = f"{other.name} has the sticky volumes of {slot.group}/{slot.number}"
        raise Refusal(Code.CONFLICT, f"{message}; stop it first")


def _check_gang_agrees(state: ClusterState, container: Container, gang: Gang) -> None:
    """Members that differ would wait for each other for ever, or fail to end as a whole."""
    if container.spec.gang_indexes:
        return
    for other in reversed(state.groups.gang_of(container.spec)):
        theirs = other.spec
        if not other.status.is_waiting or theirs.gang is None or theirs.gang_indexes:
            continue
        if (theirs.gang.size, theirs.priority) != (gang.size, container.spec.priority):
            raise Refusal(
                Code.CONFLICT,
                f"{other.name} waits with stower.gang={gang.name}:{theirs.gang.size} and "
                f"priority {theirs.priority}; the members of a gang must agree on both",
            )
        ours = _terms_of_gang(container.spec)
        for label, value in _terms_of_gang(theirs).items():
            if ours[label] != value:
                message = f"{other.name} waits in the gang {gang.name} with another {label}"
                raise Refusal(Code.CONFLICT, f"{message}; the members of a gang must agree on it")
        return


def _terms_of_gang(spec: Spec) -> dict[str, object]:
    return {
        "stower.after": {(each.jobs, each.condition) for each in spec.dependencies},
        "stower.retries": spec.retries,
        "stower.preemptible": spec.preemptible,
        "stower.reschedule": spec.reschedule_after is not None,
        "stower.gang-failure": spec.gang_failure is GangFailure.CONTINUE,
    }


def _check_gang_links(state: ClusterState, container: Container, gang: Gang) -> None:
    mates = state.groups.gang_of(container.spec)
    for target_id in container.linked_ids:
        target = state.containers.by_id.get(target_id)
        if target and any(each in mates for each in prerequisites(state, target)):
            raise Refusal(
                Code.INVALID,
                f"the gang can never start: {container.name} needs {target.name} to run first, "
                f"and {target.name} cannot run before the gang {gang.name} does",
            )


def _completed_gang(state: ClusterState, alike: list[Container], gang: Gang) -> list[Container]:
    """Return the last gang that starting these containers would complete, if there is one."""
    blocked = state.groups.blocked_gangs.get(class_key(alike[0]), {})
    if len(blocked) + len(alike) < gang.size:
        return []
    waiting = [*blocked, *alike]
    end = len(waiting) - len(waiting) % gang.size
    return waiting[end - gang.size : end]


def _check_gang_fits(view: Overlay, gang: list[Container]) -> None:
    most_gpus, _ = view.caches.shares.gpu_limits(gang[0].spec)
    members = [(each, replace(Requirements.of(each), most_gpus=most_gpus)) for each in gang]
    if reason := why_never_together([need for _, need in members], view.state.ledger):
        raise Refusal(Code.INVALID, reason)
    check_gang_mounts(view, gang)
    for tied in {id(each): each for each in tied_members(view, members).values()}.values():
        if reason := _why_never_on_one_node(view, tied, "members"):
            raise Refusal(Code.INVALID, f"the gang can never fit: {reason}")


def _check_stack_fits(view: Overlay, container: Container) -> None:
    """Refuse a service that could not run beside those of its project that have been started."""
    started = (each for each in companions(view, Requirements.of(container)) if each.wanted)
    stack = [(each, Requirements.of(each)) for each in stack_of(container, started)]
    if len(stack) > 1 and (reason := _why_never_on_one_node(view, stack, "services")):
        raise Refusal(Code.INVALID, f"the project can never fit: {reason}")


def _why_never_on_one_node(view: Overlay, members: list[Member], what: str) -> str:
    ledger = view.state.ledger
    if not ledger.complete or not (ledger.capacity or ledger.for_sale):
        return ""
    located = [(each, with_location(view, need)) for each, need in members]
    if any(fit_together(located, node) for node in ledger.possible()):
        return ""
    ((key, _),) = Counter(key for _, need in members for key in need.uses).most_common(1)
    total = sum((need.resources for _, need in members), NOTHING)
    node = next((need.node for _, need in located if need.node), "")
    lack = f"{node}, where it is, cannot hold them" if node else "no node can hold them"
    names = some([each.name for each, _ in members])
    return (
        f"the {show_key(view, key)} ties {len(members)} {what} ({names}) to one node. "
        f"They need {total} together, and {lack}"
    )


def check_growth(view: Overlay, container: Container, wanted: Resources) -> None:
    """Refuse to raise a container's limits beyond what its node and its user's quota allow."""
    status, user, shares = container.status, container.spec.user, view.caches.shares
    if container.spec.flavors and not status.has_files:
        message = f"container {container.name} gets the size of a flavor when it is placed"
        raise Refusal(Code.CONFLICT, message)
    if status.freezer_state is not FreezerState.THAWED:
        raise Refusal(Code.CONFLICT, f"container {container.name} is suspended; resume it first")
    need = replace(requirements_of(view, container), resources=wanted)
    if reason := why_never(need, view.state.ledger):
        raise Refusal(Code.INVALID, reason)
    growth = wanted.beyond(status.claim.resources)
    if shares.exceeds_quota(user, wanted) or (status.task and shares.over_quota(user, growth)):
        raise Refusal(Code.CONFLICT, f"that would exceed the quota of {user}")
    if not status.task:
        return
    if status.phase is not Phase.RUNNING:
        raise Refusal(Code.CONFLICT, f"container {container.name} is starting; try again")
    node = view.node(status.node)
    if not node.ready:
        raise Refusal(Code.FAILED, f"node {node.name} is unreachable")
    if not node.resources.free.covers(growth):
        message = f"it needs {growth} more, and {node.name} has {node.resources.free} free"
        raise Refusal(Code.CONFLICT, message)
    if growth:
        size, end = (
            status.claim.resources + growth,
            latest_end(container, view.state.policy, view.now),
        )
        check_clear_of_reservations(view.state, container, size, view.now, end, "it cannot grow")


# Networks and volumes.


def check_new_record(state: ClusterState, record: SharedRecord, confined: bool) -> None:
    """A record that names its node takes in the network or volume that is there already."""
    catalog = state.catalog
    if confined:
        _check_owner(state, record.key, record.owner)
    if not catalog.exists(record.key) or (record.node and record.key not in catalog.shared):
        return
    if record.kind == NETWORK:
        raise Refusal(Code.CONFLICT, f"network with name {record.name} already exists")
    _check_terms(state, record)
    raise Refusal(Code.UNCHANGED)


def check_unused(state: ClusterState, key: Key, abandon: bool = False) -> None:
    """As in Docker, a stopped container holds on to its volumes and not to its networks."""
    kind, name = key
    users = [each for each in state.colocation.users(key) if not (abandon and each.status.hidden)]
    if kind == NETWORK and any(each.active for each in users):
        message = f"error while removing network: network {name} has active endpoints"
        raise Refusal(Code.CONFLICT, message)
    if kind != NETWORK and users:
        ids = ", ".join(each.id[:ID_LENGTH] for each in users[:10])
        names = some([each.name for each in users], 10)
        raise Refusal(Code.CONFLICT, f"remove {name}: volume is in use - [{ids}] ({names})")


def missing_network(state: ClusterState, spec: Spec) -> str | None:
    """A user's network that was removed is missing even if another user has taken its name."""
    for key in (key for key in spec.uses if key[0] == NETWORK):
        record = state.catalog.shared.get(key)
        name = given_name(spec.user, key[1])
        is_own = record.owner == spec.user if record else name != key[1]
        if spec.confined and not is_own:
            return name
        if state.ledger.complete and not state.catalog.exists(key):
            return name
    return None


def _check_owner(state: ClusterState, key: Key, user: str) -> None:
    if (record := state.catalog.shared.get(key)) and record.owner != user:
        raise Refusal(Code.CONFLICT, f"the {key[0]} name {key[1]} is in use by another user")


def _check_terms(state: ClusterState, asked: SharedRecord) -> None:
    existing = state.catalog.shared.get(asked.key)
    if asked.terms not in (Terms(), existing.terms if existing else Terms()):
        raise Refusal(
            Code.CONFLICT,
            f"volume {asked.name} exists with another size, constraint, access mode or "
            "sticky name, and these cannot be changed",
        )
