"""Chooses the node for one container, or the nodes for a gang. It leaves the ledger as it was."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stower.common.resources import Claim
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Choice, Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.filters import (
    held_image,
    named_by,
    obstacle,
    unmet_wishes,
    unsuited,
)
from stower.framework.core.placement.holds import Holds
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.ties import Ties

MOST_RETRIES = 200  # In the search for an arrangement of a gang whose members differ.


class Seat(NamedTuple):
    container: Container
    account: Account
    claim: Claim
    choice: Choice


class Chooser:
    def __init__(
        self,
        ledger: Ledger,
        catalog: Catalog,
        ties: Ties,
        ranking: Ranking,
        holds: Holds,
        strategy: str,
    ) -> None:
        self._ledger = ledger
        self._holders = catalog.image_holders
        self._ties = ties
        self._ranking = ranking
        self._holds = holds
        self._strategy = strategy

    def resolve(self, need: Need) -> Need:
        """What it comes to at present. The first of those that seek each other may go anywhere."""
        need = self._ties.resolve(need)
        for rule in need.own:
            accounts = self._ledger.accounts.values()
            if not rule.negated and not any(any(named_by(rule, each)) for each in accounts):
                need = replace(need, affinities=tuple(r for r in need.affinities if r != rule))
        return need

    def members(self, containers: Iterable[Container]) -> list[tuple[Container, Need]]:
        """With their needs, those that are hardest to place first."""
        return [(each, self.resolve(Need.of(each))) for each in _hardest_first(containers)]

    def seats(self, line: Line, among: list[Account] | None = None) -> list[Seat]:
        """For those that go next in a line: all of them or none. `among` narrows the search."""
        if line.gang:
            members = _hardest_first(line.front())
            return self._on_holds(line, members) or self._search(line, members)
        need, first = self.resolve(line.need), line.containers[0]
        seat = self.seat(line, first, need, among)
        if seat is None and line.limited and line.limited[0] is not first:
            seat = self.seat(line, line.limited[0], need, list(self._holds.on_node))  # Backfill.
        return [seat] if seat else []

    def _on_holds(self, line: Line, members: list[Container]) -> list[Seat]:
        """The arrangement that room was made for, which another search need not find again."""
        held = {
            hold.container: hold.account for hold in reversed(self._holds.of_line.get(line, ()))
        }
        with self.trial() as seats:
            whole = all(
                each in held and self.try_seat(seats, line, each, [held[each]]) for each in members
            )
            return list(seats) if whole else []

    def _search(self, line: Line, members: list[Container]) -> list[Seat]:
        """Each takes its best node. If one then finds none, those before it try their next best."""
        alike = len(set(map(Need.of, members))) == 1 and not members[0].spec.affinities
        retries = 0 if alike else MOST_RETRIES
        tried: list[set[Account]] = [set()]
        with self.trial() as seats:
            while len(seats) < len(members):
                if self.try_seat(seats, line, members[len(seats)], skip=tried[-1]):
                    tried[-1].add(seats[-1].account)
                    tried.append(set())
                elif seats and retries:
                    retries -= 1
                    tried.pop()
                    self._unseat(seats.pop())
                else:
                    return []
            return list(seats)

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Seat]]:
        """Seats that are added to the list with `try_seat` see each other, until the trial ends."""
        seats: list[Seat] = []
        try:
            yield seats
        finally:
            for seat in seats:
                self._unseat(seat)

    def _unseat(self, seat: Seat) -> None:
        self._ledger.withdraw(seat.account, seat.container)
        self._ties.plan(seat.container, None)

    def try_seat(
        self,
        seats: list[Seat],
        line: Line,
        container: Container,
        among: list[Account] | None = None,
        skip: Collection[Account] = (),
    ) -> bool:
        need = self.resolve(Need.of(container))
        if (seat := self.seat(line, container, need, among, skip)) is not None:
            seats.append(seat)
            self._ledger.plan(seat.account, container, seat.claim)
            self._ties.plan(container, seat.account.name)
        return seat is not None

    def seat(
        self,
        line: Line,
        container: Container,
        need: Need,
        among: list[Account] | None = None,
        skip: Collection[Account] = (),
    ) -> Seat | None:
        strategy = need.strategy or self._strategy

        def best(accounts: Iterable[Account]) -> Account | None:
            able = (each for each in accounts if each not in skip and not obstacle(need, each))
            return _least_objection(
                need, (a for a in able if not self._holds.barring(line, container, need, a))
            )

        if need.node:
            account, ground = best([self._ledger.account(need.node)]), f"tie:{need.tied_by}"
        elif need.uses:
            account, ground = best(self.homes_for(need)), "group"
        elif among is None:
            account, ground = best(self._ranking.best_first(need, strategy)), strategy
        else:
            account, ground = best(self._ranking.sort(need, strategy, among)), strategy
        if account is None:
            return None
        if (
            ground == strategy != "spread"
            and not (among and line.gang)
            and need.image_ids
            and not held_image(need, account)
        ):
            holder = best(self._ranking.sort(need, strategy, self._holders(need.image_ids)))
            if holder and _objection(need, holder) <= _objection(need, account):
                account, ground = holder, "image"
        return self.seat_on(account, container, need, self._ground(line, account) or ground)

    def seat_on(self, account: Account, container: Container, need: Need, ground: str) -> Seat:
        claim = self._ranking.claim(need, need.strategy or self._strategy, account)
        return Seat(container, account, claim, Choice(ground, account.book.free))

    def _ground(self, line: Line, account: Account) -> str:
        own = [hold for hold in self._holds.on_node.get(account, ()) if hold.line is line]
        return ("preemption" if own[0].firm else "hold") if own else ""

    def is_indifferent(self, need: Need) -> bool:
        """Whether any node that fits is nearly as good for it as the best."""
        wishes = any(rule.soft for rule in (*need.constraints, *need.affinities))
        return not (
            wishes or need.resources.milli_gpus or (need.strategy or self._strategy) == "spread"
        )

    def homes_for(self, need: Need) -> list[Account]:
        """The nodes on which a group could settle, best first.

        Others will have to follow the first member, so that goes where there is most room, and
        where those that are known already could run too, if there is such a node.
        """
        suited = [each for each in self._ledger.accounts.values() if not unsuited(need, each)]
        others = {self._ties.resolve(Need.of(each)) for each in self._ties.companions(need)}
        others = {other for other in others if not other.waits}
        for_all = [each for each in suited if not any(unsuited(other, each) for other in others)]
        return sorted(for_all or suited, key=lambda each: (-each.book.free.milli_cpus, each.name))


def _hardest_first(containers: Iterable[Container]) -> list[Container]:
    def hardness(each: Container) -> tuple[bool, bool, bool, int, int, int]:
        spec, size = each.spec, each.spec.resources
        follows = any(not rule.negated for rule in spec.affinities)
        return (
            each.status.on_node,
            not follows,
            bool(spec.constraints),
            size.milli_gpus,
            size.milli_cpus,
            size.memory,
        )

    return sorted(containers, key=hardness, reverse=True)


def _objection(need: Need, account: Account) -> tuple[bool, int]:
    """A node whose last launch failed is the last resort, or it would attract all the work."""
    wishes = unmet_wishes(need, account) if need.constraints or need.affinities else 0
    return (bool(account.failures), wishes)


def _least_objection(need: Need, accounts: Iterable[Account]) -> Account | None:
    best, least = None, (True, 1 << 30)
    for account in accounts:
        if (objection := _objection(need, account)) < least:
            best, least = account, objection
            if least == (False, 0):
                break
    return best
