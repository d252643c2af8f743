"""Containers that have been given a node, and wait for its offer.

A plan is a claim in the ledger, so each choice sees the earlier ones. It is not stored, and is
given up, at no cost to the container, if the room goes to someone else first. If the node lacks an
image that no registry has, the offer is asked for only when the image has been copied there.
"""

from collections.abc import Iterator

from stower.common.model.resources import NOTHING
from stower.common.runtime.step import Context
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.chooser import Seat
from stower.framework.core.placement.filters import lacks_local_image, unsuited
from stower.framework.core.placement.image_copies import ImageCopies
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.shares import Shares

WITHHELD_SECONDS = 5.0


class Plans:
    def __init__(
        self,
        context: Context[Effect],
        ledger: Ledger,
        shares: Shares,
        copies: ImageCopies,
        offer_seconds: float,
    ) -> None:
        self._offer_seconds = offer_seconds
        self._context = context
        self._ledger = ledger
        self._shares = shares
        self._copies = copies
        self.seats: dict[Container, Seat] = {}  # These await an offer, oldest first.
        self.awaiting_image: dict[Container, Seat] = {}

    def __contains__(self, container: Container) -> bool:
        return container in self.seats or container in self.awaiting_image

    def on(self, account: Account) -> list[Container]:
        """Return the containers that an offer of this node would launch."""
        return [each for each in account.plans if each in self.seats]

    def make(self, seat: Seat) -> None:
        container, account = seat.container, seat.account
        self._ledger.plan(account, container, seat.claim)
        self._shares.count(container, seat.claim.resources)
        if container.spec.image_ids and lacks_local_image(need := Need.of(container), account):
            self.awaiting_image[container] = seat
            self._copies.request(account, need, container.spec)
        else:
            self._ask_for_offer(seat)

    def _ask_for_offer(self, seat: Seat) -> None:
        self.seats[seat.container] = seat
        if ("offer", seat.account) not in self._context.timers:
            self._await_offer(seat.account)

    def copy_ended(self, account: Account) -> Iterator[Container]:
        """Let the plans go on whose image has come. Give up, and yield, those whose copy failed."""
        for container in [each for each in account.plans if each in self.awaiting_image]:
            need = Need.of(container)
            if not lacks_local_image(need, account):
                self._ask_for_offer(self.awaiting_image.pop(container))
            elif need.image_key not in account.incoming_images:
                self.end(container, None)
                yield container

    def end(self, container: Container, task: str | None) -> None:
        """It has become this task, or else is given up."""
        account = (self.seats.pop(container, None) or self.awaiting_image.pop(container)).account
        self._ledger.end_plan(account, container, task)
        if task is None:
            self._shares.count(container, NOTHING)
            if any(each.spec.affinities for each in account.plans):  # They may have counted on it.
                self._ledger.disturbed[account] = None
        if not any(each in self.seats for each in account.plans):
            self._context.timers.cancel(("offer", account))

    def offered(self, account: Account) -> None:
        if self.on(account):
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
