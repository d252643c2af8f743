"""Holds a request until a queued container runs, for clients that know nothing of a queue."""

import contextlib

from twisted.internet.defer import CancelledError

from stower.common.http.exchange import HttpError, Response
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import job_options
from stower.framework.api.translate.views import without_keys
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import StartContainer, StopContainer


async def until_started(context: RequestContext, container: ContainerView) -> None:
    """Return once the container runs, or has ended with or without a run."""
    with contextlib.ExitStack() as scope:
        notices = context.app.watchers.watch(container, scope)
        while container.status.awaits_run:
            notice = await anext(notices, None)
            if notice is None or notice.action == "start":
                return


async def ask_to_start(
    context: RequestContext, container: ContainerView, command: StartContainer | StopContainer
) -> Response:
    """Give the command. With `stower.wait-for-start`, answer only once the container runs."""
    if not job_options.waits_for_start(container.spec, context.settings):
        return await context.ask(command)
    is_own_start, last_result = not container.status.awaits_run, container.status.result
    try:
        response = await context.ask(command)
        await until_started(context, container)
    except CancelledError:
        # The client has hung up and takes the start for failed, so nobody would use the container.
        if is_own_start and container.status.is_waiting:
            context.app.submit(StopContainer(container.id))
        raise
    status, result = container.status, container.status.result
    if status.hidden and status.is_starting:
        raise HttpError(409, f"container {container.name} was removed before it started")
    if status.is_at_rest and result and result != last_result and not result.started_at:
        raise HttpError(500, without_keys(result.error))
    return response
