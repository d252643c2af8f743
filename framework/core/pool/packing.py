"""Packs waiting containers on machines that do not exist yet, and chooses those machines.

The cheapest set is NP-hard to find, so this is greedy. For the first container that has no place,
a machine of each type is filled, and the one that carries most worth for its price is taken. Then
any two that one cheaper machine could replace are merged.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stower.common.model.resources import Claim, tightest_devices
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account
from stower.framework.core.placement.filters import disk_asked, obstacle, unmet_wishes
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.queue import Line
from stower.framework.core.pool.limits import Allowance
from stower.framework.core.pool.types import Type

MOST_MERGED = 16  # Of the machines that were chosen last, which are the emptiest.


@dataclass(slots=True, eq=False)
class Wish:
    container: Container
    line: Line
    need: Need
    types: list[Type]  # Those that could be bought for it, cheapest first.
    worth: float = field(init=False)  # The least that its room could cost, with none wasted.

    def __post_init__(self) -> None:
        size = self.need.resources
        costs = (each.price * size.dominant_share(each.real.book.capacity) for each in self.types)
        self.worth = min(costs, default=0.0)


class Draft:
    """A machine of a type, with those who would go on it."""

    def __init__(self, kind: Type) -> None:
        assert kind.real.node is not None
        self.type = kind
        self.account = Account.imagined(kind.real.node, kind.real.region)
        self.account.verdicts = kind.real.verdicts
        self.wishes: list[Wish] = []
        self.worth = 0.0

    def take(self, wish: Wish) -> bool:
        need, account = wish.need.on(self.account), self.account
        if obstacle(need, account):
            return False
        devices = tightest_devices(need.resources.milli_gpus, account.book.gaps)
        account.plans[wish.container] = claim = Claim(need.resources, need.ports, devices)
        account.book.set(wish.container, claim)
        account.disk_used += disk_asked(need)
        self.wishes.append(wish)
        self.worth += wish.worth
        return True

    @property
    def value(self) -> float:
        return round(self.worth / self.type.price, 9)


class Purchase(NamedTuple):
    drafts: list[Draft]  # In the order in which to buy them.
    stopped: Wish | None  # The first for which the allowance did not do.
    limit: str


class Packer:
    def __init__(self, is_out: Callable[[Type], bool], price_factor: float) -> None:
        self._is_out = is_out
        self._factor = price_factor

    def eligible(self, wish: Wish) -> list[Type]:
        """Those that it alone is worth."""
        return [each for each in wish.types if each.price <= self._factor * wish.types[0].price]

    def pack(self, wishes: Sequence[Wish], allowance: Allowance) -> Purchase:
        """They are in the order of the queue. If machines are scarce, larger ones are better."""
        purchase = self._pack(wishes, allowance, large=False)
        if purchase.stopped and purchase.limit == allowance.why_no_machine and allowance.machines:
            return self._pack(wishes, allowance, large=True)
        return purchase

    def _pack(self, wishes: Sequence[Wish], allowance: Allowance, large: bool) -> Purchase:
        shapes: dict[tuple[int, Need], dict[Wish, None]] = {}
        for wish in sorted(wishes, key=lambda each: (-each.line.priority, -each.worth)):
            shapes.setdefault((wish.line.priority, wish.need), {})[wish] = None
        drafts: list[Draft] = []
        money, hopeless = allowance.money, set[Need]()
        for head in wishes:
            if head not in shapes.get((head.line.priority, head.need), ()) or head.need in hopeless:
                continue
            if len(drafts) >= allowance.machines and not all(
                map(self._is_out, self.eligible(head))
            ):
                return Purchase(self._merged(drafts), head, allowance.why_no_machine)
            if len(drafts) >= allowance.machines or not (
                options := self._options(head, shapes.values())
            ):
                hopeless.add(head.need)
                continue
            if not (options := [each for each in options if each.type.price <= money]):
                return Purchase(self._merged(drafts), head, allowance.why_no_money)
            drafts.append(best := self._best(head, options, large))
            money -= best.type.price
            for wish in best.wishes:
                del shapes[key := (wish.line.priority, wish.need)][wish]
                if not shapes[key]:
                    del shapes[key]
        return Purchase(self._merged(drafts), None, "")

    def _options(self, head: Wish, shapes: Iterable[dict[Wish, None]]) -> list[Draft]:
        """A dearer type will do if it is within the factor for the head alone, or for its load."""
        filled = [draft for each in head.types if (draft := Draft(each)).take(head)]
        for draft, alike in itertools.product(filled, shapes):
            for wish in alike:
                if wish is not head and not draft.take(wish):
                    break
        best, eligible = max((each.value for each in filled), default=0), self.eligible(head)
        return [
            each
            for each in filled
            if not self._is_out(each.type)
            and (each.type in eligible or each.value * self._factor >= best)
        ]

    def _best(self, head: Wish, options: list[Draft], large: bool) -> Draft:
        """Of equals the cheapest, since a small machine is sooner empty."""
        least = max(each.value for each in options) / self._factor if large else 0
        return max(
            (each for each in options if each.value >= least),
            key=lambda d: (-unmet_wishes(head.need, d.account), d.worth if large else 0, d.value),
        )

    def _merged(self, drafts: list[Draft]) -> list[Draft]:
        first = max(len(drafts) - MOST_MERGED, 0)
        for one, other in itertools.combinations(range(first, len(drafts)), 2):
            if merged := self._one_for(drafts[one], drafts[other]):
                drafts[one] = merged
                del drafts[other]
                return self._merged(drafts)
        return drafts

    def _one_for(self, one: Draft, other: Draft) -> Draft | None:
        wishes = sorted([*one.wishes, *other.wishes], key=lambda each: -each.worth)
        used = one.account.book.used + other.account.book.used
        for kind in wishes[0].types:
            if kind.price >= one.type.price + other.type.price:
                break
            roomy = kind.real.book.capacity.covers(used) and not self._is_out(kind)
            if roomy and all(map((draft := Draft(kind)).take, wishes)):
                return draft
        return None
