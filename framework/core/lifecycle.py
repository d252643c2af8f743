"""The moves of a container from one phase to the next. `container.py` draws them."""

import math

from stower.common.docker.failures import start_exit_code
from stower.common.docker.images import full_name
from stower.common.model.protocol import HOST, SIGKILL, Kill, Remove, Task
from stower.common.model.resources import NO_CLAIM, NOTHING, Claim
from stower.common.model.values import replace
from stower.common.runtime.step import Context, back_off
from stower.common.text.units import show_seconds
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Phase, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import DROPPED, START_FAILED, Effect, Outcome
from stower.framework.core.model.spec import Restart
from stower.framework.core.placement.planner import Planner
from stower.framework.core.promises import Promises, Until
from stower.framework.core.registry import Registry
from stower.framework.core.volumes.claims import Claims

REMOVE_SECONDS = 3.0  # How long a removal waits for its node before the name is freed anyway.
MOST_SIGNALS = 16  # Kept for a container on an unreachable node.
# Docker's own back-off for restart policies.
FIRST_RESTART_SECONDS, LONGEST_RESTART_SECONDS, STABLE_SECONDS = 0.1, 60.0, 10.0


class Lifecycle:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        planner: Planner,
        catalog: Catalog,
        claims: Claims,
        task_suffix: str,
    ) -> None:
        self._task_suffix = task_suffix
        self._catalog = catalog
        self._claims = claims
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._planner = planner
        self.promises = Promises(context)
        self.failed_starts: dict[Container, None] = {}  # Of members of gangs, in this step.
        self._turns = max((each.status.turn for each in registry), default=0)

    def restore(self, container: Container) -> None:
        """Take up a stored container where the last framework left it."""
        status, now = container.status, self._context.now
        latest = now + (container.spec.time_limit or 0)
        if status.queued_at > now or status.deadline > latest:  # The clock has been set back.
            self._registry.change(
                container,
                queued_at=min(status.queued_at, now),
                deadline=min(status.deadline, latest),
            )
        if status.readers:  # Their streams were cut when the last framework ended.
            self._registry.change(container, readers=0)
            self._keep_for_its_output(container)
        if status.turn:
            self._planner.ranking.note(container.spec)
        if status.task:
            self.book(container)
            self.keep_time(container)
        elif status.phase is Phase.QUEUED:
            self._planner.add(container)
        elif status.phase is Phase.RESTARTING:
            self._context.after(0, container, lambda: self.enqueue(container))
        if status.removal is Removal.ASKED:
            self._hide_later(container)

    def reachable(self, container: Container) -> bool:
        return self._ledger.account(container.status.node).ready

    def enqueue(self, container: Container) -> None:
        """Send it to the back of the queue."""
        self._turns += 1
        container.removal_due = False
        container.faults, container.pull_failed, container.doubt = 0, False, None
        self._planner.ranking.note(container.spec)
        now = self._context.now
        self.requeue(container, turn=self._turns, queued_at=now, start_again=False, stopped=False)

    def requeue(self, container: Container, **changes: object) -> None:
        """Put it in the queue at the place that it had."""
        self._context.timers.cancel(container)
        self._registry.change(container, phase=Phase.QUEUED, **changes)
        self._claims.join(container)
        self.pin_image(container)
        self._planner.add(container)

    def pin_image(self, container: Container) -> bool:
        """Give an image to a container that was created while no node could say what a name meant.

        Otherwise a node would look for a private name in a registry. Return whether it got one.
        """
        spec, images = container.spec, self._catalog.images
        if spec.image_ids or spec.image == HOST or container.status.on_node or not images.named:
            return False
        if full_name(spec.image) not in images.named or not images.ids(spec.image):
            return False
        self._registry.redefine(container, spec=images.pinned(spec))
        return True

    def halt(self, container: Container) -> None:
        """Call off whatever would start a container that has no task."""
        self._context.timers.cancel(container)
        if container in self._planner.queue or container in self._planner.plans:
            self._planner.remove(container)

    def launch(self, container: Container, account: Account, claim: Claim) -> Task:
        choice = self._planner.plans.seats[container].choice
        is_sized_by_node = container.spec.flavors or container.spec.all_gpus
        if is_sized_by_node and claim.resources != container.spec.resources:
            spec = replace(container.spec, resources=claim.resources)
            self._registry.redefine(container, spec=spec)
        task = self.assign(container, account, claim, phase=Phase.LAUNCHING, choice=choice)
        self._context.timers.cancel(container)
        self._planner.plans.end(container, task.id)
        return task

    def assign(
        self, container: Container, account: Account, claim: Claim, **changes: object
    ) -> Task:
        """Give it a new task on this node."""
        assert account.node is not None
        spec, attempts = container.spec, container.status.attempts + 1
        self._registry.change(
            container,
            attempts=attempts,
            node=account.name,
            instance=account.node.instance,
            task=f"{container.id[:16]}-{attempts}{self._task_suffix}",
            claim=claim,
            **changes,
        )
        self._claims.take(container)
        self._catalog.bind(container, tentative=True)
        env = list(container.gang_env)
        if spec.array:
            env.append(f"STOWER_INDEX={spec.index}")
        if spec.flavors:
            env.append(f"STOWER_FLAVOR={container.status.choice.flavor}")
        image, tag = self._catalog.images.reference_on(account, spec)
        return Task(
            container.status.task,
            claim,
            image,
            spec.config,
            container.definition.key,
            resume=container.status.on_node,
            attachments=container.attached if claim.resources else 0,
            api_version=spec.api_version,
            alias=container.name,
            shared=self._catalog.to_provide(container),
            tag=tag,
            registry_auth=spec.registry_auth,
            create_only=not claim.resources,
            platform=spec.platform,
            first_run=bool(claim.resources) and not container.status.started_at,
            env=tuple(env),
            limited=bool(spec.flavors),
            gated=spec.gang is not None,
        )

    def settle_on_node(self, container: Container) -> None:
        """It has files on its node now, and so have the networks and volumes that it uses."""
        status = container.status
        node, devices = self._ledger.account(status.node).node, status.claim.devices
        known = node.gpu_ids if node else ()
        gpu_ids = tuple(known[each] for each in devices if each < len(known))
        self._registry.change(container, on_node=True, devices=devices, gpu_ids=gpu_ids)
        self._catalog.bind(container)

    def book(self, container: Container) -> None:
        status = container.status
        claim = status.claim.at_least(container.reserved)
        self._ledger.set_claim(status.node, status.task, claim)
        self._planner.shares.count(container, claim.resources)

    def keep_time(self, container: Container) -> None:
        """Stop it at its deadline, if it has one."""

        def expire() -> None:
            if container.wanted and container.status.deadline:
                limit = show_seconds(container.spec.time_limit or 0)
                self.cut_short(container, f"it reached its time limit of {limit}")

        if container.status.deadline:
            self._context.timers.set(("limit", container), container.status.deadline, expire)

    def cut_short(self, container: Container, cause: str) -> None:
        """Stop it as its user would, and say why when it has ended."""
        self._registry.change(container, cause=cause)
        self.signal(container, 0, container.spec.grace(), stop=True)

    def release(self, container: Container) -> None:
        """Its task has ended: the room is free."""
        status = container.status
        self._ledger.set_claim(status.node, status.task, None)
        self._planner.shares.count(container, NOTHING)
        self._context.timers.cancel(("limit", container))
        container.at_gate, container.delay = False, ""
        self._registry.change(
            container,
            task="",
            claim=NO_CLAIM,
            kill=None,
            signals=(),
            cause="",
            deadline=0.0,
            moving=False,
            pid=0,
            paused=False,
        )
        self.promises.settle(container, Until.RESERVED, Outcome.CONFLICT, "it has just ended")
        # A node removes a container that failed to start, unless it had run there before.
        if not status.on_node and status.removal is Removal.NONE:
            self._registry.change(container, node="", instance="")

    def signal(self, container: Container, signal: int, grace: float | None, stop: bool) -> None:
        kill = Kill(container.status.node, container.status.task, signal, grace)
        status = container.status
        if stop:
            self._registry.change(
                container, stopped=True, kill=min(kill, status.kill or kill, key=_patience)
            )
        elif not self.reachable(container):
            self._registry.change(container, signals=(*status.signals, signal)[-MOST_SIGNALS:])
        self._context.emit(kill)

    def exited(self, container: Container, exit_code: int, finished_at: float, error: str) -> None:
        """It has no task, and has either run or been stopped on the way there."""
        self.halt(container)
        registry, status = self._registry, container.status
        registry.change(
            container, phase=Phase.EXITED, exit_code=exit_code, finished_at=finished_at, error=error
        )
        again = status.start_again and status.removal is Removal.NONE
        if again:
            self.enqueue(container)
        elif status.phase is Phase.RUNNING and _policy_restarts(container):
            self._restart_later(container)
        registry.notify(container, "die", exitCode=str(exit_code))
        self.promises.settle(container, Until.ENDED)
        if not again:
            self._come_to_rest(container)

    def fail_start(self, container: Container, message: str) -> None:
        """The start will never happen. If its user was told that it would, it ends as an exit."""
        self.halt(container)
        self._registry.change(container, start_again=False)
        exit_code = start_exit_code(message)
        if container.status.muster:
            self.failed_starts[container] = None
        if not self.promises.pending(container, Until.STARTED):
            self.exited(container, exit_code, self._context.now, message)
            return
        phase = Phase.EXITED if container.status.started_at else Phase.CREATED
        self._registry.change(container, phase=phase, exit_code=exit_code, error=message)
        self.promises.settle(container, Until.STARTED, Outcome.FAILED, message)
        self.promises.settle(container, Until.ENDED)
        self._registry.notify(container, START_FAILED)
        self._come_to_rest(container)

    def _restart_later(self, container: Container) -> None:
        status = container.status
        stable = status.finished_at - status.started_at >= STABLE_SECONDS
        quick_exits = 1 if stable else status.quick_exits + 1
        self._registry.change(
            container, phase=Phase.RESTARTING, restarts=status.restarts + 1, quick_exits=quick_exits
        )
        pause = back_off(quick_exits, FIRST_RESTART_SECONDS, LONGEST_RESTART_SECONDS)
        self._context.after(pause, container, lambda: self.enqueue(container))

    def _come_to_rest(self, container: Container) -> None:
        self.promises.settle(container, Until.STARTED)
        container.removal_due = container.spec.auto_remove
        self._remove_if_due(container)

    def _remove_if_due(self, container: Container) -> None:
        status = container.status
        if container.removal_due and not status.readers and status.removal is Removal.NONE:
            self.remove(container, volumes=True)

    def output_opened(self, container: Container) -> None:
        self._registry.change(container, readers=container.status.readers + 1)

    def output_closed(self, container: Container, cut: bool) -> None:
        self._registry.change(container, readers=container.status.readers - 1)
        if cut:
            self._keep_for_its_output(container)
        self._remove_if_due(container)

    def _keep_for_its_output(self, container: Container) -> None:
        """Call off `--rm`, which would delete output that a client asked for and did not get."""
        if container.status.turn or container.status.started_at:  # It has been started.
            container.removal_due = False
            self._registry.redefine(container, spec=replace(container.spec, auto_remove=False))

    def replace_elsewhere(self, container: Container) -> None:
        """Queue it as if it had never been on its node. What is there is removed when it can be."""
        self.halt(container)
        self._registry.notify(container, DROPPED)
        self._planner.shares.count(container, NOTHING)
        self._context.timers.cancel(("limit", container))
        remains = self._registry.leave_behind(container)
        if self.reachable(remains):
            self.send_remove(remains)
        self.requeue(container, queued_at=self._context.now)

    def remove(self, container: Container, volumes: bool) -> None:
        self._registry.change(
            container,
            removal=Removal.ASKED,
            remove_volumes=volumes,
            stopped=True,
            start_again=False,
        )
        if not container.status.node:
            self.gone(container)
            return
        if container.active and not container.status.task:
            self.exited(container, 137, self._context.now, "removed before it started")
        self.send_remove(container)
        if self.reachable(container):
            self._hide_later(container)
        else:
            self.hide(container)

    def send_remove(self, container: Container) -> None:
        status = container.status
        self._context.emit(Remove(status.node, container.definition.key, status.remove_volumes))

    def _hide_later(self, container: Container) -> None:
        self._context.after(REMOVE_SECONDS, ("hide", container), lambda: self.hide(container))

    def hide(self, container: Container) -> None:
        self._context.timers.cancel(("hide", container))
        self._registry.hide(container)
        for until in Until:
            self.promises.settle(container, until)

    def gone(self, container: Container) -> None:
        """It is on no node any more, and neither is its task."""
        if container.status.removal is Removal.NONE:
            self._registry.change(container, removal=Removal.ASKED, stopped=True, start_again=False)
        if container.status.task:
            self.release(container)
        if container.active:
            self.exited(container, 137, self._context.now, "removed before it started")
        self.hide(container)
        self._registry.forget(container)


def _patience(kill: Kill) -> float:
    """Of two orders to stop, the one that ends it sooner stands."""
    if kill.signal == SIGKILL:
        return -1
    return math.inf if kill.grace_seconds is None else kill.grace_seconds


def _policy_restarts(container: Container) -> bool:
    spec, status = container.spec, container.status
    if status.stopped or spec.restart is Restart.NO:
        return False
    if spec.restart is Restart.ON_FAILURE:
        return status.exit_code != 0 and not 0 < spec.restart_limit <= status.restarts
    return True
