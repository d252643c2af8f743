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
from stower.framework.core.autoscaler.limits import Allowance
from stower.framework.core.autoscaler.machine_types import NodeTemplate
from stower.framework.core.placement.filters import disk_asked, obstacle, unmet_preferences
from stower.framework.core.state.container import Container
from stower.framework.core.state.equivalence_class import EquivalenceClass
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import Requirements

MOST_MERGED = 16  # So many of the last machines to be chosen, the emptiest, may be merged.


@dataclass(slots=True, eq=False)
class ScaleUpRequest:
    """A container for which a machine is sought."""

    container: Container
    eq_class: EquivalenceClass
    need: Requirements
    types: list[NodeTemplate]  # These could be bought for it. The cheapest comes first.
    worth: float = field(init=False)  # Its room costs at least this, with none wasted.

    def __post_init__(self) -> None:
        size = self.need.resources
        costs = (
            each.price * size.dominant_share(each.real.resources.capacity) for each in self.types
        )
        self.worth = min(costs, default=0.0)


class MachineDraft:
    """A machine that does not exist yet, with the containers that would go on it."""

    def __init__(self, template: NodeTemplate) -> None:
        assert template.real.info is not None
        self.type = template
        self.node = NodeState.imagined(template.real.info, template.real.region)
        self.node.verdicts = template.real.verdicts
        self.requests: list[ScaleUpRequest] = []
        self.worth = 0.0

    def take(self, request: ScaleUpRequest) -> bool:
        need, node = request.need.on(self.node), self.node
        if obstacle(need, node):
            return False
        devices = tightest_devices(need.resources.milli_gpus, node.resources.gaps)
        node.plans[request.container] = claim = Claim(need.resources, need.ports, devices)
        node.resources.set(request.container, claim)
        node.disk_used += disk_asked(need)
        self.requests.append(request)
        self.worth += request.worth
        return True

    @property
    def value(self) -> float:
        return round(self.worth / self.type.price, 9)


class Purchase(NamedTuple):
    drafts: list[MachineDraft]  # They are to be bought in this order.
    stopped: ScaleUpRequest | None  # This is the first request that the allowance did not cover.
    limit: str


class BinPacker:
    def __init__(self, is_out: Callable[[NodeTemplate], bool], price_factor: float) -> None:
        self._is_out = is_out
        self._factor = price_factor

    def eligible(self, request: ScaleUpRequest) -> list[NodeTemplate]:
        """Return the types that are cheap enough to be bought for this container alone."""
        return [
            each for each in request.types if each.price <= self._factor * request.types[0].price
        ]

    def pack(self, requests: Sequence[ScaleUpRequest], allowance: Allowance) -> Purchase:
        """The requests are in the queue's order. If machines are scarce, larger ones are better."""
        purchase = self._pack(requests, allowance, large=False)
        if purchase.stopped and purchase.limit == allowance.why_no_machine and allowance.machines:
            return self._pack(requests, allowance, large=True)
        return purchase

    def _pack(
        self, requests: Sequence[ScaleUpRequest], allowance: Allowance, large: bool
    ) -> Purchase:
        shapes: dict[tuple[int, Requirements], dict[ScaleUpRequest, None]] = {}
        for request in sorted(requests, key=lambda each: (-each.eq_class.priority, -each.worth)):
            shapes.setdefault((request.eq_class.priority, request.need), {})[request] = None
        drafts: list[MachineDraft] = []
        money, hopeless = allowance.money, set[Requirements]()
        for head in requests:
            if (
                head not in shapes.get((head.eq_class.priority, head.need), ())
                or head.need in hopeless
            ):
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
            for request in best.requests:
                del shapes[key := (request.eq_class.priority, request.need)][request]
                if not shapes[key]:
                    del shapes[key]
        return Purchase(self._merged(drafts), None, "")

    def _options(
        self, head: ScaleUpRequest, shapes: Iterable[dict[ScaleUpRequest, None]]
    ) -> list[MachineDraft]:
        """A dearer type will do if it is within the factor for the head alone, or for its load."""
        filled = [draft for each in head.types if (draft := MachineDraft(each)).take(head)]
        for draft, alike in itertools.product(filled, shapes):
            for request in alike:
                if request is not head and not draft.take(request):
                    break
        best, eligible = max((each.value for each in filled), default=0), self.eligible(head)
        return [
            each
            for each in filled
            if not self._is_out(each.type)
            and (each.type in eligible or each.value * self._factor >= best)
        ]

    def _best(self, head: ScaleUpRequest, options: list[MachineDraft], large: bool) -> MachineDraft:
        """Of equal drafts the cheapest is taken, since a small machine is sooner empty."""
        least = max(each.value for each in options) / self._factor if large else 0
        return max(
            (each for each in options if each.value >= least),
            key=lambda d: (-unmet_preferences(head.need, d.node), d.worth if large else 0, d.value),
        )

    def _merged(self, drafts: list[MachineDraft]) -> list[MachineDraft]:
        first = max(len(drafts) - MOST_MERGED, 0)
        for one, other in itertools.combinations(range(first, len(drafts)), 2):
            if merged := self._one_for(drafts[one], drafts[other]):
                drafts[one] = merged
                del drafts[other]
                return self._merged(drafts)
        return drafts

    def _one_for(self, one: MachineDraft, other: MachineDraft) -> MachineDraft | None:
        requests = sorted([*one.requests, *other.requests], key=lambda each: -each.worth)
        used = one.node.resources.used + other.node.resources.used
        for template in requests[0].types:
            if template.price >= one.type.price + other.type.price:
                break
            roomy = template.real.resources.capacity.covers(used) and not self._is_out(template)
            if roomy and all(map((draft := MachineDraft(template)).take, requests)):
                return draft
        return None
