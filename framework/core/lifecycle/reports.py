"""What the cluster's reports mean for containers. A report may come twice, or after a long gap."""

from collections.abc import Callable

from stower.common.docker.failures import is_about_a_port
from stower.common.docker.signals import SIGTERM
from stower.common.model.protocol import (
    SIGKILL,
    Acknowledge,
    Fault,
    Remove,
    Removed,
    Reserved,
    TaskState,
    Update,
)
from stower.common.model.resources import NO_CLAIM, Claim
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.lifecycle.exits import (
    result_of_cancelling,
    result_of_exit,
    result_of_failed_launch,
    result_of_loss,
    shares_fate_of_gang,
)
from stower.framework.core.lifecycle.node_backoff import avoid_node
from stower.framework.core.lifecycle.replies import Until
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.lifecycle.suspensions import with_reported_suspension
from stower.framework.core.lifecycle.volumes import bind_shared
from stower.framework.core.model.events import DROPPED, STARTING, Code, Effect, SendUpload
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.restore import short_id_in
from stower.framework.core.model.status import Desired, Launching, Observed, Phase, Running, Status
from stower.framework.core.model.transitions import Trigger
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container, Suspect

MOST_NODE_FAILURES = 5  # Nodes may fail so many launches of one container before it is given up.
SUSPICION_SECONDS = 60.0  # For so long, a launch that failed oddly is retried only elsewhere.


def _with_reported_room(run: Running, update: Update) -> Running:
    """Not every driver reports a claim."""
    if update.claim.resources or update.suspension:
        run = replace(run, claim=update.claim)
    return with_reported_suspension(run, update)


class Reports:
    def __init__(
        self,
        context: Context[Effect],
        state: ClusterState,
        lifecycle: Lifecycle,
        has_suitable_node: Callable[[Container], bool],
    ) -> None:
        self._context = context
        self._state = state
        self._lifecycle = lifecycle
        self._has_suitable_node = has_suitable_node

    def removed(self, event: Removed) -> None:
        container = self._state.containers.by_key.get(event.container)
        if container is not None and container.status.node == event.node:
            self._lifecycle.forget(container)
        self._context.emit(Acknowledge(event.node, container=event.container))

    def reserved(self, event: Reserved) -> None:
        if (container := self._state.containers.by_task.get(event.task)) is not None:
            code = Code.DONE if event.granted else Code.CONFLICT
            message = f"the room on {container.status.node} has just been taken"
            self._lifecycle.replies.settle(container, Until.RESERVED, code, message)

    def update(self, update: Update) -> None:
        container = self._state.containers.by_task.get(update.task) or self._adopt(update)
        if container is None or container.status.node != update.node:
            self._unknown_task(update)
        elif container.status.phase is Phase.INSTALLING:
            self._installing(container, update)
        elif update.state is TaskState.STARTING:
            self._starting(container, update)
        elif update.state is TaskState.RUNNING:
            before = container.status.freezer_state
            self._running(container, update)
            self._lifecycle.suspensions.follow(container, before, update)
        elif update.state is TaskState.EXITED:
            self._running(container, update)  # We may never have been told that it was.
            result = result_of_exit(container, update, self._context.now)
            self._lifecycle.end_run(container, result, update.log_tail)
        elif update.state is TaskState.LOST:
            self._lost(container, update.message)
        elif container.status.phase is Phase.RUNNING:
            self._lost(container, f"{update.node} no longer knows this run")
        else:
            self._never_started(container, update)
        if update.state.final:
            self._context.emit(Acknowledge(update.node, task=update.task))
        elif update.missing_uploads and container and container.status.node == update.node:
            self._send_uploads(container, update)

    def _send_uploads(self, container: Container, update: Update) -> None:
        """A node gets only the uploads of a container that is being launched on it."""
        for upload in container.spec.uploads:
            if upload.id in update.missing_uploads:
                self._context.emit(SendUpload(update.node, update.task, container.id, upload))

    # Tasks that we did not launch, or have given up on.

    def _adopt(self, update: Update) -> Container | None:
        """Follow a run that was started directly on the engine, or that we had given up as lost."""
        container = self._state.containers.by_key.get(update.container)
        has_run = update.state in (TaskState.RUNNING, TaskState.EXITED)
        if container is None or not has_run or update.fault is not Fault.NONE:
            return None
        status = container.status
        is_running = status.phase is Phase.RUNNING
        is_found_again = (
            status.observed.lost or is_running
        ) and update.started_at == status.started_at
        is_new_run = update.started_at > status.started_at and not is_running
        # A container without a node is one that a restored database has never seen launched.
        if status.node not in (update.node, "") or not (is_found_again or is_new_run):
            return None
        # Another instance of the node may have found the run. That instance is named next.
        is_named_next = is_found_again or not status.has_files
        self.follow(container, update, "" if is_named_next else status.binding.instance)
        return container

    def follow(self, container: Container, update: Update, instance: str) -> None:
        """Make the run of an update the container's own, in place of any launch or other run."""
        # The node drops a launch of ours if it finds the container running.
        status = self._lifecycle.without_task(container)
        self._state.ledger.set_other_claim(update.node, update.task, None)
        status = replace(
            status,
            desired=Desired.REMOVE if status.desired is Desired.REMOVE else Desired.RUN,
            binding=replace(status.binding, node=update.node, instance=instance),
            turn=status.turn or self._lifecycle.starts.next_turn(),
        )
        self._begin_run(container, status, Running(update.task), update, Trigger.ADOPT)
        self._lifecycle.replies.settle(container, Until.INSTALLED)

    def _unknown_task(self, update: Update) -> None:
        """The task is that of no container that we know. Its room is real all the same."""
        claim = None if update.state.final else update.claim
        self._state.ledger.set_other_claim(update.node, update.task, claim)
        if update.oom_killed and update.state is TaskState.EXITED:
            self._killed_for_memory(update)
        container = self._state.containers.by_key.get(update.container)
        if container is None or update.state not in (TaskState.RUNNING, TaskState.EXITED):
            return
        if container.status.unverified:
            return  # The restore decides which of its copies is the real one.
        if container.status.node not in ("", update.node):
            # It was started on this engine just as we gave up on it there, and went elsewhere.
            self._context.emit(Remove(update.node, update.container, volumes=True))
        elif update.state is TaskState.EXITED:
            self._find_files_again(container, update)

    def _killed_for_memory(self, update: Update) -> None:
        """An engine may tell of an out-of-memory kill after the exit. Its node then says so."""
        containers = self._state.containers
        container = containers.by_key.get(update.container)
        container = container or containers.with_short_id(short_id_in(update.container))
        if container is None or container.is_remnant or (result := container.status.result) is None:
            return
        is_that_run = (result.node, result.started_at) == (update.node, update.started_at)
        if not is_that_run or result.outcome is not Outcome.FAILED:
            return
        self._lifecycle.correct_outcome(container, Outcome.OUT_OF_MEMORY)
        if (status := container.status).started_at == update.started_at:
            observed = replace(status.observed, oom_killed=True)
            self._state.set_status(container, replace(status, observed=observed))
        self._lifecycle.notify(container, "oom")

    def _find_files_again(self, container: Container, update: Update) -> None:
        """A node that has lost its records tells of the ended runs that it finds on its disk."""
        status, node = container.status, self._state.ledger.node(update.node)
        is_own_launch = update.task.startswith(container.id[:16])
        is_last_run = bool(status.started_at) and update.started_at == status.started_at
        if is_last_run and not (is_own_launch or status.task or status.is_active):
            # A node that is just returning names its instance after its updates.
            instance = node.info.instance if node.info and node.ready else ""
            binding = replace(status.binding, node=node.name, instance=instance, has_files=True)
            self._state.set_status(container, replace(status, binding=binding))

    # Our own tasks.

    def _installing(self, container: Container, update: Update) -> None:
        if not update.state.final:
            return
        replies = self._lifecycle.replies
        if update.state is TaskState.CREATED:
            self._state.set_status(container, self._with_files(container.status, NO_CLAIM))
            bind_shared(self._state, container)
            replies.settle(container, Until.INSTALLED)
        else:
            replies.settle(container, Until.INSTALLED, Code.FAILED, update.message)
        self._lifecycle.end_installation(container)

    def _starting(self, container: Container, update: Update) -> None:
        container.at_gate = update.at_gate
        container.delay = update.message
        if update.at_gate:
            self._state.refresh(container)
        self._lifecycle.notify(container, STARTING)

    def _running(self, container: Container, update: Update) -> None:
        status, run = container.status, container.status.run
        if isinstance(run, Running):
            self._observe(container, status, run, update, None)
            self._notify_changes(container, status, update)
        else:
            assert isinstance(run, Launching)
            running = Running(run.task, run.claim, run.stops, run.gang_attempt)
            self._begin_run(container, status, running, update, Trigger.STARTED)

    def _begin_run(
        self, container: Container, status: Status, run: Running, update: Update, trigger: Trigger
    ) -> None:
        lifecycle, spec = self._lifecycle, container.spec
        if spec.time_limit is not None:
            began = self._context.now
            if status.unverified:  # The run may have begun long before the restore.
                began = min(began, update.started_at)
            run = replace(run, deadline=began + spec.time_limit)
        before = replace(status, run=run, observed=replace(status.observed, oom_killed=False))
        status = self._with_files(status, _with_reported_room(run, update).whole_claim)
        self._observe(container, status, run, update, trigger)
        bind_shared(self._state, container)
        lifecycle.stops.enforce_time_limit(container)
        if run.deadline and self._state.reservations:  # Its room may now count toward one.
            self._state.ledger.wake(self._state.ledger.nodes[update.node])
        self._state.ledger.nodes[update.node].failures = 0
        suspect, container.suspect = container.suspect, None
        if suspect and suspect.node and not is_about_a_port(suspect.message):
            # The container starts here, so the node that failed it was at fault.
            avoid_node(self._context, self._state.ledger, suspect.node, suspect.message)
        lifecycle.notify(container, "start")
        if not container.starts_again:
            lifecycle.replies.settle(container, Until.STARTED)
        self._notify_changes(container, before, update)

    def _observe(
        self,
        container: Container,
        status: Status,
        run: Running,
        update: Update,
        trigger: Trigger | None,
    ) -> None:
        observed = Observed(
            update.task if container.spec.fresh_runs else "",
            update.started_at or status.started_at or self._context.now,
            update.oom_killed,
            update.health,
            update.details,
        )
        size = run.whole_claim.resources
        run = replace(_with_reported_room(run, update), pid=update.pid, paused=update.paused)
        new_size, now = run.whole_claim.resources, self._context.now
        if new_size != size and trigger is None:
            earlier = run.mean_size(size, observed.started_at, now) or size
            run = replace(run, resized_at=now, earlier_size=earlier)
        self._state.set_status(container, replace(status, run=run, observed=observed), trigger)
        if new_size != size:  # The next launch must have that size.
            self._state.set_spec(container, replace(container.spec, resources=new_size))

    def _notify_changes(self, container: Container, before: Status, update: Update) -> None:
        notify = self._lifecycle.notify
        if update.oom_killed and not before.observed.oom_killed:
            notify(container, "oom")
        if update.paused != (isinstance(before.run, Running) and before.run.paused):
            notify(container, "pause" if update.paused else "unpause")
        has_verdict = (
            update.health in ("healthy", "unhealthy") and update.state is TaskState.RUNNING
        )
        if has_verdict and update.health != before.observed.health:
            notify(container, f"health_status: {update.health}")

    def _with_files(self, status: Status, claim: Claim) -> Status:
        info = self._state.ledger.node(status.node).info
        cards = info.gpu_ids if info else ()
        gpu_ids = tuple(cards[each] for each in claim.devices if each < len(cards))
        binding = replace(status.binding, has_files=True, devices=claim.devices, gpu_ids=gpu_ids)
        return replace(status, binding=binding)

    def _lost(self, container: Container, message: str) -> None:
        status = container.status
        self._state.set_status(
            container, replace(status, observed=replace(status.observed, lost=True))
        )
        self._lifecycle.end_run(container, result_of_loss(status, message, self._context.now))

    def _never_started(self, container: Container, update: Update) -> None:
        lifecycle, status = self._lifecycle, container.status
        lifecycle.notify(container, DROPPED)
        is_hopeless = self._judge_failure(container, update)
        is_wanted = status.desired is Desired.RUN and not container.starts_again
        if is_wanted and shares_fate_of_gang(container):
            result = result_of_failed_launch(status, update.message, self._context.now)
            lifecycle.end_run(container, result)
        elif cause := next((stop.message for stop in status.stops if stop.message), ""):
            lifecycle.fail_start(container, cause)
        elif status.desired is not Desired.RUN:
            signal = (status.first_stop.signal or SIGTERM) if status.first_stop else SIGKILL
            lifecycle.end_run(container, result_of_cancelling(signal, "stopped", self._context.now))
        elif is_hopeless:
            lifecycle.fail_launch(container, update.message)
        else:
            lifecycle.retry_launch(container)
            if update.fault is Fault.UNKNOWN and not self._has_suitable_node(container):
                lifecycle.fail_launch(container, update.message)

    def _judge_failure(self, container: Container, update: Update) -> bool:
        """Note whose fault a failed launch was. Return whether another would be of no use."""
        is_hopeless = update.state is TaskState.FAILED
        if update.fault is Fault.NODE:
            container.node_failures += 1
            avoid_node(self._context, self._state.ledger, update.node, update.message)
        elif update.fault is Fault.PATH:  # The node is sound, and has said what it lacks.
            container.node_failures += 1
        elif update.fault is Fault.IMAGE:
            # After a failed pull the container can still run where the image is, if it is anywhere.
            is_hopeless = is_hopeless or container.pull_failed or not container.spec.image_ids
            container.pull_failed = True
        elif update.fault is Fault.UNKNOWN:  # One other node gets to show whose fault it is.
            is_hopeless = is_hopeless or container.suspect is not None
            container.suspect = Suspect(update.node, update.message)
            key = ("suspect", container)
            self._context.after(SUSPICION_SECONDS, key, lambda: self._allow_any_node(container))
        run = container.status.run
        gang_has_started = isinstance(run, Launching) and run.released
        return is_hopeless or gang_has_started or container.node_failures >= MOST_NODE_FAILURES

    def _allow_any_node(self, container: Container) -> None:
        """The other nodes are full, so the second attempt may be on any node."""
        if container.suspect is not None:
            container.suspect = Suspect("", container.suspect.message)
            self._state.refresh(container)
