"""One pass over the queue, which visits only the classes that the latest changes can help."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import attrgetter

from stower.common.model.resources import WHOLE
from stower.framework.core.placement.holds import most_beside_holds
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.placement.parking import BEFORE_ALL, Lot, Parking
from stower.framework.core.placement.quotas import QuotaGate
from stower.framework.core.placement.size_index import Size
from stower.framework.core.state.equivalence_class import EquivalenceClass, Rank
from stower.framework.core.state.node import NodeState

# If more nodes than this have opened, the kept rankings are quicker than sorting those nodes.
MOST_SORTED = 64

Standing = tuple[int, float, Rank]


class Round:
    """Yields classes in the order of the queue: by priority, then by share, then by turn.

    The caller must park or activate each class before it asks for the next. A class that it
    activates comes again, in its new place.
    """

    def __init__(
        self, view: Overlay, parking: Parking, opened: list[NodeState], eased: Collection[str]
    ) -> None:
        self.view = view
        self._parking = parking
        self._opened = {node.name: node for node in opened if node.ready}
        self._eased = eased
        self.quotas = QuotaGate(view)
        self.among = list(self._opened.values()) if len(self._opened) <= MOST_SORTED else None
        self._lots: defaultdict[str, list[Lot]] = defaultdict(list)  # The key is a user.
        self._rooms: dict[Lot, Collection[Size]] = {}
        self._rooms_as_of = view.state.changes.length
        if self._opened and parking.lots:
            for name in ("", *self._opened):
                for lot in parking.lots.get(name, ()):
                    self._lots[lot.user].append(lot)

    def __iter__(self) -> Iterator[EquivalenceClass]:
        users = {*self._parking.active.by_user, *self._lots, *self._eased}
        heads = list(filter(None, (self._next_of(user, BEFORE_ALL) for user in users)))
        heap = [(self._standing(each, len(heads) > 1), each) for each in heads]
        heapq.heapify(heap)
        while heap:
            _, eq_class = heapq.heappop(heap)
            rank = eq_class.rank
            yield eq_class
            # Room only shrinks in a round. With many nodes, it is measured again only after a miss.
            has_missed = bool(eq_class) and self._parking.blocker(eq_class) is not None
            if self.among is not None or has_missed:
                self._measure_again()
            if (head := self._next_of(eq_class.user, rank)) is not None:
                heapq.heappush(heap, (self._standing(head, bool(heap)), head))

    def _standing(self, eq_class: EquivalenceClass, has_rivals: bool) -> Standing:
        return standing(self.view, eq_class) if has_rivals else (0, 0.0, BEFORE_ALL)

    def _measure_again(self) -> None:
        if self._rooms_as_of != (length := self.view.state.changes.length):
            self._rooms = {}
            self._rooms_as_of = length

    def _next_of(self, user: str, after: Rank) -> EquivalenceClass | None:
        parking = self._parking
        found = [parking.active.first(user)]
        if user not in self._lots and user not in self._eased:
            return found[0]
        for lot in self._lots.get(user, ()):
            if index := parking.lots.get(lot.node, {}).get(lot):
                if lot not in self._rooms:
                    self._rooms[lot] = self._rooms_for(lot, index.highest_priority)
                if rooms := self._rooms[lot]:
                    found.append(index.first_fitting(after, rooms))
        if user in self._eased and (index := parking.over_quota.get(user)):
            found.append(index.first_fitting(after, [self.quotas.ceiling(user)]))
        return min(filter(None, found), key=attrgetter("rank"), default=None)

    def _rooms_for(self, lot: Lot, priority: int) -> Collection[Size]:
        """Return the most that a class of the lot could get of each node that has opened."""
        rooms = set()
        for node in [self._opened[lot.node]] if lot.node else self._opened.values():
            if not (lot.constraints and node.broken_constraint(lot.constraints)):
                most = most_beside_holds(self.view, node, lot.user, priority, lot.has_time_limit)
                rooms.add((most.milli_cpus, most.memory, min(most.milli_gpus, _usable_gpus(node))))
        if len(rooms) <= MOST_SORTED:
            return rooms
        cpus, memory, gpus = map(max, zip(*rooms, strict=True))
        return [(cpus, memory, gpus)]


def standing(view: Overlay, eq_class: EquivalenceClass) -> Standing:
    """The class with the lowest standing goes first."""
    return (-eq_class.priority, view.caches.shares.share(eq_class.user), eq_class.rank)


def hold_candidates(view: Overlay, parking: Parking) -> Iterator[EquivalenceClass]:
    """Yield the parked classes that may try for a hold, in the order of the queue."""
    candidates = parking.hold_candidates
    heads = filter(None, map(candidates.first, candidates.by_user))
    heap = sorted((standing(view, each), each) for each in heads)
    while heap:
        (*_, rank), eq_class = heapq.heappop(heap)
        yield eq_class
        if (head := candidates.first(eq_class.user, rank)) is not None:
            heapq.heappush(heap, (standing(view, head), head))


def _usable_gpus(node: NodeState) -> int:
    """Return the whole GPUs that are free, or else the largest free part of one."""
    gaps = node.resources.gaps
    return WHOLE * gaps.count(WHOLE) or max((0, *gaps))
