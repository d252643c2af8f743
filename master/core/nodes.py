"""The executors' side of the master: who is let in, and what their reports change."""

from msgspec.structs import replace

from stower.common.model.protocol import (
    ClaimChanged,
    Drain,
    Forget,
    HoldingChanged,
    Node,
    NodeChanged,
    Refresh,
    Refused,
    Registered,
    RegisterNode,
    Removed,
    Synced,
    Update,
    is_name,
)
from stower.common.model.resources import NOTHING
from stower.common.model.values import Message
from stower.common.runtime.step import Send
from stower.master.core.admission import Admission
from stower.master.core.allocator import Allocator
from stower.master.core.cluster import Cluster, Member, NodeRecord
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
        self._ready: dict[int, Member] = {}

    def owns(self, link: int) -> bool:
        return link in self._ready or link in self._joining

    def register(self, link: int, request: RegisterNode) -> None:
        self._joining[link] = (request, [])

    def receive(self, link: int, message: Message) -> Refused | None:
        if (member := self._ready.get(link)) is not None:
            return self._report(member, message)
        if not isinstance(message, Synced):
            self._joining[link][1].append(message)
            return None
        request, snapshot = self._joining.pop(link)
        if (refused := self._refusal(request)) is None:
            self._admit(link, request, snapshot)
        return refused

    def disconnected(self, link: int) -> None:
        self._joining.pop(link, None)
        if (member := self._ready.pop(link, None)) is not None:
            member.link = None
            self._cluster.announce(member.event)
            self._allocator.room_changed(member, freed=False)
            self._tasks.drop_unconfirmed(member)

    def drain(self, order: Drain) -> None:
        if (member := self._cluster.members.get(order.node)) is not None:
            member.draining = not order.undo
            self._store(member)
            self._publish(member)

    def forget(self, order: Forget) -> None:
        cluster, name = self._cluster, order.node
        if name not in cluster.members and is_name(name) and order.instance:
            cluster.describe(Node(name, NOTHING, order.instance), epoch=0)
        if (member := cluster.members.get(name)) is None or member.link is not None:
            return
        node = member.node
        self._tasks.end_all(member, f"{name} was declared gone")
        for key in list(member.holdings):
            self._report(member, HoldingChanged(name, *key))
        del cluster.members[name]
        cluster.capacity -= node.capacity
        cluster.forgotten[name, node.instance] = node
        cluster.context.write("nodes", name, None)
        cluster.context.write(
            "forgotten",
            f"{name}/{node.instance}",
            NodeRecord(node, member.epoch, destroyed=order.destroyed),
        )
        cluster.announce(NodeChanged(node, unreachable=True, forgotten=True))
        cluster.destroyed += [node] * order.destroyed
        if len(cluster.destroyed) > MOST_DESTROYED:
            old = cluster.destroyed.popleft()
            cluster.forgotten.pop((old.name, old.instance), None)
            cluster.context.write("forgotten", f"{old.name}/{old.instance}", None)
            self._admission.free(old.name)

    def _refusal(self, request: RegisterNode) -> Refused | None:
        node, known = request.node, self._cluster.members.get(request.node.name)
        if not is_name(node.name):
            return Refused(f"{node.name[:80]!r} is not a valid node name")
        if (node.name, node.instance) in self._cluster.forgotten:
            return Refused(
                f"{node.name} was declared gone, and must start afresh", True, reset=True
            )
        if known is None:
            return None
        if known.node.instance == node.instance and request.epoch < known.epoch:
            return Refused(f"a later executor for {node.name} has registered")
        if known.node.instance != node.instance and known.link is not None:
            # Retry, since the other may be this machine's former self on a half-open stream.
            return Refused(f"another node named {node.name} is connected", retry=True)
        return None

    def _admit(self, link: int, request: RegisterNode, snapshot: list[Message]) -> None:
        known = self._cluster.members.get(request.node.name)
        if known is not None and (old := known.link) is not None:
            self._cluster.send(known, Refused(f"{known.name} registered again", retry=True))
            self.disconnected(old)
        instance = known.node.instance if known else request.node.instance
        member = self._cluster.describe(request.node, request.epoch)
        self._store(member)

        # Holdings go first: a launch that failed may have made a volume.
        held = {(each.kind, each.id): each for each in snapshot if isinstance(each, HoldingChanged)}
        gone = [HoldingChanged(member.name, *key) for key in member.holdings if key not in held]
        for change in (*gone, *held.values()):
            self._report(member, change)
        tasks = {item.task for item in snapshot if isinstance(item, Update)}
        self._tasks.end_forgotten(member, instance, tasks)
        outside = {item.id for item in snapshot if isinstance(item, ClaimChanged)}
        for name in [name for name in member.outside if name not in outside]:
            self._tasks.outside_claim(member, name, None)
        for item in snapshot:
            if isinstance(item, Update | Removed | ClaimChanged):
                self._report(member, item)

        member.link = link
        self._ready[link] = member
        self._cluster.context.emit(Send(link, Registered(self._epoch)))
        self._publish(member)

    def _report(self, member: Member, message: Message) -> Refused | None:
        match message:
            case Update():
                self._tasks.report(member, message)
            case Removed():
                self._tasks.removed(member, message)
            case ClaimChanged():
                self._tasks.outside_claim(member, message.id, message.claim)
            case HoldingChanged():
                self._hold(member, replace(message, node=member.name))
            case Refresh():
                self._cluster.send(self._cluster.tenant(message.framework), message)
            case NodeChanged(node=node):
                node = replace(node, name=member.name, instance=member.node.instance)
                self._store(self._cluster.describe(node, member.epoch))
                self._publish(member)
            case _:
                return Refused(f"unexpected {type(message).__name__} from a registered node")
        return None

    def _hold(self, member: Member, change: HoldingChanged) -> None:
        key = (change.kind, change.id)
        if member.holdings.pop(key, None) != change:
            self._cluster.tell_followers(change)
        if change.holding is not None:
            member.holdings[key] = change

    def _store(self, member: Member) -> None:
        self._cluster.context.write(
            "nodes", member.name, NodeRecord(member.node, member.epoch, member.draining)
        )

    def _publish(self, member: Member) -> None:
        self._cluster.announce(member.event)
        self._allocator.room_changed(member, freed=True)
