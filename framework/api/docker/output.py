"""Attach and logs. Either may arrive before the container has a node, and then waits for one."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from twisted.internet.defer import Deferred

from stower.common.docker.frames import STDERR, frame
from stower.common.errors import StowerError
from stower.common.http.exchange import Body, HttpError, Request, Response, chunks
from stower.common.runtime.waiting import Pipe
from stower.common.text.units import printable
from stower.framework.api.docker.relay import to_container
from stower.framework.api.server.delivery import Delivery
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.server.watchers import next_notice
from stower.framework.api.translate import views
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import (
    DROPPED,
    START_FAILED,
    STARTING,
    ClientsChanged,
    Notice,
)
from stower.framework.core.model.status import Phase


def _has_tty(container: ContainerView) -> bool:
    return bool(views.config_of(container).get("Tty"))


def _headers(container: ContainerView, request: Request) -> dict[str, str]:
    framed = (request.version or (1, 42)) >= (1, 42) and not _has_tty(container)
    return {"content-type": f"application/vnd.docker.{'multiplexed' if framed else 'raw'}-stream"}


async def logs(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    if not (request.flag("stdout") or request.flag("stderr")):
        raise StowerError("Bad parameters: you must choose at least one stream")
    delivery = Delivery(request, container, _has_tty(container))
    if request.flag("follow"):
        delivery.delay_auto_removal(context.app.submit)
    response = await _open_logs(context, request, container)
    return _delivered(response, delivery)


async def _open_logs(
    context: RequestContext, request: Request, container: ContainerView
) -> Response:
    if not (request.flag("follow") and container.phase in (Phase.QUEUED, Phase.LAUNCHING)):
        if container.status.started_at and not (container.status.node or container.active):
            raise HttpError(409, f"the logs of {container.name} have gone with its node")
        if not container.status.has_files:
            return Response(200, b"", _headers(container, request))
        response = await to_container(context, container, request, "logs")
        if request.flag("follow") and container.phase is Phase.RUNNING:
            response.body = _unless_moved(container, response.body)
        return response
    notices = context.app.watchers.watch(container, request.scope)

    async def once_started() -> AsyncIterator[bytes]:
        await _first(notices, "start")
        if container.status.has_files:
            response = await to_container(context, container, request, "logs")
            async for chunk in _unless_moved(container, response.body):
                yield chunk

    return Response(200, once_started(), _headers(container, request))


async def attach(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    live = request.flag("stream")
    delivery = Delivery(request, container, _has_tty(container))
    if live and (request.flag("stdout") or request.flag("stderr")):
        context.app.deliveries.add_attached(container, delivery, request)
        if not container.removal_due:  # Or the stream would wait for a run that never comes.
            delivery.delay_auto_removal(context.app.submit)
    if container.phase is Phase.RUNNING or (container.status.has_files and not live):
        response = await to_container(context, container, request, "attach")
        if live:
            response.body = _unless_moved(container, response.body)
    else:
        body = _NextRun(context, container, request).output() if live else chunks(b"")
        status = 200 if request.upgraded is None else 101
        response = Response(status, body, _headers(container, request))
    context.app.publish(container, "attach")
    return _delivered(response, delivery)


def _delivered(response: Response, delivery: Delivery) -> Response:
    response.headers.pop("content-length", None)
    response.body = delivery.stream(response.body)
    return response


async def _unless_moved(container: ContainerView, output: Body) -> AsyncIterator[bytes]:
    """Fail if the run was preempted or rescheduled: the client misses the run that counts."""
    key = container.definition.key
    async for chunk in chunks(output):
        yield chunk
    if (container.is_being_evicted and container.wanted) or container.definition.key != key:
        raise StowerError("it was stopped, to run again later or on another node")


class _NextRun:
    """Attaches to the container's next run, wherever that will be, before it starts.

    The node holds the start back until we are attached. If that launch is dropped, we attach to
    the next one instead, so no input is passed on until the container has really started.
    """

    def __init__(self, context: RequestContext, container: ContainerView, request: Request) -> None:
        self._gateway = context
        self._container = container
        self._request = request
        self._notices = context.app.watchers.watch(container, request.scope)
        self._started: Pipe[None] = Pipe()
        # A launch that is under way already does not wait for us, and its client expects no more.
        self._from_start = container.phase is not Phase.LAUNCHING
        context.app.submit(ClientsChanged(container.id, 1))
        self._waiting = request.scope.enter_context(contextlib.ExitStack())
        self._waiting.callback(context.app.submit, ClientsChanged(container.id, -1))

    async def output(self) -> AsyncIterator[bytes]:
        notice = await _first(self._notices, STARTING, "start")
        while notice.action in (STARTING, "start"):
            with contextlib.ExitStack() as scope:
                attaching = Deferred.fromCoroutine(self._attach(scope))
                scope.callback(_discard, attaching)
                if notice.action == STARTING:
                    notice = await _first(self._notices, "start", DROPPED)
                if notice.action == "start":
                    self._waiting.close()
                    self._started.end()
                    async for chunk in _unless_moved(self._container, await attaching):
                        yield chunk
                    return
            if notice.action == DROPPED:
                notice = await _first(self._notices, STARTING, "start")
        if notice.action == "die":
            # Its user was told that the start had succeeded, and has no other way to learn why not.
            yield self._complaint(notice.status.error)

    async def _attach(self, scope: contextlib.ExitStack) -> Body:
        query = self._request.query | {"from_start": [str(int(self._from_start))]}
        inner = dataclasses.replace(self._request, query=query, scope=scope)
        if inner.upgraded is not None:
            inner.upgraded = self._once_started(inner.upgraded)
        return (await to_container(self._gateway, self._container, inner, "attach")).body

    async def _once_started(self, source: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        await anext(self._started, None)
        async for chunk in source:
            yield chunk

    def _complaint(self, message: str) -> bytes:
        text = f"stower: {printable(message)}\n".encode()
        return text if _has_tty(self._container) else frame(STDERR, text)


def _discard(attaching: Deferred[Body]) -> None:
    """How the attach to a dropped launch went is of no interest."""
    attaching.addErrback(lambda _: None).cancel()


async def _first(notices: Pipe[Notice], *actions: str) -> Notice:
    """Return the next notice that has one of these actions, or that rules out a run."""
    return await next_notice(notices, *actions, "die", START_FAILED, "destroy")
