"""What a route can reach: the core's state, its commands, its notices, and the nodes."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace
from twisted.internet.defer import Deferred

from stower.common.http.exchange import HttpError, Request, Response, fetch
from stower.common.settings import FrameworkSettings
from stower.common.waiting import Pipe, Reactor, within
from stower.framework.core.container import Container
from stower.framework.core.core import FrameworkCore
from stower.framework.core.events import Answer, Command, Notice, Outcome, Refusal
from stower.framework.docker_api.event_log import EventLog
from stower.framework.drivers import Driver

_STATUSES = {
    Outcome.DONE: 204,
    Outcome.UNCHANGED: 304,
    Outcome.INVALID: 400,
    Outcome.NOT_FOUND: 404,
    Outcome.CONFLICT: 409,
    Outcome.FAILED: 500,
}


class Gateway:
    def __init__(
        self,
        reactor: Reactor,
        core: FrameworkCore,
        driver: Driver,
        settings: FrameworkSettings,
        submit: Callable[..., object],
    ) -> None:
        self.reactor = reactor
        self.core = core  # To read. It is changed only by what is submitted.
        self.driver = driver
        self.settings = settings
        self.submit = submit
        self.events = EventLog()
        self._requests = itertools.count(1)
        self._asked: dict[int, Deferred[Answer]] = {}
        self._watchers: dict[str, list[Pipe[Notice]]] = {}

    def find(self, reference: str) -> Container:
        try:
            return self.core.registry.find(reference)
        except Refusal as refusal:
            raise HttpError(_STATUSES[refusal.outcome], str(refusal)) from None

    async def ask(self, command: Command) -> Response:
        """Return when the command is stored and answered. A refusal is raised."""
        request = next(self._requests)
        answered: Deferred[Answer] = Deferred()
        self._asked[request] = answered
        self.submit(replace(command, request=request))
        try:
            answer = await answered
        finally:
            del self._asked[request]
        if (status := _STATUSES[answer.outcome]) >= 400:
            raise HttpError(status, answer.message)
        return Response(status)

    def watch(self, container: Container, scope: ExitStack) -> Pipe[Notice]:
        """The container's notices from now on. They end with its removal."""
        notices: Pipe[Notice] = Pipe()
        watchers = self._watchers.setdefault(container.id, [])
        watchers.append(notices)

        def stop() -> None:
            watchers.remove(notices)
            if not watchers:
                del self._watchers[container.id]

        scope.callback(stop)
        return notices

    def publish(self, container: Container, action: str, **attributes: str) -> None:
        """Add an event that the core has no part in to `docker events`."""
        now = self.reactor.seconds()
        self.events.add_notice(
            Notice(action, now, container.definition, container.status, attributes)
        )

    def perform(self, effect: Answer | Notice) -> None:
        if isinstance(effect, Answer):
            if (answered := self._asked.get(effect.request)) is not None:
                answered.callback(effect)
            return
        self.events.add_notice(effect)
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
