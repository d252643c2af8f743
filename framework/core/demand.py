"""What to ask the master for."""

from collections import Counter

from stower.common.protocol import Demand, Shape
from stower.framework.core.filters import unsuited
from stower.framework.core.ledger import Ledger
from stower.framework.core.planner import Planner
from stower.framework.core.queue import Line

MOST_NAMED_NODES = 32


def current_demand(planner: Planner, ledger: Ledger) -> Demand:
    """The nodes that we have plans for, and then the shapes that fit nowhere.

    The ledger alone would wake those. But room that comes free is lent at once to whoever has
    asked, so asking beforehand is what gets us our fair share of it, and saves a round trip.
    """
    planned = Counter(
        (account.plans[container].resources, account.name)
        for container, account in planner.planned.items()
    )
    shapes = [Shape(resources, count, (node,)) for (resources, node), count in planned.items()]
    for line in planner.queue:
        if line.wanted_on is None or line.wanted_on[0] != ledger.roster_revision:
            line.wanted_on = (ledger.roster_revision, _wanted_on(line, ledger))
        if (nodes := line.wanted_on[1]) is not None:
            shapes.append(Shape(line.need.resources, len(line.containers), nodes))
    return Demand(tuple(shapes))


def _wanted_on(line: Line, ledger: Ledger) -> tuple[str, ...] | None:
    """No names if any node will do, a few names if only some will, and None if none will."""
    need = line.need
    if need.ports or need.uses or need.devices:
        return None  # It may lack something other than room. It is asked for once it has a plan.
    possible = [
        account
        for node, account in ledger.nodes()
        if account.ready and not account.draining and node.capacity.covers(need.resources)
    ]
    suited = [account.name for account in possible if not unsuited(need, account)]
    if len(suited) == len(possible):
        return ()
    return tuple(suited[:MOST_NAMED_NODES]) or None
