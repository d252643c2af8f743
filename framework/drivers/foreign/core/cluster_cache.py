"""The cluster as it was last reported to the framework, so that only changes are passed on."""

from collections import defaultdict

from stower.common.model.node_resources import NodeResources
from stower.common.model.protocol import ClaimChanged, Node, NodeChanged, Synced
from stower.common.model.resources import NOTHING, Claim
from stower.common.model.values import Message, Value
from stower.common.runtime.step import Context
from stower.framework.core.model.events import ClusterConnected, ClusterLost, NodeClosed


class ClusterCache:
    def __init__(self, context: Context[Value]) -> None:
        self._context = context
        self.connected = False
        self.nodes: dict[str, NodeChanged] = {}
        # These include the claims of our own tasks.
        self.resources: defaultdict[str, NodeResources] = defaultdict(NodeResources)
        # The nodes that have changed. The caller reads and clears this set.
        self.changed: set[str] = set()
        self._closed: dict[str, str] = {}
        self._others: dict[str, ClaimChanged] = {}

    def is_reachable(self, name: str) -> bool:
        return self.connected and name in self.nodes and not self.nodes[name].unreachable

    def is_open(self, name: str) -> bool:
        return self.is_reachable(name) and not self._closed[name]

    def describe(self, node: Node, reachable: bool, closed: str = "") -> None:
        if self._closed.get(node.name, "") != closed:
            self._context.emit(NodeClosed(node.name, closed))
            self.changed.add(node.name)
        self._closed[node.name] = closed
        if (event := NodeChanged(node, unreachable=not reachable)) != self.nodes.get(node.name):
            self.nodes[node.name] = event
            self.resources[node.name].capacity = node.capacity
            self._report(node.name, event)

    def forget(self, name: str, instance: str) -> None:
        if name in self.nodes and self.nodes[name].node.instance == instance:
            del self.nodes[name]
            self.changed.add(name)
        node = Node(name, NOTHING, instance)
        self._context.emit(NodeChanged(node, unreachable=True, forgotten=True))

    def set_own(self, node: str, task: str, claim: Claim | None) -> None:
        self.resources[node].set(("own", task), claim)
        self.changed.add(node)

    def set_other(self, node: str, key: str, claim: Claim | None) -> None:
        """Set a claim that is not the framework's. If its key was on another node, it moves."""
        if (old := self._others.get(key)) and old.node != node:
            self.set_other(old.node, key, None)
        event = ClaimChanged(
            node, key, claim if claim and (claim.resources or claim.ports) else None
        )
        if event != self._others.pop(key, ClaimChanged(node, key)):
            self.resources[node].set(key, event.claim)
            self._report(node, event)
        if event.claim:
            self._others[key] = event

    def connect(self) -> None:
        if not self.connected:
            self.connected = True
            for event in (
                ClusterConnected(),
                *self._others.values(),
                *self.nodes.values(),
                Synced(),
            ):
                self._context.emit(event)

    def lose(self, reason: str) -> None:
        self.connected = False
        self._context.emit(ClusterLost(reason))

    def _report(self, node: str, event: Message) -> None:
        self.changed.add(node)
        if self.connected:
            self._context.emit(event)
