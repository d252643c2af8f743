"""One pass over the queue, which visits only the classes that the latest changes can help."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator

from stower.common.model.resources import WHOLE, Resources
from stower.framework.core.placement.holds import most_beside_holds
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.placement.parking import BEFORE_ALL, NodeScope, Parking
from stower.framework.core.placement.quotas import QuotaGate
from stower.framework.core.placement.size_index import Size, SizeIndex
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
        self, view: Overlay, parking: Parking, opened: list[NodeState], quota_freed: Collection[str]
    ) -> None:
        self.view = view
        self.quotas = QuotaGate(view)
        self._parking = parking
        self._opened = {node.name: node for node in opened if node.ready}
        self.among = list(self._opened.values()) if len(self._opened) <= MOST_SORTED else None
        self._quota_freed = quota_freed
        # These parked classes may use a node that has opened. The outer key is a user.
        self._by_scope: defaultdict[str, dict[NodeScope, SizeIndex]] = defaultdict(dict)
        if self._opened and parking.by_scope:
            for name in ("", *self._opened):
                for scope, index in parking.by_scope.get(name, {}).items():
                    self._by_scope[scope.user][scope] = index
        # Room only shrinks in a round, so these measures are upper bounds even when they are old.
        self._free: Collection[Size] | None = None
        self._rooms: dict[NodeScope, Collection[Size]] = {}
        self._measured_at = view.state.changes.length

    def __iter__(self) -> Iterator[EquivalenceClass]:
        """The heap has a bound for each user's next class, which is sought only at the top."""
        users = {*self._parking.active.by_user, *self._by_scope, *self._quota_freed}
        heap = [(self._bound(user, len(users) > 1), user, BEFORE_ALL) for user in users]
        heapq.heapify(heap)
        while heap:
            _, user, after = heapq.heappop(heap)
            while (eq_class := self._next_of(user, after)) is not None:
                if heap and (place := standing(self.view, eq_class)) > heap[0][0]:
                    heapq.heappush(heap, (place, user, after))
                    break
                after = eq_class.rank
                yield eq_class
                # With many nodes, the room is measured again only after a class has missed.
                if self.among is not None or (eq_class and self._parking.parked_for(eq_class)):
                    self._measure_again()

    def _bound(self, user: str, has_rivals: bool) -> Standing:
        """Return a standing that none of the user's classes in this round is ahead of."""
        if not has_rivals:
            return (0, 0.0, BEFORE_ALL)
        ranks = [index.first_rank for index in self._by_scope.get(user, {}).values()]
        if active := self._parking.active.first(user):
            ranks.append(active.rank)
        if index := self._parking.over_quota.get(user):
            ranks.append(index.first_rank)
        rank = min(ranks, default=BEFORE_ALL)
        return (rank[0], self.view.caches.shares.share(user), rank)

    def _measure_again(self) -> None:
        if self._measured_at != (length := self.view.state.changes.length):
            self._free = None
            self._rooms = {}
            self._measured_at = length

    def _next_of(self, user: str, after: Rank) -> EquivalenceClass | None:
        best = self._parking.active.first(user)
        if user in self._quota_freed and (index := self._parking.over_quota.get(user)):
            best = _earlier(best, index.first_fitting(after, [self.quotas.ceiling(user)]))
        for scope, index in self._by_scope.get(user, {}).items():
            if self._free is None:
                self._free = _bounded({_size(n, n.resources.free) for n in self._opened.values()})
            if not index or (best and best.rank < index.first_rank):
                continue
            if not index.may_fit(self._free):
                continue
            if scope not in self._rooms:
                self._rooms[scope] = self._rooms_for(scope, priority=-index.first_rank[0])
            best = _earlier(best, index.first_fitting(after, self._rooms[scope]))
        return best

    def _rooms_for(self, scope: NodeScope, priority: int) -> Collection[Size]:
        """Return the most that a class of this scope could get of each node that has opened."""
        rooms = set()
        for node in [self._opened[scope.node]] if scope.node else self._opened.values():
            if not (scope.constraints and node.broken_constraint(scope.constraints)):
                most = most_beside_holds(
                    self.view, node, scope.user, priority, scope.has_time_limit
                )
                rooms.add(_size(node, most))
        return _bounded(rooms)


def standing(view: Overlay, eq_class: EquivalenceClass) -> Standing:
    """The class with the lowest standing goes first."""
    return (-eq_class.priority, view.caches.shares.share(eq_class.user), eq_class.rank)


def hold_candidates(view: Overlay, parking: Parking) -> Iterator[EquivalenceClass]:
    """Yield the parked classes that may try for a hold, in the order of the queue."""
    candidates = parking.hold_candidates
    heads = filter(None, map(candidates.first, candidates.by_user))
    heap = [(standing(view, each), each) for each in heads]
    heapq.heapify(heap)
    while heap:
        (*_, rank), eq_class = heapq.heappop(heap)
        yield eq_class
        if (head := candidates.first(eq_class.user, rank)) is not None:
            heapq.heappush(heap, (standing(view, head), head))


def _earlier(
    one: EquivalenceClass | None, other: EquivalenceClass | None
) -> EquivalenceClass | None:
    return other if one is None or (other is not None and other.rank < one.rank) else one


def _size(node: NodeState, room: Resources) -> Size:
    """Of the GPUs, only the whole ones count, or else the largest free part of one."""
    gaps = node.resources.gaps
    usable = WHOLE * gaps.count(WHOLE) or max((0, *gaps))
    return (room.milli_cpus, room.memory, min(room.milli_gpus, usable))


def _bounded(rooms: set[Size]) -> Collection[Size]:
    """Many rooms are replaced by one that is as large as the largest in each resource."""
    if len(rooms) <= MOST_SORTED:
        return rooms
    cpus, memory, gpus = map(max, zip(*rooms, strict=True))
    return [(cpus, memory, gpus)]
