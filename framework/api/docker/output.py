"""Attach and logs. Either may arrive before the container has a node, and then waits for one."""

import dataclasses
from collections.abc import AsyncIterator

from stower.common.api.client import ID_HEADER
from stower.common.docker.times import read_timestamp
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, OutputGapError, Request, Response, chunks
from stower.framework.api.docker import kept_logs
from stower.framework.api.docker.attempts import (
    check_node_is_kept,
    earlier_attempt,
    no_such_attempt,
)
from stower.framework.api.docker.following import Follower
from stower.framework.api.docker.output_notes import between_notes, has_tty, note_for, rotation_note
from stower.framework.api.docker.relay import to_container
from stower.framework.api.server.delivery import Delivery
from stower.framework.api.server.job_names import Kind, find_job
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.kept_output import KeptOutput
from stower.framework.api.translate.views import without_keys
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import AttendanceChanged
from stower.framework.core.model.status import Phase

_FRAMED = "application/vnd.docker.multiplexed-stream"


def _headers(container: ContainerView, request: Request) -> dict[str, str]:
    framed = (request.version or (1, 42)) >= (1, 42) and not has_tty(container)
    return {"content-type": f"application/vnd.docker.{'multiplexed' if framed else 'raw'}-stream"}


def check_log_request(request: Request) -> None:
    if not (request.flag("stdout") or request.flag("stderr")):
        raise StowerError("Bad parameters: you must choose at least one stream")
    if request.flag("follow"):
        read_timestamp("until", request.text("until"))


async def logs(context: RequestContext, request: Request, reference: str) -> Response:
    try:
        container = context.find(reference)
    except HttpError as error:
        # For Docker's clients, a container that has been removed is gone.
        if error.status == 404 and (request.flag("mark_end") or request.flag("resumable")):
            return await _logs_of_removed(context, request, reference, error)
        raise
    check_log_request(request)
    status, number = container.status, request.integer("attempt")
    if number is None:
        is_live = request.flag("follow") and container.active
        number = status.attempt if is_live else status.last_attempt_with_logs
    follows = request.flag("follow") and number == status.attempt
    if not 1 <= number <= status.attempt:
        raise no_such_attempt(container, number)
    delivery = Delivery(request, container, has_tty(container))
    if follows or request.flag("resumable"):
        delivery.delay_auto_removal(context.app.submit)
    headers = _headers(container, request)
    if request.flag("resumable"):
        output = Follower(context, container, request, is_attach=False).output()
        headers[ID_HEADER] = container.id
        return Response(200, delivery.resumable_stream(output), headers)
    if follows and status.awaits_run:
        output = Follower(context, container, request, is_attach=False).output()
        return Response(200, delivery.stream(output), headers)
    try:
        response = await _logs_from_node(context, request, container, number, follows)
    except (HttpError, ConnectionError) as error:
        kept = await kept_logs.instead_of_node(context, request, container, number, error)
        if kept is None:
            raise
        response = Response(200, _body_of(kept, has_tty(container)), headers)
    if number == status.attempt and status.launch_error:
        cause = note_for(request, has_tty(container), without_keys(status.launch_error))
        response.body = between_notes(b"", response.body, cause)
    return _delivered(response, delivery)


async def _logs_from_node(
    context: RequestContext, request: Request, container: ContainerView, number: int, follows: bool
) -> Response:
    earlier = None
    if number != container.status.attempt:
        earlier = earlier_attempt(context, container, number)
    else:
        check_node_is_kept(container)
        if not container.status.has_files:
            return Response(200, b"", _headers(container, request))
    follower = None
    if follows and container.spec.may_run_again:
        follower = Follower(context, container, request, is_attach=False)
    response = await to_container(context, container, request, "logs", earlier)
    if follower:
        response.body = follower.output(response.body)
    if note := rotation_note(request, container, response):
        response.body = between_notes(note, response.body)
    return response


async def _body_of(kept: KeptOutput, is_tty: bool) -> AsyncIterator[bytes]:
    yield kept.raw() if is_tty else kept.framed()
    if kept.gap:
        raise OutputGapError(kept.gap)


async def _logs_of_removed(
    context: RequestContext, request: Request, reference: str, not_found: HttpError
) -> Response:
    check_log_request(request)
    job = await find_job(context, reference)
    if job.kind is not Kind.CONTAINER or job.containers:
        raise not_found
    [(container_id, name)] = job.names.items()
    kept_logs.check_not_resumed(request, name)
    for last in await context.app.history.last_runs(container_id):
        if kept := await kept_logs.of_removed(context, request, last):
            lead = f"the output of {name} is incomplete: "
            body = kept_logs.frames_of_removed(request, last, kept, lead)
            return Response(200, body, {ID_HEADER: container_id, "content-type": _FRAMED})
    raise HttpError(404, f"No such container: {name} {kept_logs.NOTHING_KEPT}")


async def attach(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    live, is_resumable = request.flag("stream"), request.flag("resumable")
    delivery = Delivery(request, container, has_tty(container))
    if live and (request.flag("stdout") or request.flag("stderr")):
        context.app.deliveries.add_attached(container, delivery, request)
        # Docker's clients would wait for the next run of a container that is due for removal.
        if is_resumable or not container.removal_due:
            delivery.delay_auto_removal(context.app.submit)
    if live and container.spec.detach_timeout:
        context.app.submit(AttendanceChanged(container.id, 1))
        request.scope.callback(context.app.submit, AttendanceChanged(container.id, -1))
    response = Response(200 if request.upgraded is None else 101, b"", _headers(container, request))
    if live and (is_resumable or container.phase is not Phase.RUNNING):
        response.body = Follower(context, container, request, is_attach=True).output()
    elif live:
        follower = Follower(context, container, request, is_attach=True)
        if request.upgraded is not None:
            request = dataclasses.replace(request, upgraded=follower.input())
        response = await to_container(context, container, request, "attach")
        response.body = follower.output(response.body)
    elif container.status.has_files:
        response = await to_container(context, container, request, "attach")
    context.app.publish(container, "attach")
    if live and is_resumable:
        response.body = delivery.resumable_stream(chunks(response.body))
        return response
    return _delivered(response, delivery)


def _delivered(response: Response, delivery: Delivery) -> Response:
    response.headers.pop("content-length", None)
    response.body = delivery.stream(response.body)
    return response
