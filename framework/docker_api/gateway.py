"""What a route can reach: the core's state, its commands, its notices, and the nodes."""

import contextlib
import itertools
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace
from twisted.internet.defer import Deferred, DeferredLock

from stower.common.health import Health
from stower.common.home import Home
from stower.common.http.exchange import HttpError, Request, Response, fetch
from stower.common.protocol import Refresh
from stower.common.settings import FrameworkSettings
from stower.common.stores import Trouble
from stower.common.values import Payload
from stower.common.waiting import Pipe, Reactor, each_of, within
from stower.framework.core.container import Container
from stower.framework.core.core import FrameworkCore
from stower.framework.core.events import (
    Answer,
    Command,
    CreateContainer,
    CreateShared,
    Notice,
    Outcome,
    Refreshed,
    Refusal,
    StartContainer,
    SubmitArray,
)
from stower.framework.docker_api.anonymous import left_behind
from stower.framework.docker_api.callers import Caller
from stower.framework.docker_api.census import Census
from stower.framework.docker_api.event_log import EventLog
from stower.framework.docker_api.intake import Intake
from stower.framework.docker_api.tally import Tally
from stower.framework.docker_api.views import without_keys
from stower.framework.drivers import Driver
from stower.framework.drivers.abilities import Abilities

T = TypeVar("T")

INSPECT_SECONDS = 2  # After this, what a stuck node holds is described from our own records.
_REFRESH_SECONDS = 10
_NODES_AT_A_TIME = 8
_NEW_WORK = (CreateContainer, StartContainer, CreateShared, SubmitArray)
_STATUSES = {
    Outcome.DONE: 204,
    Outcome.UNCHANGED: 304,
    Outcome.INVALID: 400,
    Outcome.NOT_FOUND: 404,
    Outcome.CONFLICT: 409,
    Outcome.FAILED: 500,
}


def http_error(refusal: Refusal) -> HttpError:
    return HttpError(_STATUSES[refusal.outcome], str(refusal))


class Gateway:
    def __init__(
        self,
        reactor: Reactor,
        core: FrameworkCore,
        driver: Driver,
        abilities: Abilities,
        settings: FrameworkSettings,
        submit: Callable[..., object],
        trouble: Callable[[], Trouble | None],
        home: Home,
        health: Health,
    ) -> None:
        self.reactor = reactor
        self.core = core  # To read. It is changed only by what is submitted.
        self.driver = driver
        self.abilities = abilities
        self.settings = settings
        self.submit = submit
        self._trouble = trouble
        self.home = home
        self.health = health
        self.census = Census(reactor, core.ledger)
        self.tally = Tally()
        self.caller = Caller("")
        self.user: str | None = ""  # Whose things alone are seen. None for an operator.
        self.subjects: dict[str, None] = {}  # The containers that its request has named.
        self.noted: dict[str, object] = {}  # More for the audit log.
        self.cut_revoked: Callable[[], object] = lambda: None
        self.naming: dict[str, list[str]] = {}  # The users who are about to give an image's name.
        self.events = EventLog()
        self.credentials: dict[tuple[str, str], Payload] = {}  # By user and repository.
        self.sizes: dict[Container, dict[str, int]] = {}  # Of terminals that have yet to start.
        self._turns: WeakValueDictionary[str, DeferredLock] = WeakValueDictionary()
        # From the epoch, so that an echo meant for an earlier framework matches nothing.
        self._requests = itertools.count(core.epoch << 20)
        self.intake = Intake(reactor, core.registry, settings)
        self._asked: dict[int, Deferred[Answer]] = {}
        self._watchers: dict[str, list[Pipe[Notice]]] = {}

    def acting_for(self, caller: Caller) -> "Gateway":
        """The same gateway, for one request."""
        scoped = object.__new__(Gateway)
        vars(scoped).update(vars(self))
        scoped.caller, scoped.subjects, scoped.noted = caller, {}, {}
        scoped.user = None if caller.operator else caller.name
        return scoped

    def sees(self, owner: str) -> bool:
        return self.user is None or self.user == owner

    @property
    def allowed(self) -> frozenset[str]:
        return self.settings.allow | self.settings.user_allow.get(self.caller.name, frozenset())

    def containers(self) -> list[Container]:
        """Oldest first."""
        return list(self.core.registry.of_user(self.user))

    def find(self, reference: str) -> Container:
        try:
            found = self.core.registry.find(reference, self.user)
        except Refusal as refusal:
            first = next(iter(self.core.registry.arrays.get(reference, ())), None)
            if first is not None and self.sees(first.spec.user):
                hint = f"it is an array, so name a member, such as {first.name}"
                raise HttpError(404, f"No such container: {reference}; {hint}") from None
            raise http_error(refusal) from None
        self.subjects[found.definition.key] = None
        return found

    async def ask(self, command: Command) -> Response:
        """Return when the command is stored and answered. A refusal is raised."""
        if isinstance(command, _NEW_WORK) and (trouble := self._trouble()):
            raise HttpError(*trouble)
        answer = await self._answer_to(lambda number: self._submit_numbered(command, number))
        if (status := _STATUSES[answer.outcome]) >= 400:
            raise HttpError(status, without_keys(answer.message))
        return Response(status)

    def _submit_numbered(self, command: Command, number: int) -> None:
        with self.intake.arriving(command, self.user):
            self.submit(replace(command, request=number))

    async def _answer_to(self, send: Callable[[int], object]) -> Answer:
        number = next(self._requests)
        answered: Deferred[Answer] = Deferred()
        self._asked[number] = answered
        try:
            send(number)
            return await answered
        finally:
            del self._asked[number]

    def turn(self, container: Container) -> DeferredLock:
        """For changes to one container that take several steps."""
        return self._turns.setdefault(container.id, DeferredLock())

    def watch(self, container: Container, scope: ExitStack) -> Pipe[Notice]:
        """The container's notices from now on. They end with its removal."""
        return self._watch(container.id, scope)

    def watch_array(self, name: str, scope: ExitStack) -> Pipe[Notice]:
        return self._watch(f"array {name}", scope)

    def _watch(self, key: str, scope: ExitStack) -> Pipe[Notice]:
        notices: Pipe[Notice] = Pipe()
        watchers = self._watchers.setdefault(key, [])
        watchers.append(notices)

        def stop() -> None:
            watchers.remove(notices)
            if not watchers:
                del self._watchers[key]

        scope.callback(stop)
        return notices

    def publish(self, container: Container, action: str, **attributes: str) -> None:
        """Add an event that the core has no part in to `docker events`."""
        now = self.reactor.seconds()
        self.events.add_notice(
            Notice(action, now, container.definition, container.status, attributes)
        )

    def perform(self, effect: Answer | Notice | Refreshed) -> None:
        if isinstance(effect, Refreshed):
            effect = Answer(effect.id)
        if isinstance(effect, Answer):
            if (answered := self._asked.get(effect.request)) is not None:
                answered.callback(effect)
            return
        self.events.add_notice(effect)
        self.tally.add(effect)
        for record in left_behind(self.core.catalog, effect) if effect.action == "destroy" else ():
            self.submit(CreateShared(record))
        if array := effect.definition.spec.array:
            for notices in list(self._watchers.get(f"array {array}", ())):
                notices.put(effect)
        for notices in list(self._watchers.get(effect.definition.id, ())):
            notices.put(effect)
            if effect.action == "destroy":
                notices.end()

    async def relay(self, node: str, request: Request) -> Response:
        """Pass a request to a node and its response back. Both are streamed."""
        account = self.core.ledger.accounts.get(node)
        if account is None or not account.ready:
            raise HttpError(503, f"node {node} is unreachable")
        return await self.driver.request(node, request)

    async def call(self, node: str, request: Request, seconds: float = 60) -> Any:
        """Make a request of our own to a node, and return its JSON."""
        try:
            return await within(
                self.reactor, seconds, fetch(lambda r: self.relay(node, r), request)
            )
        except TimeoutError:
            raise HttpError(503, f"node {node} did not answer in {seconds:g} s") from None

    async def call_each(
        self, nodes: Iterable[str], request: Request, seconds: float = 20, all_must: bool = False
    ) -> list[Any]:
        """Ask several nodes the same. Unless `all_must` answer, one is enough."""
        return await self.for_each(
            nodes, lambda n: self.call(n, request.again(), seconds), all_must
        )

    async def for_each(
        self,
        nodes: Iterable[str],
        work: Callable[[str], Coroutine[Any, Any, T]],
        all_must: bool = True,
    ) -> list[T]:
        results, errors = [], []

        async def attempt(node: str) -> None:
            try:
                results.append(await work(node))
            except (HttpError, ConnectionError) as error:
                errors.append(error)

        await each_of(attempt, nodes, _NODES_AT_A_TIME)
        if errors and (all_must or not results):
            raise errors[0]
        return results

    async def refresh(self, node: str, container: Container | None = None) -> None:
        """Return when the core knows of a change that was just made on a node.

        That is the container's state, or else the node's holdings. If the node is slow to say,
        the change is learned later.
        """
        key = container.definition.key if container else ""
        echo = self._answer_to(lambda number: self.driver.send(Refresh(node, number, key)))
        with contextlib.suppress(TimeoutError):
            await within(self.reactor, _REFRESH_SECONDS, echo)

    async def refresh_each(self, nodes: Iterable[str]) -> None:
        await self.for_each(nodes, self.refresh)

    def engines(self) -> list[str]:
        """The nodes whose engines answer."""
        return sorted(self.core.ledger.engines)

    def any_engine(self) -> str:
        if not (engines := self.engines()):
            raise HttpError(503, "no node has a Docker engine that answers")
        return engines[0]
