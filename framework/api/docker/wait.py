"""Waiting for a container to exit or to be removed."""

import contextlib
from collections.abc import AsyncIterator

from stower.common.api.client import ID_HEADER
from stower.common.errors import StowerError
from stower.common.http.exchange import Request, Response, json_line
from stower.common.runtime.waiting import Pipe, first_of, forever, within
from stower.framework.api.server.delivery import FAILED_STATUS, Delivery
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.server.watchers import next_notice
from stower.framework.api.translate.views import Json, without_keys
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import Notice
from stower.framework.core.model.status import Status

_OTHER_READERS_SECONDS = 5  # Another client's unread stream holds up `run --rm` this long.


async def wait(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    condition = request.text("condition") or "not-running"
    if condition not in ("not-running", "next-exit", "removed"):
        raise StowerError(f"invalid condition: {condition[:40]!r}")
    headers = {"content-type": "application/json", ID_HEADER: container.id}

    # `docker run` and `start -a` attach, and then wait with one of the other two conditions. They
    # ignore how the stream ended once the wait is answered, so the answer must cover the stream.
    attached = None
    if condition != "not-running":
        attached = context.app.deliveries.last_attached(container, request)

    def result_of(status: Status) -> Json:
        result: Json = {"StatusCode": status.exit_code, "Error": None}
        # An attached client has the cause in its stream, and an error here would make it exit 125.
        if status.launch_error and not attached:
            result["Error"] = {"Message": without_keys(status.launch_error)}
        return result | {"Stower": ending_of(status)} if request.flag("details") else result

    if condition == "not-running" and not container.active:
        return Response(200, json_line(result_of(container.status)), headers)
    notices = context.app.watchers.watch(container, request.scope)
    auto_remove = container.spec.auto_remove

    async def until_ended() -> Json:
        if condition != "removed":
            notice = await _next_exit(notices)
        elif attached and auto_remove:
            notice = await _until_auto_removed(context, container, notices, attached)
        else:
            notice = await next_notice(notices, "destroy")
        if attached and (failure := await attached.outcome()):
            return _failed(failure)
        return result_of(notice.status)

    async def until_cut() -> Json:
        failure = await attached.outcome() if attached else ""
        if not failure:
            await forever()
        return _failed(failure)

    async def body() -> AsyncIterator[bytes]:
        yield json_line(await first_of(until_cut(), until_ended()))

    return Response(200, body(), headers)


async def _next_exit(notices: Pipe[Notice]) -> Notice:
    async for notice in notices:
        if notice.is_exit:
            return notice
    raise ConnectionError("the container is gone")


async def _until_auto_removed(
    context: RequestContext, container: ContainerView, notices: Pipe[Notice], attached: Delivery
) -> Notice:
    """Return the last notice. Another reader may put the removal off, or have it called off."""
    notice = await _next_exit(notices)
    while not notice.is_final:
        notice = await _next_exit(notices)  # The container is being restarted.
    await attached.outcome()
    if notice.action != "destroy" and container.spec.auto_remove:
        with contextlib.suppress(TimeoutError):
            await within(context.reactor, _OTHER_READERS_SECONDS, next_notice(notices, "destroy"))
    return notice


def ending_of(status: Status) -> Json:
    """Tell Stower's own clients how a run has ended, in the fields that an array's member has."""
    return {
        "state": status.public_phase.value,
        "node": status.node,
        "exit_code": status.exit_code,
        "error": without_keys(status.error),
        "outcome": status.result.outcome.value if status.result else None,
        "attempt": status.attempt,
    }


def _failed(message: str) -> Json:
    return {"StatusCode": FAILED_STATUS, "Error": {"Message": message}}
