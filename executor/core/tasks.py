"""A task's life on its node.

    Launch -> prepare -> (Proceed, attachments) -> store -> start -> seen running -> seen ended

Only a sighting says that a task runs or has ended, so a run that we started and one that somebody
started on the engine are followed in the same way. A task is stored before it is started, so one
that a restarted executor does not know has never run.
"""

from msgspec.structs import replace

from stower.common.protocol import (
    SIGKILL,
    VOLUME,
    Acknowledge,
    Fault,
    Kill,
    Launch,
    Remove,
    Removed,
    TaskState,
    Update,
    runtime_for,
)
from stower.common.resources import Claim, Resources
from stower.executor.core.events import (
    Abort,
    Delete,
    LaunchFailed,
    Prepare,
    Seen,
    SendSignal,
    Start,
    Survey,
    Vanished,
)
from stower.executor.core.state import Attempt, ContainerRecord, State

ATTACH_SECONDS = 10.0  # The client may have gone, so a start does not wait for it for ever.
REPEAT_SECONDS = 3.0  # SIGKILL and removal are repeated until they are seen to have worked.


class Tasks:
    def __init__(self, state: State, launch_timeout: float) -> None:
        self._state = state
        self._context = state.context
        self._launch_timeout = launch_timeout
        self._to_resume = dict(state.attempts)  # Perhaps stored and then never started.
        self._removal_asked: set[str] = set()

    # The way to a start.

    def launch(self, order: Launch, obstacle: str | None) -> None:
        """`obstacle` is why this node cannot run the task now, if there is a reason."""
        state, task = self._state, order.task
        if task.id in state.updates:
            return
        name = task.container or task.id
        update = Update(task.id, state.node, TaskState.STARTING, order.framework, name, task.claim)
        record = state.containers.get(name)
        if obstacle:
            state.publish(_ended(update, TaskState.DROPPED, obstacle, Fault.NODE))
        elif record and record.framework != order.framework:
            state.publish(_ended(update, TaskState.FAILED, f"{name} is another framework's"))
        elif name in state.attempts or name in self._removal_asked:
            state.publish(_ended(update, TaskState.DROPPED, f"{name} is busy", Fault.NODE))
        elif task.first_run and record and record.kept and record.started_at:
            self._report_again(record, update)
        elif task.resume and not (record and record.kept):
            state.publish(_ended(update, TaskState.FAILED, f"it is no longer on {state.node}"))
        else:
            self._begin(order, update, record if record and record.kept else None)

    def _report_again(self, record: ContainerRecord, update: Update) -> None:
        state = self._state
        state.attempts[record.name] = attempt = Attempt(update.task, record.name)
        state.publish(replace(update, state=TaskState.RUNNING, started_at=record.started_at))
        self._context.emit(Survey(record.runtime, (attempt.container,)))

    def _begin(self, order: Launch, update: Update, kept: ContainerRecord | None) -> None:
        state, task, name = self._state, order.task, update.container
        attempt = state.attempts[name] = Attempt(
            task.id,
            name,
            prepared=False,
            confirmed=False,
            attachments_missing=task.attachments,
            create_only=task.create_only,
            gated=task.gated,
            start_ordered=False,
        )
        state.updates[task.id] = update
        state.tell(update)
        self._context.timers.cancel(("delete", name))
        if kept is not None:
            state.change(name, claim=task.claim)
            self.prepared(attempt)
            return
        runtime = runtime_for(task.image)
        state.containers[name] = ContainerRecord(
            name, order.framework, runtime, task.claim, ephemeral=not task.container
        )
        prepare = Prepare(runtime, name, order.framework, task)
        # The master may give up an unconfirmed launch unheard, and it must leave no volume here.
        if not task.gated and any(each.kind == VOLUME for each in task.shared):
            attempt.put_off = prepare
        else:
            self._context.emit(prepare)
        self.progressed(attempt)

    def progressed(self, attempt: Attempt) -> None:
        self._context.after(self._launch_timeout, attempt, lambda: self._time_out(attempt))

    def prepared(self, attempt: Attempt) -> None:
        attempt.prepared = True
        self._context.after(ATTACH_SECONDS, attempt, lambda: self._stop_awaiting_clients(attempt))
        self._start_if_ready(attempt)

    def confirmed(self, attempt: Attempt) -> None:
        attempt.confirmed = True
        if attempt.put_off is not None:
            self._context.emit(attempt.put_off)
            attempt.put_off = None
        self._start_if_ready(attempt)

    def attached(self, attempt: Attempt) -> None:
        attempt.attachments_missing = max(attempt.attachments_missing - 1, 0)
        self._start_if_ready(attempt)

    def _stop_awaiting_clients(self, attempt: Attempt) -> None:
        attempt.attachments_missing = 0
        self._start_if_ready(attempt)

    def _start_if_ready(self, attempt: Attempt) -> None:
        able = attempt.prepared and not attempt.attachments_missing
        ready = able and attempt.confirmed
        if able and attempt.gated and not attempt.confirmed:
            self._state.tell(replace(self._state.updates[attempt.id], at_gate=True))
        elif ready and attempt.create_only:
            self._state.change(attempt.container, kept=True)
            self._end(attempt, _ended(self._state.updates[attempt.id], TaskState.CREATED, ""))
        elif ready and not attempt.start_ordered:
            attempt.start_ordered = True
            self._context.write("tasks", attempt.id, self._state.updates[attempt.id])
            self._order_start(attempt)

    def _order_start(self, attempt: Attempt) -> None:
        record = self._state.change(attempt.container, barred=False)
        self._context.emit(Start(record.runtime, record.name, attempt.id))
        self.progressed(attempt)

    def resume_removals(self, runtime: str) -> None:
        """After a survey: take up those that the last executor left undone."""
        unacknowledged = {update.container for update in self._state.updates.values()}
        for name, record in list(self._state.containers.items()):
            unwanted = not record.kept or (record.ephemeral and name not in unacknowledged)
            if unwanted and record.runtime == runtime and name not in self._state.attempts:
                self._delete(name, volumes=True)

    def resume_starts(self, runtime: str) -> None:
        """Only once we are let in: a node that was declared gone meanwhile must start nothing."""
        for name, attempt in list(self._to_resume.items()):
            if self._state.attempts.get(name) is not attempt:
                del self._to_resume[name]
            elif self._state.containers[name].runtime == runtime:
                del self._to_resume[name]
                if self._state.updates[attempt.id].state is TaskState.STARTING:
                    self._order_start(attempt)

    # The ways not to start.

    def failed(self, attempt: Attempt, event: LaunchFailed) -> None:
        if self._state.updates[attempt.id].state is TaskState.STARTING:
            state = TaskState.FAILED if event.fault is Fault.NONE else TaskState.DROPPED
            self._give_up(attempt, state, event.message, event.fault)

    def _time_out(self, attempt: Attempt) -> None:
        message = f"no progress on {self._state.node} for {self._launch_timeout:g} s"
        if attempt.start_ordered:  # It may yet happen, so it must not be tried elsewhere.
            self._state.change(attempt.container, barred=True)
            self._give_up(attempt, TaskState.FAILED, f"the start made {message}")
        elif attempt.pulling:
            self._give_up(attempt, TaskState.DROPPED, f"the pull made {message}", Fault.IMAGE)
        else:
            self._give_up(attempt, TaskState.DROPPED, f"the launch made {message}", Fault.NODE)

    def drop_unconfirmed(self) -> None:
        for attempt in [each for each in self._state.attempts.values() if not each.confirmed]:
            self._give_up(attempt, TaskState.DROPPED, f"{self._state.node} lost the master")

    def drop_unstarted(self, runtime: str, message: str) -> None:
        """The runtime is down. What has not been told to start yet can run elsewhere."""
        for attempt in [each for each in self._state.attempts.values() if not each.start_ordered]:
            if self._state.containers[attempt.container].runtime == runtime:
                self._give_up(attempt, TaskState.DROPPED, message, Fault.NODE)

    def _give_up(
        self, attempt: Attempt, state: TaskState, message: str, fault: Fault = Fault.NONE
    ) -> None:
        self._context.emit(Abort(attempt.id))
        self._end(attempt, _ended(self._state.updates[attempt.id], state, message, fault))
        if not self._state.containers[attempt.container].kept:
            self._delete(attempt.container, volumes=True)

    def _end(self, attempt: Attempt, update: Update) -> None:
        del self._state.attempts[attempt.container]
        self._context.timers.cancel(attempt)
        self._state.publish(update)

    # What the runtimes see.

    def seen(self, seen: Seen) -> None:
        state, name = self._state, seen.container
        if name not in state.containers:  # Made by an executor that crashed before storing it.
            claim = Claim(seen.limits)
            state.containers[name] = ContainerRecord(name, seen.framework, seen.runtime, claim)
            if not seen.started_at:
                self._delete(name, volumes=True)
        if seen.started_at and seen.started_at != state.containers[name].started_at:
            self._new_run(seen)
        attempt = state.attempts.get(name)
        if attempt is None or state.updates[attempt.id].state is not TaskState.RUNNING:
            return
        update = _as_seen(state.updates[attempt.id], seen, state.containers[name].claim)
        if seen.running:
            state.publish(update)
        else:
            self._end(attempt, update)

    def _new_run(self, seen: Seen) -> None:
        state, name = self._state, seen.container
        before = state.containers[name]
        disowned = before.barred and not before.kept  # Its framework was told that it is not here.
        record = state.change(name, started_at=seen.started_at, kept=not disowned)
        attempt = state.attempts.get(name)
        if attempt is not None:
            update = state.updates[attempt.id]
            if update.state is TaskState.RUNNING:
                update = replace(update, exit_code=seen.exit_code, finished_at=seen.started_at)
                self._end(attempt, _ended(update, TaskState.EXITED, ""))
            elif not attempt.start_ordered:
                self._give_up(attempt, TaskState.DROPPED, "it was started on its engine")
        if name not in state.attempts:
            task = f"{name[:180]}.{int(seen.started_at * 1000)}"
            state.attempts[name] = Attempt(task, name)
            state.updates[task] = Update(
                task,
                state.node,
                TaskState.RUNNING,
                record.framework,
                name,
                fault=Fault.NODE if disowned else Fault.NONE,
            )
        attempt = state.attempts[name]
        self._context.timers.cancel(attempt)
        state.updates[attempt.id] = replace(state.updates[attempt.id], state=TaskState.RUNNING)
        if record.barred:
            state.change(name, barred=False)
            attempt.kills.append(Kill(state.node, attempt.id))
        for kill in attempt.kills if seen.running else ():
            self.kill(attempt, kill)

    def vanished(self, event: Vanished) -> None:
        state, name = self._state, event.container
        if (record := state.containers.get(name)) is None:
            return
        if (attempt := state.attempts.get(name)) is not None:
            update, message = state.updates[attempt.id], f"it was removed from {state.node}"
            if update.state is TaskState.RUNNING or attempt.start_done:
                code = 128 + SIGKILL if event.exit_code is None else event.exit_code
                now = self._context.now
                update = replace(
                    update, exit_code=code, started_at=update.started_at or now, finished_at=now
                )
                self._end(attempt, _ended(update, TaskState.EXITED, "", update.fault))
                record = replace(record, kept=update.fault is Fault.NONE)
            elif name in self._to_resume:
                self._end(attempt, _ended(update, TaskState.LOST, message))
            elif record.kept or name in self._removal_asked:
                self._context.emit(Abort(attempt.id))
                self._end(attempt, _ended(update, TaskState.FAILED, message))
            else:
                return  # It is still to be created, or its start is about to fail.
        del state.containers[name]
        self._context.write("containers", name, None)
        self._context.timers.cancel(("delete", name))
        if name in self._removal_asked or (record.kept and not record.ephemeral):
            self._report_removed(name, record.framework)

    # What frameworks ask.

    def kill(self, attempt: Attempt, kill: Kill) -> None:
        if not attempt.start_ordered:
            self._give_up(attempt, TaskState.DROPPED, "it was killed before it started")
            return
        if self._state.updates[attempt.id].state is TaskState.STARTING:
            attempt.kills.append(kill)
            return
        record = self._state.containers[attempt.container]
        self._context.emit(SendSignal(record.runtime, record.name, kill.signal))
        wait = REPEAT_SECONDS if kill.signal == SIGKILL else kill.grace_seconds
        now = self._context.now
        if wait is not None and not now < attempt.deadline < now + wait:  # An earlier one stands.
            attempt.deadline = now + wait
            self._context.after(
                wait, attempt, lambda: self.kill(attempt, Kill(kill.node, kill.task))
            )

    def remove(self, order: Remove) -> None:
        record = self._state.containers.get(order.container)
        if record is None or record.framework != order.framework:
            self._report_removed(order.container, order.framework)
            return
        self._removal_asked.add(record.name)
        attempt = self._state.attempts.get(record.name)
        if attempt is not None and not attempt.start_ordered:
            self._give_up(attempt, TaskState.DROPPED, "it was removed before it started")
        self._delete(record.name, order.volumes)

    def remove_all(self) -> None:
        for record in list(self._state.containers.values()):
            self.remove(Remove(self._state.node, record.name, False, record.framework))

    def forget_all(self) -> None:
        """Drop what is unacknowledged: it is about an instance that the cluster has forgotten."""
        for task in list(self._state.updates):
            self.acknowledge(Acknowledge(self._state.node, task=task))
        for container in list(self._state.removals):
            self.acknowledge(Acknowledge(self._state.node, container=container))

    def acknowledge(self, ack: Acknowledge) -> None:
        state = self._state
        if (update := state.updates.get(ack.task)) and update.state.final:
            del state.updates[ack.task]
            self._context.write("tasks", ack.task, None)
            if (record := state.containers.get(update.container)) and record.ephemeral:
                self._delete(record.name, volumes=True)
        if state.removals.pop(ack.container, None):
            self._context.write("removals", ack.container, None)

    def _delete(self, name: str, volumes: bool) -> None:
        self._context.emit(Delete(self._state.containers[name].runtime, name, volumes))
        self._context.after(REPEAT_SECONDS, ("delete", name), lambda: self._delete(name, volumes))

    def _report_removed(self, name: str, framework: str) -> None:
        self._removal_asked.discard(name)
        removed = self._state.removals[name] = Removed(self._state.node, name, framework)
        self._context.write("removals", name, removed)
        self._state.tell(removed)


def _ended(update: Update, state: TaskState, message: str, fault: Fault = Fault.NONE) -> Update:
    return replace(update, state=state, message=message, fault=fault, pid=0, paused=False)


def _as_seen(update: Update, seen: Seen, launched: Claim) -> Update:
    """The limits that a container has now count before those that it was launched with."""
    resources = Resources(
        seen.limits.milli_cpus or launched.resources.milli_cpus,
        seen.limits.memory or launched.resources.memory,
        launched.resources.milli_gpus,
    )
    chosen = (p for p in seen.ports if not any(map(p.conflicts_with, launched.ports)))
    return replace(
        update,
        state=TaskState.RUNNING if seen.running else TaskState.EXITED,
        claim=Claim(resources, (*launched.ports, *chosen), launched.devices),
        started_at=seen.started_at,
        finished_at=0.0 if seen.running else seen.finished_at,
        exit_code=0 if seen.running else seen.exit_code,
        oom_killed=seen.oom_killed,
        pid=seen.pid,
        paused=seen.paused,
        health=seen.health,
        details=seen.details,
    )
