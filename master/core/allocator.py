"""Lends free room to frameworks, on demand, by weighted dominant resource fairness."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stower.common.model.node_resources import RoomIndex
from stower.common.model.protocol import Demand, Offer, Rescind
from stower.common.model.resources import Resources
from stower.master.core.cluster import Cluster, Loan, Member, Tenant, Want


@dataclass(slots=True)
class _Search:
    """Where one shape may still fit. Room only shrinks in a round, so no node is seen twice."""

    want: Want
    candidates: Iterator[str]
    member: Member | None = None


class Allocator:
    def __init__(self, cluster: Cluster, epoch: int, offer_timeout: float) -> None:
        self._cluster = cluster
        self._context = cluster.context
        self._epoch = epoch
        self._offer_timeout = offer_timeout
        self._offers_made = 0
        self._index = RoomIndex()
        self._opened: dict[str, None] = {}  # Nodes that may have gained room since the last round.
        self._filtered: dict[str, dict[Want, None]] = {}  # By node.
        self._due = False

    def set_demand(self, tenant: Tenant, demand: Demand) -> None:
        old, tenant.wants = tenant.wants, {}
        for shape in demand.shapes:
            key = (shape.resources, shape.nodes)
            if key not in tenant.wants:
                tenant.wants[key] = old.get(key) or Want(*key)
                tenant.wants[key].count = 0
            tenant.wants[key].count += shape.count
        before, tenant.holds = tenant.holds, {}
        for hold in demand.holds:
            tenant.holds.setdefault(hold.node, []).append(hold)
        for node in before:
            if before[node] != tenant.holds.get(node):
                self._open(node)
        self._due = True

    def room_changed(self, member: Member, *, freed: bool) -> None:
        """Call after any change to a node's claims, capacity or readiness."""
        while member.offers and (not member.open or not member.book.free.covers(member.offered)):
            newest = next(reversed(member.offers.values()))
            self.rescind(newest, f"the room on {member.name} is no longer available")
        self._reindex(member)
        if freed:
            for want in list(self._filtered.get(member.name, ())):
                self._lift_filter(want, member.name)
            self._open(member.name)

    def end(self, loan: Loan, refuse_seconds: float = 0.0) -> None:
        """An offer was accepted, declined or taken back: its room is spare again."""
        tenant, member = loan.tenant, loan.member
        del tenant.offers[loan.id], member.offers[loan.id]
        self._context.timers.cancel(loan)
        tenant.held -= loan.resources
        member.offered -= loan.resources
        for want, count in loan.covers.items():
            want.covered -= count
            if refuse_seconds > 0:
                self._filter(want, member.name, refuse_seconds)
        self._reindex(member)
        self._open(member.name)

    def rescind(self, loan: Loan, reason: str) -> None:
        self.end(loan)
        self._cluster.send(loan.tenant, Rescind(loan.id, reason))

    def allocate(self) -> None:
        """Run a round, if anything has changed.

        The framework with the smallest share is granted one of its shapes, again and again, until
        nothing that is wanted fits. So while others wait, nobody gets more than its share.
        """
        if not self._due:
            return
        opened, self._opened, self._due = self._opened, {}, False
        if len(self._cluster.tenants) > 1:  # A hold gives way when the shares have turned.
            opened |= {node: None for each in self._cluster.tenants.values() for node in each.holds}
        searches = {name: self._searches(t, opened) for name, t in self._cluster.tenants.items()}
        line = [self._rank(self._cluster.tenants[name]) for name in searches if searches[name]]
        heapq.heapify(line)
        loans: dict[tuple[str, str], Loan] = {}
        while line:
            rank = heapq.heappop(line)
            tenant = self._cluster.tenants[rank[-1]]
            search = searches[tenant.name][0]
            want, member = search.want, self._advance(tenant, search)
            if member is not None:
                count = (
                    1
                    if line
                    else self._room(tenant, member, want).holds(
                        want.resources, want.count - want.covered
                    )
                )
                if (tenant.name, member.name) not in loans:
                    loans[tenant.name, member.name] = self._new_loan(tenant, member)
                self._grant(loans[tenant.name, member.name], want, count)
            want.exhausted = member is None
            if want.exhausted or want.covered >= want.count:
                searches[tenant.name].popleft()
            if searches[tenant.name]:
                heapq.heappush(line, rank if member is None else self._rank(tenant))
        for loan in loans.values():
            self._send(loan)

    def _room(self, tenant: Tenant, member: Member, want: Want | None) -> Resources:
        """What may be lent: the spare room, less what is held against this framework."""
        room = member.spare
        for holder in self._cluster.tenants.values():
            for hold in holder.holds.get(member.name, ()):
                if holder is tenant:
                    stands = want is not None and not want.nodes
                else:
                    stands = hold.firm or self._rank(holder)[:2] <= self._rank(tenant)[:2]
                if stands:
                    room = room.beyond(hold.resources)
        return room

    def _rank(self, tenant: Tenant) -> tuple[bool, float, str]:
        """A framework that let an offer expire goes last, until it answers one."""
        share = tenant.held.dominant_share(self._cluster.capacity) / tenant.weight
        return (tenant.unresponsive, share, tenant.name)

    def _searches(self, tenant: Tenant, opened: dict[str, None]) -> deque[_Search]:
        searches: deque[_Search] = deque()
        for want in tenant.wants.values():
            if want.covered >= want.count:
                want.exhausted = False  # It misses this round's openings.
                continue
            candidates: Iterable[str]
            if not want.exhausted:
                candidates = want.nodes or self._index.fitting(want.resources)
            elif not want.nodes:
                candidates = opened
            else:
                candidates = [*filter(opened.__contains__, want.nodes)]
            if candidates:
                searches.append(_Search(want, iter(candidates)))
        return searches

    def _advance(self, tenant: Tenant, search: _Search) -> Member | None:
        want, member = search.want, search.member
        while (
            member is None
            or member.name in want.declined
            or not member.book.fits(want.resources)
            or not self._room(tenant, member, want).covers(want.resources)
        ):
            if (name := next(search.candidates, None)) is None:
                return None
            member = self._cluster.members.get(name)
        search.member = member
        return member

    def _new_loan(self, tenant: Tenant, member: Member) -> Loan:
        self._offers_made += 1
        loan = Loan(f"{self._epoch:x}-{self._offers_made}", tenant, member)
        tenant.offers[loan.id] = member.offers[loan.id] = loan
        return loan

    def _grant(self, loan: Loan, want: Want, count: int) -> None:
        want.covered += count
        loan.covers[want] = loan.covers.get(want, 0) + count
        self._lend(loan, want.resources * count)

    def _lend(self, loan: Loan, resources: Resources) -> None:
        loan.resources += resources
        loan.tenant.held += resources
        loan.member.offered += resources

    def _send(self, loan: Loan) -> None:
        member = loan.member
        # What is left fits nobody's demand. It goes along, for work that arrives meanwhile.
        if not loan.tenant.unresponsive:
            self._lend(loan, self._room(loan.tenant, member, None))
        self._reindex(member)
        offer = Offer(loan.id, member.name, loan.resources, member.book.free_devices())
        self._cluster.send(loan.tenant, offer)
        self._context.after(self._offer_timeout, loan, lambda: self._expire(loan))

    def _expire(self, loan: Loan) -> None:
        loan.tenant.unresponsive = True
        self.rescind(loan, f"not answered in {self._offer_timeout:g} s")

    def _filter(self, want: Want, node: str, seconds: float) -> None:
        want.declined.add(node)
        self._filtered.setdefault(node, {})[want] = None
        self._context.after(seconds, (want, node), lambda: self._lift_filter(want, node))

    def _lift_filter(self, want: Want, node: str) -> None:
        want.declined.discard(node)
        del self._filtered[node][want]
        self._context.timers.cancel((want, node))
        self._open(node)

    def _open(self, node: str) -> None:
        self._opened[node] = None
        self._due = True

    def _reindex(self, member: Member) -> None:
        self._index.set(member.name, member.spare if member.open else None)
