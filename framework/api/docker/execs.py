"""`docker exec`.

An exec's id is the node's id for it followed by the start of its container's, so it survives a
restart of the framework. Only how its stream ended is kept here, in memory.
"""

import contextlib
import re
from collections.abc import AsyncIterator

import msgspec

from stower.common.docker.words import Words, words
from stower.common.http.exchange import HttpError, Request, Response, chunks, fetch, read_all
from stower.framework.api.docker import ownership, starting
from stower.framework.api.docker.relay import require_running, to_container
from stower.framework.api.server.delivery import FAILED_STATUS, Delivery
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import blanks, forms, permissions, shared_data
from stower.framework.api.translate.views import Json, exec_id
from stower.framework.core.model.container import ContainerView

_ID = re.compile(r"([0-9a-f]{64})([0-9a-f]{16})")


class _ExecForm(msgspec.Struct):
    Cmd: Words = None
    Privileged: bool | None = None
    User: str | None = None
    WorkingDir: str | None = None


async def create(context: RequestContext, request: Request, reference: str) -> Response:
    container, body = context.find(reference), await request.json()
    options = forms.read(body, _ExecForm)
    if context.user is not None:
        ownership.check_known(body, ownership.EXEC)
    ownership.check_host_image(context, container.spec)
    if data := container.spec.shared_data:
        if options.Privileged:
            raise shared_data.refusal("exec --privileged", data.account)
        if options.User and not shared_data.is_same_user(options.User, data.account):
            raise shared_data.refusal(f"exec --user {options.User[:80]!a}", data.account)
        body.pop("User", None)  # An engine would look the name up in the container's own files.
    if options.Privileged:
        permissions.require("privileged", "exec --privileged", context.allowed)
        context.noted["permitted"] = ["--privileged"]
    await starting.until_started(context, container)
    require_running(container)
    if container.status.paused:
        raise HttpError(409, f"Container {reference} is paused, unpause the container before exec")
    response = await to_container(context, container, request.with_json(body), "exec")
    created = exec_id(msgspec.json.decode(await read_all(response.body))["Id"], container)
    command = _command_line(*words(options.Cmd))
    context.app.publish(container, f"exec_create: {command}", execID=created)
    return Response.of({"Id": created}, 201)


async def start(context: RequestContext, request: Request, reference: str) -> Response:
    container, path = _find(context, reference)
    found = (await _inspect(context, reference))["ProcessConfig"]
    options = await request.json()
    response = await to_container(context, container, request, f"{path}/start")
    command = _command_line(found["entrypoint"], *found["arguments"] or ())
    context.app.publish(container, f"exec_start: {command}", execID=reference)
    output, outcome = response.body, context.app.deliveries.add_exec(reference, container.spec.user)

    async def until_it_ends() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks(output):
                yield chunk
        except ConnectionError:
            outcome.was_cut = True
            raise
        with contextlib.suppress(HttpError, ConnectionError):
            if (code := (await _inspect(context, reference))["ExitCode"]) is not None:
                outcome.exit_code = code
                context.app.publish(container, "exec_die", execID=reference, exitCode=str(code))

    # An engine frames by the start's option, and the other runtimes by the exec's own.
    tty = bool(found["tty"] or options.get("Tty"))
    delivery = Delivery(request, container, tty)
    delivery.delay_auto_removal(context.app.submit, is_logged=False)
    response.body = delivery.stream(until_it_ends())
    return response


async def resize(context: RequestContext, request: Request, reference: str) -> Response:
    container, path = _find(context, reference)
    return await to_container(context, container, request, f"{path}/resize")


async def inspect(context: RequestContext, request: Request, reference: str) -> Response:
    outcome = context.app.deliveries.execs.get(reference)
    try:
        found = await _inspect(context, reference)
    except HttpError:
        if outcome is None or outcome.exit_code is None or not context.sees(outcome.owner):
            raise
        # Its container has ended, and was removed as soon as the exec's stream was over.
        found = {"ID": reference, "Running": False, "ExitCode": outcome.exit_code}
    # The Docker CLI asks only after its own stream, so an earlier framework died under that one.
    is_cli = request.headers.get("user-agent", "").startswith("Docker-Client/")
    if outcome.was_cut if outcome else is_cli:
        # Clients take the status from here once the stream is over, and read a null as 0.
        found["ExitCode"] = found["ExitCode"] or FAILED_STATUS
    return Response.of(blanks.filled(found, blanks.EXEC))


async def _inspect(context: RequestContext, reference: str) -> Json:
    container, path = _find(context, reference)
    found: Json = await fetch(
        lambda request: to_container(context, container, request, f"{path}/json"),
        Request("GET", ""),
    )
    return found | {"ID": reference, "ContainerID": container.id}


def _command_line(program: str = "", *arguments: str) -> str:
    return f"{program} {' '.join(arguments)}"  # An engine's events have the same spaces.


def _find(context: RequestContext, reference: str) -> tuple[ContainerView, str]:
    with contextlib.suppress(HttpError):
        if (match := _ID.fullmatch(reference)) and (
            found := context.find(match[2])
        ).status.has_files:
            return found, f"exec/{match[1]}"
    raise HttpError(404, f"No such exec instance: {reference[:100]}")
