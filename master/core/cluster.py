"""What the master knows: nodes, frameworks, and the tasks and offers between them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from stower.common.model.node_resources import NodeResources
from stower.common.model.protocol import (
    FrameworkEvent,
    Hold,
    HoldingChanged,
    Node,
    NodeChanged,
    Removed,
    Update,
)
from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import Message, Value
from stower.common.runtime.step import Context, Send


class NodeRecord(Value, frozen=True):
    """Stored in "nodes", or "forgotten". Tasks are not stored: executors tell of them again."""

    node: Node
    epoch: int
    draining: bool = False
    destroyed: bool = False


@dataclass(slots=True, eq=False)
class Member:
    """A node. It is ready while it has a link."""

    node: Node
    epoch: int
    book: NodeResources
    link: int | None = None
    draining: bool = False
    offers: dict[str, Loan] = field(default_factory=dict)
    offered: Resources = NOTHING
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    outside: dict[str, None] = field(default_factory=dict)  # The keys of claims that are no task's.
    removals: dict[str, Removed] = field(default_factory=dict)  # Unacknowledged, by container.
    holdings: dict[tuple[str, str], HoldingChanged] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def open(self) -> bool:
        return self.link is not None and not self.draining

    @property
    def event(self) -> NodeChanged:
        return NodeChanged(self.node, unreachable=self.link is None, draining=self.draining)

    @property
    def spare(self) -> Resources:
        """Room that is neither claimed nor offered."""
        return self.book.free.beyond(self.offered) if self.open else NOTHING


@dataclass(slots=True, eq=False)
class Want:
    """One shape of a framework's demand."""

    resources: Resources
    nodes: tuple[str, ...]
    count: int = 0
    covered: int = 0  # How many of them the open offers were made for.
    exhausted: bool = False  # It fitted nowhere, so only a node that gains room can help.
    declined: set[str] = field(default_factory=set)  # Nodes under a filter.


@dataclass(slots=True, eq=False)
class Tenant:
    """A framework. Its tasks count toward its share whether or not it is connected."""

    name: str
    weight: float
    epoch: int = 0
    link: int | None = None
    follows_claims: bool = False
    wants: dict[tuple[Resources, tuple[str, ...]], Want] = field(default_factory=dict)
    offers: dict[str, Loan] = field(default_factory=dict)
    held: Resources = NOTHING  # By its tasks and its open offers.
    holds: dict[str, list[Hold]] = field(default_factory=dict)  # By node.
    unresponsive: bool = False  # It let its last offer expire.


@dataclass(slots=True, eq=False)
class Loan:
    """An open offer."""

    id: str
    tenant: Tenant
    member: Member
    resources: Resources = NOTHING
    covers: dict[Want, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class TaskEntry:
    """A task, from its launch until its end is acknowledged."""

    update: Update
    may_start: bool = True  # False until the executor has been sent Proceed.
    gated: bool = False  # Proceed is its framework's to say.
    awaited: bool = True  # Its framework has something to do once it is STARTING.
    reserved: Resources = NOTHING  # It counts as at least this, while its limits are being raised.


class Cluster:
    def __init__(self, context: Context[Send], weights: Mapping[str, float]) -> None:
        self.context = context
        self.members: dict[str, Member] = {}
        self.tenants: dict[str, Tenant] = {}
        self.tasks: dict[str, TaskEntry] = {}
        self.forgotten: dict[tuple[str, str], Node] = {}  # By name and instance.
        self.destroyed: deque[Node] = deque()  # Those of them that cannot return, oldest first.
        self.capacity = NOTHING
        self._weights = weights

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            self.tenants[name] = Tenant(name, self._weights.get(name, 1.0))
        return self.tenants[name]

    def describe(self, node: Node, epoch: int) -> Member:
        """Add a node, or change what is known of it."""
        if node.name not in self.members:
            self.members[node.name] = Member(node, epoch, NodeResources())
        member = self.members[node.name]
        self.capacity = self.capacity - member.book.capacity + node.capacity
        member.node, member.epoch, member.book.capacity = node, epoch, node.capacity
        return member

    def send(self, peer: Member | Tenant, message: Message) -> None:
        if peer.link is not None:
            self.context.emit(Send(peer.link, message))

    def announce(self, event: FrameworkEvent) -> None:
        for tenant in self.tenants.values():
            self.send(tenant, event)

    def tell_followers(self, event: FrameworkEvent, but: Tenant | None = None) -> None:
        for tenant in self.tenants.values():
            if tenant.follows_claims and tenant is not but:
                self.send(tenant, event)
