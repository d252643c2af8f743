"""What the cluster's reports mean for containers. Each may come twice, or after a long gap."""

from stower.common.docker.failures import is_about_a_port
from stower.common.docker.signals import NUMBERS
from stower.common.model.protocol import (
    Acknowledge,
    Fault,
    Remove,
    Removed,
    Reserved,
    TaskState,
    Update,
)
from stower.common.model.values import replace
from stower.common.runtime.step import Context, back_off
from stower.framework.core.container import Container, Phase, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import DROPPED, STARTING, Effect, Outcome
from stower.framework.core.placement.planner import Planner
from stower.framework.core.promises import Until
from stower.framework.core.registry import Registry

MOST_FAULTS = 5  # Launches of one container that nodes may fail before it is given up.
FIRST_AVOID_SECONDS, LONGEST_AVOID_SECONDS = 1.0, 300.0
PARDON_SECONDS = 600.0  # After that a node is no longer the last resort, even if untried.
DOUBT_SECONDS = 60.0
LOST_EXIT_CODE = 255  # As Docker reports a container whose end it missed.


class Reports:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        lifecycle: Lifecycle,
        planner: Planner,
    ) -> None:
        self._planner = planner
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._lifecycle = lifecycle

    def removed(self, event: Removed) -> None:
        container = self._registry.by_key.get(event.container)
        if container is not None and container.status.node == event.node:
            self._lifecycle.gone(container)
        self._context.emit(Acknowledge(event.node, container=event.container))

    def update(self, update: Update) -> None:
        container = self._registry.by_task.get(update.task) or self._adopt(update)
        if container is None or container.status.node != update.node:
            # Not the task of any container that we know. Its room is real all the same.
            claim = None if update.state.final else update.claim
            self._ledger.set_other(update.node, update.task, claim)
            self._remove_second_copy(update)
            self._find_files_again(update)
        elif not container.active:
            self._installing(container, update)
        elif update.state is TaskState.STARTING:
            container.at_gate, container.delay = update.at_gate, update.message
            self._registry.notify(container, STARTING)
        elif update.state is TaskState.RUNNING:
            self._running(container, update)
        elif update.state is TaskState.EXITED:
            self._exited(container, update)
        elif update.state is TaskState.LOST:
            self._lose(container, update.message)
        elif container.status.phase is Phase.RUNNING:
            self._lose(container, f"{update.node} no longer knows this run")
        else:
            self._never_started(container, update)
        if update.state.final:
            self._context.emit(Acknowledge(update.node, task=update.task))

    def _remove_second_copy(self, update: Update) -> None:
        """One that was started on its engine just as we gave up on it there, and went elsewhere."""
        container = self._registry.by_key.get(update.container)
        ran = update.state in (TaskState.RUNNING, TaskState.EXITED)
        if container and ran and container.status.node not in ("", update.node):
            self._context.emit(Remove(update.node, update.container, volumes=True))

    def _find_files_again(self, update: Update) -> None:
        """A node that has lost its records tells of the ended runs that it finds on its disk."""
        container = self._registry.by_key.get(update.container)
        if container is None or update.state is not TaskState.EXITED or container.status.task:
            return
        if update.task.startswith(container.id[:16]):  # The end of our own launch, told again.
            return
        status, account = container.status, self._ledger.account(update.node)
        is_last_run = bool(status.started_at) and update.started_at == status.started_at
        if is_last_run and not container.active and status.node in ("", update.node):
            # A node that is just returning names its instance after its updates.
            instance = account.node.instance if account.node and account.ready else ""
            self._registry.change(container, node=update.node, instance=instance, on_node=True)

    def _installing(self, container: Container, update: Update) -> None:
        lifecycle = self._lifecycle
        if not update.state.final:
            return
        if update.state is TaskState.CREATED:
            lifecycle.settle_on_node(container)
            lifecycle.promises.settle(container, Until.INSTALLED)
        lifecycle.release(container)
        lifecycle.promises.settle(container, Until.INSTALLED, Outcome.FAILED, update.message)
        if container.status.start_again and container.status.removal is Removal.NONE:
            lifecycle.enqueue(container)

    def reserved(self, event: Reserved) -> None:
        if (container := self._registry.by_task.get(event.task)) is not None:
            outcome = Outcome.DONE if event.granted else Outcome.CONFLICT
            message = f"the room on {container.status.node} has just been taken"
            self._lifecycle.promises.settle(container, Until.RESERVED, outcome, message)

    def _adopt(self, update: Update) -> Container | None:
        """Follow a run that was started directly on the engine, or that we had given up as lost."""
        container = self._registry.by_key.get(update.container)
        if container is None or update.state not in (TaskState.RUNNING, TaskState.EXITED):
            return None
        if update.fault is not Fault.NONE:
            return None
        status = container.status
        # Without a node it is one that a restored database has never seen launched.
        running = status.phase is Phase.RUNNING
        found_again = (status.lost or running) and update.started_at == status.started_at
        is_news = found_again or (update.started_at > status.started_at and not running)
        if status.node not in (update.node, "") or not is_news:
            return None
        if status.task:  # The node drops a launch of a container that it finds running.
            self._lifecycle.release(container)
        self._lifecycle.halt(container)
        self._ledger.set_other(update.node, update.task, None)
        stopped = status.removal is not Removal.NONE
        self._registry.change(
            container, phase=Phase.LAUNCHING, node=update.node, task=update.task, stopped=stopped
        )
        if found_again:  # Perhaps by another instance of the node, which is named next.
            self._registry.change(container, instance="")
        return container

    def _running(self, container: Container, update: Update) -> None:
        before, registry = container.status, self._registry
        claim = update.claim if update.claim.resources else before.claim
        registry.change(
            container,
            phase=Phase.RUNNING,
            claim=claim,
            started_at=update.started_at or before.started_at or self._context.now,
            exit_code=0,
            error="",
            lost=False,
            oom_killed=update.oom_killed,
            pid=update.pid,
            paused=update.paused,
            health=update.health,
            details=update.details,
        )
        self._lifecycle.book(container)
        if claim.resources != before.claim.resources:  # Resized: the next launch must know.
            registry.redefine(container, spec=replace(container.spec, resources=claim.resources))
        if before.phase is Phase.LAUNCHING:
            self._lifecycle.settle_on_node(container)
            if container.spec.fresh_runs:
                registry.change(container, last_run=update.task)
            if (limit := container.spec.time_limit) is not None:
                registry.change(container, deadline=self._context.now + limit)
                self._lifecycle.keep_time(container)
            self._ledger.account(update.node).failures = 0
            # It starts here, so the node that failed it is at fault.
            if container.doubt and container.doubt[0] and not is_about_a_port(container.doubt[1]):
                self._avoid(self._ledger.account(container.doubt[0]), container.doubt[1])
            container.doubt = None
            registry.notify(container, "start")
            if not before.start_again:
                self._lifecycle.promises.settle(container, Until.STARTED)
        if update.oom_killed and (before.phase is Phase.LAUNCHING or not before.oom_killed):
            registry.notify(container, "oom")
        if update.paused != before.paused:
            registry.notify(container, "pause" if update.paused else "unpause")
        verdict = update.health in ("healthy", "unhealthy") and update.state is TaskState.RUNNING
        if verdict and update.health != before.health:
            registry.notify(container, f"health_status: {update.health}")

    def _exited(self, container: Container, update: Update) -> None:
        self._running(container, update)  # We may never have been told that it was.
        moving, cause = container.status.moving, container.status.cause
        limit, lasted = container.spec.time_limit, update.finished_at - update.started_at
        if limit is not None and 0 < lasted < limit and not container.spec.gang:
            cause = ""  # It had ended by itself, while its node was away.
        self._lifecycle.release(container)
        if moving and container.wanted:
            self._lifecycle.replace_elsewhere(container)
            return
        finished_at = update.finished_at or self._context.now
        self._lifecycle.exited(container, update.exit_code, finished_at, cause)

    def _lose(self, container: Container, message: str) -> None:
        preempted = container.status.moving and container.wanted
        self._registry.change(container, lost=True)
        self._lifecycle.release(container)
        if container.movable or preempted:
            self._registry.notify(container, DROPPED)
            self._lifecycle.requeue(container)
            return
        self._lifecycle.exited(container, LOST_EXIT_CODE, self._context.now, message)

    def _never_started(self, container: Container, update: Update) -> None:
        lifecycle, status = self._lifecycle, container.status
        lifecycle.release(container)
        self._registry.notify(container, DROPPED)
        if update.fault is Fault.NODE:
            container.faults += 1
            self._avoid(self._ledger.account(update.node), update.message)
        # After a failed pull it can still run where the image is, if it is anywhere.
        hopeless = update.fault is Fault.IMAGE and (
            container.pull_failed or not container.spec.image_ids
        )
        if update.fault is Fault.UNKNOWN:  # One other node gets to show whose fault it is.
            hopeless, container.doubt = bool(container.doubt), (update.node, update.message)
            hopeless = hopeless or not self._planner.has_other_node(container)
            self._context.after(
                DOUBT_SECONDS, ("doubt", container), lambda: self._relent(container)
            )
        container.pull_failed |= update.fault is Fault.IMAGE
        hopeless |= status.released  # The rest of its gang has started.
        if status.cause:
            lifecycle.fail_start(container, status.cause)
        elif status.stopped and not status.start_again:
            signal = (status.kill.signal or NUMBERS["TERM"]) if status.kill else NUMBERS["KILL"]
            lifecycle.exited(
                container, 128 + signal, self._context.now, "stopped before it started"
            )
        elif update.state is TaskState.FAILED or hopeless or container.faults >= MOST_FAULTS:
            lifecycle.fail_start(container, update.message)
        else:
            self._registry.change(container, stopped=False, start_again=False)
            lifecycle.requeue(container)

    def _relent(self, container: Container) -> None:
        """The other nodes are full, so its second attempt may be on any."""
        if container.doubt is not None:
            container.doubt = ("", container.doubt[1])
            self._planner.reconsider(container)

    def _avoid(self, account: Account, message: str) -> None:
        def set_failing(failing: bool) -> None:
            account.failing = failing
            self._ledger.standing_changed(account)

        def pardon() -> None:
            account.failures = 0

        if not account.failing:  # Launches that were under way together count as one.
            account.failures += 1
            pause = back_off(account.failures, FIRST_AVOID_SECONDS, LONGEST_AVOID_SECONDS)
            account.last_failure = message
            set_failing(True)
            self._context.after(pause + PARDON_SECONDS, ("pardon", account), pardon)
            self._context.after(pause, ("avoid", account), lambda: set_failing(False))
