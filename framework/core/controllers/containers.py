"""What users ask of containers. Each command is refused, or is stored and then answered."""

import math
from collections.abc import Callable

from stower.common.docker.signals import HARMLESS, NUMBERS, SIGTERM
from stower.common.model.protocol import SIGKILL, FreezerState
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.controllers.images import note_image_use
from stower.framework.core.controllers.partial_arrays import PartialArrays
from stower.framework.core.lifecycle.blocking import Blocking
from stower.framework.core.lifecycle.exits import result_of_cancelling
from stower.framework.core.lifecycle.replies import Until
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.model.container import SHORT_ID_LENGTH
from stower.framework.core.model.events import (
    Answer,
    Code,
    CreateContainer,
    Effect,
    KillContainer,
    Refusal,
    RemoveContainer,
    RemoveEnded,
    RenameContainer,
    RetryContainers,
    StartContainer,
    StopContainer,
    SubmitArray,
    SuspendContainers,
)
from stower.framework.core.model.jobs import RemovedMembers
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.model.status import Desired, Phase, StopReason
from stower.framework.core.placement.admission import (
    check_member_names,
    check_name,
    check_new,
    check_runnable,
    check_slot,
    draft_of,
    missing_network,
)
from stower.framework.core.placement.dependency_checks import check_dependencies
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.placement.reservations import check_clear_of_reservations
from stower.framework.core.queries.retry_plan import plan_retry
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.start_order import gang_in_array

START_SECONDS = 30.0  # This is under the 60 s after which docker-py gives up on a call.
KILL_SECONDS = 3.0
_INTERRUPTS = (NUMBERS["INT"], NUMBERS["QUIT"])  # A user who sends these wants no further retry.
_ENDING_SIGNALS = (SIGTERM, *_INTERRUPTS)  # These stop a suspended container.


class ContainerCommands:
    def __init__(
        self,
        context: Context[Effect],
        state: ClusterState,
        view: Callable[[], Overlay],
        lifecycle: Lifecycle,
        blocking: Blocking,
        partial_arrays: PartialArrays,
    ) -> None:
        self._partial_arrays = partial_arrays
        self._context = context
        self._state = state
        self._view = view
        self._lifecycle = lifecycle
        self._blocking = blocking
        self._replies = lifecycle.replies

    def create(self, command: CreateContainer) -> None:
        container = draft_of(self._state, command, self._context.now)
        removed = check_dependencies(self._state, [container], command.removed_jobs)
        self._add([container], check_new(self._view(), [container], command.volumes), removed)
        self._context.emit(Answer(command.request))

    def submit(self, command: SubmitArray) -> None:
        members = [draft_of(self._state, each, self._context.now) for each in command.members]
        names = {each.name for each in members}
        short_ids = {each.id[:SHORT_ID_LENGTH] for each in members}
        if not members or min(len(names), len(short_ids)) < len(members):
            raise Refusal(Code.INVALID, "an array needs members, with names and ids of their own")
        if command.rest:
            check_member_names(self._state, members[0].spec)
        removed = check_dependencies(self._state, members, command.members[0].removed_jobs)
        volumes = check_new(self._view(), members, command.members[0].volumes, starting=True)
        if missing := missing_network(self._state, members[0].spec):
            raise Refusal(Code.NOT_FOUND, f"network {missing} not found")
        self._add(members, volumes, removed)
        for member in members[:-1]:
            self._lifecycle.starts.start(member)
        if command.rest:
            self._partial_arrays.begin(members[-1], command.rest, command.request)
        else:
            self._lifecycle.starts.start(members[-1])
            self._context.emit(Answer(command.request))

    def retry(self, command: RetryContainers) -> None:
        for container in plan_retry(self._state, command.ids).containers:
            if not container.status.broken_link:  # An earlier one of these may have broken it.
                self._lifecycle.start_afresh(container)
        self._context.emit(Answer(command.request))

    def _add(
        self, alike: list[Container], volumes: list[SharedRecord], removed: list[RemovedMembers]
    ) -> None:
        for job in removed:
            self._state.jobs.add_removed(job)
        for volume in volumes:
            self._state.put_record(volume)
        note_image_use(self._state, alike[0].spec)
        for container in alike:
            self._state.add_container(container)
            self._lifecycle.notify(container, "create")

    def start(self, command: StartContainer) -> None:
        container = self._startable(command.id)
        status = container.status
        if status.suspend_cause:
            raise Refusal(Code.CONFLICT, "cannot start a suspended container, try `stower resume`")
        if status.paused:
            raise Refusal(Code.CONFLICT, "cannot start a paused container, try unpause instead")
        if status.stops and not container.wanted:  # Its user may think that it has stopped.
            self._lifecycle.start_again_later(container)
            self._context.emit(Answer(command.request))
        elif container.active:
            raise Refusal(Code.UNCHANGED)
        else:
            self._start(container, command.request)

    def _startable(self, reference: str) -> Container:
        container = self._state.containers.get(reference)
        if container.status.desired is Desired.REMOVE:
            raise Refusal(Code.CONFLICT, "container is marked for removal and cannot be started")
        if broken := container.status.broken_link:
            raise Refusal(Code.CONFLICT, f"{broken}; create {container.name} again")
        check_slot(self._state, container)
        return container

    def _start(self, container: Container, request: int) -> None:
        check_runnable(self._view(), [container], starting=True)
        missing = missing_network(self._state, container.spec)
        cause = f"failed to set up container networking: network {missing} not found"
        is_installing = container.status.phase is Phase.INSTALLING
        if missing and is_installing:
            raise Refusal(Code.FAILED, cause)
        self._state.set_status(container, replace(container.status, restarts=0, quick_exits=0))
        self._replies.add(container, Until.STARTED, request, START_SECONDS)
        if missing:
            self._lifecycle.fail_start(container, cause)
        elif is_installing:
            self._lifecycle.set_desired(container, Desired.RUN)
        else:
            self._lifecycle.starts.start(container, self._blocking.earlier_services(container))

    def stop(self, command: StopContainer) -> None:
        if command.start_again:
            self._restart(self._startable(command.id), command)
            return
        container = self._state.containers.get(command.id)
        if not container.active:
            raise Refusal(Code.UNCHANGED)
        grace = container.spec.grace(command.timeout)
        waits_for_ever = grace is None and not command.signal
        seconds = None if waits_for_ever else (grace or 0) + KILL_SECONDS
        self._replies.add(container, Until.ENDED, command.request, seconds)
        self._end(container, command.signal, grace)

    def _restart(self, container: Container, command: StopContainer) -> None:
        if not container.active:
            self._start(container, command.request)
        elif container.status.task:
            grace = container.spec.grace(command.timeout)
            # An earlier `start` must not be told of a failure of the run that follows its own.
            self._replies.settle(container, Until.STARTED)
            self._replies.add(
                container, Until.STARTED, command.request, (grace or 0) + START_SECONDS
            )
            self._lifecycle.set_desired(container, Desired.RUN)
            self._signal_to_end(container, command.signal, grace, Until.STARTED)
        else:
            if container.status.phase is Phase.RESTARTING:
                self._lifecycle.starts.start(container)
            self._context.emit(Answer(command.request))

    def kill(self, command: KillContainer) -> None:
        container, signal = self._state.containers.get(command.id), command.signal
        if not container.active:
            raise Refusal(Code.CONFLICT, f"container {container.id} is not running")
        is_running = container.status.phase is Phase.RUNNING
        if signal == SIGKILL or not (is_running or signal in HARMLESS):
            self._replies.add(container, Until.ENDED, command.request, KILL_SECONDS)
            self._end(container, signal, None)
            return
        if container.status.freezer_state is not FreezerState.THAWED and signal in _ENDING_SIGNALS:
            # Any other signal, such as a request for a checkpoint, waits on the container's node.
            self._end(container, signal, container.spec.grace())
        elif is_running:
            if signal != SIGTERM:
                self._lifecycle.stops.signal(container, signal)
                if signal in _INTERRUPTS and container.spec.retries:
                    status = replace(container.status, retries_used=container.spec.retries)
                    self._state.set_status(container, status)
            else:  # As in Docker, its restart policy now rests, even if the process lives on.
                if not container.starts_again:
                    self._lifecycle.set_desired(container, Desired.STOP)
                self._lifecycle.stops.stop(container, StopReason.USER, signal)
            self._lifecycle.notify(container, "kill", signal=str(signal))
        self._context.emit(Answer(command.request))

    def _end(self, container: Container, signal: int, grace: float | None) -> None:
        """Stop an active container for good, with any gang of its array that has yet to start."""
        is_gathering = container.status.is_starting and not container.status.gang_has_started
        self._end_one(container, signal, grace)
        if is_gathering:
            for mate in gang_in_array(self._state, container):
                if mate.wanted and mate.status.is_starting:
                    self._end_one(mate, signal, grace)

    def _end_one(self, container: Container, signal: int, grace: float | None) -> None:
        self._lifecycle.set_desired(container, Desired.STOP)
        if container.status.task:
            self._signal_to_end(container, signal, grace, Until.ENDED)
        elif container.status.phase is Phase.RESTARTING:
            self._lifecycle.cancel_restart(container)
            self._replies.settle(container, Until.ENDED)
        else:
            result = result_of_cancelling(signal or SIGTERM, "stopped", self._context.now)
            self._lifecycle.end_run(container, result)

    def _signal_to_end(
        self, container: Container, signal: int, grace: float | None, until: Until
    ) -> None:
        """If the container's node is away, the user is answered at once: the order is stored."""
        self._lifecycle.stops.stop(container, StopReason.USER, signal, grace)
        self._lifecycle.notify(container, "kill", signal=str(signal or SIGTERM))
        if not self._lifecycle.is_reachable(container):
            self._replies.settle(container, until)

    def remove(self, command: RemoveContainer) -> None:
        container = self._state.containers.get(command.id)
        is_new = container.status.desired is not Desired.REMOVE
        if is_new and container.active and not command.force:
            word = "paused" if container.status.paused else container.phase.value
            raise Refusal(
                Code.CONFLICT,
                f'cannot remove container "{container.name}": container is {word}: '
                "stop the container before removing or force remove",
            )
        self._replies.add(container, Until.REMOVED, command.request, None)
        if is_new:
            if container.status.phase is Phase.RUNNING:
                self._lifecycle.notify(container, "kill", signal=str(SIGKILL))
            self._lifecycle.removals.remove(container, command.volumes)

    def remove_ended(self, command: RemoveEnded) -> None:
        """A container may have run again since it was chosen. Its volumes stay."""
        for container_id in command.ids:
            container = self._state.containers.by_id.get(container_id)
            if container is not None and container.has_rested_since(command.until):
                self._lifecycle.removals.remove(container, volumes=False)

    def suspend(self, command: SuspendContainers) -> None:
        found = filter(None, map(self._state.containers.by_id.get, command.ids))
        containers = [each for each in found if each.active and not each.status.hidden]
        suspensions = self._lifecycle.suspensions
        for each in containers:
            has_begun = each.status.gang_attempt or each.status.task
            if each.spec.gang and has_begun and not command.undo:
                message = f"{each.name} runs in a gang, whose other members would time out"
                raise Refusal(Code.CONFLICT, f"cannot suspend it: {message}")
            if each.status.task and not (command.undo or each.status.suspend_cause):
                advice = f"{each.name} cannot be suspended, since its time limit would then rest"
                size, now = each.status.claim.resources, self._context.now
                check_clear_of_reservations(self._state, each, size, now, math.inf, advice)
        for each in containers:
            if command.undo:
                suspensions.resume(each)
            else:
                suspensions.suspend(each)
        self._context.emit(Answer(command.request))

    def rename(self, command: RenameContainer) -> None:
        container = self._state.containers.get(command.id)
        if command.name == (old := container.name):
            message = "Renaming a container with the same name as its current name"
            raise Refusal(Code.INVALID, message)
        check_name(self._state, command.name, container.spec)
        self._state.set_definition(container, replace(container.definition, name=command.name))
        self._lifecycle.notify(container, "rename", oldName=f"/{old}")
        self._context.emit(Answer(command.request))
