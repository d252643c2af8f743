"""The frameworks' side of the master: who is let in, and what their calls do."""

from msgspec.structs import replace

from stower.common.model.protocol import (
    Accept,
    Acknowledge,
    ClaimChanged,
    Decline,
    Demand,
    Drain,
    Forget,
    Kill,
    NodeChanged,
    Proceed,
    Reconcile,
    Refresh,
    Refused,
    Registered,
    RegisterFramework,
    Remove,
    Reserve,
    Resync,
    Revoke,
    Synced,
    is_name,
)
from stower.common.model.values import Message
from stower.common.runtime.step import EpochRecord
from stower.master.core.admission import Admission
from stower.master.core.allocator import Allocator
from stower.master.core.cluster import Cluster, Member, Tenant
from stower.master.core.nodes import Nodes
from stower.master.core.tasks import Tasks

DEFAULT_REFUSE_SECONDS = 5.0
LONGEST_REFUSE_SECONDS = 86400.0
MOST_IN_DEMAND = 10_000_000  # A round may grant shapes one by one, so their number is bounded.


class Frameworks:
    def __init__(
        self,
        cluster: Cluster,
        allocator: Allocator,
        tasks: Tasks,
        nodes: Nodes,
        admission: Admission,
        epoch: int,
    ) -> None:
        self._nodes = nodes
        self._admission = admission
        self._cluster = cluster
        self._allocator = allocator
        self._tasks = tasks
        self._epoch = epoch
        self._connected: dict[int, Tenant] = {}

    def owns(self, link: int) -> bool:
        return link in self._connected

    def register(self, link: int, request: RegisterFramework) -> Refused | None:
        if not is_name(request.name):
            return Refused(f"{request.name[:80]!r} is not a valid framework name")
        tenant = self._cluster.tenant(request.name)
        superseded = Refused(f"a later framework has registered as {request.name}")
        if request.epoch < tenant.epoch:
            return superseded
        if (old := tenant.link) is not None:
            self._cluster.send(tenant, superseded)
            self.disconnected(old)
        tenant.link, tenant.epoch = link, request.epoch
        tenant.follows_claims, tenant.unresponsive = request.follow_claims, False
        self._connected[link] = tenant
        self._cluster.context.write("frameworks", tenant.name, EpochRecord(tenant.epoch))
        self._cluster.send(tenant, Registered(self._epoch))
        for node in self._cluster.forgotten.values():
            self._cluster.send(tenant, NodeChanged(node, unreachable=True, forgotten=True))
        for member in self._cluster.members.values():
            self._describe(member, tenant)
        self._cluster.send(tenant, Synced())
        return None

    def _describe(self, member: Member, tenant: Tenant) -> None:
        own = {t: e.update for t, e in member.tasks.items() if e.update.framework == tenant.name}
        messages: list[Message] = list(member.holdings.values()) if tenant.follows_claims else []
        messages += own.values()
        messages += (gone for gone in member.removals.values() if gone.framework == tenant.name)
        if tenant.follows_claims:
            others = ((key, claim) for key, claim in member.book.claims.items() if key not in own)
            messages += (ClaimChanged(member.name, str(key), claim) for key, claim in others)
        for message in (*messages, member.event):
            self._cluster.send(tenant, message)

    def disconnected(self, link: int) -> None:
        if (tenant := self._connected.pop(link, None)) is not None:
            tenant.link = None
            self._tasks.end_reservations(tenant)
            self._allocator.set_demand(tenant, Demand())
            for loan in list(tenant.offers.values()):
                self._allocator.end(loan)

    def receive(self, link: int, message: Message) -> Refused | None:
        tenant = self._connected[link]
        if violation := self._violation(message):
            return Refused(violation)
        match message:
            case Demand():
                self._allocator.set_demand(tenant, message)
            case Accept():
                self._tasks.accept(tenant, message)
            case Decline(offers=offers, refuse_seconds=seconds):
                seconds = DEFAULT_REFUSE_SECONDS if seconds is None else seconds
                self._tasks.answered(tenant, offers, seconds)
            case Kill():
                self._tasks.kill(tenant, message)
            case Proceed():
                self._tasks.proceed(tenant, message)
            case Acknowledge():
                self._tasks.acknowledge(tenant, message)
            case Reconcile():
                self._tasks.reconcile(tenant, message)
            case Reserve():
                self._tasks.reserve(tenant, message)
            case Remove() | Refresh():
                self._forward(message.node, replace(message, framework=tenant.name))
            case Drain():
                self._nodes.drain(message)
            case Forget():
                self._nodes.forget(message)
            case Revoke():
                self._admission.revoke(message)
                self._cluster.send(tenant, message)
            case Resync():
                for node in [message.node] if message.node else self._cluster.members:
                    self._forward(node, Resync(node))
            case _:
                return Refused(f"unexpected {type(message).__name__} from a registered framework")
        return None

    def _violation(self, message: Message) -> str | None:
        """What makes a call so wrong that it cannot be answered task by task."""
        match message:
            case Demand(shapes=shapes):
                if not all(shape.resources for shape in shapes):
                    return "a shape in a demand must ask for some room"
                if sum(shape.count for shape in shapes) > MOST_IN_DEMAND:
                    return f"a demand may be for at most {MOST_IN_DEMAND} tasks"
            case Accept(refuse_seconds=seconds) | Decline(refuse_seconds=seconds) if not (
                0 <= (seconds or 0) <= LONGEST_REFUSE_SECONDS
            ):
                return f"refuse_seconds must be from 0 to {LONGEST_REFUSE_SECONDS:g}"
            case Accept(tasks=tasks):
                # An update under such an id would seem to be about the first task.
                ids = {task.id for task in tasks}
                if len(ids) < len(tasks) or any(task in self._cluster.tasks for task in ids):
                    return "an accept uses a task id that is already in use"
            case Kill(signal=signal, grace_seconds=grace) if signal > 64 or not (grace or 0) >= 0:
                return "a kill needs a signal up to 64, and a grace that is not negative"
        return None

    def _forward(self, node: str, message: Message) -> None:
        if (member := self._cluster.members.get(node)) is not None:
            self._cluster.send(member, message)
