"""The framework's state machine."""

from collections.abc import Sequence
from typing import assert_never

import msgspec

from stower.common.model import protocol
from stower.common.model.values import Value
from stower.common.runtime.step import Core, EpochRecord, Tables, next_epoch
from stower.framework.core.catalog import Catalog
from stower.framework.core.changes import Changes
from stower.framework.core.commands import Commands
from stower.framework.core.container import Container, Definition, Status, Tag
from stower.framework.core.explain import Explainer, Explanation
from stower.framework.core.gangs import Gangs
from stower.framework.core.ledger import NO_MASTER, Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model import events, provider_calls
from stower.framework.core.model.events import Answer, Effect, Event, Refusal
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.shared import Abandoned, SharedRecord
from stower.framework.core.model.spec import Spec
from stower.framework.core.offers import Offers
from stower.framework.core.placement.demand import Demands
from stower.framework.core.placement.filters import never
from stower.framework.core.placement.planner import Planner
from stower.framework.core.pool.machines import MachineRecord, PoolRecord
from stower.framework.core.pool.pool import Pool
from stower.framework.core.promises import Until
from stower.framework.core.registry import Registry
from stower.framework.core.reports import Reports
from stower.framework.core.resyncs import Resyncs
from stower.framework.core.revoked import Revoked
from stower.framework.core.roster import Roster
from stower.framework.core.ties import Ties
from stower.framework.core.volumes.claims import Claims
from stower.framework.core.volumes.storage import Storage


class Saved(Value, frozen=True):
    """The tables that the framework writes, as they were found at start."""

    containers: dict[str, Definition] = msgspec.field(default_factory=dict)
    statuses: dict[str, Status] = msgspec.field(default_factory=dict)
    shared: dict[str, SharedRecord] = msgspec.field(default_factory=dict)
    tags: dict[str, Tag] = msgspec.field(default_factory=dict)
    epoch: int = 0
    revocations: dict[str, protocol.Revoke] = msgspec.field(default_factory=dict)
    abandoned: dict[str, Abandoned] = msgspec.field(default_factory=dict)
    machines: dict[str, MachineRecord] = msgspec.field(default_factory=dict)
    pool: PoolRecord = PoolRecord()
    driver: dict[str, events.Remember] = msgspec.field(default_factory=dict)

    @classmethod
    def load(cls, tables: Tables) -> "Saved":
        return cls(
            tables.load("containers", Definition),
            tables.load("statuses", Status),
            tables.load("shared", SharedRecord),
            tables.load("tags", Tag),
            tables.load("framework", EpochRecord).get("epoch", EpochRecord()).epoch,
            tables.load("revocations", protocol.Revoke),
            tables.load("abandoned", Abandoned),
            tables.load("machines", MachineRecord),
            tables.load("pool", PoolRecord).get("pool", PoolRecord()),
            tables.load("driver", events.Remember),
        )


class FrameworkCore(Core[Event, Effect]):
    def __init__(self, now: float, saved: Saved, policy: Policy) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self.epoch = next_epoch(now, saved.epoch)
        context.write("framework", "epoch", EpochRecord(self.epoch))
        self.registry = Registry(context, saved.containers, saved.statuses)
        self.ledger = Ledger(self.registry.residents)
        self.catalog = Catalog(context, self.ledger, saved.shared, saved.tags, saved.abandoned)
        self.revoked = Revoked(context, saved.revocations)
        self.ties = Ties(self.registry, self.ledger, self.catalog)
        self.storage = Storage(self.ledger, self.catalog, self.ties)
        self._claims = Claims(context, self.registry, self.ledger, self.catalog, self.ties)
        self.planner = Planner(
            context,
            self.registry,
            self.ledger,
            self.catalog,
            self.ties,
            self.storage,
            self._claims,
            policy,
        )
        self._resyncs = Resyncs(context, self.ledger, self.planner.queue)
        # A database that was restored from a backup counts attempts again that were already made.
        suffix = f".{self.epoch:x}" if saved.epoch else ""
        self._lifecycle = Lifecycle(
            context, self.registry, self.ledger, self.planner, self.catalog, self._claims, suffix
        )
        self.offers = Offers(context, self.ledger, self.planner, self._lifecycle.launch)
        self._commands = Commands(
            context,
            self.registry,
            self.ledger,
            self._lifecycle,
            self.catalog,
            self.ties,
            self.storage,
            self._claims,
            self.planner,
        )
        self._changes = Changes(
            context,
            self.registry,
            self.ledger,
            self._lifecycle,
            self.planner,
            self.catalog,
            self.ties,
        )
        self._reports = Reports(context, self.registry, self.ledger, self._lifecycle, self.planner)
        self._roster = Roster(
            context, self.registry, self.ledger, self._lifecycle, self._reports, self.planner
        )
        self._images_changed = False
        self._demand = protocol.Demand()
        self._demands = Demands(self.planner, self.ledger)
        self._gangs = Gangs(context, self.registry, self._lifecycle, self.planner)
        self.pool = Pool(
            context,
            self.registry,
            self.ledger,
            self.catalog,
            self.ties,
            self.planner,
            self._lifecycle,
            saved.machines,
            saved.pool,
            self.epoch,
        )
        self.explainer = Explainer(context, self.ledger, self.planner, self.pool.says)
        for container in self.registry.by_key.values():
            self._lifecycle.restore(container)

    def is_tentative(self, effect: Effect) -> bool:
        return isinstance(effect, protocol.Demand)  # It ends with the stream.

    def reason(self, container: Container) -> str:
        return self.explainer.reason(container)

    def preview(self, members: Sequence[events.CreateContainer]) -> Explanation:
        """What would become of these if they were started now. Raises what that would raise."""
        drafts = [self._commands.draft(each) for each in members]
        for turn, draft in enumerate(drafts, 1 << 60):
            claimed = draft.spec.sticky and self._claims.claimed(
                draft, self._claims.slot_for(draft)
            )
            draft.status = Status(turn=turn, claimed=claimed or ())
        volumes = self._commands.check_new(drafts, members[0].volumes, starting=True)
        with self.catalog.supposing(volumes):
            return self.explainer.preview(drafts)

    def most_memory_for(self, spec: Spec, enough: int) -> int:
        """Return the most memory that a container could ever be given, or at least `enough`."""
        need = self.planner.need(Container.draft(spec))
        most = 0
        for account in self.ledger.possible():
            if not never(need, account):
                most = max(most, account.book.capacity.memory)
                if most >= enough:
                    break
        quota = self.planner.policy.quota(spec.user)
        return min(most or enough, enough if quota is None else quota.memory or enough)

    def _apply(self, event: Event) -> None:
        self.pool.is_due = True
        match event:
            case protocol.Update():
                self._reports.update(event)
            case protocol.Offer():
                self.offers.receive(event)
            case protocol.Rescind():
                self.offers.in_hand.pop(event.offer, None)
            case protocol.ClaimChanged():
                self.ledger.set_other(event.node, event.id, event.claim)
            case protocol.HoldingChanged():
                self.catalog.hold(event)
                self.storage.reported(event)
                self._images_changed |= event.kind == protocol.IMAGE
            case protocol.Reserved():
                self._reports.reserved(event)
            case protocol.Refresh():
                self.context.emit(events.Refreshed(event.id))
            case protocol.Removed():
                self._reports.removed(event)
            case protocol.NodeChanged():
                self.ledger.connected = True
                self.catalog.node_changed(event)
                self._roster.node_changed(event)
                if self.ledger.account(event.node.name).gone:
                    self.storage.node_gone(event.node.name)
                self.pool.node_changed(event)
            case protocol.Synced():
                self.ledger.set_connection(connected=True, complete=True)
                self._roster.synced()
                self.revoked.tell_master()
            case protocol.Revoke():
                self.revoked.confirmed.add(event)
            case events.NodeClosed():
                self.ledger.close(event.node, event.reason)
            case events.Remember():
                self.context.write("driver", event.key, event)
            case events.Confirm():
                self.context.emit(event)
            case events.ClusterConnected() | events.ClusterLost():
                if isinstance(event, events.ClusterLost):
                    self.ledger.trouble = event.reason or NO_MASTER
                self.ledger.set_connection(isinstance(event, events.ClusterConnected), False)
                self.offers.in_hand.clear()
                self._demand = protocol.Demand()
                self._roster.cluster_lost()
                if self.ledger.connected:
                    self.catalog.forget_holdings()  # We are about to be told of them again.
            case events.ImageCopied():
                self._image_copied(event)
            case events.ClientsChanged():
                if (container := self.registry.by_id.get(event.id)) is not None:
                    container.attached = max(container.attached + event.change, 0)
            case events.OutputOpened():
                if (container := self.registry.by_id.get(event.id)) is not None:
                    self._lifecycle.output_opened(container)
            case events.OutputClosed():
                if (container := self.registry.by_id.get(event.id)) is not None:
                    self._lifecycle.output_closed(container, event.cut)
            case (
                provider_calls.Checked()
                | provider_calls.Created()
                | provider_calls.Listed()
                | provider_calls.Destroyed()
                | provider_calls.CallFailed()
            ):
                self.pool.answered(event)
            case events.Command():
                self._command(event)
            case _:
                assert_never(event)

    def _command(self, command: events.AnyCommand) -> None:
        try:
            match command:
                case events.CreateContainer():
                    self._commands.create(command)
                case events.SubmitArray():
                    self._commands.submit(command)
                case events.InstallContainer() | events.ReserveRoom() | events.ChangeContainer():
                    self._changes.run(command)
                case events.CreateShared() | events.RemoveShared() | events.TagImage():
                    self._change_catalog(command)
                case events.NoteDigest():
                    self.catalog.images.note_digest(command)
                    self.context.emit(Answer(command.request))
                case events.ReleaseVolume():
                    self.storage.release(command.name)
                    self.context.emit(Answer(command.request))
                case events.HoldMachine():
                    self.pool.hold(command.name, not command.undo)
                    self.context.emit(Answer(command.request))
                case events.RevokeCertificates():
                    self.revoked.revoke(command)
                case events.ForgetNode() | events.DrainNode():
                    self._roster.command(command)
                case _:
                    self._commands.run(command)
        except Refusal as refusal:
            self.context.emit(Answer(command.request, refusal.outcome, str(refusal)))

    def _change_catalog(
        self, command: events.CreateShared | events.RemoveShared | events.TagImage
    ) -> None:
        if isinstance(command, events.CreateShared):
            record = command.record
            self.catalog.check_new(record, command.confined)
            self.catalog.add(self.storage.place(record) if command.place else record)
        elif isinstance(command, events.RemoveShared):
            self.ties.check_unused(command.kind, command.name, command.abandon)
            if command.abandon:
                self.catalog.abandon(command.name)
            self.catalog.remove(command.kind, command.name)
        else:
            self.catalog.images.tag(command)
        self.context.emit(Answer(command.request))

    def _decide(self) -> None:
        self._roster.move_off()
        if self._images_changed:
            self._pin_waiting_images()
        self.storage.refund()
        self._claims.follow(self.planner.reconsider)
        self._gangs.advance()
        self.pool.seat_arrivals()
        self._plan()
        if self.offers.in_hand:
            self.offers.answer()
            self._plan()  # Plans that moved to an offer have left room behind.
        while self.planner.arrivals and not self.planner.is_behind:
            arrivals, self.planner.arrivals = self.planner.arrivals, {}
            for container in arrivals:
                if container in self.planner.queue:
                    self._must_wait(container)
            self._plan()  # One that gave up may have held room.
        if self.pool.advance():
            self._plan()
        self._start_copies()
        self._resyncs.ask_late_nodes()
        if (demand := self._demands.current()) != self._demand:
            self._demand = demand
            self.context.emit(demand)

    def _image_copied(self, event: events.ImageCopied) -> None:
        self.planner.image_copied(event)
        for command in self._changes.take_awaiting_image():
            self._command(command)

    def _start_copies(self) -> None:
        while failures := self.planner.copies.start_due():
            for failure in failures:
                self._image_copied(failure)
            self._plan()

    def _pin_waiting_images(self) -> None:
        """A node has reported an image, which may be the one that a waiting container names."""
        self._images_changed = False
        for line in list(self.planner.queue):
            if line.need.runtime == protocol.DOCKER and not (line.need.image_ids or line.need.node):
                for container in list(filter(self._lifecycle.pin_image, line.containers)):
                    self.planner.reconsider(container)

    def _plan(self) -> None:
        self.planner.run()
        while self._gangs.advance():
            self.planner.run()

    def _must_wait(self, container: Container) -> None:
        """There is no room for it now. Only this kind of waiting counts against its time-out."""
        context, limit = self.context, container.spec.queue_timeout
        if limit is not None and not container.status.restarts:  # A policy never gives up.
            due = container.status.queued_at + limit
            if self.planner.has_victims(container):  # It would be a waste to give up now.
                due = max(due, context.now + 1)
            if due <= context.now:
                waited = f"gave up after {limit:g} s in the queue" if limit else "there is no room"
                self._lifecycle.fail_start(container, f"{waited}: {self.reason(container)}")
                return
            context.timers.set(container, due, lambda: self.planner.arrivals.setdefault(container))
        self._lifecycle.promises.settle(container, Until.STARTED)
        self._resyncs.waits(container)
