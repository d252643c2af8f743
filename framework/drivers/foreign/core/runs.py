"""The framework's tasks: which are under way, and which it wants stopped.

A driver runs in its framework's process, so no message between the two is lost, and the driver
starts from the framework's own records. Any other task of ours on the cluster is an orphan.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stower.common.model.protocol import (
    SIGKILL,
    Fault,
    Kill,
    Remove,
    Removed,
    Task,
    TaskState,
    Update,
)
from stower.common.model.resources import NO_CLAIM, Claim
from stower.common.model.values import EMPTY, Payload, Value
from stower.common.runtime.step import Context
from stower.common.text.units import show_seconds
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.status import Desired, Phase
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.container_config import ContainerConfig, whole_grace

LAUNCH_SECONDS = 900.0  # The limit is long, since these clusters do not report a pull's progress.


@dataclass(slots=True, eq=False)
class Run:
    task: str
    container: str
    node: str
    instance: str
    claim: Claim = NO_CLAIM
    own_grace: int = 0
    has_memory_limit: bool = False
    details: Payload = EMPTY
    # The number of clients that will attach and want the output from its beginning.
    attachments: int = 0
    started_at: float = 0.0
    grace: int | None = None  # The grace period, which is set once the run is to be stopped.
    ended: bool = False


class Runs:
    def __init__(
        self,
        context: Context[Value],
        cache: ClusterCache,
        containers: Iterable[ContainerView],
        review: Callable[[Run], None],
    ) -> None:
        """`review` is called when a run is to be stopped, has ended or is no longer needed."""
        self._context = context
        self._cache = cache
        self._review = review
        self.live: dict[str, Run] = {}  # The runs under way, by task.
        self.current: dict[str, Run] = {}  # The runs under way, by container.
        # Each container's latest run that started, which has the container's logs.
        self.last: dict[str, Run] = {}
        self._removals: dict[str, Remove] = {}
        for container in containers:
            self._restore(container)

    def _restore(self, container: ContainerView) -> None:
        key, status = container.definition.key, container.status
        instance = status.binding.instance
        if status.observed.task and status.has_files:
            self.last[key] = Run(status.observed.task, key, status.node, instance, ended=True)
        if status.task:
            spec = container.spec
            task = Task(status.task, status.claim, "", spec.config, key, limited=bool(spec.flavors))
            run = self._add(task, status.node, instance)
            if status.phase is Phase.RUNNING:
                run.started_at, self.last[key] = status.started_at, run
            if status.desired is Desired.REMOVE:
                run.grace = 0
            elif status.stops:
                kills = (Kill(status.node, status.task, s.signal, s.grace) for s in status.stops)
                run.grace = min(_grace(run, kill) for kill in kills)

    def launch(self, task: Task, node: str, instance: str) -> Run:
        run = self._add(task, node, instance)
        if run.attachments:
            self._report(run, TaskState.STARTING)
        return run

    def _add(self, task: Task, node: str, instance: str) -> Run:
        config = ContainerConfig.of(task.config)
        run = Run(task.id, task.container, node, instance, task.claim, config.grace)
        run.details = config.details()
        run.attachments = task.attachments
        run.has_memory_limit = config.limits(task)[1]
        self.live[run.task] = self.current[run.container] = run
        self._cache.set_own(node, run.task, run.claim)
        self._start_launch_timer(run)
        return run

    def _start_launch_timer(self, run: Run) -> None:
        def give_up() -> None:
            if run.started_at:
                return
            if self._cache.is_reachable(run.node):
                message = f"{run.node} did not start it in {show_seconds(LAUNCH_SECONDS)}"
                self.end(run, TaskState.DROPPED, message, Fault.NODE)
            else:  # The node is unreachable, so the task may be running.
                self._start_launch_timer(run)

        self._context.time_out(LAUNCH_SECONDS, run, give_up)

    def delayed(self, run: Run, cause: str) -> None:
        self._report(run, TaskState.STARTING, message=cause[:300])

    def started(self, run: Run, at: float) -> None:
        if not run.started_at:
            self._context.timers.cancel(run)
            run.started_at = at or self._context.now
            self._report(run, TaskState.RUNNING)
            before = self.last.get(run.container)
            self.last[run.container] = run
            if before:
                self._review(before)

    def exited(self, run: Run, exit_code: int, at: float, oom_killed: bool = False) -> None:
        self.started(run, at)
        finished_at = max(at or self._context.now, run.started_at)
        facts = {"exit_code": exit_code, "finished_at": finished_at, "oom_killed": oom_killed}
        self._finish(run, TaskState.EXITED, **facts)

    def vanished(self, run: Run, message: str) -> None:
        """End a run that is certainly not running, and of which nothing more is known."""
        if run.started_at and run.grace is not None:
            self.exited(run, 128 + SIGKILL, 0)
        else:
            self.end(run, TaskState.LOST if run.started_at else TaskState.DROPPED, message)

    def end(self, run: Run, state: TaskState, message: str, fault: Fault = Fault.NONE) -> None:
        self._finish(run, state, message=message[:1000], fault=fault)

    def _finish(self, run: Run, state: TaskState, **facts: Any) -> None:
        self._report(run, state, **facts)
        self._close(run)
        if removal := self._removals.pop(run.container, None):
            self.remove(removal)

    def _close(self, run: Run) -> None:
        run.ended = True
        del self.live[run.task], self.current[run.container]
        self._context.timers.cancel(run)
        self._cache.set_own(run.node, run.task, None)
        self._review(run)

    def kill(self, kill: Kill) -> None:
        if run := self.live.get(kill.task):
            self._stop(run, _grace(run, kill))

    def _stop(self, run: Run, grace: int) -> None:
        run.grace = grace if run.grace is None else min(grace, run.grace)
        self._review(run)

    def remove(self, removal: Remove) -> None:
        if run := self.current.get(removal.container):
            self._removals[removal.container] = removal
            self._stop(run, 0)
            return
        self._context.emit(Removed(removal.node, removal.container))
        if last := self.last.pop(removal.container, None):
            self._review(last)

    def places(self) -> set[tuple[str, str]]:
        """Return the name and instance of each node that has a run of ours."""
        return {(run.node, run.instance) for run in (*self.live.values(), *self.last.values())}

    def lose_node(self, name: str, instance: str) -> None:
        """Drop a node that will not return. The framework ends the node's tasks by itself."""
        for run in dict.fromkeys((*self.live.values(), *self.last.values())):
            if (run.node, run.instance) == (name, instance):
                if self.last.get(run.container) is run:
                    del self.last[run.container]
                if run.ended:
                    self._review(run)
                else:
                    self._removals.pop(run.container, None)
                    self._close(run)
        self._cache.forget(name, instance)

    def _report(self, run: Run, state: TaskState, **facts: Any) -> None:
        facts |= {"container": run.container, "started_at": run.started_at, "details": run.details}
        self._context.emit(Update(run.task, run.node, state, **facts))


def _grace(run: Run, kill: Kill) -> int:
    if kill.signal == SIGKILL:
        return 0
    # These clusters cannot send TERM without a later KILL.
    if kill.signal and kill.grace_seconds is None:
        return run.own_grace
    return whole_grace(kill.grace_seconds)
