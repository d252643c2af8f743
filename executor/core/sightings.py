"""What the runtimes see of containers, and what that means for their tasks.

Only a sighting says that a task runs or has ended, so a run that we started and one that somebody
started on the engine are followed in the same way.
"""

from msgspec.structs import replace

from stower.common.model.protocol import SIGKILL, Fault, Kill, TaskState, Update
from stower.common.model.resources import Claim, Resources
from stower.executor.core.events import Abort, Seen, Vanished
from stower.executor.core.removals import Removals
from stower.executor.core.state import Attempt, ContainerRecord, State, ended
from stower.executor.core.tasks import Tasks


class Sightings:
    def __init__(self, state: State, tasks: Tasks, removals: Removals) -> None:
        self._state = state
        self._context = state.context
        self._tasks = tasks
        self._removals = removals

    def seen(self, seen: Seen) -> None:
        state, name = self._state, seen.container
        if name not in state.containers:  # Made by an executor that crashed before storing it.
            claim = Claim(seen.limits)
            state.containers[name] = ContainerRecord(name, seen.framework, seen.runtime, claim)
            if not seen.started_at:
                self._removals.delete(name, volumes=True)
        if seen.started_at and seen.started_at != state.containers[name].started_at:
            self._new_run(seen)
        attempt = state.attempts.get(name)
        if attempt is None or state.updates[attempt.id].state is not TaskState.RUNNING:
            return
        update = _as_seen(state.updates[attempt.id], seen, state.containers[name].claim)
        if seen.running:
            state.publish(update)
        else:
            state.end(attempt, update)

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
                state.end(attempt, ended(update, TaskState.EXITED, ""))
            elif not attempt.start_ordered:
                self._tasks.give_up(attempt, TaskState.DROPPED, "it was started on its engine")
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
            self._tasks.kill(attempt, kill)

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
                state.end(attempt, ended(update, TaskState.EXITED, "", update.fault))
                record = replace(record, kept=update.fault is Fault.NONE)
            elif name in self._tasks.to_resume:
                state.end(attempt, ended(update, TaskState.LOST, message))
            elif record.kept or name in self._removals.asked:
                self._context.emit(Abort(attempt.id))
                state.end(attempt, ended(update, TaskState.FAILED, message))
            else:
                return  # It is still to be created, or its start is about to fail.
        del state.containers[name]
        self._context.write("containers", name, None)
        self._context.timers.cancel(("delete", name))
        if name in self._removals.asked or (record.kept and not record.ephemeral):
            self._removals.report(name, record.framework)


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
