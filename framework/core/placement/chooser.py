"""Chooses the node for one container, or the nodes for a gang. It leaves the ledger as it was."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from stower.common.model.resources import NOTHING, Claim
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Choice, Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.filters import held_image, obstacle, spare_for, unmet_wishes
from stower.framework.core.placement.holds import Holds
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.needs import Needs
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.placement.shares import Shares
from stower.framework.core.placement.sites import Sites
from stower.framework.core.volumes.claims import Claims

MOST_RETRIES = 200  # In the search for an arrangement of a gang whose members differ.
MOST_COMPARED = 32  # Of the nodes with room that are in one site, or have a spare volume.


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
        claims: Claims,
        needs: Needs,
        sites: Sites,
        ranking: Ranking,
        holds: Holds,
        shares: Shares,
        strategy: str,
    ) -> None:
        self._ledger = ledger
        self._images = catalog.images
        self._claims = claims
        self._needs = needs
        self._sites = sites
        self._ranking = ranking
        self._holds = holds
        self._shares = shares
        self._strategy = strategy

    def members(self, containers: Iterable[Container]) -> list[tuple[Container, Need]]:
        """With their needs, those that are hardest to place first."""
        return [(each, self._needs.of(each)) for each in _hardest_first(containers)]

    def seats(self, line: Line, among: list[Account] | None = None) -> list[Seat]:
        """For those that go next in a line: all of them or none. `among` narrows the search."""
        if line.gang:
            return self._gang_seats(line)
        first = line.containers[0]
        need = self._needs.resolve(line.need, first)
        seat = self._seat(line, first, need, among)
        if seat is None and line.limited and line.limited[0] is not first:
            seat = self._seat(line, line.limited[0], need, list(self._holds.on_node))  # Backfill.
        return [seat] if seat else []

    def seats_on(self, account: Account, line: Line, container: Container) -> list[Seat]:
        seat = self._seat(line, container, self._needs.of(container), [account])
        return [seat] if seat else []

    def _gang_seats(self, line: Line) -> list[Seat]:
        """All take their first flavor, or all their second, and so on."""
        members = _hardest_first(line.front())
        for flavor in range(max(len(each.spec.flavors) for each in members) or 1):
            seats = self._on_holds(line, members, flavor) or self._search(line, members, flavor)
            asked = sum((seat.claim.resources for seat in seats), NOTHING)
            if seats and not self._shares.over_quota(line.user, asked):
                return seats
        return []

    def _on_holds(self, line: Line, members: list[Container], flavor: int) -> list[Seat]:
        """The arrangement that room was made for, which another search need not find again."""
        held = {
            hold.container: hold.account for hold in reversed(self._holds.of_line.get(line, ()))
        }
        with self.trial() as seats:
            whole = all(
                each in held and self.try_seat(seats, line, each, [held[each]], flavor=flavor)
                for each in members
            )
            return list(seats) if whole else []

    def _search(self, line: Line, members: list[Container], flavor: int) -> list[Seat]:
        """Each takes its best node. If one then finds none, those before it try their next best."""
        alike = len(set(map(Need.of, members))) == 1 and not members[0].spec.affinities
        retries = 0 if alike else MOST_RETRIES
        tried: list[set[Account]] = [set()]
        with self.trial() as seats:
            while len(seats) < len(members):
                if self.try_seat(seats, line, members[len(seats)], skip=tried[-1], flavor=flavor):
                    tried[-1].add(seats[-1].account)
                    tried.append(set())
                elif seats and retries:
                    retries -= 1
                    tried.pop()
                    last = seats.pop()
                    self._ledger.withdraw(last.account, last.container)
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
                self._ledger.withdraw(seat.account, seat.container)

    def try_seat(
        self,
        seats: list[Seat],
        line: Line,
        container: Container,
        among: list[Account] | None = None,
        skip: Collection[Account] = (),
        flavor: int | None = None,
    ) -> bool:
        """With `flavor`, in no other than that one of its list, or its last."""
        need = Need.of(container)
        if flavor is not None and need.flavors:
            need = need.narrowed(need.flavors[: flavor + 1][-1])
        need = self._needs.resolve(need, container)
        if (seat := self._seat(line, container, need, among, skip)) is not None:
            seats.append(seat)
            self._ledger.plan(seat.account, container, seat.claim)
        return seat is not None

    def _seat(
        self,
        line: Line,
        container: Container,
        need: Need,
        among: list[Account] | None = None,
        skip: Collection[Account] = (),
    ) -> Seat | None:
        for sized in need.sizes():
            if not (sized.flavors and self._shares.over_quota(line.user, sized.resources)):
                account, ground = self._choose(line, container, sized, among, skip)
                if account is not None:
                    ground = self._ground(line, account) or ground
                    return self.seat_on(account, container, sized, ground)
        return None

    def _choose(
        self,
        line: Line,
        container: Container,
        need: Need,
        among: list[Account] | None,
        skip: Collection[Account],
    ) -> tuple[Account | None, str]:
        strategy, ranking = need.strategy or self._strategy, self._ranking

        def best(accounts: Iterable[Account]) -> Account | None:
            able = (each for each in accounts if each not in skip and not obstacle(need, each))
            return _least_objection(
                need, (a for a in able if not self._holds.barring(line, container, need, a))
            )

        if need.waits:
            return None, ""
        if need.node:
            return best([self._ledger.account(need.node)]), f"tie:{need.tied_by}"
        if need.uses:
            account, ground = best(self._needs.homes_for(need)), "group"
        elif need.split:
            account, ground = best(self._site_by_site(need, strategy, among)), "site"
        elif among is None:
            account, ground = best(ranking.best_first(need, strategy)), strategy
        else:
            account, ground = best(ranking.sort(need, strategy, among)), strategy
        if account is None or (among and line.gang):
            return account, ground
        if need.sticky:
            rivals, reason = self._with_spares(need, account), "spare"
        elif ground == strategy != "spread" and need.image_ids and not held_image(need, account):
            rivals, reason = self._images.holders(need.image_ids, need.image_fingerprint), "image"
        else:
            return account, ground
        rival = best(ranking.sort(need, strategy, rivals))
        if rival and _objection(need, rival) <= _objection(need, account):
            return rival, reason
        return account, ground

    def _site_by_site(
        self, need: Need, strategy: str, among: list[Account] | None
    ) -> Iterator[Account]:
        """Within a large site, those that changed last are the likeliest to be partly full."""
        for nodes in self._sites.best_first(need):
            left = iter(nodes) if strategy == "spread" else reversed(nodes)
            left = left if among is None else filter(nodes.__contains__, among)
            while some := list(itertools.islice(left, MOST_COMPARED)):
                yield from self._ranking.sort(need, strategy, some)

    def _with_spares(self, need: Need, chosen: Account) -> list[Account]:
        """A spare volume draws it to another node, but not to another site than was chosen."""
        site = self._ledger.sites[chosen.node.site] if need.split and chosen.node else None
        nodes = (
            each
            for each in self._claims.nodes_with_spares(need.sticky)
            if each.book.fits(need.resources)
            and (site is None or each in site)
            and any(spare_for(template, each) for template in need.sticky)
        )
        return list(dict.fromkeys(itertools.islice(nodes, MOST_COMPARED)))

    def seat_on(self, account: Account, container: Container, need: Need, ground: str) -> Seat:
        """The need is of one flavor at most."""
        claim = self._ranking.claim(need.on(account), need.strategy or self._strategy, account)
        flavor = need.flavors[0].name if need.flavors else container.status.choice.flavor
        site = account.node.site if container.spec.split and account.node else ""
        return Seat(container, account, claim, Choice(ground, account.book.free, flavor, site))

    def _ground(self, line: Line, account: Account) -> str:
        own = [hold for hold in self._holds.on_node.get(account, ()) if hold.line is line]
        return ("preemption" if own[0].firm else "hold") if own else ""

    def is_indifferent(self, need: Need) -> bool:
        """Whether any node that fits is nearly as good for it as the best."""
        wishes = any(rule.soft for rule in (*need.constraints, *need.affinities))
        choosy = wishes or need.sticky or need.flavors or need.split or need.resources.milli_gpus
        return not (choosy or (need.strategy or self._strategy) == "spread")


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
