"""A node as it would be once some of its containers have gone and some waiting ones have come."""

import copy
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stower.common.model.resources import Claim, Resources, gpus_fit, tightest_devices
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account
from stower.framework.core.model.spec import CONTAINER, Restart
from stower.framework.core.placement.need import Need, names
from stower.framework.core.registry import Registry


class Occupant(NamedTuple):
    claim: Claim
    container: Container | None  # None if it is not ours.
    ends: float  # At the latest. Infinite if nobody knows.
    size: float  # Its dominant share of the node.


class Prospect:
    def __init__(self, account: Account, registry: Registry, now: float) -> None:
        book = account.book
        self.account = account
        self.guests: list[Container] = []
        self.due = now  # By when all who are to go will have gone.
        # Signed, since others may have overfilled the node.
        pairs = zip(book.capacity.amounts(), book.used.amounts(), strict=True)
        self._free = [have - used for have, used in pairs]
        self._gaps = list(book.gaps)
        self.occupants: list[Occupant] = []
        for key, claim in book.claims.items():
            container = key if isinstance(key, Container) else registry.by_task.get(str(key))
            size = claim.resources.dominant_share(book.capacity)
            self.occupants.append(Occupant(claim, container, _ends(container, now), size))
        self.part_with([each for each in self.occupants if _is_leaving(each.container)])

    def fits(self, asked: Resources, without: Iterable[Occupant] = ()) -> bool:
        free, gaps = self._free.copy(), self._gaps.copy()
        for each in without:
            _add(free, gaps, each.claim, 1)
        enough = all(have >= need for have, need in zip(free, asked.amounts(), strict=True) if need)
        return enough and gpus_fit(asked.milli_gpus, gaps)

    def welcomes(self, need: Need) -> bool:
        """Whether it could share the node with the guests that it has."""
        return not any(repels(need, guest) for guest in self.guests)

    def enough_of(self, asked: Resources, ordered: Sequence[Occupant]) -> list[Occupant] | None:
        """The first of these that make room for it together, less any that it can do without."""
        if not self.fits(asked, ordered):
            return None
        count = bisect_left(range(len(ordered)), True, key=lambda n: self.fits(asked, ordered[:n]))
        chosen = list(ordered[:count])
        trial = copy.copy(self)
        trial._free, trial._gaps = self._free.copy(), self._gaps.copy()
        for each in chosen:
            _add(trial._free, trial._gaps, each.claim, 1)
        needed = []
        for each in reversed(chosen):
            _add(trial._free, trial._gaps, each.claim, -1)
            if not trial.fits(asked):
                _add(trial._free, trial._gaps, each.claim, 1)
                needed.append(each)
        return needed

    def to_outwait(self, need: Need) -> list[Occupant] | None:
        """Whose ends to wait for: known ones first, then the small, which leave least over."""
        ending = (each for each in self.occupants if not _stays(each) and not is_needed(each, need))
        return self.enough_of(
            need.resources, sorted(ending, key=lambda each: (each.ends, each.size))
        )

    def part_with(self, occupants: Iterable[Occupant]) -> None:
        gone = set()
        for each in occupants:
            gone.add(id(each))
            _add(self._free, self._gaps, each.claim, 1)
            self.due = max(self.due, each.ends)
        self.occupants = [each for each in self.occupants if id(each) not in gone]

    def seat(self, guest: Container, asked: Resources) -> None:
        self.guests.append(guest)
        _add(
            self._free,
            self._gaps,
            Claim(asked, (), tightest_devices(asked.milli_gpus, self._gaps)),
            -1,
        )


def _add(free: list[int], gaps: list[int], claim: Claim, sign: int) -> None:
    for dimension, amount in enumerate(claim.resources.amounts()):
        free[dimension] += sign * amount
    for device in claim.devices:
        if device < len(gaps):
            gaps[device] += sign * claim.per_device


def is_needed(occupant: Occupant, need: Need) -> bool:
    """Whether it is what a waiting container wants to be beside."""
    other = occupant.container
    return other is not None and (
        (CONTAINER, other.id) in need.uses
        or any(
            not rule.negated and not rule.soft and names(rule, other) for rule in need.affinities
        )
    )


def repels(need: Need, other: Container) -> bool:
    """Whether the other's coming would rule the node out."""
    return any(
        rule.negated and not rule.soft and names(rule, other) for rule in need.affinities
    ) or any(ours.conflicts_with(theirs) for ours in need.ports for theirs in other.spec.ports)


def _is_leaving(container: Container | None) -> bool:
    return container is not None and container.status.moving


def _ends(container: Container | None, now: float) -> float:
    if container is None:
        return math.inf
    spec, status = container.spec, container.status
    if status.moving:
        return now + spec.longest_stop
    return status.deadline + spec.longest_stop if status.deadline else now + spec.longest


def _stays(occupant: Occupant) -> bool:
    """It is a service, and there is no use in waiting for it."""
    container = occupant.container
    if container is None or occupant.ends < math.inf or container.status.stopped:
        return False
    return container.spec.restart in (Restart.ALWAYS, Restart.UNLESS_STOPPED)
