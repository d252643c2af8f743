"""Goes through the queue, in its order, and finds each container a machine that is to come.

The planner has used all real room before. A machine that is ordered or booting keeps those for whom
it was bought, and takes more. Only for the rest are machines chosen.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import replace
from stower.framework.core.container import Container, Phase
from stower.framework.core.ledger import Account
from stower.framework.core.model.shared import Key
from stower.framework.core.placement.chooser import Seat
from stower.framework.core.placement.filters import never, obstacle
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line
from stower.framework.core.pool.limits import Allowance
from stower.framework.core.pool.machines import Machine, Machines
from stower.framework.core.pool.packing import Draft, Packer, Purchase, Wish
from stower.framework.core.pool.patience import Patience
from stower.framework.core.pool.types import Types
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties

MOST_WISHES = 1000  # In one pass, beside those that have a machine. The next takes up the rest.
MOST_RIDERS = 64  # Of a line whose types are out, which may yet go along on another's machine.


@dataclass(slots=True)
class Outlook:
    """What a pass has come to."""

    purchase: Purchase = field(default_factory=lambda: Purchase([], None, ""))
    coming: dict[Machine, Draft] = field(default_factory=dict)
    wanted: set[Account] = field(default_factory=set)  # Nodes that a gang counts on.
    waits: dict[Line, str] = field(default_factory=dict)  # For those that have no machine.


class Buyer:
    def __init__(
        self,
        registry: Registry,
        ties: Ties,
        planner: Planner,
        machines: Machines,
        types: Types,
        packer: Packer,
    ) -> None:
        self._registry = registry
        self._ties = ties
        self._planner = planner
        self._machines = machines
        self._types = types
        self._packer = packer

    def look(self, allowance: Allowance, patience: Patience) -> Outlook:
        """Lines that have used up attempts go last, so that a hopeless one blocks nobody."""
        outlook, planner = Outlook(waits=patience.resting()), self._planner
        lines = [line for line in planner.queue if not (line.missing or line in planner.over_quota)]
        lines = [line for line in lines if line not in outlook.waits]
        with contextlib.ExitStack() as trials:
            seats = {line: self._seat_some(line, trials) for line in lines if line.gang}
            seated = {seat.container for each in seats.values() for seat in each}
            wishing = _Wishing(self._planner, self._ties, self._types, seated)
            self._keep_seats(outlook, wishing)
            rows = [self._row(line, wishing, outlook) for line in lines]
            wishes = list(
                itertools.islice(
                    filter(None, map(wishing.of, planner.shares.forecast(rows))), MOST_WISHES
                )
            )
        wishes.sort(key=lambda each: patience.attempts.get(each.line, 0))
        coming = sorted(outlook.coming.values(), key=lambda each: -len(each.wishes))
        wishes = [wish for wish in wishes if not any(each.take(wish) for each in coming)]
        outlook.purchase = self._whole_gangs(wishes, allowance)
        chosen = {wish for draft in outlook.purchase.drafts for wish in draft.wishes}
        unserved = {wish.line: wish for wish in reversed(wishes) if wish not in chosen}
        for line, wish in unserved.items():
            outlook.waits[line] = self._why_out(wish) or outlook.purchase.limit
        outlook.wanted = {
            s.account for line in seats if line not in outlook.waits for s in seats[line]
        }
        return outlook

    def _seat_some(self, line: Line, trials: contextlib.ExitStack) -> list[Seat]:
        """Part of a gang may fit as things are."""
        chooser = self._planner.chooser
        seats = trials.enter_context(chooser.trial())
        for member, _ in chooser.members(line.front()):
            chooser.try_seat(seats, line, member)
        return seats

    def _keep_seats(self, outlook: Outlook, wishing: "_Wishing") -> None:
        """Packing them afresh could come out worse, and buy for them a second time."""
        for machine in self._machines:
            kind = self._types.by_name.get(machine.record.type)
            if machine.is_coming and kind and not machine.record.held:
                draft = outlook.coming[machine] = Draft(kind)
                for container in map(self._registry.by_id.get, machine.record.meant):
                    if container and (wish := wishing.of(container, draft)):
                        draft.take(wish)

    def _row(self, line: Line, wishing: "_Wishing", outlook: Outlook) -> list[Container]:
        """Those of a line for which machines are sought."""
        waiting = (
            each
            for each in (line.front() if line.gang else line.containers)
            if each not in wishing.served
        )
        if (first := next(waiting, None)) is None:
            return []
        need = self._planner.needs.eventually(first)
        if need.node or need.waits:
            return []
        types = [kind for sized in need.sizes() for kind in self._types.holding(sized)]
        if not types:
            outlook.waits[line] = self._why_no_type(need)
        count = MOST_WISHES if line.gang or not all(map(self._types.is_out, types)) else MOST_RIDERS
        return [first, *itertools.islice(waiting, count - 1)] if types else []

    def _whole_gangs(self, wishes: list[Wish], allowance: Allowance) -> Purchase:
        """Machines for a part of a gang would only stand idle."""
        purchase = self._packer.pack(wishes, allowance)
        chosen = {wish for draft in purchase.drafts for wish in draft.wishes}
        begun = {wish.line for wish in chosen if wish.line.gang}
        if not (cut := next((w for w in wishes if w.line in begun and w not in chosen), None)):
            return purchase
        if purchase.stopped is None:
            return self._whole_gangs([w for w in wishes if w.line is not cut.line], allowance)
        ahead = itertools.takewhile(lambda each: each.line is not cut.line, wishes)
        rest = self._whole_gangs(list(ahead), allowance)
        return rest if rest.stopped else Purchase(rest.drafts, cut, purchase.limit)

    def _why_out(self, wish: Wish) -> str:
        eligible = self._packer.eligible(wish)
        if all(map(self._types.is_out, eligible)):
            return "; ".join(f"type {each.name} is out ({each.trouble})" for each in eligible[:3])
        return ""

    def _why_no_type(self, need: Need) -> str:
        types = self._types.by_name.values()
        if short := next((each for each in types if not never(need, each.promised)), None):
            return f"type {short.name} {short.shortfall or 'joined with a label that rules it out'}"
        return "no type of machine would do"


class _Wishing:
    """Says, one container after another, what would have to be bought for it."""

    def __init__(self, planner: Planner, ties: Ties, types: Types, seated: set[Container]) -> None:
        self._planner = planner
        self._ties = ties
        self._types = types
        self.served = seated
        self._needs: dict[Line, Need] = {}
        self._asked: defaultdict[str, Resources] = defaultdict(Resources)  # By user.
        self._supervisors: Counter[Resources] = Counter()
        self._tied: set[Key] = set()

    def of(self, container: Container, draft: Draft | None = None) -> Wish | None:
        """None if a machine would not help it. With `draft`, in a size that fits there."""
        line, shares = self._planner.queue.line_of.get(container), self._planner.shares
        if line is None or line.missing or container in self.served:
            return None
        if line.gang or line not in self._needs:
            self._needs[line] = self._planner.needs.eventually(container)
        if not self._tied.isdisjoint((whole := self._needs[line]).uses):
            return None  # It will follow another.
        for need in self._sizes(whole, draft):
            size = need.resources
            if shares.over_quota(line.user, self._asked[line.user] + size):
                continue
            if (
                need.supervisor
                and not line.gang
                and not shares.supervisor_places(size, self._supervisors)
            ):
                continue
            self.served.add(container)
            self._asked[line.user] += size
            self._supervisors[size] += need.supervisor
            self._tied.update(need.uses)
            return Wish(container, line, need, self._types.holding(need))
        return None

    def _sizes(self, need: Need, draft: Draft | None) -> Iterator[Need]:
        """By preference, and those whose types are all out last."""
        sizes = list(need.sizes())
        if need.uses:  # Its companions must come to the same machine, so that is for them all.
            others = (
                each
                for each in self._ties.companions(need)
                if each.status.phase is not Phase.EXITED
            )
            sizes.insert(
                0, replace(need, resources=sum((each.spec.least for each in others), NOTHING))
            )
        if draft is not None:
            return (each for each in sizes if not obstacle(each, draft.account))
        able = [
            (each, [t for t in self._types.holding(each) if not obstacle(each, t.real)])
            for each in sizes
        ]
        ranked = sorted(able, key=lambda pair: all(map(self._types.is_out, pair[1])))
        return (each for each, types in ranked if types)
