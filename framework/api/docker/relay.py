"""The one relay for all that is asked of a container's node and needs no decision of ours."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import NamedTuple

from stower.common.http.exchange import HttpError, Request, Response, json_line, json_lines
from stower.common.model.protocol import HOST
from stower.common.runtime.waiting import spawn
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import blanks
from stower.framework.api.translate.views import without_keys
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import InstallContainer
from stower.framework.core.model.status import EarlierAttempt, Phase


class Action(NamedTuple):
    running: bool  # If this is false, the action needs only the container's files.
    event: str = ""  # `docker events` shows this.
    refresh: bool = False  # The action changes what the node reports of the container.


ACTIONS = {
    "GET top": Action(running=True, event="top"),
    "POST pause": Action(running=True, refresh=True),
    "POST unpause": Action(running=True, refresh=True),
    "GET changes": Action(running=False),
    "GET export": Action(running=False, event="export"),
}


async def relay(context: RequestContext, request: Request, reference: str) -> Response:
    name = request.path.rpartition("/")[2]
    container, action = context.find(reference), ACTIONS[f"{request.method} {name}"]
    if name == "unpause" and container.status.suspend_cause:
        raise HttpError(409, f"container {container.name} is suspended; use `stower resume`")
    refuse_host(container, name)
    if action.running:
        require_running(container)
    else:
        await require_files(context, container)
    response = await to_container(context, container, request, name)
    if action.refresh:
        await context.nodes.refresh(container.status.node, container)
    if action.event:
        context.app.publish(container, action.event)
    return response


async def to_container(
    context: RequestContext,
    container: ContainerView,
    request: Request,
    action: str,
    earlier: EarlierAttempt | None = None,
) -> Response:
    """Make the same request about the container under its name on the node. Errors are raised."""
    key = earlier.key if earlier else container.definition.key
    node = earlier.node if earlier else container.status.node
    inner = dataclasses.replace(request, path=f"/containers/{key}/{action}")
    try:
        return await (await context.nodes.relay(node, inner)).checked()
    except HttpError as error:
        raise HttpError(error.status, str(error).replace(key, container.id)) from None


def refuse_host(container: ContainerView, feature: str) -> None:
    if container.spec.image == HOST:
        feature = {"changes": "diff"}.get(feature, feature)
        raise HttpError(501, f"the image 'host' does not support {feature}")


def require_running(container: ContainerView) -> None:
    if container.phase is not Phase.RUNNING:
        yet = " yet" if container.status.awaits_run else ""
        cause = f": {without_keys(failure)}" if (failure := container.status.launch_error) else ""
        raise HttpError(409, f"container {container.id} is not running{yet}{cause}")


async def require_files(context: RequestContext, container: ContainerView) -> None:
    """A container that has never run is put on a node for this, and will run there."""
    if not container.status.has_files:
        await context.ask(InstallContainer(container.id))


async def resize(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    size = {name: request.integer(name) or 0 for name in "hw"}
    if container.phase not in (Phase.QUEUED, Phase.LAUNCHING):
        require_running(container)
        context.app.publish(container, "resize", height=str(size["h"]), width=str(size["w"]))
        return await to_container(context, container, request, "resize")

    async def once_started() -> None:
        with contextlib.ExitStack() as scope, contextlib.suppress(HttpError, ConnectionError):
            async for notice in context.app.watchers.watch(container, scope):
                if notice.action in ("start", "die"):
                    break
            later = Request.of("POST", "", **context.app.sizes.pop(container))
            later.scope = scope
            await to_container(context, container, later, "resize")

    # A client resizes right after the start is answered, and does not try again for long.
    waiting = container in context.app.sizes
    context.app.sizes[container] = size
    if not waiting:
        spawn(once_started())
    return Response(200)


async def stats(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    streaming = request.flag("stream") or not request.text("stream")
    notices = (
        context.app.watchers.watch(container, request.scope)
        if not container.status.has_files
        else None
    )

    def named(sample: dict[str, object]) -> bytes:
        return json_line(
            blanks.filled(sample, blanks.STATS) | {"name": f"/{container.name}", "id": container.id}
        )

    async def samples(response: Response | None) -> AsyncIterator[bytes]:
        if notices is not None:
            yield named({})
            if streaming:
                async for _ in notices:
                    if container.status.has_files:
                        break
            if not streaming or not container.status.has_files:
                return
        response = response or await to_container(context, container, request, "stats")
        async for sample in json_lines(response.body):
            yield named(sample)

    first = (
        None if notices is not None else await to_container(context, container, request, "stats")
    )
    return Response(200, samples(first), {"content-type": "application/json"})
