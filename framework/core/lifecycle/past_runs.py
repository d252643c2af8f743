"""Brings the containers of a restored backup up to what their nodes remember of them.

Of all that nodes tell of one container, the run that started last is the truth. So the answers may
come in any order.
"""

from stower.common.model.protocol import PastRun, Remove, TaskState, Update, is_name
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.common.text.units import show_seconds
from stower.framework.core.lifecycle.exits import TIMED_OUT_EXIT_CODE, result_of_exit
from stower.framework.core.lifecycle.reports import Reports
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.model.container import SHORT_ID_LENGTH
from stower.framework.core.model.events import Effect
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.restore import attempts_in, definition_in, short_id_in
from stower.framework.core.model.status import Binding, Desired, Phase, Result, Status
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.node import NodeState


class PastRuns:
    def __init__(
        self, context: Context[Effect], state: ClusterState, lifecycle: Lifecycle, reports: Reports
    ) -> None:
        self._context = context
        self._state = state
        self._lifecycle = lifecycle
        self._reports = reports

    def apply(self, node: NodeState, run: PastRun) -> Container | None:
        """Return the container, if this is all that the node's answer can mean for it."""
        if not is_name(run.container) or (run.update and run.update.state is not TaskState.RUNNING):
            return None
        containers = self._state.containers
        owner = containers.by_key.get(run.container)
        if owner is not None and owner.status.desired is Desired.REMOVE:
            return None
        container = owner or containers.with_short_id(short_id_in(run.container))
        if container is None:
            return None if run.removed_at else self._recover(node, run)
        status = container.status
        if any(each.key == run.container for each in status.earlier):
            return None
        is_its_place = owner is container and status.node == node.name
        # A node that the backup did not know may turn up after the container was verified.
        is_open = status.unverified or (status.is_waiting and not status.started_at)
        if run.moved:
            # A recovered container cannot be made anew, since only its node has its config.
            may_move = status.unverified and not status.recovered
            if may_move and is_its_place and status.started_at <= run.started_at:
                self._lifecycle.relocate(container, "was preempted or moved")
            elif not (is_its_place or run.removed_at):
                self._context.emit(Remove(node.name, run.container, volumes=True, moved=True))
            return None
        if is_open and status.desired is not Desired.REMOVE:
            if run.started_at > status.started_at or (is_its_place and _has_ended(status, run)):
                self._take_run(container, node, run)
                return container
            if is_its_place and run.removed_at and status.unverified:
                # Its user has removed it, with no further run.
                self._lifecycle.removals.forget(container)
                return None
            if owner is container and not (status.node or run.removed_at or run.started_at):
                self._bind(container, node)  # Its files were put on the node, as for `docker cp`.
                return container
        if not (is_its_place or run.removed_at) and (status.node or owner is None):
            # The container has moved away from this copy.
            self._context.emit(Remove(node.name, run.container, volumes=True, moved=True))
        return None

    def _bind(self, container: Container, node: NodeState) -> None:
        assert node.info is not None
        binding = Binding(node.name, node.info.instance, has_files=True)
        self._state.set_status(container, replace(container.status, binding=binding))

    def _take_run(self, container: Container, node: NodeState, run: PastRun) -> None:
        assert node.info is not None
        state, before = self._state, container.status
        update = run.update or Update(
            f"{container.id[:16]}-past",
            node.name,
            TaskState.EXITED,
            exit_code=run.exit_code,
            oom_killed=run.oom_killed,
            started_at=run.started_at,
            finished_at=run.finished_at,
        )
        update = replace(update, node=node.name)
        if before.has_files and (before.node, container.definition.key) != (
            node.name,
            run.container,
        ):
            self._context.emit(Remove(before.node, container.definition.key, True, moved=True))
        if run.container != container.definition.key:
            state.set_definition(container, replace(container.definition, key=run.container))
        if run.started_at != before.started_at or before.phase is not Phase.RUNNING:
            self._reports.follow(container, update, node.info.instance)
        status = container.status
        counted = replace(
            status,
            attempts=max(status.attempts, attempts_in(run.container) + 1),
            restarts=max(status.restarts, run.runs - 1)
            if container.spec.restart_limit
            else status.restarts,
        )
        state.set_status(container, counted)
        if run.update is None:
            self._end(container, run, update)

    def _end(self, container: Container, run: PastRun, update: Update) -> None:
        """A container that has been removed stays, without files, so that its status shows."""
        state = self._state
        result = _result_of(container, run, update, self._context.now)
        if run.stopped or run.removed_at:
            self._lifecycle.set_desired(container, Desired.STOP)
        if run.removed_at:
            state.set_spec(container, replace(container.spec, auto_remove=False))
            state.set_status(
                container,
                replace(
                    container.status, binding=replace(container.status.binding, has_files=False)
                ),
            )
        observed = replace(container.status.observed, oom_killed=run.oom_killed)
        state.set_status(container, replace(container.status, observed=observed))
        self._lifecycle.end_run(container, result)

    def _recover(self, node: NodeState, run: PastRun) -> Container | None:
        """Take in a container that was created after the backup."""
        if (definition := definition_in(run.note, run.container)) is None:
            return None
        if run.update is None:  # If `--rm` has not removed it yet, its output was never read.
            definition = replace(definition, spec=replace(definition.spec, auto_remove=False))
        user, containers = definition.spec.user, self._state.containers
        # Of two containers with one name, the older has been removed or renamed since.
        holder = containers.named(user, definition.name)
        if holder is not None and holder.definition.created_at < definition.created_at:
            name = f"{holder.name[:100]}-{holder.id[:SHORT_ID_LENGTH]}"
            self._state.set_definition(holder, replace(holder.definition, name=name))
        if containers.has_name(user, definition.name):
            name = f"{definition.name[:100]}-{definition.id[:SHORT_ID_LENGTH]}"
            definition = replace(definition, name=name)
        container = Container(definition, Status(unverified=True, recovered=True))
        self._state.add_container(container)
        self._lifecycle.notify(container, "create")
        if run.started_at:
            self._take_run(container, node, run)
        else:
            self._bind(container, node)
        return container


def _has_ended(status: Status, run: PastRun) -> bool:
    """Whether the run that the backup has as running is over."""
    is_same_run = status.phase is Phase.RUNNING and run.started_at == status.started_at
    return is_same_run and run.update is None


def _result_of(container: Container, run: PastRun, update: Update, now: float) -> Result:
    """The node knows that it was told to stop a run, but not why."""
    result, limit = result_of_exit(container, update, now), container.spec.time_limit
    if not run.stopped:
        return result
    if limit is not None and run.finished_at - run.started_at >= limit:
        error = f"it reached its time limit of {show_seconds(limit)}"
        return replace(
            result, outcome=Outcome.TIMED_OUT, exit_code=TIMED_OUT_EXIT_CODE, error=error
        )
    return replace(result, outcome=Outcome.STOPPED)
