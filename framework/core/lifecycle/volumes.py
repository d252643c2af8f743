"""The life of a network or a volume on a node, and the claims of sticky volumes.

    unplaced --plan--> (planned) --launch--> tentative --the container runs--> used
        ^------ the plan or launch fails ---------'

A volume that was used keeps its node until a person says otherwise, since anywhere else it would
be empty.
"""

import hashlib
import itertools

from stower.common.docker.names import engine_name
from stower.common.model.protocol import NETWORK, VOLUME, HoldingChanged, NodeChanged, runtime_for
from stower.common.model.values import replace
from stower.framework.core.model.events import Code, Refusal
from stower.framework.core.model.shared import SharedRecord, Slot, VolumeState
from stower.framework.core.model.status import Status
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.ledger import NO_MASTER
from stower.framework.core.state.sticky import Picks

MOST_LEFT = 10  # A volume remembers so many of the nodes that it was released from.


def bind_shared(state: ClusterState, container: Container, tentative: bool = False) -> None:
    """Give the container's node to all that it uses. A volume gets it at the launch already."""
    binding = container.status.binding
    for record in state.catalog.used_by(container):
        bound = record
        if not record.node and (record.kind == VOLUME or not tentative):
            bound = replace(
                record, node=binding.node, instance=binding.instance, tentative=tentative
            )
        if record.kind == VOLUME and bound.node == binding.node:
            bound = replace(bound, runtime=runtime_for(container.spec.image))
            if not tentative:
                # An earlier instance of the node may have gone before it reported the volume.
                info = state.ledger.node(binding.node).info
                made = bound.made or (info is not None and info.instance != binding.instance)
                bound = replace(
                    bound, instance=binding.instance, tentative=False, used=True, made=made
                )
        if bound != record:
            state.put_record(bound)


def refund_failed_launches(state: ClusterState) -> None:
    """Take the node from a volume whose every launch has failed, unless it was made anyway."""
    for key in state.changes.shared.read(refund_failed_launches):
        record = state.catalog.shared.get(key)
        if record is None or not record.tentative or _has_user_on_its_node(state, record):
            continue
        if record.made:
            state.put_record(replace(record, tentative=False))
        else:
            _unplace(state, record)


def inventory_changed(state: ClusterState, change: HoldingChanged) -> None:
    key = (change.kind, change.id)
    state.set_inventory_item(state.ledger.ensure(change.node), key, change.holding)
    record = state.catalog.shared.get(key)
    if record is None or record.node != change.node:
        return
    if record.kind == NETWORK:
        if change.holding is None:  # It was removed directly, or as the second half of our removal.
            state.remove_record(key)
    elif change.holding is not None:
        if not record.made:
            state.put_record(replace(record, made=True))
    elif state.catalog.volume_state(record) is VolumeState.LOST:  # Somebody has removed it.
        if not (record.claim or state.colocation.users(key)):
            state.remove_record(key)
        elif not record.used:
            state.put_record(replace(record, made=False))


def unbind_from_changed_node(state: ClusterState, event: NodeChanged) -> None:
    """A network is no longer bound to a node that has lost its data, or is gone.

    A volume that was used there counts as made, reported or not, so that its loss is noticed.
    """
    info = event.node
    for record in state.catalog.bound_to(info.name):
        has_gone = (record.instance == info.instance) == event.forgotten
        if has_gone and record.kind == NETWORK:
            state.put_record(replace(record, node="", instance=""))
        elif has_gone and record.used and not record.made:
            state.put_record(replace(record, made=True))
    if not event.unreachable:
        for name in list(state.catalog.abandoned.get(info.name, ())):
            state.set_abandoned(info.name, name, False)


def unplace_from_gone_node(state: ClusterState, node: str) -> None:
    """The volumes that never came to be on the node have nothing to lose.

    A master tells again of each instance that was ever gone, and a later one may have a launch.
    """
    for record in state.catalog.bound_to(node):
        if record.kind == VOLUME and not (record.made or _has_user_on_its_node(state, record)):
            _unplace(state, record)


def abandon_volume(state: ClusterState, name: str) -> None:
    """Overlook a volume on the nodes that are away, until they are back."""
    for node in state.catalog.holders.get((VOLUME, name), ()):
        if not node.ready:
            state.set_abandoned(node.name, name, True)


def release_volume(state: ClusterState, name: str) -> None:
    """End a volume's claim, or else give the volume up for an empty one. No file is deleted."""
    if (record := state.catalog.shared.get((VOLUME, name))) is None:
        raise Refusal(Code.NOT_FOUND, f"No such volume: {name[:300]}")
    if not state.ledger.complete:
        raise Refusal(Code.FAILED, NO_MASTER)
    found = state.catalog.volume_state(record)
    if not record.claim and found not in (VolumeState.LOST, VolumeState.UNREACHABLE):
        message = f"volume {name} is {found.value} and has no claim: there is nothing to release"
        raise Refusal(Code.CONFLICT, message)
    for user in state.colocation.users(record.key):
        if user.status.node and not user.status.hidden:
            message = f"{user.name} has volume {name} on {record.node}: remove it first"
            if found is VolumeState.UNREACHABLE:
                message += f", or run `stower forget {record.node}`"
            raise Refusal(Code.CONFLICT, message)
    if record.claim:
        state.put_record(replace(record, claim=None, holder="", tentative=False))
    else:
        abandon_volume(state, name)
        _unplace(state, replace(record, left_on=(*record.left_on, record.node)[-MOST_LEFT:]))


def _has_user_on_its_node(state: ClusterState, record: SharedRecord) -> bool:
    return any(each.status.node == record.node for each in state.colocation.users(record.key))


def _unplace(state: ClusterState, record: SharedRecord) -> None:
    if record.claim and record.tentative:  # The volume was made up for a launch.
        state.remove_record(record.key)
        return
    state.put_record(
        replace(record, node="", instance="", runtime="", tentative=False, made=False, used=False)
    )


# Sticky volumes.


def with_slot(state: ClusterState, container: Container, status: Status) -> Status:
    """Return the status of a container that joins the queue, with a slot and its volumes."""
    if not container.spec.sticky:
        return status
    slot = state.sticky.slot_for(container)
    return replace(status, slot=slot, claimed=state.sticky.claimed(container, slot))


def note_holder(state: ClusterState, container: Container) -> None:
    for _, name in container.status.claimed:
        record = state.catalog.shared[VOLUME, name]
        if record.holder != container.name:
            state.put_record(replace(record, holder=container.name))


def claim_volumes(state: ClusterState, container: Container, picks: Picks, now: float) -> None:
    """Claim the spare volumes that were kept for a launch, and name new ones for the rest."""
    status = container.status
    assert status.slot is not None
    for template in container.unclaimed:
        key = picks[template.name]
        volume = state.catalog.shared.get(key) if key else None
        if volume is None or volume.node != status.node:
            name = _free_name(state, template, status.slot, container.spec.confined)
            volume = replace(
                template,
                name=name,
                id=hashlib.sha256(f"{status.task}/{name}".encode()).hexdigest(),
                created_at=now,
                node=status.node,
                tentative=True,
            )
        state.put_record(replace(volume, claim=status.slot, holder=container.name))
    state.set_status(
        container, replace(status, claimed=state.sticky.claimed(container, status.slot))
    )


def follow_slots(state: ClusterState) -> None:
    """Tell the containers in a slot of the volumes that the slot has gained or lost."""
    for slot in state.changes.slots.read(follow_slots):
        for member in list(state.sticky.members.get(slot, ())):
            if not member.status.node:
                claimed = state.sticky.claimed(member, slot)
                state.set_status(member, replace(member.status, claimed=claimed))


def _free_name(state: ClusterState, template: SharedRecord, slot: Slot, confined: bool) -> str:
    stem = f"{template.name[:100]}.{slot.group[:100]}.{slot.number}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    if confined:
        names = (engine_name(template.owner, name) for name in names)
    return next(name for name in names if not state.catalog.exists((VOLUME, name)))
