"""What users ask of containers. Each command is refused, or is stored and then answered."""

from collections.abc import Iterable

from stower.common.docker.signals import HARMLESS, NUMBERS
from stower.common.model.protocol import SIGKILL
from stower.common.model.resources import NOTHING
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Definition, Phase, Removal, Status
from stower.framework.core.ledger import Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import (
    DROPPED,
    Answer,
    CreateContainer,
    Effect,
    KillContainer,
    Outcome,
    Refusal,
    RemoveContainer,
    RenameContainer,
    StartContainer,
    StopContainer,
    SubmitArray,
)
from stower.framework.core.model.options import Gang
from stower.framework.core.model.policy import show_quota
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.reasons import why_never, why_never_together
from stower.framework.core.promises import Until
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties
from stower.framework.core.volumes.claims import Claims
from stower.framework.core.volumes.storage import Storage

START_SECONDS = 30.0  # Under the 60 s after which docker-py gives up on a call.
KILL_SECONDS = 3.0
_SIGTERM = NUMBERS["TERM"]


class Commands:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        lifecycle: Lifecycle,
        catalog: Catalog,
        ties: Ties,
        storage: Storage,
        claims: Claims,
        planner: Planner,
    ) -> None:
        self._planner = planner
        self._catalog = catalog
        self._ties = ties
        self._storage = storage
        self._claims = claims
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._lifecycle = lifecycle
        self._promises = lifecycle.promises

    def create(self, command: CreateContainer) -> None:
        container = self.draft(command)
        self._add(container, command, self.check_new([container], command.volumes))
        self._context.emit(Answer(command.request))

    def submit(self, command: SubmitArray) -> None:
        members = [self.draft(each) for each in command.members]
        distinct = min(
            len({each.name for each in members}), len({each.id[:12] for each in members})
        )
        if not members or distinct < len(members):
            raise Refusal(
                Outcome.INVALID, "an array needs members, with names and ids of their own"
            )
        volumes = self.check_new(members, command.members[0].volumes, starting=True)
        if missing := self._catalog.missing_network(members[0].spec):
            raise Refusal(Outcome.NOT_FOUND, f"network {missing} not found")
        for member, create in zip(members, command.members, strict=True):
            self._lifecycle.enqueue(self._add(member, create, volumes))
            volumes = []
        self._context.emit(Answer(command.request))

    def draft(self, command: CreateContainer) -> Container:
        key = f"{command.name[:100]}.{command.id[:12]}"
        self._registry.check_name(command.spec.array, command.spec)
        self._registry.check_name(command.name, command.spec)
        if self._registry.has_id_like(command.id) or key in self._registry.by_key:
            raise Refusal(Outcome.CONFLICT, f"another id begins with {command.id[:12]}")
        for volume in command.volumes:
            if command.spec.confined:
                self._catalog.check_owner(volume.key, command.spec.user)
            if volume.key in self._catalog.shared:
                self._catalog.check_terms(volume)
        if not command.spec.resources:
            raise Refusal(Outcome.INVALID, "a container must reserve some room")
        definition = Definition(command.id, command.name, key, self._context.now, command.spec)
        return Container(definition, Status())

    def _add(
        self, draft: Container, command: CreateContainer, volumes: list[SharedRecord]
    ) -> Container:
        for volume in volumes:
            self._catalog.add(volume)
        self._catalog.images.note_use(command.spec)
        container = self._registry.add(draft.definition)
        self._registry.notify(container, "create")
        return container

    def run(
        self,
        command: StartContainer | StopContainer | KillContainer | RemoveContainer | RenameContainer,
    ) -> None:
        container = self._registry.get(command.id)
        again = isinstance(command, StopContainer) and command.start_again
        if container.status.removal is not Removal.NONE and (
            again or isinstance(command, StartContainer)
        ):
            raise Refusal(Outcome.CONFLICT, "container is marked for removal and cannot be started")
        if again or isinstance(command, StartContainer):
            self._claims.check(container)
        match command:
            case StartContainer():
                self._start(container, command.request)
            case StopContainer():
                self._stop(container, command)
            case KillContainer():
                self._kill(container, command)
            case RemoveContainer():
                self._remove(container, command)
            case RenameContainer():
                self._rename(container, command)

    def check_new(
        self, alike: list[Container], mounted: Iterable[SharedRecord], starting: bool = False
    ) -> list[SharedRecord]:
        """Return the volumes to store with them: new ones, and empty ones that must move."""
        volumes = [each for each in mounted if each.key not in self._catalog.shared]
        try:
            with self._catalog.supposing(volumes):
                self.check_group(alike, starting)
        except Refusal:
            if not (movable := self._storage.movable(alike[0])):
                raise
            with self._catalog.supposing(volumes := [*volumes, *movable]):
                self.check_group(alike, starting)
        return volumes

    def check_group(self, alike: list[Container], starting: bool = False) -> None:
        """Refuse what could never run."""
        first = alike[0]
        need, spec = Need.of(first), first.spec
        reason = self._ties.conflict(need) or why_never(self._planner.need(first), self._ledger)
        if reason:
            raise Refusal(Outcome.INVALID, reason)
        self._storage.check(first)
        for each in alike if starting else ():
            self._claims.check(each)
        together = [first]
        if spec.gang is not None:
            self._check_gang(first, spec.gang)
            line = self._planner.queue.line_like(first)
            waiting = [*(line.containers if line else ()), *alike]
            if starting and len(waiting) >= spec.gang.size:
                together = waiting[(len(waiting) // spec.gang.size - 1) * spec.gang.size :][
                    : spec.gang.size
                ]
                most_gpus, _ = self._planner.shares.gpu_limits(spec)
                needs = [replace(Need.of(each), most_gpus=most_gpus) for each in together]
                if reason := why_never_together(needs, self._ledger):
                    raise Refusal(Outcome.INVALID, reason)
                self._storage.check_together(together)
        asked = sum((each.spec.least for each in together), NOTHING)
        if self._planner.shares.exceeds_quota(spec.user, asked):
            quota = show_quota(self._planner.policy.quota(spec.user))
            raise Refusal(
                Outcome.INVALID, f"{asked} can never fit the quota of {spec.user}, which is {quota}"
            )

    def _check_gang(self, container: Container, gang: Gang) -> None:
        """Those that differ would stand in different lines, and wait for each other for ever."""
        spec = container.spec
        for other in reversed(self._registry.gangs.get(gang.name, {})):
            theirs = other.spec
            if theirs.user == spec.user and other.status.phase is Phase.QUEUED and theirs.gang:
                if (theirs.gang.size, theirs.priority) == (gang.size, spec.priority):
                    return
                raise Refusal(
                    Outcome.CONFLICT,
                    f"{other.name} waits with stower.gang={gang.name}:{theirs.gang.size} and "
                    f"priority {theirs.priority}; the members of a gang must agree on both",
                )

    def _start(self, container: Container, request: int) -> None:
        status = container.status
        if status.paused:
            raise Refusal(Outcome.CONFLICT, "cannot start a paused container, try unpause instead")
        if container.active and status.stopped and status.kill is not None:
            # Its user may think that it has stopped.
            self._registry.change(container, start_again=True)
            self._context.emit(Answer(request))
            return
        if container.active:
            raise Refusal(Outcome.UNCHANGED)
        self.check_group([container], starting=True)
        self._registry.change(container, stopped=False, restarts=0, quick_exits=0)
        self._promises.make(container, Until.STARTED, request, START_SECONDS)
        if missing := self._catalog.missing_network(container.spec):
            cause = f"failed to set up container networking: network {missing} not found"
            self._lifecycle.fail_start(container, cause)
        elif status.task:  # Its files are just being put on a node.
            self._registry.change(container, start_again=True)
        else:
            self._lifecycle.enqueue(container)

    def _stop(self, container: Container, command: StopContainer) -> None:
        if command.start_again and not (container.active and container.status.task):
            if container.status.phase is Phase.RESTARTING:
                self._lifecycle.enqueue(container)
            if container.active:
                self._context.emit(Answer(command.request))
            else:
                self._start(container, command.request)
            return
        if not container.active:
            raise Refusal(Outcome.UNCHANGED)
        grace = container.spec.grace(command.timeout)
        self._registry.change(container, start_again=command.start_again)
        until = Until.STARTED if command.start_again else Until.ENDED
        longest = START_SECONDS if command.start_again else KILL_SECONDS
        self._end(container, command.signal, grace, command.request, until, longest)

    def _kill(self, container: Container, command: KillContainer) -> None:
        if not container.active:
            raise Refusal(Outcome.CONFLICT, f"container {container.id} is not running")
        signal, running = command.signal, container.status.phase is Phase.RUNNING
        if signal == SIGKILL or not (running or signal in HARMLESS):
            self._registry.change(container, start_again=False)
            self._end(container, signal, None, command.request, Until.ENDED, KILL_SECONDS)
            return
        if running:
            self._lifecycle.signal(container, signal, None, stop=signal == _SIGTERM)
            self._registry.notify(container, "kill", signal=str(signal))
        self._context.emit(Answer(command.request))

    def _end(
        self,
        container: Container,
        signal: int,
        grace: float | None,
        request: int,
        until: Until,
        longest: float,
    ) -> None:
        """Stop an active container, and answer once that is done or can only be done later."""
        status, lifecycle = container.status, self._lifecycle
        patient = grace is None and until is not Until.STARTED and not signal
        self._promises.make(container, until, request, None if patient else (grace or 0) + longest)
        if status.phase is Phase.RESTARTING:
            self._registry.change(container, stopped=True, phase=Phase.EXITED)
            lifecycle.halt(container)
            self._registry.notify(container, DROPPED)
        elif status.phase is Phase.QUEUED:
            self._registry.change(container, stopped=True)
            exit_code = 128 + (signal or _SIGTERM)
            lifecycle.exited(container, exit_code, self._context.now, "stopped before it started")
        else:
            lifecycle.signal(container, signal, grace, stop=True)
            self._registry.notify(container, "kill", signal=str(signal or _SIGTERM))
        if not status.task or not lifecycle.reachable(container):
            self._promises.settle(container, until)

    def _remove(self, container: Container, command: RemoveContainer) -> None:
        if container.status.removal is Removal.NONE and container.active and not command.force:
            state = "paused" if container.status.paused else container.status.phase.value
            raise Refusal(
                Outcome.CONFLICT,
                f'cannot remove container "{container.name}": container is {state}: '
                "stop the container before removing or force remove",
            )
        self._promises.make(container, Until.REMOVED, command.request, None)
        if container.status.removal is Removal.NONE:
            if container.status.phase is Phase.RUNNING:
                self._registry.notify(container, "kill", signal=str(SIGKILL))
            self._lifecycle.remove(container, command.volumes)

    def _rename(self, container: Container, command: RenameContainer) -> None:
        if command.name == container.name:
            message = "Renaming a container with the same name as its current name"
            raise Refusal(Outcome.INVALID, message)
        self._registry.check_name(command.name, container.spec)
        old = container.name
        self._registry.redefine(container, name=command.name)
        self._registry.notify(container, "rename", oldName=f"/{old}")
        self._context.emit(Answer(command.request))
