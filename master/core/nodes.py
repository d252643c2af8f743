"""The executors' side of the master: their registration, and what their reports change."""

from msgspec.structs import replace

from stower.common.model.protocol import (
    ClaimChanged,
    Drain,
    Forget,
    HoldingChanged,
    Node,
    NodeChanged,
    Recalled,
    Refresh,
    Refused,
    Registered,
    RegisterNode,
    Removed,
    SignedRevocations,
    Synced,
    Update,
    is_name,
)
from stower.common.model.resources import NOTHING
from stower.common.model.values import Message
from stower.common.runtime.step import Send
from stower.master.core.admission import Admission
from stower.master.core.allocator import Allocator
from stower.master.core.cluster import Cluster, NodeEntry, NodeRecord
from stower.master.core.tasks import Tasks

MOST_DESTROYED = 1000


class Nodes:
    def __init__(
        self, cluster: Cluster, allocator: Allocator, tasks: Tasks, admission: Admission, epoch: int
    ) -> None:
        self._admission = admission
        self._cluster = cluster
        self._allocator = allocator
        self._tasks = tasks
        self._epoch = epoch
        self._joining: dict[int, tuple[RegisterNode, list[Message]]] = {}
        self._ready: dict[int, NodeEntry] = {}

    def owns(self, link: int) -> bool:
        return link in self._ready or link in self._joining

    def register(self, link: int, request: RegisterNode) -> None:
        self._joining[link] = (request, [])

    def receive(self, link: int, message: Message) -> Refused | None:
        if (node := self._ready.get(link)) is not None:
            return self._report(node, message)
        if not isinstance(message, Synced):
            self._joining[link][1].append(message)
            return None
        request, snapshot = self._joining.pop(link)
        if (refused := self._refusal(request)) is None:
            self._admit(link, request, snapshot)
        return refused

    def disconnected(self, link: int) -> None:
        self._joining.pop(link, None)
        if (node := self._ready.pop(link, None)) is not None:
            node.link = None
            self._cluster.broadcast(node.event)
            self._allocator.room_changed(node, freed=False)
            self._tasks.drop_unconfirmed(node)

    def drain(self, order: Drain) -> None:
        if (node := self._cluster.nodes.get(order.node)) is not None:
            node.draining = not order.undo
            self._store(node)
            self._publish(node)

    def forget(self, order: Forget) -> None:
        cluster, name = self._cluster, order.node
        if name not in cluster.nodes and is_name(name) and order.instance:
            cluster.describe(Node(name, NOTHING, order.instance), epoch=0)
        if (node := cluster.nodes.get(name)) is None or node.link is not None:
            return
        info = node.info
        self._tasks.end_all(node, f"{name} was declared gone")
        for key in list(node.holdings):
            self._report(node, HoldingChanged(name, *key))
        del cluster.nodes[name]
        cluster.capacity -= info.capacity
        cluster.forgotten[name, info.instance] = info
        cluster.context.write("nodes", name, None)
        cluster.context.write(
            "forgotten",
            f"{name}/{info.instance}",
            NodeRecord(info, node.epoch, destroyed=order.destroyed),
        )
        cluster.broadcast(NodeChanged(info, unreachable=True, forgotten=True))
        if order.destroyed:
            cluster.destroyed.append(info)
        if len(cluster.destroyed) > MOST_DESTROYED:
            old = cluster.destroyed.popleft()
            cluster.forgotten.pop((old.name, old.instance), None)
            cluster.context.write("forgotten", f"{old.name}/{old.instance}", None)
            self._admission.free(old.name)

    def _refusal(self, request: RegisterNode) -> Refused | None:
        info = request.node
        existing = self._cluster.nodes.get(request.node.name)
        if not is_name(info.name):
            return Refused(f"{info.name[:80]!r} is not a valid node name")
        if (info.name, info.instance) in self._cluster.forgotten:
            return Refused(
                f"{info.name} was declared gone, and must start afresh", retry=True, reset=True
            )
        if existing is None:
            return None
        if existing.info.instance == info.instance and request.epoch < existing.epoch:
            return Refused(f"a later executor for {info.name} has registered")
        if existing.info.instance != info.instance and existing.link is not None:
            # The other link may be a half-open one from this machine's last start, so allow a
            # retry.
            return Refused(f"another node named {info.name} is connected", retry=True)
        return None

    def _admit(self, link: int, request: RegisterNode, snapshot: list[Message]) -> None:
        existing = self._cluster.nodes.get(request.node.name)
        if existing is not None and (old := existing.link) is not None:
            self._cluster.send(existing, Refused(f"{existing.name} registered again", retry=True))
            self.disconnected(old)
        instance = existing.info.instance if existing else request.node.instance
        node = self._cluster.describe(request.node, request.epoch)
        self._store(node)

        # Holdings are reported before tasks, since a launch that failed may have made a volume.
        reported = {
            (each.kind, each.id): each for each in snapshot if isinstance(each, HoldingChanged)
        }
        gone = [HoldingChanged(node.name, *key) for key in node.holdings if key not in reported]
        for change in (*gone, *reported.values()):
            self._report(node, change)
        tasks = {item.task for item in snapshot if isinstance(item, Update)}
        self._tasks.end_forgotten(node, instance, tasks)
        outside = {item.id for item in snapshot if isinstance(item, ClaimChanged)}
        for name in [name for name in node.outside if name not in outside]:
            self._tasks.outside_claim(node, name, None)
        for item in snapshot:
            if isinstance(item, Update | Removed | ClaimChanged):
                self._report(node, item)
            elif isinstance(item, SignedRevocations):
                self._admission.recover(item)

        node.link = link
        self._ready[link] = node
        self._cluster.context.emit(Send(link, Registered(self._epoch)))
        self._admission.send_copy(node)
        self._publish(node)

    def _report(self, node: NodeEntry, message: Message) -> Refused | None:
        match message:
            case Update():
                self._tasks.report(node, message)
            case Removed():
                self._tasks.removed(node, message)
            case ClaimChanged():
                self._tasks.outside_claim(node, message.id, message.claim)
            case HoldingChanged():
                self._record_holding(node, replace(message, node=node.name))
            case Refresh():
                self._cluster.send(self._cluster.framework(message.framework), message)
            case Recalled():
                answer = replace(message, node=node.name)
                self._cluster.send(self._cluster.framework(message.framework), answer)
            case NodeChanged(node=info):
                info = replace(info, name=node.name, instance=node.info.instance)
                self._store(self._cluster.describe(info, node.epoch))
                self._publish(node)
            case _:
                return Refused(f"unexpected {type(message).__name__} from a registered node")
        return None

    def _record_holding(self, node: NodeEntry, change: HoldingChanged) -> None:
        key = (change.kind, change.id)
        if node.holdings.pop(key, None) != change:
            self._cluster.send_to_followers(change)
        if change.holding is not None:
            node.holdings[key] = change

    def _store(self, node: NodeEntry) -> None:
        self._cluster.context.write(
            "nodes", node.name, NodeRecord(node.info, node.epoch, node.draining)
        )

    def _publish(self, node: NodeEntry) -> None:
        self._cluster.broadcast(node.event)
        self._allocator.room_changed(node, freed=True)
