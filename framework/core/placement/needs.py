"""What a container's need comes to at present, given where its volumes and its group are."""

from collections.abc import Iterator

from stower.common.model.values import replace
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.filters import named_by, unsuited
from stower.framework.core.placement.image_copies import ImageCopies
from stower.framework.core.placement.need import CopyBlocker, Need
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.placement.shares import Shares
from stower.framework.core.placement.sites import Sites
from stower.framework.core.ties import Ties
from stower.framework.core.volumes.storage import Storage


class Needs:
    def __init__(
        self,
        ledger: Ledger,
        ties: Ties,
        storage: Storage,
        sites: Sites,
        ranking: Ranking,
        copies: ImageCopies,
        shares: Shares,
    ) -> None:
        self._copies = copies
        self._shares = shares
        self._ledger = ledger
        self._ties = ties
        self._storage = storage
        self._sites = sites
        self._ranking = ranking

    def of(self, container: Container) -> Need:
        return self.resolve(Need.of(container), container)

    def eventually(self, container: Container) -> Need:
        """Return the need as it will be once the copies of images that are under way have ended."""
        need = self.of(container)
        return replace(need, copy_blocker=None) if need.copy_blocker is CopyBlocker.BUSY else need

    def resolve(self, need: Need, container: Container) -> Need:
        """The first of those that seek each other may go anywhere."""
        if need.all_gpus:
            most, left = self._shares.gpu_limits(container.spec)
            least = replace(need.resources, milli_gpus=self._shares.least(container).milli_gpus)
            need = replace(need, resources=least, most_gpus=most, gpus_left=left)
        if need.local_image and (blocker := self._copies.blocker(need)):
            need = replace(need, copy_blocker=blocker)
        if need.uses:
            need = self._storage.resolve(self._ties.resolve(need))
        for rule in need.own:
            accounts = self._ledger.accounts.values()
            if not rule.negated and not any(any(named_by(rule, each)) for each in accounts):
                need = replace(need, affinities=tuple(r for r in need.affinities if r != rule))
        return self._sites.resolve(need, container) if need.split else need

    def homes_for(self, need: Need) -> Iterator[Account]:
        """The nodes on which those that share a network or volume could settle, best first.

        Others will have to follow the first member, so that goes where there is most room, and
        where those that are known already could run too, if there is such a node.
        """
        # A node that has just failed a companion is ruled out for that one, and only for a while.
        companions = {replace(Need.of(each), not_on="") for each in self._ties.companions(need)}
        resolved = (self._storage.resolve(self._ties.resolve(each)) for each in companions)
        others, found = [each for each in resolved if not each.waits], False
        for company in (others, []):
            for account in () if found else self._ranking.roomiest_first():
                if not any(unsuited(each, account) for each in (need, *company)):
                    found = True
                    yield account
