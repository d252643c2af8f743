"""Containers that have been given a node, and wait for its offer.

A plan is a claim in the ledger, so each choice sees the earlier ones. It is not stored, and is
given up, at no cost to the container, if the room goes to someone else first.
"""

from collections.abc import Iterator

from stower.common.resources import NOTHING
from stower.common.step import Context
from stower.framework.core.container import Container
from stower.framework.core.events import Effect
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.chooser import Seat
from stower.framework.core.placement.filters import unsuited
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.shares import Shares

WITHHELD_SECONDS = 5.0


class Plans:
    def __init__(
        self, context: Context[Effect], ledger: Ledger, shares: Shares, offer_seconds: float
    ) -> None:
        self._offer_seconds = offer_seconds
        self._context = context
        self._ledger = ledger
        self._shares = shares
        self.seats: dict[Container, Seat] = {}  # In the order in which they were made.

    def __contains__(self, container: Container) -> bool:
        return container in self.seats

    def make(self, seat: Seat) -> None:
        container, account = seat.container, seat.account
        if not account.plans:
            self._await_offer(account)
        self.seats[container] = seat
        self._ledger.plan(account, container, seat.claim)
        self._shares.count(container, seat.claim.resources)

    def end(self, container: Container, task: str | None) -> None:
        """It has become this task, or else is given up."""
        account = self.seats.pop(container).account
        self._ledger.end_plan(account, container, task)
        if task is None:
            self._shares.count(container, NOTHING)
            if any(each.spec.affinities for each in account.plans):  # They may have counted on it.
                self._ledger.disturbed[account] = None
        if not account.plans:
            self._context.timers.cancel(("offer", account))

    def offered(self, account: Account) -> None:
        if account.plans:
            self._await_offer(account)
        self._set_withheld(account, False)

    def revoke_broken(self) -> Iterator[Container]:
        """A node is planned afresh, so that whoever is first in the queue keeps what is left."""
        disturbed, self._ledger.disturbed = self._ledger.disturbed, {}
        for account in disturbed:
            intact = account.book.excess == NOTHING and not any(
                claim.ports
                or claim.devices
                or each.spec.affinities
                or unsuited(Need.of(each), account)
                for each, claim in account.plans.items()
            )
            if not intact or account.withheld:
                for container in list(account.plans):
                    self.end(container, None)
                    yield container
                self._ledger.disturbed.pop(account, None)

    def _await_offer(self, account: Account) -> None:
        key = ("offer", account)
        self._context.after(self._offer_seconds, key, lambda: self._set_withheld(account, True))

    def _set_withheld(self, account: Account, withheld: bool) -> None:
        key = ("withheld", account)
        if withheld:
            self._context.after(WITHHELD_SECONDS, key, lambda: self._set_withheld(account, False))
        else:
            self._context.timers.cancel(key)
        if account.withheld != withheld:
            account.withheld = withheld
            self._ledger.standing_changed(account)
