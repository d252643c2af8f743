"""The framework's own accounts: for each node, its capacity and every claim on it.

The claims are those of our tasks, those that cluster events tell of, and our plans: containers
that we mean to launch there as soon as the node is offered.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from stower.common.docker.gpu_requests import names_card
from stower.common.docker.labels import POOL_TYPE, SPOT
from stower.common.model.node_resources import NodeResources
from stower.common.model.protocol import DOCKER, IMAGE, Holding, Node
from stower.common.model.resources import NOTHING, Claim, Resources
from stower.framework.core.container import Container
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.residents import Residents

NO_MASTER = "the master is unreachable"


@dataclass(slots=True, eq=False)
class Account:
    name: str
    node: Node | None = None  # None while we know only of claims on it.
    ready: bool = False
    draining: bool = False
    closed: str = ""  # Why its cluster lets nothing new onto it.
    leaving: bool = False  # The pool means to release it.
    spot: bool = False
    for_sale: bool = False  # It stands for a type of machine, and is no node.
    gone: bool = False  # By an operator's word.
    region: str = ""
    book: NodeResources = field(default_factory=NodeResources)
    plans: dict[Container, Claim] = field(default_factory=dict)
    others: set[str] = field(default_factory=set)  # Claims that are not our containers'.
    holdings: dict[tuple[str, str], Holding] = field(default_factory=dict)  # By kind and id.
    image_ids: dict[str, set[str]] = field(default_factory=dict)  # Of its images, by fingerprint.
    incoming_images: set[str] = field(default_factory=set)  # Being copied to it, by `image_key`.
    failed_images: dict[str, str] = field(default_factory=dict)  # Why a copy of each just failed.
    volumes: dict[Hashable, int] = field(default_factory=dict)  # The sizes that are on its disk.
    disk_used: int = 0
    # Volumes that could be claimed, by family and name.
    spares: dict[tuple[str, str], dict[str, SharedRecord]] = field(default_factory=dict)
    residents: Residents = field(default_factory=Residents)
    revision: int = 0  # The ledger's, when it last changed.
    verdicts: dict[tuple[Rule, ...], Rule | None] = field(default_factory=dict)  # A cache.
    withheld: bool = False  # We asked for an offer of it, and none came.
    failures: int = 0  # Launches that it has failed in a row.
    last_failure: str = ""
    failing: bool = False  # It gets nothing for a while. After that it is the last resort.

    @classmethod
    def imagined(cls, node: Node, region: str, for_sale: bool = False) -> "Account":
        """An empty node that is in no ledger."""
        spot, book = SPOT in node.labels, NodeResources(node.capacity)
        return cls(node.name, node, True, region=region, spot=spot, for_sale=for_sale, book=book)

    def held_image(self, ids: Iterable[str], fingerprint: str) -> str | None:
        """Return the id that an image has on this node, if the node has the image."""
        for image_id in ids:
            if (IMAGE, image_id) in self.holdings:
                return image_id
        return min(self.image_ids.get(fingerprint, ()), default=None)

    def devices_named(self, gpu_ids: Iterable[str]) -> tuple[int, ...]:
        """Return the positions of those of these cards that the node has."""
        cards = self.node.gpu_ids if self.node else ()
        positions = (
            next((at for at, card in enumerate(cards) if names_card(name, card)), None)
            for name in gpu_ids
        )
        return tuple(dict.fromkeys(at for at in positions if at is not None))

    @property
    def is_bought(self) -> bool:
        return self.node is not None and POOL_TYPE in self.node.labels

    @property
    def free_disk(self) -> int:
        return max(self.node.disk - self.disk_used, 0) if self.node else 0

    @property
    def used(self) -> Resources:
        """What is really taken: a plan takes nothing yet."""
        return self.book.used - sum((claim.resources for claim in self.plans.values()), NOTHING)


class Ledger:
    def __init__(self, residents: Callable[[str], Residents]) -> None:
        self._residents = residents
        self.capacity = NOTHING
        self.fixed = NOTHING  # The capacity of the ready nodes that no pool has bought.
        # The pool's types, and how many of each it may have.
        self.for_sale: dict[Account, int] = {}
        self.api_versions: Counter[str] = Counter()  # Of the nodes. "" for those with no engine.
        self.descriptions = 0  # Counts the changes to which nodes there are, and what each is.
        self.ready = 0
        self.engines: set[str] = set()  # The nodes whose engines answer.
        self.engines_lacking: dict[str, set[str]] = {}  # The nodes, by what their engines lack.
        self.accounts: dict[str, Account] = {}
        self.unindexed: dict[Account, None] = {}  # Changed since nodes were last ranked.
        self.connected = False
        self.trouble = NO_MASTER  # Why we are not connected, while we are not.
        self.complete = False  # We have been told of every node.
        self.opened: dict[Account, None] = {}  # Gained room or became usable since the last round.
        self.disturbed: dict[Account, None] = {}  # Changed under the plans that are on them.
        self.revision = 0  # Counts all changes.
        self.restated: dict[Account, None] = {}  # Changed in what they suit, since the last demand.
        self.sites: dict[str, dict[Account, None]] = {}  # Under "" the nodes that name none.
        self.late: dict[Account, None] = {}  # The nodes that follow no events.
        self._by_revision: dict[Account, None] = {}
        # Told when a container is planned for a node, and with None when that plan ends.
        self.plan_listeners: list[Callable[[Container, Account | None], object]] = []

    def account(self, name: str) -> Account:
        if name not in self.accounts:
            self.accounts[name] = Account(name, residents=self._residents(name))
        return self.accounts[name]

    def nodes(self) -> list[tuple[Node, Account]]:
        return [(account.node, account) for account in self.accounts.values() if account.node]

    def possible(self) -> Iterator[Account]:
        """The nodes, and those that the pool could add."""
        return itertools.chain(self.for_sale, self.accounts.values())

    def changed_since(self, revision: int) -> Iterator[Account]:
        return itertools.takewhile(lambda a: a.revision > revision, reversed(self._by_revision))

    def set_connection(self, connected: bool, complete: bool) -> None:
        self.connected, self.complete = connected, complete
        self.revision += 1

    def describe(self, node: Node, ready: bool, region: str) -> None:
        account = self.account(node.name)
        account.gone, account.region, account.spot = False, region, SPOT in node.labels
        self.capacity += node.capacity
        self.capacity -= account.node.capacity if account.node else NOTHING
        self._count(account, -1)
        account.node, account.ready, account.book.capacity = node, ready, node.capacity
        self._count(account, 1)
        account.verdicts.clear()
        self.standing_changed(account)

    def close(self, node: str, reason: str) -> None:
        account = self.account(node)
        account.closed = reason
        self.standing_changed(account)

    def lose_touch(self) -> None:
        """No node is ready any more."""
        self.ready, self.engines, self.fixed = 0, set(), NOTHING
        self.restated = dict.fromkeys(self.accounts.values())
        for account in self.accounts.values():
            account.ready = False
            self._changed(account, freed=False, disturbed=True)

    def forget(self, account: Account) -> None:
        self.capacity -= account.book.capacity
        self._count(account, -1)
        account.node, account.ready = None, False
        self.standing_changed(account)

    def discard(self, account: Account) -> None:
        """Of a node that is gone, and whose name will not be heard again."""
        self.accounts.pop(account.name, None)

    def _count(self, account: Account, sign: int) -> None:
        if (node := account.node) is not None:
            self.api_versions[node.api_version] += sign
            self.descriptions += 1
            self.ready += sign * account.ready
            for ability in node.engine_lacks:
                if sign > 0:
                    self.engines_lacking.setdefault(ability, set()).add(node.name)
                else:
                    self.engines_lacking[ability].discard(node.name)
            if (
                sign > 0
                and account.ready
                and DOCKER in node.runtimes
                and DOCKER not in node.runtimes_down
            ):
                self.engines.add(node.name)
            else:
                self.engines.discard(node.name)
            if account.ready and not account.is_bought:
                self.fixed = self.fixed + node.capacity if sign > 0 else self.fixed - node.capacity
            if sign > 0:
                self.sites.setdefault(node.site, {})[account] = None
                if node.report_seconds:
                    self.late[account] = None
            else:
                self.late.pop(account, None)
                del self.sites[node.site][account]
                if not self.sites[node.site]:
                    del self.sites[node.site]

    def standing_changed(self, account: Account) -> None:
        """Call after a change to whether, or for what, a node can be used."""
        self.restated[account] = None
        self._changed(account, freed=True, disturbed=True)

    def reopen(self, account: Account) -> None:
        """Call when a node has gained or lost something that a waiting container cares about."""
        self.restated[account] = None
        self._changed(account, freed=True, disturbed=False)

    def wake(self, account: Account) -> None:
        """Call when something other than a claim may have let a waiting container onto a node."""
        self._changed(account, freed=True, disturbed=False)

    def set_claim(self, node: str, key: Hashable, claim: Claim | None) -> None:
        account = self.account(node)
        if account.book.claims.get(key) != claim:
            self._changed(account, account.book.set(key, claim), disturbed=claim is not None)

    def set_other(self, node: str, key: str, claim: Claim | None) -> None:
        others = self.account(node).others
        others.add(key)
        if claim is None:
            others.remove(key)
        self.set_claim(node, ("other", key), claim)

    def set_volume(self, account: Account, key: Hashable, size: int) -> None:
        """This wakes nobody, for it may be part of a trial."""
        account.disk_used += size - account.volumes.pop(key, 0)
        if size:
            account.volumes[key] = size
        self._changed(account, freed=False, disturbed=False)

    def plan(self, account: Account, container: Container, claim: Claim) -> None:
        account.plans[container] = claim
        account.book.set(container, claim)
        self._changed(account, freed=False, disturbed=False)
        self._tell(container, account)

    def end_plan(self, account: Account, container: Container, task: str | None) -> None:
        """Make a plan's claim that of `task`, or else give it up."""
        claim = account.plans.pop(container)
        account.book.set(container, None)
        if task is None:
            self._changed(account, freed=True, disturbed=False)
        else:
            account.book.set(task, claim)
            self._changed(account, freed=False, disturbed=False)
        self._tell(container, None)

    def withdraw(self, account: Account, container: Container) -> None:
        """Take back a plan that was only being tried, and that nobody else has seen."""
        del account.plans[container]
        account.book.set(container, None)
        self._changed(account, freed=False, disturbed=False)
        self._tell(container, None)

    def _tell(self, container: Container, account: Account | None) -> None:
        spec = container.spec
        if spec.uses or spec.sticky or spec.split:
            for listener in self.plan_listeners:
                listener(container, account)

    def _changed(self, account: Account, freed: bool, disturbed: bool) -> None:
        self.revision += 1
        account.revision = self.revision
        self._by_revision.pop(account, None)
        self.unindexed[account] = self._by_revision[account] = None
        if freed:
            self.opened[account] = None
        if disturbed and account.plans:
            self.disturbed[account] = None
