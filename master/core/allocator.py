"""Offers free room to frameworks, on demand, by weighted dominant resource fairness."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stower.common.model.protocol import Demand, Offer, Rescind
from stower.common.model.resources import Resources
from stower.master.core.cluster import (
    Cluster,
    FrameworkEntry,
    NodeEntry,
    OfferEntry,
    ResourceRequest,
)
from stower.master.core.room_index import RoomIndex


@dataclass(slots=True)
class _NodeSearch:
    """The nodes on which a request may still fit. Room only shrinks in a round, so a node that was
    passed over is never tried again."""

    request: ResourceRequest
    candidates: Iterator[str]
    node: NodeEntry | None = None


class Allocator:
    def __init__(self, cluster: Cluster, epoch: int, offer_timeout: float) -> None:
        self._cluster = cluster
        self._context = cluster.context
        self._epoch = epoch
        self._offer_timeout = offer_timeout
        self._offers_made = 0
        self._index = RoomIndex()
        # The nodes that may have gained room since the last round.
        self._gained_room: dict[str, None] = {}
        # The requests that have declined each node.
        self._filtered: dict[str, dict[ResourceRequest, None]] = {}
        self._round_due = False

    def set_demand(self, framework: FrameworkEntry, demand: Demand) -> None:
        old, framework.requests = framework.requests, {}
        for shape in demand.shapes:
            key = (shape.resources, shape.nodes)
            if key not in framework.requests:
                framework.requests[key] = old.get(key) or ResourceRequest(*key)
                framework.requests[key].count = 0
            framework.requests[key].count += shape.count
        before, framework.holds = framework.holds, {}
        for hold in demand.holds:
            framework.holds.setdefault(hold.node, []).append(hold)
        for node_name in before:
            if before[node_name] != framework.holds.get(node_name):
                self._mark_gained_room(node_name)
        self._round_due = True

    def room_changed(self, node: NodeEntry, *, freed: bool) -> None:
        """Call this after any change to a node's claims, capacity or readiness."""
        while node.offers and (
            not node.schedulable or not node.resources.free.covers(node.offered)
        ):
            newest = next(reversed(node.offers.values()))
            self.rescind(newest, f"the room on {node.name} is no longer available")
        self._reindex(node)
        if freed:
            for request in list(self._filtered.get(node.name, ())):
                self._lift_filter(request, node.name)
            self._mark_gained_room(node.name)

    def end(self, offer: OfferEntry, refuse_seconds: float = 0.0) -> None:
        """End an offer that was accepted, declined or rescinded. Its room is available again."""
        framework, node = offer.framework, offer.node
        del framework.offers[offer.id], node.offers[offer.id]
        self._context.timers.cancel(offer)
        framework.allocated -= offer.resources
        node.offered -= offer.resources
        for request, count in offer.grants.items():
            request.granted -= count
            if refuse_seconds > 0:
                self._filter(request, node.name, refuse_seconds)
        self._reindex(node)
        self._mark_gained_room(node.name)

    def rescind(self, offer: OfferEntry, reason: str) -> None:
        self.end(offer)
        self._cluster.send(offer.framework, Rescind(offer.id, reason))

    def allocate(self) -> None:
        """Run a round, if anything has changed.

        The framework with the smallest share is granted one of its shapes, again and again, until
        no requested shape fits. So while others wait, no framework gets more than its share.
        """
        if not self._round_due:
            return
        self._round_due = False
        gained_room, self._gained_room = self._gained_room, {}
        # A hold gives way when its owner's share has become the larger, so held nodes are tried
        # again.
        if len(self._cluster.frameworks) > 1:
            for framework in self._cluster.frameworks.values():
                gained_room |= dict.fromkeys(framework.holds)
        searches = {
            name: self._searches(each, gained_room)
            for name, each in self._cluster.frameworks.items()
        }
        ranked = [self._rank(self._cluster.frameworks[name]) for name in searches if searches[name]]
        heapq.heapify(ranked)
        offers: dict[tuple[str, str], OfferEntry] = {}
        while ranked:
            rank = heapq.heappop(ranked)
            framework = self._cluster.frameworks[rank[-1]]
            search = searches[framework.name][0]
            request = search.request
            node = self._next_fitting_node(framework, search)
            if node is not None:
                count = 1
                if not ranked:  # No other framework competes, so grant all that fits at once.
                    room = self._offerable(framework, node, request)
                    count = room.holds(request.resources, request.count - request.granted)
                if (framework.name, node.name) not in offers:
                    offers[framework.name, node.name] = self._new_offer(framework, node)
                self._grant(offers[framework.name, node.name], request, count)
            request.exhausted = node is None
            if request.exhausted or request.granted >= request.count:
                searches[framework.name].popleft()
            if searches[framework.name]:
                heapq.heappush(ranked, rank if node is None else self._rank(framework))
        for offer in offers.values():
            self._send(offer)

    def _offerable(
        self, framework: FrameworkEntry, node: NodeEntry, request: ResourceRequest | None
    ) -> Resources:
        """Return the node's available room, less the holds that apply to this framework."""
        room = node.available
        for holder in self._cluster.frameworks.values():
            for hold in holder.holds.get(node.name, ()):
                if holder is framework:
                    applies = request is not None and not request.nodes
                else:
                    applies = hold.firm or self._rank(holder)[:2] <= self._rank(framework)[:2]
                if applies:
                    room = room.beyond(hold.resources)
        return room

    def _rank(self, framework: FrameworkEntry) -> tuple[bool, float, str]:
        """Rank by share. A framework that let an offer expire goes last until it answers one."""
        share = framework.allocated.dominant_share(self._cluster.capacity) / framework.weight
        return (framework.unresponsive, share, framework.name)

    def _searches(
        self, framework: FrameworkEntry, gained_room: dict[str, None]
    ) -> deque[_NodeSearch]:
        searches: deque[_NodeSearch] = deque()
        for request in framework.requests.values():
            if request.granted >= request.count:
                # This request skips the round's `gained_room`, so its next search must cover all
                # nodes.
                request.exhausted = False
                continue
            candidates: Iterable[str]
            if not request.exhausted:
                candidates = request.nodes or self._index.fitting(request.resources)
            elif not request.nodes:
                candidates = gained_room
            else:
                candidates = [name for name in request.nodes if name in gained_room]
            if candidates:
                searches.append(_NodeSearch(request, iter(candidates)))
        return searches

    def _next_fitting_node(
        self, framework: FrameworkEntry, search: _NodeSearch
    ) -> NodeEntry | None:
        request, node = search.request, search.node
        while (
            node is None
            or node.name in request.filtered_nodes
            or not node.resources.fits(request.resources)
            or not self._offerable(framework, node, request).covers(request.resources)
        ):
            if (name := next(search.candidates, None)) is None:
                return None
            node = self._cluster.nodes.get(name)
        search.node = node
        return node

    def _new_offer(self, framework: FrameworkEntry, node: NodeEntry) -> OfferEntry:
        self._offers_made += 1
        offer = OfferEntry(f"{self._epoch:x}-{self._offers_made}", framework, node)
        framework.offers[offer.id] = node.offers[offer.id] = offer
        return offer

    def _grant(self, offer: OfferEntry, request: ResourceRequest, count: int) -> None:
        request.granted += count
        offer.grants[request] = offer.grants.get(request, 0) + count
        self._add_to_offer(offer, request.resources * count)

    def _add_to_offer(self, offer: OfferEntry, resources: Resources) -> None:
        offer.resources += resources
        offer.framework.allocated += resources
        offer.node.offered += resources

    def _send(self, offer: OfferEntry) -> None:
        node = offer.node
        # The room that is left fits no request. It is added to the offer, for work that arrives
        # meanwhile.
        if not offer.framework.unresponsive:
            self._add_to_offer(offer, self._offerable(offer.framework, node, None))
        self._reindex(node)
        message = Offer(offer.id, node.name, offer.resources, node.resources.free_devices())
        self._cluster.send(offer.framework, message)
        self._context.after(self._offer_timeout, offer, lambda: self._expire(offer))

    def _expire(self, offer: OfferEntry) -> None:
        offer.framework.unresponsive = True
        self.rescind(offer, f"not answered in {self._offer_timeout:g} s")

    def _filter(self, request: ResourceRequest, node_name: str, seconds: float) -> None:
        request.filtered_nodes.add(node_name)
        self._filtered.setdefault(node_name, {})[request] = None
        self._context.after(
            seconds, (request, node_name), lambda: self._lift_filter(request, node_name)
        )

    def _lift_filter(self, request: ResourceRequest, node_name: str) -> None:
        request.filtered_nodes.discard(node_name)
        del self._filtered[node_name][request]
        self._context.timers.cancel((request, node_name))
        self._mark_gained_room(node_name)

    def _mark_gained_room(self, node_name: str) -> None:
        self._gained_room[node_name] = None
        self._round_due = True

    def _reindex(self, node: NodeEntry) -> None:
        self._index.set(node.name, node.available if node.schedulable else None)
