"""Room that is kept, as it comes free, for containers that smaller ones would starve.

A hold belongs to a line, and whoever is first in it takes the room. Others may still use a held
node if that cannot delay the hold: they fit in what will be left over, or end before it is due.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stower.common.runtime.step import Context
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.model.policy import Policy
from stower.framework.core.placement.filters import SHORT_OF_ROOM, obstacle
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.prospect import Occupant, Prospect, repels
from stower.framework.core.placement.queue import Line, Search
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.placement.shares import Shares
from stower.framework.core.registry import Registry

MOST_CANDIDATES = 32  # The emptiest nodes that would do are compared, and no more.


@dataclass(slots=True, eq=False)
class Hold:
    line: Line
    container: Container
    need: Need
    account: Account
    firm: bool = False  # Victims are being stopped to make the room.
    checked: int = -1  # The revision of its node at which it was last found sound.


def lacks_only_room(need: Need, account: Account) -> bool:
    return obstacle(need, account) in (None, *SHORT_OF_ROOM)


class Holds:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        ranking: Ranking,
        shares: Shares,
        policy: Policy,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._ranking = ranking
        self._shares = shares
        self._policy = policy
        self.of_line: dict[Line, list[Hold]] = {}
        self.on_node: dict[Account, list[Hold]] = {}
        self._outlooks: dict[Account, tuple[int, Prospect | None]] = {}  # With their revisions.

    def __iter__(self) -> Iterator[Hold]:
        return itertools.chain.from_iterable(self.of_line.values())

    def firm(self, line: Line) -> int:
        return sum(hold.firm for hold in self.of_line.get(line, ()))

    def may_be_made_for(self, line: Line) -> bool:
        """A line of higher priority than some that hold room does not count those."""
        if line in self.of_line or line.missing or line.rested_until > self._context.now:
            return False
        if line.seeks_itself:
            return False
        return sum(each.priority >= line.priority for each in self.of_line) < self._policy.holds

    def find(self, line: Line, members: list[tuple[Container, Need]]) -> list[Hold]:
        """Where each could run soonest: all of them, or none. This makes no hold yet."""
        prospects: dict[Account, Prospect] = {}
        ways: dict[Account, list[Occupant]] = {}
        found, last = [], None
        for container, need in members:
            if need != last:
                ways, last = {}, need
                for account in self._candidates(line, need, len(members)):
                    if account not in prospects:
                        prospects[account] = self.prospect(account)
                    _note_way(ways, prospects[account], need)
            if not ways:
                return []
            account = min(ways, key=lambda each: _wait(prospects[each], ways[each]))
            prospects[account].part_with(ways.pop(account))
            sized = need.on(account)
            prospects[account].seat(container, sized.resources)
            _note_way(ways, prospects[account], need)
            found.append(Hold(line, container, sized, account))
        return found

    def _candidates(self, line: Line, need: Need, members: int) -> Iterable[Account]:
        able = (
            each
            for each in self._lacking_only_room(line, need)
            if all(hold.line.priority < line.priority for hold in self.on_node.get(each, ()))
        )
        return list(itertools.islice(able, MOST_CANDIDATES + members))

    def _lacking_only_room(self, line: Line, need: Need) -> Iterator[Account]:
        """Emptiest first. A search that reached the end is repeated only where nodes changed."""
        last, line.search = line.search, None
        accounts: Iterable[Account]
        if need.node:
            accounts = [self._ledger.account(need.node)]
        elif last is None or last.need != need:
            accounts = self._ranking.emptiest_first()
        else:
            again = {*last.found, *self._ledger.changed_since(last.revision)}
            accounts = self._ranking.sort(need, "spread", again)
        found = []
        for account in accounts:
            if lacks_only_room(need, account):
                found.append(account)
                yield account
        line.search = Search(need, self._ledger.revision, found)

    def prospect(self, account: Account) -> Prospect:
        return Prospect(account, self._registry, self._context.now)

    def add(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            self.of_line.setdefault(hold.line, []).append(hold)
            self.on_node.setdefault(hold.account, []).append(hold)
            self._changed(hold.account)

    def drop(self, holds: Iterable[Hold], wake: bool = True) -> None:
        for hold in list(holds):
            self.of_line[hold.line].remove(hold)
            if not self.of_line[hold.line]:
                del self.of_line[hold.line]
            self.on_node[hold.account].remove(hold)
            if not self.on_node[hold.account]:
                del self.on_node[hold.account]
            self._changed(hold.account)
            if wake:
                self._ledger.wake(hold.account)

    def _changed(self, account: Account) -> None:
        self._outlooks.pop(account, None)
        self._ledger.revision += 1

    def left(self, line: Line, container: Container, account: Account | None) -> bool:
        """A container has left its line, for this node or none. Return whether victims made way."""
        if not (holds := self.of_line.get(line)):
            return False
        used = next((hold for hold in holds if hold.firm and hold.account is account), None)
        if line.gang or any(not hold.firm and hold.container is container for hold in holds):
            self.drop(holds)
        else:
            self.drop([used] if used else holds[len(line.containers) :])
        return used is not None

    def check(self) -> None:
        """Drop those that can no longer come true."""
        for hold in list(self):
            account = hold.account
            if hold.checked == account.revision or hold not in self.on_node.get(account, ()):
                continue
            hold.checked = account.revision
            if not lacks_only_room(hold.need, hold.account) or not self._is_in_sight(hold):
                self.drop(self.of_line[hold.line] if hold.line.gang else [hold])

    def _is_in_sight(self, hold: Hold) -> bool:
        """Those on its node that go before it are served first."""
        prospect = self.prospect(hold.account)
        for each in sorted(
            self.on_node[hold.account], key=lambda each: (-each.line.priority, not each.firm)
        ):
            way = prospect.to_outwait(each.need)
            if each is hold:
                return way is not None and not (hold.firm and way)
            if way is not None:
                prospect.part_with(way)
                prospect.seat(each.container, each.need.resources)
        return False

    def due(self, line: Line) -> float:
        """When its room will be free at the latest. Infinite if that waits for an unknown end."""
        outlooks = (self._outlook(each) for each in {hold.account for hold in self.of_line[line]})
        return max(each.due if each else math.inf for each in outlooks)

    def barring(
        self, line: Line, container: Container, need: Need, account: Account
    ) -> Hold | None:
        """The hold that keeps a container off a node where it fits."""
        holds = self.on_node.get(account)
        if not holds or any(hold.line is line for hold in holds):
            return None
        need = need.on(account)
        for hold in holds:
            ahead = hold.line.priority >= line.priority
            harms = (ahead and repels(hold.need, container)) or (
                self._stands_against(hold, line, need) and not self._leaves_room(hold, need)
            )
            if harms and not (self._policy.backfill and self._ends_in_time(container, hold)):
                return hold
        return None

    def _ends_in_time(self, container: Container, hold: Hold) -> bool:
        end = self._context.now + container.spec.longest
        return end < math.inf and end <= self.due(hold.line) < math.inf

    def _stands_against(self, hold: Hold, line: Line, need: Need) -> bool:
        holder, shares = hold.line, self._shares
        if holder.priority != line.priority or hold.firm:
            return holder.priority >= line.priority
        if need.resources.covers(hold.need.resources) and not holder.gang:
            return False  # The holder fits as well, so the order of the queue decides.
        # It yields to a user who is behind by more than the size of the hold.
        ours = shares.share(line.user, shares.used(line.user) + need.resources)
        theirs = shares.share(holder.user, shares.used(holder.user).beyond(hold.need.resources))
        return holder.user == line.user or ours > theirs

    def _leaves_room(self, hold: Hold, need: Need) -> bool:
        """Which GPU it would take now need not be the one that is left over then."""
        if need.resources.milli_gpus and hold.need.resources.milli_gpus:
            return False
        outlook = self._outlook(hold.account)
        return outlook is not None and outlook.fits(need.resources)

    def _outlook(self, account: Account) -> Prospect | None:
        """The node once all of its holds have come true."""
        if self._outlooks.get(account, (-1, None))[0] != account.revision:
            self._outlooks[account] = (account.revision, self._look_ahead(account))
        return self._outlooks[account][1]

    def _look_ahead(self, account: Account) -> Prospect | None:
        prospect = self.prospect(account)
        for hold in sorted(self.on_node[account], key=lambda each: -each.line.priority):
            if (way := prospect.to_outwait(hold.need)) is None:
                return None
            prospect.part_with(way)
            prospect.seat(hold.container, hold.need.resources)
        return prospect


def _note_way(ways: dict[Account, list[Occupant]], prospect: Prospect, need: Need) -> None:
    need = need.on(prospect.account)
    if prospect.welcomes(need) and (way := prospect.to_outwait(need)) is not None:
        ways[prospect.account] = way


def _wait(prospect: Prospect, way: list[Occupant]) -> tuple[float, float, str]:
    """Soonest first. Where nobody knows, the node on which the least has to end."""
    due = max([prospect.due, *(each.ends for each in way)])
    return (due, sum(each.size for each in way), prospect.account.name)
