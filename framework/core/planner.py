"""Chooses a node for each waiting container, among all nodes, before any is offered.

A plan is a claim in the ledger, so each choice sees the earlier ones. It is not stored, and is
given up, at no cost to the container, if the room goes to someone else first.
"""

import heapq
from collections.abc import Iterable

from stower.common.resources import NOTHING
from stower.common.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container
from stower.framework.core.events import Effect
from stower.framework.core.filters import claim_on, held_image, obstacle, unsuited
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.queue import Line, Need, Queue
from stower.framework.core.ties import Ties

OFFER_SECONDS = 1.0  # An offer takes milliseconds, unless another framework sits on the room.
WITHHELD_SECONDS = 5.0


class Planner:
    def __init__(
        self, context: Context[Effect], ledger: Ledger, catalog: Catalog, ties: Ties
    ) -> None:
        self._context = context
        self._holders = catalog.image_holders
        self._ties = ties
        self._ledger = ledger
        self.queue = Queue()
        self.planned: dict[Container, Account] = {}
        self.arrivals: dict[Container, None] = {}  # Joined or rejoined the queue in this step.

    def add(self, container: Container) -> None:
        self.queue.add(container)
        self.arrivals[container] = None

    def remove(self, container: Container) -> None:
        if container in self.planned:
            self.end_plan(container, None)
        else:
            self.queue.remove(container)

    def end_plan(self, container: Container, task: str | None) -> None:
        account = self.planned.pop(container)
        self._ledger.end_plan(account, container, task)
        if task is None:
            self._ties.plan(container, None)
        if not account.plans:
            self._context.timers.cancel(("offer", account))

    def need(self, container: Container) -> Need:
        return self._ties.resolve(Need.of(container))

    def has_other_node(self, container: Container) -> bool:
        need = self.need(container)
        return any(not unsuited(need, account) for account in self._ledger.accounts.values())

    def reconsider(self, container: Container) -> None:
        """Call when what a container needs has changed. It keeps its place, if it has one."""
        if container in self.queue or container in self.planned:
            self.remove(container)
            self.add(container)

    def move(self, container: Container, account: Account) -> None:
        self.remove(container)
        self._plan(container, account, Need.of(container))

    def offered(self, account: Account) -> None:
        if account.plans:
            self._await_offer(account)
        self._set_withheld(account, False)

    def run(self) -> None:
        """Plan for all that fits, in the order of the queue."""
        disturbed, self._ledger.disturbed = self._ledger.disturbed, {}
        for account in disturbed:
            self._revoke_broken_plans(account)
        if self._ties.take_change():
            for line in self.queue:
                if line.need.uses:
                    line.blocked, line.wanted_on = False, None
        opened, self._ledger.opened = list(self._ledger.opened), {}
        heads = [_head(line) for line in self.queue if opened or not line.blocked]
        heapq.heapify(heads)
        while heads:
            line = heapq.heappop(heads)[-1]
            if (chosen := self._choose(line, opened)) is None:
                line.blocked = True
                continue
            container = line.containers[0]
            self.queue.remove(container)
            self._plan(container, chosen, line.need)
            if line.containers:
                heapq.heappush(heads, _head(line))

    def _choose(self, line: Line, opened: list[Account]) -> Account | None:
        """Pack: the fullest node that will do, which keeps large gaps for large containers."""
        need, ledger = self._ties.resolve(line.need), self._ledger
        candidates: Iterable[Account]
        if need.node:
            candidates = [ledger.account(need.node)]
        elif need.uses:
            candidates = self.homes_for(need)
        elif line.blocked:
            candidates = sorted(opened, key=_fullness)
        else:
            candidates = (ledger.accounts[name] for name in ledger.index.fitting(need.resources))
        chosen = _first_trusted(account for account in candidates if not obstacle(need, account))
        if chosen and need.image_ids and not need.uses and not held_image(need, chosen):
            holders = (
                each
                for each in self._holders(need.image_ids)
                if not each.failures and not obstacle(need, each)
            )
            return min(holders, key=_fullness, default=chosen)  # That saves a pull.
        return chosen

    def homes_for(self, need: Need) -> list[Account]:
        """The nodes on which a group could settle, best first.

        Others will have to follow the first member, so that goes where there is most room, and
        where those that are known already could run too, if there is such a node.
        """
        suited = [each for each in self._ledger.accounts.values() if not unsuited(need, each)]
        others = {self.need(each) for each in self._ties.companions(need)}
        others = {other for other in others if not other.waits}
        for_all = [each for each in suited if not any(unsuited(other, each) for other in others)]
        return sorted(for_all or suited, key=lambda each: (-each.book.free.milli_cpus, each.name))

    def _plan(self, container: Container, account: Account, need: Need) -> None:
        if not account.plans:
            self._await_offer(account)
        self.planned[container] = account
        self._ties.plan(container, account.name)
        self._ledger.plan(account, container, claim_on(account, need))

    def _revoke_broken_plans(self, account: Account) -> None:
        """Plan the node afresh: whoever is first in the queue keeps what room is left."""
        intact = account.book.excess == NOTHING and not any(
            claim.ports or claim.devices or unsuited(Need.of(container), account)
            for container, claim in account.plans.items()
        )
        if not intact or account.withheld:
            for container in list(account.plans):
                self.end_plan(container, None)
                self.add(container)

    def _await_offer(self, account: Account) -> None:
        key = ("offer", account)
        self._context.after(OFFER_SECONDS, key, lambda: self._set_withheld(account, True))

    def _set_withheld(self, account: Account, withheld: bool) -> None:
        key = ("withheld", account)
        if withheld:
            self._context.after(WITHHELD_SECONDS, key, lambda: self._set_withheld(account, False))
        else:
            self._context.timers.cancel(key)
        if account.withheld != withheld:
            account.withheld = withheld
            self._ledger.standing_changed(account)


def _first_trusted(accounts: Iterable[Account]) -> Account | None:
    """A node whose last launch failed is the last resort, or it would attract all the work."""
    last_resort = None
    for account in accounts:
        if not account.failures:
            return account
        last_resort = last_resort or account
    return last_resort


def _fullness(account: Account) -> tuple[tuple[int, int, int], str]:
    return (account.book.free.amounts(), account.name)


def _head(line: Line) -> tuple[tuple[int, int], str, Line]:
    first = line.containers[0]
    return (first.rank, first.id, line)
