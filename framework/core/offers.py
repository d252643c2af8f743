"""Packs containers on offers, and answers every offer in the step in which it came."""

from collections import deque
from collections.abc import Callable

from stower.common.model.protocol import Accept, Decline, Offer, Task
from stower.common.model.resources import NOTHING, Claim, Resources
from stower.common.model.values import Value
from stower.common.runtime.step import Context
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.planner import Planner

HISTORY = 200
# We ask only for what we can use, so an unused offer is one that crossed a change of demand.
# The filter is there to keep a disagreement with the master from becoming a busy loop.
REFUSE_SECONDS = 1.0
_MOST_CONFIG_BYTES = 16 << 20  # Of one accept, which must fit in one message.


class OfferRecord(Value, frozen=True):
    """What became of the offers of one node in one step."""

    at: float
    ids: tuple[str, ...]
    node: str
    offered: Resources
    packed: tuple[tuple[str, Resources], ...]  # Containers, by name.
    declined: Resources


class Offers:
    def __init__(
        self,
        context: Context[Effect],
        ledger: Ledger,
        planner: Planner,
        launch: Callable[[Container, Account, Claim], Task],
    ) -> None:
        self._context = context
        self._ledger = ledger
        self._planner = planner
        self._launch = launch
        self.in_hand: dict[str, Offer] = {}
        self.history: deque[OfferRecord] = deque(maxlen=HISTORY)

    def receive(self, offer: Offer) -> None:
        self.in_hand[offer.id] = offer
        self._planner.plans.offered(self._ledger.account(offer.node))

    def answer(self) -> None:
        by_node: dict[Account, list[Offer]] = {}
        for offer in self.in_hand.values():
            by_node.setdefault(self._ledger.account(offer.node), []).append(offer)
        self.in_hand.clear()
        # Those that we have plans for go first, so that the others find only what is left over.
        for account in sorted(by_node, key=lambda each: not each.plans):
            offers = by_node[account]
            room = sum((offer.resources for offer in offers), NOTHING)
            if not account.plans and not account.failures:
                self._planner.bring_plans_to(account, room)
            self._pack(account, tuple(offer.id for offer in offers), room)

    def _pack(self, account: Account, ids: tuple[str, ...], offered: Resources) -> None:
        room, config_bytes = offered, 0
        tasks, packed = [], []
        for container in self._planner.plans.on(account):
            claim = account.plans[container]
            if room.covers(claim.resources) and config_bytes < _MOST_CONFIG_BYTES:
                room -= claim.resources
                config_bytes += len(container.spec.config.data)
                tasks.append(self._launch(container, account, claim))
                packed.append((container.name, claim.resources))
        if tasks:
            self._context.emit(Accept(account.name, ids, tuple(tasks)))
        else:
            self._context.emit(Decline(ids, REFUSE_SECONDS))
        now = self._context.now
        self.history.append(OfferRecord(now, ids, account.name, offered, tuple(packed), room))
