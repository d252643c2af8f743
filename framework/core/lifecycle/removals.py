"""Removes containers: at a user's command, or by `--rm` once nobody reads their output."""

from typing import Protocol

from stower.common.model.protocol import SIGKILL, Remove
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.lifecycle.exits import (
    NextStep,
    result_of_cancelling,
)
from stower.framework.core.lifecycle.notices import notify
from stower.framework.core.lifecycle.remnants import Remnants
from stower.framework.core.lifecycle.replies import PendingReplies, Until
from stower.framework.core.model.events import Effect
from stower.framework.core.model.status import (
    Desired,
    Phase,
    Result,
)
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container

REMOVE_SECONDS = 3.0  # A removal waits this long for its node, and then frees the name anyway.


class Runs(Protocol):
    """What a removal needs of `Lifecycle`, which in turn removes a container that has `--rm`."""

    def is_reachable(self, container: Container) -> bool: ...

    def set_desired(self, container: Container, desired: Desired) -> None: ...

    def end_run(self, container: Container, result: Result) -> None: ...

    def end_installation(self, container: Container) -> None: ...

    def follow_gang(self, container: Container, step: NextStep) -> None: ...


class Removals:
    def __init__(
        self,
        context: Context[Effect],
        state: ClusterState,
        runs: Runs,
        replies: PendingReplies,
        remnants: Remnants,
    ) -> None:
        self._context = context
        self._state = state
        self._runs = runs
        self._replies = replies
        self._remnants = remnants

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
        if self._runs.is_reachable(container):
            self.hide_later(container)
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
            notify(self._context, container, "destroy")
        for until in Until:
            self._replies.settle(container, until)

    def forget(self, container: Container) -> None:
        """The container is on no node any more, and neither is its task."""
        self._runs.set_desired(container, Desired.REMOVE)
        if container.status.phase is Phase.INSTALLING:
            self._runs.end_installation(container)
        elif container.active:
            self._end_by_removal(container)
        self._remnants.discard_earlier_attempts(container)
        self.hide(container)
        self._state.remove_container(container)

    def _end_by_removal(self, container: Container) -> None:
        if container.status.awaits_gang:  # Its run has its result already.
            self._runs.follow_gang(container, NextStep.FINISH)
            return
        status, now = container.status, self._context.now
        result = result_of_cancelling(SIGKILL, "removed", now)
        if status.phase is Phase.RUNNING:  # Its node has not told of an exit, but it has run.
            began = status.started_at
            result = replace(result, error="removed", node=status.node, started_at=began)
        self._runs.end_run(container, result)

    def hide_later(self, container: Container) -> None:
        self._context.after(REMOVE_SECONDS, ("hide", container), lambda: self.hide(container))

    # `--rm` waits for those who read the container's output.

    def output_opened(self, container: Container) -> None:
        status = container.status
        self._state.set_status(container, replace(status, readers=status.readers + 1))

    def output_closed(self, container: Container, cut: bool) -> None:
        status = container.status
        self._state.set_status(container, replace(status, readers=status.readers - 1))
        if cut:
            self.keep_for_its_output(container)
        self.remove_if_due(container)

    def remove_if_due(self, container: Container) -> None:
        status = container.status
        if container.removal_due and not status.readers and status.desired is not Desired.REMOVE:
            self.remove(container, volumes=True)

    def keep_for_its_output(self, container: Container) -> None:
        """Call off `--rm`, which would delete output that a client asked for and did not get."""
        has_been_started = container.status.turn or container.status.started_at
        if has_been_started:
            self._state.set_spec(container, replace(container.spec, auto_remove=False))
