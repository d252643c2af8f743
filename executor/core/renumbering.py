"""Keeps stored claims on their cards when a node starts with other GPUs than it had."""

from collections.abc import Sequence

from stower.common.docker.gpu_requests import is_uuid
from stower.common.model.resources import Claim
from stower.common.model.values import replace
from stower.executor.core.state import State


def renumber_gpus(state: State, before: Sequence[str], now: Sequence[str]) -> None:
    """A claim names its GPUs by position, so excluding one card shifts all that follow it."""
    positions = {old: now.index(card) for old, card in enumerate(before) if card in now}
    for at, (was, card) in enumerate(zip(before, now, strict=False)):
        # If the driver gave no UUID at one of the two starts, match the card by its position.
        if was not in now and card not in before and is_uuid(was) != is_uuid(card):
            positions[at] = at

    def renumbered(claim: Claim) -> Claim:
        devices = tuple(positions[each] for each in claim.devices if each in positions)
        resources = replace(claim.resources, milli_gpus=claim.per_device * len(devices))
        return replace(claim, resources=resources, devices=devices)

    for record in list(state.containers.values()):
        if record.claim.devices:
            state.put_record(replace(record, claim=renumbered(record.claim)))
    for update in list(state.updates.values()):
        if update.claim.devices:
            state.publish(replace(update, claim=renumbered(update.claim)))
