"""Commands about networks and volumes."""

from stower.framework.core.lifecycle.volumes import abandon_volume
from stower.framework.core.model.events import CreateShared, RemoveShared
from stower.framework.core.placement.admission import check_new_record, check_unused
from stower.framework.core.placement.volumes import place_volume
from stower.framework.core.state.cluster import ClusterState


def create_shared(state: ClusterState, command: CreateShared) -> None:
    check_new_record(state, command.record, command.confined)
    state.put_record(
        place_volume(state.ledger, command.record) if command.place else command.record
    )


def remove_shared(state: ClusterState, command: RemoveShared) -> None:
    key = (command.kind, command.name)
    check_unused(state, key, command.abandon)
    if command.abandon:
        abandon_volume(state, command.name)
    state.remove_record(key)
