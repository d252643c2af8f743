"""Ends runs, carries out what follows them, and removes containers.

`exits.py` decides what follows a run, and `model/transitions.py` has the legal moves.
"""

from stower.common.docker.failures import start_exit_code
from stower.common.model.protocol import LARGEST_LOG_TAIL, SIGKILL, Remove
from stower.common.model.values import EMPTY, Payload, replace
from stower.common.runtime.step import Context, back_off
from stower.framework.core.lifecycle.exits import (
    FIRST_RESTART_SECONDS,
    FIRST_RETRY_SECONDS,
    LONGEST_RESTART_SECONDS,
    LONGEST_RETRY_SECONDS,
    SKIPPED_EXIT_CODE,
    STABLE_SECONDS,
    NextStep,
    is_retried,
    next_step,
    result_of_cancelling,
    result_of_failed_launch,
    result_of_loss,
    shares_fate_of_gang,
)
from stower.framework.core.lifecycle.notices import notify
from stower.framework.core.lifecycle.remnants import Remnants, remnant_of
from stower.framework.core.lifecycle.replies import PendingReplies, Until
from stower.framework.core.lifecycle.starts import Starts
from stower.framework.core.lifecycle.stops import Stops
from stower.framework.core.lifecycle.suspensions import Suspensions
from stower.framework.core.model.events import DROPPED, START_FAILED, Code, Effect
from stower.framework.core.model.history import LogTailRecord, RunRecord
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.status import (
    Binding,
    Created,
    Desired,
    Exited,
    Phase,
    Restarting,
    Result,
    Running,
    Status,
    Stop,
    StopReason,
)
from stower.framework.core.model.transitions import Trigger
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.start_order import linked_to

REMOVE_SECONDS = 3.0  # A removal waits this long for its node, and then frees the name anyway.


class Lifecycle:
    def __init__(self, context: Context[Effect], state: ClusterState) -> None:
        self._context = context
        self._state = state
        self.replies = PendingReplies(context)
        self._remnants = Remnants(context, state)
        self.starts = Starts(context, state)
        self.stops = Stops(context, state)
        self.suspensions = Suspensions(context, state, self.stops)

    def restore(self, container: Container) -> None:
        """Take up a stored container where the last framework left it."""
        status, now = container.status, self._context.now
        # The clock may have been set back.
        status = replace(status, queued_at=min(status.queued_at, now), readers=0)
        if isinstance(run := status.run, Running):
            latest = now + (container.spec.time_limit or 0)
            status = replace(status, run=replace(run, deadline=min(run.deadline, latest)))
        if status.is_active:
            status = replace(status, turn=status.turn or self.starts.next_turn())
        if container.status.readers:  # Their streams were cut when the last framework ended.
            self._keep_for_its_output(container)
        self._state.set_status(container, status)
        if status.turn:
            self._state.changes.submitted.add(container)
        self.stops.enforce_time_limit(container)
        if status.phase is Phase.RESTARTING and not status.awaits_gang:
            self.starts.restart_after(container, 0)
        if status.desired is Desired.REMOVE and not status.hidden:
            self._hide_later(container)

    def is_reachable(self, container: Container) -> bool:
        return self._state.ledger.node(container.status.node).ready

    def notify(self, container: Container, action: str, **attributes: str) -> None:
        notify(self._context, container, action, **attributes)

    def set_desired(self, container: Container, desired: Desired) -> None:
        """A removal is never called off."""
        if container.status.desired is not Desired.REMOVE:
            self._state.set_status(container, replace(container.status, desired=desired))

    # Starting again.

    def start_afresh(self, container: Container) -> None:
        """Start a container that has ended as a new attempt, which may be on any node."""
        if container.status.started_at:  # Or it keeps any files that were copied into it.
            self._leave_node(container, "was retried")
        status = replace(
            container.status,
            conditions_met=False,
            is_suspended_by_user=False,
            retries_used=0,
            retry_at=self._context.now,
            restarts=0,
            quick_exits=0,
        )
        self.starts.join_back_of_queue(container, status, Trigger.START)

    def start_again_later(self, container: Container) -> None:
        """Start a container once the run that is being stopped has ended."""
        self.stops.add(container, Stop(StopReason.USER, self._context.now))
        self.set_desired(container, Desired.RUN)

    def retry_launch(self, container: Container) -> None:
        self.starts.enqueue(container, self.without_task(container), Trigger.DROP)

    # Ending a container before its time.

    def skip(self, container: Container, cause: str) -> None:
        """End a waiting container that can no longer run."""
        self.set_desired(container, Desired.STOP)
        message, now = f"skipped because {cause}", self._context.now
        self.end_run(
            container, Result(Outcome.SKIPPED, SKIPPED_EXIT_CODE, message, finished_at=now)
        )

    def abort(self, container: Container, message: str) -> None:
        """End a container, in whichever active phase, because of another container."""
        if container.status.is_waiting:
            self.fail_start(container, message)
        elif container.status.phase is Phase.RESTARTING:
            self.cancel_restart(container, message)
        elif container.active:
            self.stops.interrupt(container, StopReason.DEPENDENCY, message)

    # Ending.

    def end_run(self, container: Container, result: Result, log_tail: Payload = EMPTY) -> None:
        """Every run ends here, whether it has run or was stopped on the way there."""
        step, gang_attempt = next_step(container, result), container.status.gang_attempt
        if step is NextStep.AWAIT_GANG and container.is_being_evicted and container.wanted:
            result = replace(result, outcome=Outcome.PREEMPTED)  # Its node may have gone first.
        if step is NextStep.FINISH and result.outcome is Outcome.LOST and not result.started_at:
            self._state.changes.failed_starts.add(container)
        status = replace(self.without_task(container), run=Exited())
        if step is NextStep.FINISH:
            status = _at_rest(status)
        self._set_result(container, status, result, Trigger.END, log_tail)
        if step is NextStep.AWAIT_GANG:
            self._await_gang(container, gang_attempt)
        else:
            self._carry_out(container, step)

    def follow_gang(self, container: Container, step: NextStep) -> None:
        """Do what has been decided for the gang that this member awaits."""
        status = replace(container.status, run=Exited())
        if step is NextStep.FINISH:
            status = _at_rest(status)
        self._state.set_status(container, status, Trigger.END)
        self._carry_out(container, step)

    def _carry_out(self, container: Container, step: NextStep) -> None:
        """A container that Stower gives a fresh run does not `die`, so its clients wait on."""
        result = container.status.result
        assert result is not None
        match step:
            case NextStep.REQUEUE:
                self.starts.requeue(container)
                return
            case NextStep.RELOCATE:
                self._leave_node(container, "was preempted or moved")
                self.starts.requeue(container)
                return
            case NextStep.RETRY:
                self._retry(container, result)
                return
            case NextStep.START_AGAIN:
                self.starts.start(container)
            case NextStep.RESTART_LATER:
                self._back_off(container, result)
        self.notify(container, "die", exitCode=str(result.exit_code))
        self.replies.settle(container, Until.ENDED)
        if step is not NextStep.START_AGAIN:
            self.replies.settle(container, Until.STARTED)
            self._remove_if_due(container)

    def _await_gang(self, container: Container, gang_attempt: str) -> None:
        status = replace(container.status, run=Restarting(gang_attempt))
        self._state.set_status(container, status, Trigger.BACK_OFF)
        self.replies.settle(container, Until.STARTED)

    def _retry(self, container: Container, result: Result) -> None:
        self._leave_node(container, "was retried")
        self.notify(container, DROPPED)
        used = container.status.retries_used + 1
        pause = back_off(used, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        status = replace(container.status, retries_used=used, retry_at=self._context.now + pause)
        self.starts.join_back_of_queue(container, status, Trigger.REQUEUE)
        ended = {"exitCode": str(result.exit_code), "outcome": result.outcome.value}
        self.notify(container, "retry", attempt=str(container.status.attempt), **ended)

    def fail_launch(self, container: Container, message: str) -> None:
        """No node can launch the container. That uses a retry, unless its user waits to be told."""
        result = result_of_failed_launch(container.status, message, self._context.now)
        if is_retried(container, result) and not self.replies.is_pending(container, Until.STARTED):
            self.end_run(container, result)
        else:
            self.fail_start(container, message)

    def fail_start(self, container: Container, message: str) -> None:
        """The start will never happen. If its user was told that it would, it ends as an exit."""
        self._state.changes.failed_starts.add(container)
        self.set_desired(container, Desired.STOP)
        status = container.status
        result = Result(Outcome.FAILED, start_exit_code(message), message, status.node)
        if not self.replies.is_pending(container, Until.STARTED):
            self.end_run(container, replace(result, finished_at=self._context.now))
            return
        if status.started_at:  # As in Docker, it looks as it did before, apart from the error.
            result = replace(result, finished_at=status.finished_at or self._context.now)
        run = Exited() if status.started_at else Created()
        status = replace(self.without_task(container), run=run)
        self._set_result(container, status, result, Trigger.FAIL_START)
        self.replies.settle(container, Until.STARTED, Code.FAILED, message)
        self.replies.settle(container, Until.ENDED)
        self.notify(container, START_FAILED)
        self._remove_if_due(container)

    def _set_result(
        self,
        container: Container,
        status: Status,
        result: Result,
        trigger: Trigger,
        log_tail: Payload = EMPTY,
    ) -> None:
        result = replace(
            result,
            queued_at=status.queued_at,
            attempt=status.attempt,
            gang_attempt=container.status.gang_attempt,
        )
        if isinstance(run := container.status.run, Running) and (run.suspension or run.resized_at):
            result = replace(
                result,
                suspended_seconds=run.suspended_seconds(self._context.now),
                mean_size=run.mean_size(
                    container.spec.resources, result.started_at, result.finished_at
                ),
            )
        status = replace(status, result=result, runs=status.runs + 1)
        self._state.set_status(container, status, trigger)
        if not container.is_remnant:
            record = RunRecord.of(container)
            if trigger is Trigger.FAIL_START:  # Its result keeps the time of the run before.
                record = replace(record, finished_at=self._context.now)
            self._context.write("history", record.key, record)
            if 0 < len(log_tail.data) <= 2 * LARGEST_LOG_TAIL:  # Its timestamps take room too.
                kept = LogTailRecord.of(record, log_tail, self._context.now)
                self._context.write("log_tails", record.key, kept)

    def correct_outcome(self, container: Container, outcome: Outcome) -> None:
        status = container.status
        assert status.result is not None
        result = replace(status.result, outcome=outcome)
        self._state.set_status(container, replace(status, result=result))
        record = RunRecord.of(container)
        self._context.write("history", record.key, record)

    def cancel_restart(self, container: Container, message: str = "") -> None:
        if container.status.awaits_gang:
            self.follow_gang(container, NextStep.FINISH)
            return
        status = _at_rest(self.without_task(container))
        if message and status.result:
            status = replace(status, result=replace(status.result, error=message))
        self._state.set_status(container, replace(status, run=Exited()), Trigger.END)
        self.notify(container, DROPPED)

    def end_installation(self, container: Container) -> None:
        status = self.without_task(container)
        run = Exited() if status.finished_at else Created()
        self._state.set_status(container, replace(status, run=run), Trigger.INSTALLED)
        if status.desired is Desired.RUN:
            self.starts.start(container)

    def without_task(self, container: Container) -> Status:
        """Drop what is kept for the current run. Return the status for the caller's next phase."""
        status = container.status
        self._context.timers.cancel(("limit", container))
        self._context.timers.cancel(("restart", container))
        self._context.timers.cancel(("warn", container))
        self._context.timers.cancel(("defer", container))
        container.at_gate = False
        container.delay = ""
        self.replies.settle(container, Until.RESERVED, Code.CONFLICT, "it has just ended")
        # A node removes a container that failed to start, unless it had run there before.
        if not status.has_files and status.desired is not Desired.REMOVE:
            return replace(status, binding=Binding())
        return status

    def _back_off(self, container: Container, result: Result) -> None:
        status = container.status
        was_stable = result.finished_at - result.started_at >= STABLE_SECONDS
        quick_exits = 1 if was_stable else status.quick_exits + 1
        status = replace(
            status, run=Restarting(), restarts=status.restarts + 1, quick_exits=quick_exits
        )
        self._state.set_status(container, status, Trigger.BACK_OFF)
        self.starts.restart_after(
            container, back_off(quick_exits, FIRST_RESTART_SECONDS, LONGEST_RESTART_SECONDS)
        )

    # Moving.

    def relocate(self, container: Container, why: str) -> None:
        """Queue a container as if it had never been on its node, under a new key.

        What it leaves there, with any task, becomes a remnant that is removed when it can be.
        """
        status = container.status
        if status.unverified and not self.is_reachable(container):
            return  # No replacement could start before the node has said what became of it.
        remnant = remnant_of(container)
        awaits_gang = shares_fate_of_gang(container) and not status.unverified
        if status.task:
            result = result_of_loss(status, f"it {why}", self._context.now)
            ended = replace(self.without_task(container), run=Exited())
            self._set_result(container, ended, result, Trigger.END)
        self._remnants.leave_node(container, remnant)
        if awaits_gang:
            self._await_gang(container, status.gang_attempt)
        else:
            self.starts.requeue(container)
        self._break_links(container, why)

    def _leave_node(self, container: Container, why: str) -> None:
        """Let a container whose run has ended have its next on any node."""
        status = container.status
        if status.node:
            # A lost run may yet turn up, and the other drivers remove what they do not know of.
            keeps_logs = not (status.observed.lost or container.spec.fresh_runs)
            self._remnants.leave_node(container, None if keeps_logs else remnant_of(container))
            self._break_links(container, why)

    def _break_links(self, container: Container, why: str) -> None:
        state = self._state
        # An engine knows a link, a namespace or `--volumes-from` only by the key that is gone.
        for dependent in linked_to(state, container):
            message = f"{dependent.name_of(container)}, which it shares with or links to, {why}"
            state.set_status(dependent, replace(dependent.status, broken_link=message))
            self.abort(dependent, message)

    # Removing.

    def remove(self, container: Container, volumes: bool) -> None:
        status = replace(container.status, desired=Desired.REMOVE, remove_volumes=volumes)
        self._state.set_status(container, status)
        if not status.node:
            self.forget(container)
            return
        self._remnants.discard_earlier_attempts(container)
        if status.is_active and not status.task:
            self._end_by_removal(container)
        self.send_remove(container)
        if self.is_reachable(container):
            self._hide_later(container)
        else:
            self.hide(container)

    def send_remove(self, container: Container) -> None:
        status = container.status
        self._context.emit(
            Remove(
                status.node,
                container.definition.key,
                status.remove_volumes,
                moved=container.is_remnant,
            )
        )

    def hide(self, container: Container) -> None:
        """From now on the container is gone for its user, and its name is free."""
        self._context.timers.cancel(("hide", container))
        if not container.status.hidden:
            self._state.set_status(container, replace(container.status, hidden=True))
            self.notify(container, "destroy")
        for until in Until:
            self.replies.settle(container, until)

    def forget(self, container: Container) -> None:
        """The container is on no node any more, and neither is its task."""
        self.set_desired(container, Desired.REMOVE)
        if container.status.phase is Phase.INSTALLING:
            self.end_installation(container)
        elif container.active:
            self._end_by_removal(container)
        self._remnants.discard_earlier_attempts(container)
        self.hide(container)
        self._state.remove_container(container)

    def _end_by_removal(self, container: Container) -> None:
        if container.status.awaits_gang:  # Its run has its result already.
            self.follow_gang(container, NextStep.FINISH)
            return
        status, now = container.status, self._context.now
        result = result_of_cancelling(SIGKILL, "removed", now)
        if status.phase is Phase.RUNNING:  # Its node has not told of an exit, but it has run.
            began = status.started_at
            result = replace(result, error="removed", node=status.node, started_at=began)
        self.end_run(container, result)

    def _hide_later(self, container: Container) -> None:
        self._context.after(REMOVE_SECONDS, ("hide", container), lambda: self.hide(container))

    # `--rm` waits for those who read the container's output.

    def output_opened(self, container: Container) -> None:
        status = container.status
        self._state.set_status(container, replace(status, readers=status.readers + 1))

    def output_closed(self, container: Container, cut: bool) -> None:
        status = container.status
        self._state.set_status(container, replace(status, readers=status.readers - 1))
        if cut:
            self._keep_for_its_output(container)
        self._remove_if_due(container)

    def _remove_if_due(self, container: Container) -> None:
        status = container.status
        if container.removal_due and not status.readers and status.desired is not Desired.REMOVE:
            self.remove(container, volumes=True)

    def _keep_for_its_output(self, container: Container) -> None:
        """Call off `--rm`, which would delete output that a client asked for and did not get."""
        has_been_started = container.status.turn or container.status.started_at
        if has_been_started:
            self._state.set_spec(container, replace(container.spec, auto_remove=False))


def _at_rest(status: Status) -> Status:
    return replace(status, desired=Desired.STOP) if status.desired is Desired.RUN else status
