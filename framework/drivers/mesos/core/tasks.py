"""Every task on the cluster: ours are followed, killed and reconciled, and others counted."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from stower.common.model.resources import NO_CLAIM, NOTHING, Claim
from stower.common.model.values import Value
from stower.common.runtime.step import Context, back_off
from stower.framework.core.model.events import Confirm
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.mesos.core import messages, outcomes, room
from stower.framework.drivers.mesos.core.agents import Agents
from stower.framework.drivers.mesos.core.events import Call
from stower.framework.drivers.mesos.core.launches import kill_policy

# Kills and reconciliations are both repeated at these intervals.
FIRST_REPEAT_SECONDS, LONGEST_REPEAT_SECONDS = 2.0, 60.0
RECONCILE_SECONDS = 600.0


class _ActiveTask(NamedTuple):
    agent: str
    claim: Claim


class Tasks:
    def __init__(
        self, context: Context[Value], cache: ClusterCache, agents: Agents, runs: Runs, role: str
    ) -> None:
        self._context = context
        self._cache = cache
        self._agents = agents
        self._runs = runs
        self._role = role
        self.framework = ""
        # The tasks that are under way, by framework and task.
        self._active: dict[tuple[str, str], _ActiveTask] = {}
        # Our tasks for which the master has yet to send a status.
        self._unreconciled: dict[str, None] = {}
        self._reconcile_attempts = 0
        # The tasks that a kill has reached, each with that kill's grace period.
        self._killing: dict[str, int] = {}
        self._acknowledgements: dict[int, messages.Json] = {}
        self._confirmations = 0

    def connected(self, framework: str, tasks: messages.Tasks) -> None:
        for key in list(self._active):
            self._set(key, None)
        self.framework = framework
        for task in (*tasks.completed_tasks, *tasks.tasks):
            self.added(task)
        self._reconcile_all()

    def added(self, task: messages.Task) -> None:
        if task.framework_id.value == self.framework:
            # Unlike the answer to a reconciliation, these statuses have the exit status.
            for status in task.statuses:
                self._follow(status)
        if task.state in outcomes.UNDER_WAY:
            active = _ActiveTask(
                task.agent_id.value, room.claim(room.usable(task.resources, self._role))
            )
            self._set((task.framework_id.value, task.task_id.value), active)

    def updated(self, event: messages.TaskUpdated) -> None:
        if event.state not in outcomes.UNDER_WAY:
            self._set((event.framework_id.value, event.status.task_id.value), None)
        if event.framework_id.value == self.framework:
            self._follow(event.status)

    def status(self, status: messages.Status) -> None:
        key = (self.framework, status.task_id.value)
        if status.state not in outcomes.UNDER_WAY:
            self._set(key, None)
        elif (
            status.reason == "REASON_RECONCILIATION" and status.agent_id and key not in self._active
        ):
            self._set(key, _ActiveTask(status.agent_id.value, NO_CLAIM))
        self._unreconciled.pop(status.task_id.value, None)
        if status.state == "TASK_KILLING" and (run := self._runs.live.get(status.task_id.value)):
            self._await_kill(run)
        self._follow(status)
        if status.uuid and status.agent_id:
            self._confirmations += 1
            ids = _ids(status.task_id.value, status.agent_id.value)
            self._acknowledgements[self._confirmations] = ids | {"uuid": status.uuid}
            self._context.emit(Confirm(self._confirmations))

    def stored(self, confirmation: Confirm) -> None:
        self._context.emit(Call("ACKNOWLEDGE", self._acknowledgements.pop(confirmation.number)))

    def agent_changed(self, agent: str) -> None:
        """Update the tasks of an agent that was added or removed."""
        for key in [key for key, active in self._active.items() if active.agent == agent]:
            self._set(key, self._active[key] if agent in self._agents.registered else None)
        self.reconcile_soon(run for run in self._runs.live.values() if run.instance == agent)

    def reconcile_soon(self, runs: Iterable[Run]) -> None:
        """Reconcile these runs soon, unless the master sends their status first."""
        self._unreconciled |= dict.fromkeys(run.task for run in runs)
        if self._unreconciled and "reconcile" not in self._context.timers:
            self._context.after(FIRST_REPEAT_SECONDS, "reconcile", self._reconcile)

    def review(self, run: Run) -> None:
        key = (self.framework, run.task)
        self._set(key, self._active.get(key))
        if (
            not run.ended
            and run.grace is not None
            and run.grace < self._killing.get(run.task, math.inf)
        ):
            self._kill(run.task, run.instance, run.grace)

    def _follow(self, status: messages.Status) -> None:
        if run := self._runs.live.get(status.task_id.value):
            outcomes.follow(self._runs, run, status)
            if status.state == "TASK_GONE_BY_OPERATOR":
                self._agents.forget(run.instance)

    def _set(self, key: tuple[str, str], active: _ActiveTask | None) -> None:
        framework, task = key
        self._active.pop(key, None)
        run = self._runs.live.get(task) if framework == self.framework else None
        if active:
            self._active[key] = active
        name = "/".join(key)
        # The framework has the run's claim, but does not know that Mesos's ports cover all
        # protocols.
        if run:
            ports = room.whole_ports({port.number for port in run.claim.ports})
            self._cache.set_other(run.node, name, Claim(NOTHING, ports))
        elif active and active.agent in self._agents.names:
            self._cache.set_other(self._agents.names[active.agent], name, active.claim)
        else:
            self._cache.set_other("", name, None)
        if framework == self.framework and not run:
            if active:
                self._kill(task, active.agent, 0)
            else:
                self._context.timers.cancel(("kill", task))
                self._killing.pop(task, None)

    def _kill(self, task: str, agent: str, grace: int, times: int = 1) -> None:
        """A kill may be lost on its way, so it is repeated until the task has ended."""
        self._context.emit(Call("KILL", _ids(task, agent) | {"kill_policy": kill_policy(grace)}))
        pause = back_off(times, FIRST_REPEAT_SECONDS, LONGEST_REPEAT_SECONDS)
        self._context.after(
            pause, ("kill", task), lambda: self._kill(task, agent, grace, times + 1)
        )

    def _await_kill(self, run: Run) -> None:
        """Stop repeating a kill: each one makes a Docker executor signal and restart the grace."""
        if (grace := run.grace) is not None and run.task not in self._killing:
            self._killing[run.task] = grace
            pause = grace + LONGEST_REPEAT_SECONDS
            self._context.after(
                pause, ("kill", run.task), lambda: self._kill(run.task, run.instance, 0)
            )

    def _reconcile_all(self) -> None:
        self._unreconciled = dict.fromkeys(self._runs.live)
        self._reconcile_attempts = 0
        for run in list(self._runs.live.values()):
            self.review(run)
        self._reconcile()
        # An empty list asks about all tasks, which finds orphans.
        self._context.emit(Call("RECONCILE", {"tasks": []}))
        self._context.after(RECONCILE_SECONDS, "reconcile all", self._reconcile_all)

    def _reconcile(self) -> None:
        """Reconcile until answered. A master is silent about agents that have yet to register."""
        runs = [self._runs.live[task] for task in self._unreconciled if task in self._runs.live]
        self._unreconciled = dict.fromkeys(run.task for run in runs)
        self._reconcile_attempts = self._reconcile_attempts + 1 if runs else 0
        if runs:
            self._context.emit(
                Call("RECONCILE", {"tasks": [_ids(r.task, r.instance) for r in runs]})
            )
            pause = back_off(self._reconcile_attempts, FIRST_REPEAT_SECONDS, LONGEST_REPEAT_SECONDS)
            self._context.after(pause, "reconcile", self._reconcile)


def _ids(task: str, agent: str) -> messages.Json:
    return {"task_id": {"value": task}, "agent_id": {"value": agent}}
