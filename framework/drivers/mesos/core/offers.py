"""Passes on Mesos's offers, and sets filters, suppresses and revives.

Reviving clears every filter, so it is done at most every REVIVE_SECONDS. Until it may be done
again, nothing is set that only reviving would undo: filters are short, and offers are not
suppressed.
"""

import math
from collections.abc import Iterable

from stower.common.model.protocol import Demand, Offer, Rescind, Shape
from stower.common.model.resources import Resources
from stower.common.model.values import Value
from stower.common.runtime.step import Context
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.demand import by_node
from stower.framework.drivers.mesos.core import messages, room
from stower.framework.drivers.mesos.core.events import Call

REVIVE_SECONDS = 5.0
SHORT_FILTER_SECONDS, LONG_FILTER_SECONDS = 1.0, 120.0


class Offers:
    def __init__(self, context: Context[Value], cache: ClusterCache, role: str) -> None:
        self._context = context
        self._cache = cache
        self._role = role
        self._revived_at = -math.inf
        self.end_all()

    def end_all(self) -> None:
        # The open offers by id, each with its node.
        self._open: dict[str, tuple[str, messages.Offer]] = {}
        # The offers to decline, by filter length, so that each length takes one call.
        self._declined: dict[float, list[str]] = {}
        # What was free on each node when a long filter was set.
        self._filtered: dict[str, Resources] = {}
        # The demanded shapes, by the one node that they name.
        self._wanted: dict[str, set[Shape]] = {}
        self._new: set[str] = set()
        self._idle = self._suppressed = True

    def receive(self, offer: messages.Offer, node: str | None) -> None:
        if node is None or not self._cache.connected:
            self._declined.setdefault(SHORT_FILTER_SECONDS, []).append(offer.id.value)
        elif offer.id.value not in self._open:
            self._open[offer.id.value] = (node, offer)
            self._filtered.pop(node, None)
            usable = room.usable(offer.resources, self._role)
            self._context.emit(Offer(offer.id.value, node, room.total(usable)))

    def rescind(self, offer: str) -> None:
        if self._open.pop(offer, None):
            self._context.emit(Rescind(offer, "Mesos has taken it back"))

    def take(self, ids: tuple[str, ...]) -> list[messages.Offer] | None:
        """Return the offers for an accept. If one has ended, decline them all and return None."""
        if all(each in self._open for each in ids):
            found = [self._open[each][1] for each in ids]
            if len({each.agent_id.value for each in found}) == 1:
                return found
        self.decline(ids)
        return None

    def accept(self, node: str, ids: tuple[str, ...], tasks: list[messages.Json]) -> None:
        for each in ids:
            del self._open[each]
        launch = {"type": "LAUNCH", "launch": {"task_infos": tasks}}
        self._context.emit(
            Call("ACCEPT", _answer(ids, self._filter(node)) | {"operations": [launch]})
        )

    def decline(self, ids: Iterable[str]) -> None:
        for each in ids:
            if found := self._open.pop(each, None):
                self._declined.setdefault(self._filter(found[0]), []).append(each)

    def demand(self, demand: Demand) -> None:
        before = self._wanted
        self._wanted = by_node(demand)
        self._idle = not demand.shapes
        self._new |= {
            node for node, shapes in self._wanted.items() if shapes - before.get(node, set())
        }

    def settle(self) -> None:
        declined, self._declined = self._declined, {}
        new, self._new = self._new, set()
        for seconds, ids in declined.items():
            self._context.emit(Call("DECLINE", _answer(ids, seconds)))
        if not self._cache.connected:
            return
        if (self._suppressed and not self._idle) or any(map(self._is_hidden, new)):
            self._suppressed = False
            self._filtered = {}
            self._revived_at = self._context.now
            self._context.emit(Call("REVIVE", {"roles": [self._role]}))
            self._context.after(REVIVE_SECONDS, "revive", lambda: None)
        elif self._idle and not self._suppressed and self._may_revive():
            self._suppressed = True
            self._context.emit(Call("SUPPRESS", {"roles": [self._role]}))

    def _may_revive(self) -> bool:
        return self._context.now >= self._revived_at + REVIVE_SECONDS

    def _is_wanted(self, node: str) -> bool:
        free = self._cache.resources[node].free
        return any(free.covers(each.resources) for each in self._wanted.get(node, ()))

    def _is_hidden(self, node: str) -> bool:
        """Whether a filter hides a wanted node. It ends once more is free than was refused."""
        refused = self._filtered.get(node)
        free = self._cache.resources[node].free
        return refused is not None and refused.covers(free) and self._is_wanted(node)

    def _filter(self, node: str) -> float:
        if self._is_wanted(node) or not self._may_revive():
            return SHORT_FILTER_SECONDS
        self._filtered[node] = self._cache.resources[node].free
        return LONG_FILTER_SECONDS


def _answer(ids: Iterable[str], seconds: float) -> messages.Json:
    return {"offer_ids": [{"value": each} for each in ids], "filters": {"refuse_seconds": seconds}}
