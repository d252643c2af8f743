"""What to ask the master for."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

from stower.common.model.protocol import Demand, Hold, Shape
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.filters import unsuited
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line

MOST_NAMED_NODES = 32
MOST_LINES = 64  # Of the queue, the oldest. The others are asked for once they have plans.
_MOST_REMEMBERED = 4096


class Demands:
    def __init__(self, planner: Planner, ledger: Ledger) -> None:
        self._planner = planner
        self._ledger = ledger
        self._suited: dict[Need, _Suited] = {}

    def current(self) -> Demand:
        """The nodes that we have plans for, then the shapes that fit nowhere, and the holds.

        The ledger alone would wake those shapes. But room that comes free is lent at once to
        whoever has asked, so asking beforehand is what gets us our fair share of it, and saves a
        round trip.
        """
        planner = self._planner
        seats = planner.plans.seats.values()
        planned = Counter((seat.claim.resources, seat.account.name) for seat in seats)
        shapes = [Shape(resources, count, (node,)) for (resources, node), count in planned.items()]
        held_names = {account.name for account in planner.holds.on_node}
        self._catch_up()
        for line in itertools.islice(planner.queue, MOST_LINES):
            if line.blocked and (nodes := self._wanted_on(line, held_names)) is not None:
                shapes.append(Shape(line.need.resources, len(line.containers), nodes))
                if not nodes and (own := planner.holds.of_line.get(line)):  # Held room is by name.
                    held = tuple({each.account.name: None for each in own})
                    shapes.append(Shape(line.need.resources, len(own), held))
        holds = [Hold(each.account.name, each.need.resources, each.firm) for each in planner.holds]
        holds += (
            Hold(seat.account.name, seat.claim.resources, firm=True)
            for seat in seats
            if seat.choice.ground == "preemption"
        )
        return Demand(tuple(shapes), tuple(holds))

    def _wanted_on(self, line: Line, held_names: set[str]) -> tuple[str, ...] | None:
        """No names if any node will do, a few names if only some will, and None if none will."""
        need = line.need
        if need.ports or need.uses or need.devices or need.affinities or line.gang:
            return None  # It may lack something other than room. It waits for a plan.
        if line in self._planner.copy_blocked_lines:
            return None  # A node that lacks its image would be offered in vain.
        if need.all_gpus or need.gpu_ids:
            return None  # No shape can say which GPUs it needs.
        if need.sticky or need.split or line in self._planner.over_quota:
            return None
        if need not in self._suited:
            self._suited[need] = _Suited(need, self._ledger)
        if not (nodes := self._suited[need].names) or held_names.isdisjoint(nodes):
            return nodes
        own = {hold.account.name for hold in self._planner.holds.of_line.get(line, ())}
        return tuple(node for node in nodes if node in own or node not in held_names) or None

    def _catch_up(self) -> None:
        restated, self._ledger.restated = self._ledger.restated, {}
        if restated or len(self._suited) > _MOST_REMEMBERED:
            waiting = {line.need for line in itertools.islice(self._planner.queue, MOST_LINES)}
            self._suited = {need: each for need, each in self._suited.items() if need in waiting}
            for each in self._suited.values():
                each.update(restated)


class _Suited:
    """Some nodes that suit a need, and one that does not. Only their loss takes a new search."""

    def __init__(self, need: Need, ledger: Ledger) -> None:
        self._need = need
        self._ledger = ledger
        self._some: dict[Account, None] = {}
        self._other: Account | None = None
        self._search()

    def update(self, changed: Mapping[Account, None]) -> None:
        had_enough = len(self._some) == MOST_NAMED_NODES
        self._some = {a: None for a in self._some if a not in changed or self._suits(a)}
        if self._other is not None and self._suits(self._other) is not False:
            self._search()
            return
        self._consider(changed)
        if had_enough:  # There may be more, and any that does not suit has been seen.
            self._consider(self._ledger.accounts.values(), only_to_fill=True)

    def _search(self) -> None:
        self._some, self._other = {}, None
        self._consider(self._ledger.accounts.values())

    def _consider(self, accounts: Iterable[Account], only_to_fill: bool = False) -> None:
        for account in accounts if self._ledger.ready else ():
            enough = len(self._some) == MOST_NAMED_NODES
            if enough and (only_to_fill or self._other is not None):
                break
            if (suits := self._suits(account)) is False:
                self._other = account
            elif suits and not enough:
                self._some[account] = None
        self.names = () if self._other is None else tuple(a.name for a in self._some) or None

    def _suits(self, account: Account) -> bool | None:
        """None if the master would not offer it anyway."""
        fits = account.book.capacity.covers(self._need.resources)
        offered = fits and account.ready and not account.draining
        return not unsuited(self._need, account) if offered else None
