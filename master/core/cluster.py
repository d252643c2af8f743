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
class NodeEntry:
    """A node. It is ready while it has a link."""

    info: Node
    epoch: int
    resources: NodeResources
    link: int | None = None
    draining: bool = False
    offers: dict[str, OfferEntry] = field(default_factory=dict)
    offered: Resources = NOTHING
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    outside: dict[str, None] = field(default_factory=dict)  # The keys of claims that are no task's.
    removals: dict[str, Removed] = field(default_factory=dict)  # Unacknowledged, by container.
    holdings: dict[tuple[str, str], HoldingChanged] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def schedulable(self) -> bool:
        return self.link is not None and not self.draining

    @property
    def event(self) -> NodeChanged:
        return NodeChanged(self.info, unreachable=self.link is None, draining=self.draining)

    @property
    def available(self) -> Resources:
        """Room that is neither claimed nor offered."""
        return self.resources.free.beyond(self.offered) if self.schedulable else NOTHING


@dataclass(slots=True, eq=False)
class ResourceRequest:
    """One shape of a framework's demand."""

    resources: Resources
    nodes: tuple[str, ...]
    count: int = 0
    granted: int = 0  # How many of them the open offers were made for.
    exhausted: bool = False  # It fitted nowhere, so only a node that gains room can help.
    filtered_nodes: set[str] = field(default_factory=set)  # Nodes under a filter.


@dataclass(slots=True, eq=False)
class FrameworkEntry:
    """A framework. Its tasks count toward its share whether or not it is connected."""

    name: str
    weight: float
    epoch: int = 0
    link: int | None = None
    follows_claims: bool = False
    requests: dict[tuple[Resources, tuple[str, ...]], ResourceRequest] = field(default_factory=dict)
    offers: dict[str, OfferEntry] = field(default_factory=dict)
    allocated: Resources = NOTHING  # By its tasks and its open offers.
    holds: dict[str, list[Hold]] = field(default_factory=dict)  # By node.
    unresponsive: bool = False  # It let its last offer expire.


@dataclass(slots=True, eq=False)
class OfferEntry:
    """An open offer."""

    id: str
    framework: FrameworkEntry
    node: NodeEntry
    resources: Resources = NOTHING
    grants: dict[ResourceRequest, int] = field(default_factory=dict)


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
        self.nodes: dict[str, NodeEntry] = {}
        self.frameworks: dict[str, FrameworkEntry] = {}
        self.tasks: dict[str, TaskEntry] = {}
        self.forgotten: dict[tuple[str, str], Node] = {}  # By name and instance.
        self.destroyed: deque[Node] = deque()  # Those of them that cannot return, oldest first.
        self.capacity = NOTHING
        self._weights = weights

    def framework(self, name: str) -> FrameworkEntry:
        if name not in self.frameworks:
            self.frameworks[name] = FrameworkEntry(name, self._weights.get(name, 1.0))
        return self.frameworks[name]

    def describe(self, info: Node, epoch: int) -> NodeEntry:
        """Add a node, or change what is known of it."""
        if info.name not in self.nodes:
            self.nodes[info.name] = NodeEntry(info, epoch, NodeResources())
        node = self.nodes[info.name]
        self.capacity = self.capacity - node.resources.capacity + info.capacity
        node.info, node.epoch, node.resources.capacity = info, epoch, info.capacity
        return node

    def send(self, peer: NodeEntry | FrameworkEntry, message: Message) -> None:
        if peer.link is not None:
            self.context.emit(Send(peer.link, message))

    def announce(self, event: FrameworkEvent) -> None:
        for framework in self.frameworks.values():
            self.send(framework, event)

    def tell_followers(self, event: FrameworkEvent, but: FrameworkEntry | None = None) -> None:
        for framework in self.frameworks.values():
            if framework.follows_claims and framework is not but:
                self.send(framework, event)
