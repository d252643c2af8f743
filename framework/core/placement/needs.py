"""What a container's need comes to at present, given where its volumes and its group are."""

from collections.abc import Iterator

from msgspec.structs import replace

from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.placement.filters import named_by, unsuited
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.placement.sites import Sites
from stower.framework.core.ties import Ties
from stower.framework.core.volumes.storage import Storage


class Needs:
    def __init__(
        self, ledger: Ledger, ties: Ties, storage: Storage, sites: Sites, ranking: Ranking
    ) -> None:
        self._ledger = ledger
        self._ties = ties
        self._storage = storage
        self._sites = sites
        self._ranking = ranking

    def of(self, container: Container) -> Need:
        return self.resolve(Need.of(container), container)

    def resolve(self, need: Need, container: Container) -> Need:
        """The first of those that seek each other may go anywhere."""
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
        companions = set(map(Need.of, self._ties.companions(need)))
        resolved = (self._storage.resolve(self._ties.resolve(each)) for each in companions)
        others, found = [each for each in resolved if not each.waits], False
        for company in (others, []):
            for account in () if found else self._ranking.roomiest_first():
                if not any(unsuited(each, account) for each in (need, *company)):
                    found = True
                    yield account
