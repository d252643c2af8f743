"""The framework's state machine."""

from typing import assert_never

import msgspec

from stower.common import protocol
from stower.common.step import Core, EpochRecord, Tables, next_epoch
from stower.common.values import Value
from stower.framework.core import events
from stower.framework.core.catalog import Catalog
from stower.framework.core.changes import Changes
from stower.framework.core.commands import Commands
from stower.framework.core.container import Container, Definition, Phase, SharedRecord, Status, Tag
from stower.framework.core.demand import current_demand
from stower.framework.core.events import Answer, Effect, Event, Refusal
from stower.framework.core.ledger import Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.offers import Offers
from stower.framework.core.planner import Planner
from stower.framework.core.promises import Until
from stower.framework.core.queue import Need
from stower.framework.core.reasons import why_waiting
from stower.framework.core.registry import Registry
from stower.framework.core.reports import Reports
from stower.framework.core.roster import Roster
from stower.framework.core.ties import Ties

RESYNC_SECONDS = 10.0  # At most this often, work that finds no room has the nodes look again.


class Saved(Value, frozen=True):
    """The tables that the framework writes, as they were found at start."""

    containers: dict[str, Definition] = msgspec.field(default_factory=dict)
    statuses: dict[str, Status] = msgspec.field(default_factory=dict)
    shared: dict[str, SharedRecord] = msgspec.field(default_factory=dict)
    tags: dict[str, Tag] = msgspec.field(default_factory=dict)
    epoch: int = 0

    @classmethod
    def load(cls, tables: Tables) -> "Saved":
        return cls(
            tables.load("containers", Definition),
            tables.load("statuses", Status),
            tables.load("shared", SharedRecord),
            tables.load("tags", Tag),
            tables.load("framework", EpochRecord).get("epoch", EpochRecord()).epoch,
        )


class FrameworkCore(Core[Event, Effect]):
    def __init__(self, now: float, saved: Saved) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self.epoch = next_epoch(now, saved.epoch)
        context.write("framework", "epoch", EpochRecord(self.epoch))
        self.registry = Registry(context, saved.containers, saved.statuses)
        self.ledger = Ledger()
        self.catalog = Catalog(context, self.ledger, saved.shared, saved.tags)
        self.ties = Ties(self.registry, self.catalog)
        self.planner = Planner(context, self.ledger, self.catalog, self.ties)
        # A database that was restored from a backup counts attempts again that were already made.
        suffix = f".{self.epoch:x}" if saved.epoch else ""
        self._lifecycle = Lifecycle(
            context, self.registry, self.ledger, self.planner, self.catalog, suffix
        )
        self.offers = Offers(context, self.ledger, self.planner, self._lifecycle.launch)
        self._commands = Commands(
            context, self.registry, self.ledger, self._lifecycle, self.catalog, self.ties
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
        self._demand = protocol.Demand()
        self._reasons: tuple[int, dict[Need, str]] = (0, {})
        for container in self.registry.by_key.values():
            self._lifecycle.restore(container)

    def reason(self, container: Container) -> str:
        """Why a container that has been started does not run yet."""
        if container.status.phase is Phase.LAUNCHING:
            node = container.status.node
            reachable = self.ledger.account(node).ready
            return f"starting on {node}{'' if reachable else ', which is unreachable'}"
        if (account := self.planner.planned.get(container)) is not None:
            return f"waiting for an offer of {account.name}"
        if self._reasons[0] != self.ledger.revision:
            self._reasons = (self.ledger.revision, {})
        need, known = self.planner.need(container), self._reasons[1]
        if need not in known:
            known[need] = why_waiting(need, self.ledger)
        return known[need]

    def _apply(self, event: Event) -> None:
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
            case protocol.Synced():
                self.ledger.set_connection(connected=True, complete=True)
                self._roster.synced()
            case events.ClusterConnected() | events.ClusterLost():
                self.ledger.set_connection(isinstance(event, events.ClusterConnected), False)
                self.offers.in_hand.clear()
                self._demand = protocol.Demand()
                self._roster.cluster_lost()
                if self.ledger.connected:
                    self.catalog.forget_holdings()  # We are about to be told of them again.
            case events.ClientsChanged():
                if (container := self.registry.by_id.get(event.id)) is not None:
                    container.attached = max(container.attached + event.change, 0)
            case events.Command():
                self._command(event)
            case _:
                assert_never(event)

    def _command(self, command: events.AnyCommand) -> None:
        try:
            match command:
                case events.CreateContainer():
                    self._commands.create(command)
                case events.InstallContainer() | events.ReserveRoom() | events.ChangeContainer():
                    self._changes.run(command)
                case events.CreateShared() | events.RemoveShared() | events.TagImage():
                    self._change_catalog(command)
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
            self.catalog.create(command.record)
        elif isinstance(command, events.RemoveShared):
            self.ties.check_unused(command.kind, command.name)
            self.catalog.remove(command.kind, command.name)
        else:
            self.catalog.tag(command.name, command.ids)
        self.context.emit(Answer(command.request))

    def _decide(self) -> None:
        self._roster.move_off()
        self.planner.run()
        if self.offers.in_hand:
            self.offers.answer()
            self.planner.run()  # Plans that moved to an offer have left room behind.
        arrivals, self.planner.arrivals = self.planner.arrivals, {}
        for container in arrivals:
            if container in self.planner.queue:
                self._must_wait(container)
        if (demand := current_demand(self.planner, self.ledger)) != self._demand:
            self._demand = demand
            self.context.emit(demand)

    def _must_wait(self, container: Container) -> None:
        """There is no room for it now. Only this kind of waiting counts against its time-out."""
        context, limit = self.context, container.spec.queue_timeout
        if limit is not None and not container.status.restarts:  # A policy never gives up.
            due = container.status.queued_at + limit
            if due <= context.now:
                waited = f"gave up after {limit:g} s in the queue" if limit else "there is no room"
                self._lifecycle.fail_start(container, f"{waited}: {self.reason(container)}")
                return
            context.timers.set(container, due, lambda: self.planner.arrivals.setdefault(container))
        self._lifecycle.promises.settle(container, Until.STARTED)
        if "resync" not in context.timers:  # A node may have missed the event that frees room.
            context.emit(protocol.Resync(Need.of(container).node))
            context.after(RESYNC_SECONDS, "resync", lambda: None)
