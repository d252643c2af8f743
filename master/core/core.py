"""The master's state machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stower.common.model.protocol import Refused, RegisterFramework, RegisterNode, Revoke
from stower.common.model.values import Message
from stower.common.runtime.step import (
    Connected,
    Core,
    Disconnected,
    EpochRecord,
    LinkEvent,
    Received,
    Send,
    Tables,
    next_epoch,
)
from stower.master.core.admission import Admission, CertificateLife, Enroll, KeyReplaced, Signer
from stower.master.core.allocator import Allocator
from stower.master.core.cluster import Cluster, NodeRecord
from stower.master.core.frameworks import Frameworks
from stower.master.core.nodes import Nodes
from stower.master.core.tasks import Tasks


@dataclass(frozen=True, slots=True)
class Saved:
    """The tables that the master writes, as they were found at start."""

    master: Mapping[str, EpochRecord] = field(default_factory=dict)
    frameworks: Mapping[str, EpochRecord] = field(default_factory=dict)
    nodes: Mapping[str, NodeRecord] = field(default_factory=dict)
    forgotten: Mapping[str, NodeRecord] = field(default_factory=dict)
    enrolled: Mapping[str, Enroll] = field(default_factory=dict)
    revocations: Mapping[str, Revoke] = field(default_factory=dict)
    admission: Mapping[str, CertificateLife] = field(default_factory=dict)

    @classmethod
    def load(cls, tables: Tables) -> "Saved":
        return cls(
            tables.load("master", EpochRecord),
            tables.load("frameworks", EpochRecord),
            tables.load("nodes", NodeRecord),
            tables.load("forgotten", NodeRecord),
            tables.load("enrolled", Enroll),
            tables.load("revocations", Revoke),
            tables.load("admission", CertificateLife),
        )


Event = LinkEvent | Enroll | KeyReplaced


class MasterCore(Core[Event, Send]):
    def __init__(
        self,
        now: float,
        saved: Saved,
        offer_timeout: float,
        weights: Mapping[str, float],
        signer: Signer | None = None,
        certificate_life: float = 0.0,
    ) -> None:
        """The last two arguments are for a cluster with certificates."""
        super().__init__()
        self.epoch = next_epoch(now, saved.master.get("epoch", EpochRecord()).epoch)
        self.context.write("master", "epoch", EpochRecord(self.epoch))
        self.cluster = cluster = Cluster(self.context, weights)
        for record in saved.nodes.values():
            cluster.describe(record.node, record.epoch).draining = record.draining
        for record in saved.forgotten.values():
            cluster.forgotten[record.node.name, record.node.instance] = record.node
            if record.destroyed:
                cluster.destroyed.append(record.node)
        for name, stored in saved.frameworks.items():
            cluster.framework(name).epoch = stored.epoch
        self._allocator = Allocator(cluster, self.epoch, offer_timeout)
        tasks = Tasks(cluster, self._allocator)
        longest_life = saved.admission.get("life", CertificateLife()).seconds
        if certificate_life > longest_life:
            longest_life = certificate_life
            self.context.write("admission", "life", CertificateLife(longest_life))
        self.admission = Admission(cluster, saved.enrolled, saved.revocations, longest_life, signer)
        self._nodes = Nodes(cluster, self._allocator, tasks, self.admission, self.epoch)
        self._frameworks = Frameworks(
            cluster, self._allocator, tasks, self._nodes, self.admission, self.epoch
        )
        self._unregistered: set[int] = set()  # The links that have not registered yet.

    def _apply(self, event: Event) -> None:
        match event:
            case Connected(link=link):
                self._unregistered.add(link)
            case Disconnected(link=link):
                self._forget(link)
            case Received(link=link, message=message):
                if refused := self._receive(link, message):
                    self.context.emit(Send(link, refused))
                    self._forget(link)
            case Enroll():
                self.admission.enroll(event)
            case KeyReplaced():
                self.admission.sign_again()

    def _decide(self) -> None:
        self.admission.send_news()
        self._allocator.allocate()

    def _receive(self, link: int, message: Message) -> Refused | None:
        if self._nodes.owns(link):
            return self._nodes.receive(link, message)
        if self._frameworks.owns(link):
            return self._frameworks.receive(link, message)
        if link not in self._unregistered:
            return None  # The link was refused or superseded, so its messages are ignored.
        self._unregistered.remove(link)
        if not isinstance(message, RegisterNode | RegisterFramework):
            return Refused("a stream must begin by registering")
        if message.master_epoch > self.epoch:
            return Refused("this master is stale: a later one has started", retry=True)
        if isinstance(message, RegisterFramework):
            return self._frameworks.register(link, message)
        self._nodes.register(link, message)
        return None

    def _forget(self, link: int) -> None:
        self._unregistered.discard(link)
        self._nodes.disconnected(link)
        self._frameworks.disconnected(link)
