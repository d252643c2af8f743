"""Commands that change a container without starting or stopping it."""

from stower.common.model.protocol import Accept, Reserve
from stower.common.model.resources import NO_CLAIM
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Phase, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import (
    Answer,
    ChangeContainer,
    Effect,
    InstallContainer,
    Outcome,
    Refusal,
    ReserveRoom,
)
from stower.framework.core.placement.filters import lacks_local_image, obstacle, unmet_wishes
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.reasons import why_never, why_waiting
from stower.framework.core.promises import Until
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties


class Changes:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        lifecycle: Lifecycle,
        planner: Planner,
        catalog: Catalog,
        ties: Ties,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._lifecycle = lifecycle
        self._planner = planner
        self._catalog = catalog
        self._ties = ties
        self._awaiting_image: list[InstallContainer] = []

    def take_awaiting_image(self) -> list[InstallContainer]:
        """Return the commands that are to be run again, now that a copy of an image has ended."""
        commands, self._awaiting_image = self._awaiting_image, []
        return commands

    def run(self, command: InstallContainer | ReserveRoom | ChangeContainer) -> None:
        container = self._registry.get(command.id)
        if container.status.removal is not Removal.NONE:
            raise Refusal(Outcome.CONFLICT, f"container {container.id} is marked for removal")
        match command:
            case InstallContainer():
                self._install(container, command.request)
            case ReserveRoom():
                self._reserve(container, command)
            case ChangeContainer():
                self._change(container, command)

    def _install(self, container: Container, request: int) -> None:
        if container.status.on_node:
            raise Refusal(Outcome.UNCHANGED)
        if container.active:
            raise Refusal(
                Outcome.CONFLICT, f"container {container.name} is queued, and has no files yet"
            )
        if container.spec.resources.milli_gpus:  # An engine is told the devices when it creates.
            raise Refusal(Outcome.CONFLICT, "a container with GPUs has no files until it starts")
        if container.spec.gang:  # And the environment.
            raise Refusal(Outcome.CONFLICT, "a member of a gang has no files until it starts")
        if container.spec.flavors or container.spec.sticky:
            message = "a container with a flavor or a sticky volume has no files until it starts"
            raise Refusal(Outcome.CONFLICT, message)
        if not container.status.task:
            need = self._planner.needs.eventually(container)
            if not (homes := list(self._planner.needs.homes_for(need))):
                raise Refusal(
                    Outcome.FAILED, f"no node can take it: {why_waiting(need, self._ledger)}"
                )
            home = max(
                homes,
                key=lambda each: (
                    not lacks_local_image(need, each),
                    bool(need.local_image) and need.image_key in each.incoming_images,
                    not obstacle(need, each),
                    -unmet_wishes(need, each),
                    self._prospects(each),
                ),
            )
            if lacks_local_image(need, home):
                self._planner.copies.request(home, need, container.spec)
                self._awaiting_image.append(InstallContainer(container.id, request=request))
                return
            task = self._lifecycle.assign(container, home, NO_CLAIM)
            self._context.emit(Accept(home.name, (), (task,), instance=container.status.instance))
        self._lifecycle.promises.make(container, Until.INSTALLED, request, None)

    def _prospects(self, account: Account) -> int:
        """The CPUs that are left on a node once all that must run there has started."""
        tied = (
            each
            for each in self._registry.on_node(account.name)
            if each.status.phase in (Phase.CREATED, Phase.QUEUED)
        )
        return account.book.free.milli_cpus - sum(each.spec.resources.milli_cpus for each in tied)

    def _reserve(self, container: Container, command: ReserveRoom) -> None:
        """Room is booked before limits are raised, so an update cannot race with a launch."""
        status, wanted = container.status, command.resources
        if wanted:
            self._check_room(container, command)
        container.reserved = wanted
        self._planner.reconsider(container)
        if status.task and container.active:
            self._lifecycle.book(container)
            self._context.emit(Reserve(status.node, status.task, wanted))
        if status.phase is Phase.RUNNING and wanted:  # Another framework may have got there first.
            self._lifecycle.promises.make(container, Until.RESERVED, command.request, None)
        else:
            self._context.emit(Answer(command.request))

    def _check_room(self, container: Container, command: ReserveRoom) -> None:
        status, wanted = container.status, command.resources
        if container.spec.flavors and not status.on_node:
            message = f"container {container.name} gets the size of a flavor when it is placed"
            raise Refusal(Outcome.CONFLICT, message)
        need = replace(self._planner.need(container), resources=wanted)
        if reason := why_never(need, self._ledger):
            raise Refusal(Outcome.INVALID, reason)
        user, shares = container.spec.user, self._planner.shares
        more = wanted.beyond(status.claim.resources)
        if shares.exceeds_quota(user, wanted) or (status.task and shares.over_quota(user, more)):
            raise Refusal(Outcome.CONFLICT, f"that would exceed the quota of {user}")
        if status.task and status.phase is not Phase.RUNNING:
            raise Refusal(Outcome.CONFLICT, f"container {container.name} is starting; try again")
        if status.task:
            account = self._ledger.account(status.node)
            growth = wanted.beyond(status.claim.resources)
            if not account.ready:
                raise Refusal(Outcome.FAILED, f"node {status.node} is unreachable")
            if not account.book.free.covers(growth):
                message = f"it needs {growth} more, and {status.node} has {account.book.free} free"
                raise Refusal(Outcome.CONFLICT, message)

    def _change(self, container: Container, command: ChangeContainer) -> None:
        status = container.status
        if not status.on_node and status.task:
            raise Refusal(Outcome.CONFLICT, f"container {container.name} is starting; try again")
        changed = Container(replace(container.definition, spec=command.spec), status)
        if command.spec.uses != container.spec.uses and (
            conflict := self._ties.conflict(Need.of(changed))
        ):
            raise Refusal(Outcome.CONFLICT, conflict)
        self._registry.redefine(container, spec=command.spec)
        if status.on_node:
            self._catalog.bind(container)
        self._planner.reconsider(container)
        self._context.emit(Answer(command.request))
