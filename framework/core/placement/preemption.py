"""Chooses victims: the fewest and cheapest, and only where their going lets the preemptor run.

A victim has opted in. It has a lower priority, or the same and a user who would still have no less
than the preemptor's afterwards. So no preemption can be answered by another.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from stower.common.model.resources import NOTHING, Resources
from stower.common.runtime.step import Context
from stower.framework.core.container import Container, Phase
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.holds import Hold, Holds, lacks_only_room
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.prospect import Occupant, Prospect, is_needed, repels
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.shares import Shares
from stower.framework.core.registry import Registry

MOST_CANDIDATES = 256  # Nodes with a solution that are compared.
MOST_COMBINATIONS = 300  # Of victims on one node. Past this, the largest are taken first.

Way = list[Occupant]
Eviction = tuple[Hold, list[Container]]


class Preemption:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        shares: Shares,
        holds: Holds,
    ) -> None:
        self._context = context
        self._ledger = ledger
        self._shares = shares
        self._holds = holds
        self.exposed: dict[Container, None] = {}  # Those that have opted in, and run.
        registry.listeners.append(self._watch)
        for container in registry:
            self._watch(container)

    def _watch(self, container: Container) -> None:
        if container.spec.preemptible:
            if container.status.phase is Phase.RUNNING:
                self.exposed[container] = None
            else:
                self.exposed.pop(container, None)

    def find(
        self,
        line: Line,
        members: Iterable[tuple[Container, Need]],
        among: Iterable[Account] | None = None,
    ) -> list[Eviction]:
        """For as many of them as can be served, in order. This changes nothing.

        `among` names the only nodes that the members could be placed on, if that is known.
        """
        nodes = {
            each.status.node: None
            for each in self.exposed
            if each.spec.priority < line.priority
            or each.status.moving
            or (each.spec.priority == line.priority and each.spec.user != line.user)
        }
        if not nodes and not line.gang:
            return []
        accounts = [self._ledger.accounts[name] for name in nodes]
        if line.gang and nodes:  # Some members may fit as things are.
            accounts = list(dict.fromkeys([*accounts, *self._ledger.accounts.values()]))
        if among is not None:
            accounts = list(filter(set(among).__contains__, accounts))
        search = _Search(line, self._shares, self._holds, self.exposed, self._context.now)
        return list(search.serve(members, accounts))


class _Search:
    def __init__(
        self, line: Line, shares: Shares, holds: Holds, exposed: Iterable[Container], now: float
    ) -> None:
        self._line = line
        self._shares = shares
        self._holds = holds
        self._now = now
        self._member = line.containers[0]  # The one that is being served.
        self._prospects: dict[Account, Prospect] = {}
        # What each user will have less and more, once the preemptions under way are done.
        self._losing: defaultdict[str, Resources] = defaultdict(Resources)
        self._gaining: defaultdict[str, Resources] = defaultdict(Resources)
        for each in exposed:
            if each.status.moving:
                self._losing[each.spec.user] += each.status.claim.resources
        for hold in holds:
            if hold.firm:
                self._gaining[hold.line.user] += hold.need.resources

    def serve(
        self, members: Iterable[tuple[Container, Need]], accounts: list[Account]
    ) -> Iterator[Eviction]:
        ways: dict[Account, Way] = {}
        last, unseen = None, iter(accounts)
        for container, need in members:
            self._member = container
            if need != last:
                ways, last, unseen = {}, need, iter(accounts)
            user = self._line.user
            if self._shares.over_quota(user, self._gaining[user] + need.resources):
                return
            if (account := self._best(ways, unseen, need)) is None:
                return
            sized = need.on(account)
            if self._shares.over_quota(user, self._gaining[user] + sized.resources):
                return
            way, prospect = ways.pop(account), self._prospects[account]
            prospect.part_with(way)
            prospect.seat(container, sized.resources)
            victims = [each.container for each in way if each.container]
            for victim in victims:
                self._losing[victim.spec.user] += victim.status.claim.resources
            self._gaining[self._line.user] += sized.resources
            yield Hold(self._line, container, sized, account, firm=True), victims
            self._solve(ways, account, need)

    def _best(
        self, ways: dict[Account, Way], unseen: Iterator[Account], need: Need
    ) -> Account | None:
        while True:
            while len(ways) < MOST_CANDIDATES and (account := next(unseen, None)):
                self._solve(ways, account, need)
            if not ways:
                return None
            best = min(ways, key=lambda each: self._cost(ways[each]))
            if self._is_fair(ways[best], need.on(best)):
                return best
            del ways[best]  # The shares have moved since it was solved.
            self._solve(ways, best, need)

    def _solve(self, ways: dict[Account, Way], account: Account, need: Need) -> None:
        need = need.on(account)
        held = self._holds.barring(self._line, self._member, need, account)
        # Where it is a hold that keeps it off, and not the lack of room, victims cannot help.
        barred = held and (account.book.fits(need.resources) or repels(held.need, self._member))
        if lacks_only_room(need, account) and not barred:
            prospect = self._prospect(account)
            if prospect.welcomes(need) and (way := self._victims(prospect, need)) is not None:
                ways[account] = way

    def _prospect(self, account: Account) -> Prospect:
        if account not in self._prospects:
            prospect = self._prospects[account] = self._holds.prospect(account)
            for hold in self._holds.on_node.get(account, ()):
                ahead = hold.line is not self._line and hold.line.priority > self._line.priority
                if ahead or (hold.firm and hold.line.priority >= self._line.priority):
                    prospect.seat(hold.container, hold.need.resources)
        return self._prospects[account]

    def _victims(self, prospect: Prospect, need: Need) -> Way | None:
        if prospect.fits(need.resources):
            return []
        able = [each for each in prospect.occupants if self._may_go(each, need)]
        if not prospect.fits(need.resources, able):
            return None
        for count in range(1, len(able) + 1):
            if count > 1 and math.comb(len(able), count) > MOST_COMBINATIONS:
                able.sort(key=lambda each: (-each.size, self._cost([each])))
                way = prospect.enough_of(need.resources, able)
                return way if way is not None and self._is_fair(way, need) else None
            for way in sorted(map(list, itertools.combinations(able, count)), key=self._cost):
                if prospect.fits(need.resources, way) and self._is_fair(way, need):
                    return way
        return None

    def _may_go(self, occupant: Occupant, need: Need) -> bool:
        each = occupant.container
        if each is None or not each.spec.preemptible or each.status.phase is not Phase.RUNNING:
            return False
        return (
            not is_needed(occupant, need)
            and each.wanted
            and each.spec.priority <= self._line.priority
            and self._is_fair([occupant], need)
        )

    def _is_fair(self, way: Way, need: Need) -> bool:
        taken: defaultdict[str, Resources] = defaultdict(Resources)
        peers = set()
        for occupant in way:
            assert occupant.container is not None
            spec = occupant.container.spec
            taken[spec.user] += occupant.claim.resources
            if spec.priority == self._line.priority:
                peers.add(spec.user)
        user = self._line.user
        ours = self._share(user, need.resources, NOTHING) if peers else 0
        return all(
            peer != user and self._share(peer, NOTHING, taken[peer]) >= ours for peer in peers
        )

    def _share(self, user: str, more: Resources, less: Resources) -> float:
        amount = self._shares.used(user) + self._gaining[user] + more
        return self._shares.share(user, amount.beyond(self._losing[user] + less))

    def _cost(self, way: Way) -> tuple[int, int, float]:
        """How many victims, the highest priority among them, and the work that they would lose."""
        victims = [(each.container, each.size) for each in way if each.container]
        return (
            len(victims),
            max((each.spec.priority for each, _ in victims), default=0),
            sum(size * max(self._now - each.status.started_at, 1) for each, size in victims),
        )
