"""The framework's state machine. One step applies the events, and then runs the stages in order."""

import functools
from typing import assert_never

from stower.common.model import protocol
from stower.common.runtime.step import Core, EpochRecord, Step, Writes, next_epoch
from stower.framework.core.autoscaler.autoscaler import Autoscaler
from stower.framework.core.controllers import images
from stower.framework.core.controllers.catalog import create_shared, remove_shared
from stower.framework.core.controllers.containers import ContainerCommands
from stower.framework.core.controllers.evacuation import Evacuation
from stower.framework.core.controllers.job_updates import JobUpdates
from stower.framework.core.controllers.offers import Offers
from stower.framework.core.controllers.partial_arrays import PartialArrays
from stower.framework.core.controllers.paths import PathChecks
from stower.framework.core.controllers.reservations import Reservations
from stower.framework.core.controllers.resyncs import Resyncs
from stower.framework.core.controllers.stages import Stages, StepStage
from stower.framework.core.controllers.updates import UpdateCommands
from stower.framework.core.controllers.waiting import Waiting
from stower.framework.core.lifecycle.attendance import Attendance
from stower.framework.core.lifecycle.blocking import Blocking
from stower.framework.core.lifecycle.conditions import Conditions
from stower.framework.core.lifecycle.gangs import Gangs
from stower.framework.core.lifecycle.images import pin_waiting_images
from stower.framework.core.lifecycle.launcher import Launcher
from stower.framework.core.lifecycle.nodes import NodeLifecycle
from stower.framework.core.lifecycle.past_runs import PastRuns
from stower.framework.core.lifecycle.reports import Reports
from stower.framework.core.lifecycle.restore import Restore
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.lifecycle.volumes import (
    follow_slots,
    inventory_changed,
    refund_failed_launches,
    release_volume,
)
from stower.framework.core.model import events
from stower.framework.core.model.events import (
    Answer,
    DriverEvent,
    Effect,
    Event,
    OutputEvent,
    Refusal,
)
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.provider_calls import ProviderAnswer
from stower.framework.core.model.saved import Saved
from stower.framework.core.placement.demand import DemandBuilder
from stower.framework.core.placement.resolve import has_suitable_node
from stower.framework.core.placement.scheduler import GangPlanned, Preempt, Scheduler, Thaw
from stower.framework.core.queries.queries import Queries
from stower.framework.core.queries.stored import StoredRecords
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.revocations import FrameworkRevocations


class FrameworkCore(Core[Event, Effect]):
    def __init__(self, now: float, saved: Saved, policy: Policy) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self.epoch = next_epoch(now, saved.epoch)
        context.write("framework", "epoch", EpochRecord(self.epoch))
        # A database that was restored from a backup counts attempts again that were already made.
        task_suffix = f".{self.epoch:x}" if saved.epoch else ""

        state = self.state = ClusterState(context.write, saved, policy)
        self.revocations = FrameworkRevocations(context, saved.revocations)

        scheduler = self.scheduler = Scheduler(context, state)
        view = scheduler.view
        self._demand = DemandBuilder(state, scheduler.parking)
        self._last_demand = protocol.Demand()

        lifecycle = self._lifecycle = Lifecycle(context, state)
        launcher = Launcher(context, state, task_suffix)
        conditions = Conditions(context, state, lifecycle)
        blocking = Blocking(context, state, lifecycle)
        self._attendance = Attendance(context, state, lifecycle)
        self._gangs = Gangs(context, state, lifecycle)
        self._reports = Reports(context, state, lifecycle, lambda c: has_suitable_node(view(), c))
        self._nodes = NodeLifecycle(context, state, lifecycle, self._reports)

        self.autoscaler = Autoscaler(
            context, state, scheduler, lifecycle, saved, self.epoch, self.revocations
        )
        self._stored = StoredRecords(saved)
        self.queries = Queries(state, self._stored, scheduler, self.autoscaler, self.revocations)

        arrays = self._partial_arrays = PartialArrays(context, state, lifecycle)
        self._commands = ContainerCommands(context, state, view, lifecycle, blocking, arrays)
        self._updates = UpdateCommands(context, state, scheduler, lifecycle, launcher)
        self._job_updates = JobUpdates(context, state, scheduler, lifecycle, blocking)
        self._reservations = Reservations(context, state)
        self._offers = Offers(context, state, scheduler, launcher, self._gangs)
        self._resyncs = Resyncs(context, state)
        self._paths = PathChecks(context, state, lifecycle)
        waiting = Waiting(context, state, scheduler, lifecycle, self._resyncs, self.queries.reasons)

        evacuation = Evacuation(context, state, view, lifecycle)

        log, autoscaler, partial = state.changes, self.autoscaler, functools.partial
        queue_topics = (log.enqueued, log.dequeued, log.ended_plans, log.holds)
        self._stages = Stages(
            log,
            StepStage(evacuation.run, (log.containers, log.redescribed_nodes)),
            StepStage(partial(pin_waiting_images, state), (log.images,)),
            StepStage(partial(refund_failed_launches, state), (log.shared,)),
            StepStage(partial(follow_slots, state), (log.slots,)),
            StepStage(self._gangs.run, (log.gang_members,)),
            StepStage(conditions.run, (log.dependents, log.outcomes)),
            StepStage(blocking.run, (log.dependents, log.gang_members, log.freed_arrays)),
            StepStage(self._attendance.run, (log.attended,)),
            StepStage(self._paths.run, (log.enqueued,)),
            StepStage(autoscaler.serve_arrivals, (log.redescribed_nodes,)),
            StepStage(self._schedule, scheduler.topics, scheduler.has_work),
            StepStage(self._offers.run, (), self._offers.has_work),
            StepStage(waiting.run, (log.containers, *queue_topics), waiting.has_work),
            StepStage(autoscaler.run, autoscaler.topics, autoscaler.has_work),
            StepStage(self._copy_images, (log.image_copies,)),
            StepStage(self._nodes.prune, (log.undescribed_nodes,)),
            StepStage(self._tell_master, (log.redescribed_nodes, *queue_topics), self._may_ask),
        )
        for container in list(state.containers.by_key.values()):
            lifecycle.restore(container)
        if saved.restore:  # Nodes may have run members that were made after the backup.
            arrays.complete_all()
        past_runs = PastRuns(context, state, lifecycle, self._reports)
        self.restore = Restore(
            context, state, lifecycle, past_runs, saved.restore, autoscaler.machines.living
        )

    def handle(self, now: float, *events: Event) -> Step[Effect]:
        self.state.changes.open()
        self.state.advance_to(now)
        step = super().handle(now, *events)
        self.state.changes.close()
        return step

    def committed(self, writes: Writes) -> None:
        self._stored.apply(writes)

    def is_tentative(self, effect: Effect) -> bool:
        return isinstance(effect, protocol.Demand)  # A demand ends with the stream.

    def _decide(self) -> None:
        self._stages.run()

    def _may_ask(self) -> bool:
        """Timers and connections change what is asked for only while something waits."""
        state = self.state
        return bool(state.queue or state.plans.awaiting_offer)

    def _tell_master(self) -> None:
        self._resyncs.ask_late_nodes()
        if (demand := self._demand.current()) != self._last_demand:
            self._last_demand = demand
            self.context.emit(demand)

    def _schedule(self) -> None:
        for decision in self.scheduler.run():
            match decision:
                case GangPlanned(assignments):
                    self._gangs.begin_attempt(assignments)
                case Preempt(victim, preemptor):
                    self._lifecycle.suspensions.preempt(victim, preemptor)
                case Thaw(container):
                    self._lifecycle.suspensions.thaw(container)

    def _change_policy(self, policy: Policy) -> None:
        if policy != self.state.policy:
            self.state.set_policy(policy)
            self.scheduler.policy_changed()
            self._paths.policy_changed()

    def _copy_images(self) -> None:
        for failure in self.scheduler.copies.start_due():
            self._image_copied(failure)

    def _image_copied(self, event: events.ImageCopied) -> None:
        if (target := self.scheduler.copies.finish(event)) is not None:
            self.scheduler.plans.copy_ended(target)
        self._updates.retry_installs()

    def _apply(self, event: Event) -> None:
        self.autoscaler.note_event()
        if isinstance(event, events.Command):
            try:
                self._command(event)
            except Refusal as refusal:
                self.context.emit(refusal.answer(event))
        elif isinstance(event, OutputEvent):
            self._output_event(event)
        elif isinstance(event, ProviderAnswer):
            self.autoscaler.answered(event)
        elif isinstance(event, events.ImageCopied):
            self._image_copied(event)
        elif isinstance(event, events.RevocationFound):
            self.revocations.revoke(event.revoke)
        else:
            self._driver_event(event)

    def _driver_event(self, event: DriverEvent) -> None:
        match event:
            case protocol.Update(fault=protocol.Fault.PATH):
                container = self.state.containers.by_task.get(event.task)
                self._reports.update(event)
                if container is not None:
                    self._paths.launch_lacked_path(container)
            case protocol.Update():
                self._reports.update(event)
            case protocol.Offer():
                self._offers.receive(event)
            case protocol.Rescind():
                self._offers.in_hand.pop(event.offer, None)
            case protocol.ClaimChanged():
                self.state.ledger.set_other_claim(event.node, event.id, event.claim)
            case protocol.HoldingChanged():
                inventory_changed(self.state, event)
            case protocol.Reserved():
                self._reports.reserved(event)
            case protocol.ResumeRefused():
                self._lifecycle.suspensions.refused(event)
            case protocol.Refresh():
                self.context.emit(events.Refreshed(event.id))
            case protocol.Removed():
                self._reports.removed(event)
            case protocol.NodeChanged():
                self._nodes.changed(event)
                self.autoscaler.node_changed(event)
                self._paths.node_changed(event)
                self.restore.node_changed(event.node.name)
            case protocol.Recalled():
                self.restore.answered(event)
            case protocol.Synced():
                self._nodes.synced()
                self.restore.synced()
                self.context.step.effects += self.revocations.unconfirmed()
                self._paths.review_queue()
            case protocol.Revoke():
                self.revocations.confirm(event)
            case protocol.AuthorityChanged():
                pass  # The shell reads the authority from its own folder.
            case events.NodeClosed():
                self._nodes.closed(event)
            case events.Remember():
                self.context.write("driver", event.key, event)
            case events.Confirm():
                self.context.emit(event)
            case events.ClusterConnected():
                self.revocations.master_changed()
                self._connection_changed(True)
            case events.ClusterLost():
                self._connection_changed(False, event.reason)
            case _:
                assert_never(event)

    def _connection_changed(self, connected: bool, trouble: str = "") -> None:
        """Every offer and our demand have ended with the last connection."""
        self._offers.in_hand.clear()
        self._last_demand = protocol.Demand()
        self._nodes.connection_changed(connected, trouble)
        self._paths.connection_changed()
        self.restore.connection_changed()

    def _output_event(self, event: OutputEvent) -> None:
        if (container := self.state.containers.by_id.get(event.id)) is None:
            return
        match event:
            case events.ClientsChanged():
                container.attached = max(container.attached + event.change, 0)
            case events.AttendanceChanged():
                self._attendance.changed(container, event.change)
            case events.OutputOpened():
                self._lifecycle.removals.output_opened(container)
            case events.OutputClosed():
                self._lifecycle.removals.output_closed(container, event.cut)

    def _command(self, command: events.AnyCommand) -> None:
        """The handler of a command about containers answers it, perhaps in a later step."""
        if self.state.partial_arrays:
            self._partial_arrays.prepare_for(command)
        match command:
            case events.CreateContainer():
                self._commands.create(command)
            case events.SubmitArray():
                self._commands.submit(command)
            case events.RetryContainers():
                self._commands.retry(command)
            case events.StartContainer():
                self._commands.start(command)
                self.restore.user_started(command.id)
            case events.StopContainer():
                self._commands.stop(command)
                if command.start_again:
                    self.restore.user_started(command.id)
            case events.KillContainer():
                self._commands.kill(command)
            case events.RemoveContainer():
                self._commands.remove(command)
            case events.SuspendContainers():
                self._commands.suspend(command)
            case events.RenameContainer():
                self._commands.rename(command)
            case events.InstallContainer():
                self._updates.install(command)
            case events.AddUpload():
                self._updates.add_upload(command)
            case events.ReserveRoom():
                self._updates.reserve(command)
            case events.ChangeContainer():
                self._updates.change(command)
            case events.UpdateJob():
                self._job_updates.update(command)
            case _:
                self._cluster_command(command)
                self.context.emit(Answer(command.request))

    def _cluster_command(self, command: events.ClusterCommand) -> None:
        match command:
            case events.CreateShared():
                create_shared(self.state, command)
            case events.RemoveShared():
                remove_shared(self.state, command)
            case events.ReleaseVolume():
                release_volume(self.state, command.name)
            case events.TagImage():
                images.tag_image(self.state, command)
            case events.NotePull():
                images.note_pull(self.state, command)
            case events.HideImage():
                images.hide_image(self.state, command)
            case events.SetImageUsers():
                images.set_image_users(self.state, command)
            case events.NoteDigest():
                images.note_digest(self.state, command)
            case events.DrainNode():
                self._nodes.drain(command)
            case events.ForgetNode():
                self._nodes.declare_gone(command.name)
            case events.CreateReservation():
                self._reservations.create(command)
            case events.RemoveReservation():
                self._reservations.remove(command.name)
            case events.HoldMachine():
                self.autoscaler.hold(command.name, not command.undo)
            case events.ChangePolicy():
                self._change_policy(self.state.policy.updated(command.policy))
            case events.RemoveEnded():
                self._commands.remove_ended(command)
            case events.RevokeCertificates():
                revoke = protocol.Revoke(command.kind, command.name, self.context.now)
                self.revocations.revoke(revoke)
            case _:
                assert_never(command)
