"""What to ask the master for."""

from collections import Counter

from stower.common.protocol import Demand, Hold, Shape
from stower.framework.core.ledger import Ledger
from stower.framework.core.placement.filters import unsuited
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line

MOST_NAMED_NODES = 32
_MOST_REMEMBERED = 4096


class Demands:
    def __init__(self, planner: Planner, ledger: Ledger) -> None:
        self._planner = planner
        self._ledger = ledger
        self._nodes: dict[Need, tuple[str, ...] | None] = {}
        self._revision = 0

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
        for line in planner.queue:
            if line.blocked and (nodes := self._wanted_on(line)) is not None:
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

    def _wanted_on(self, line: Line) -> tuple[str, ...] | None:
        """No names if any node will do, a few names if only some will, and None if none will."""
        need, held = line.need, self._planner.holds.on_node
        if need.ports or need.uses or need.devices or need.affinities or line.gang:
            return (
                None  # It may lack something other than room. It is asked for once it has a plan.
            )
        if line in self._planner.over_quota:
            return None
        if self._revision != self._ledger.roster_revision or len(self._nodes) > _MOST_REMEMBERED:
            self._revision, self._nodes = self._ledger.roster_revision, {}
        if need not in self._nodes:
            self._nodes[need] = self._suited(need)
        if not (nodes := self._nodes[need]) or not held:
            return nodes
        barred = {
            each.name for each, holds in held.items() if all(h.line is not line for h in holds)
        }
        return tuple(node for node in nodes if node not in barred) or None

    def _suited(self, need: Need) -> tuple[str, ...] | None:
        possible = [
            account
            for account in self._ledger.accounts.values()
            if account.ready
            and not account.draining
            and account.book.capacity.covers(need.resources)
        ]
        suited = [account.name for account in possible if not unsuited(need, account)]
        if len(suited) == len(possible):
            return ()
        return tuple(suited[:MOST_NAMED_NODES]) or None
