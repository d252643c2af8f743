"""The routes that create, start, stop, remove and describe containers."""

import contextlib
import secrets
from collections.abc import AsyncIterator

from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, json_line, show_version
from stower.common.protocol import HOST, SIGKILL
from stower.common.signals import parse_signal
from stower.framework.core import events
from stower.framework.core.container import Container, Status
from stower.framework.docker_api import create, views
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.names import random_name

INSPECT_SECONDS = 2  # After this, a stuck node's containers are described from our own record.


async def create_container(gateway: Gateway, request: Request) -> Response:
    given = request.text("name") and create.container_name(request.text("name"))
    container_id = secrets.token_hex(32)
    version = show_version(request.version) if request.version else ""
    spec, warnings = create.translate(await request.json(), container_id, version, gateway.settings)
    while True:
        name = given or random_name(gateway.core.registry.by_name, container_id)
        try:
            await gateway.ask(events.CreateContainer(container_id, name, spec))
        except HttpError as error:
            if given or error.status != 409:  # Two creates may draw the same name at once.
                raise
        else:
            return Response.of({"Id": container_id, "Warnings": warnings}, 201)


async def start(gateway: Gateway, request: Request, reference: str) -> Response:
    if request.text("checkpoint"):
        raise HttpError(501, "Stower does not support checkpoints")
    return await gateway.ask(events.StartContainer(gateway.find(reference).id))


async def stop(gateway: Gateway, request: Request, reference: str) -> Response:
    return await _stop(gateway, request, gateway.find(reference), start_again=False)


async def restart(gateway: Gateway, request: Request, reference: str) -> Response:
    return await _stop(gateway, request, gateway.find(reference), start_again=True)


async def _stop(
    gateway: Gateway, request: Request, container: Container, start_again: bool
) -> Response:
    signal = parse_signal(request.text("signal")) if request.text("signal") else 0
    command = events.StopContainer(container.id, signal, request.integer("t"), start_again)
    response = await gateway.ask(command)
    if response.status == 204:
        gateway.publish(container, "restart" if start_again else "stop")
    return response


async def kill(gateway: Gateway, request: Request, reference: str) -> Response:
    signal = parse_signal(request.text("signal")) if request.text("signal") else SIGKILL
    try:
        return await gateway.ask(events.KillContainer(gateway.find(reference).id, signal))
    except HttpError as error:
        raise HttpError(error.status, f"cannot kill container: {reference}: {error}") from None


async def remove(gateway: Gateway, request: Request, reference: str) -> Response:
    if request.flag("link"):
        raise HttpError(501, "Stower does not support removing a link")
    container = gateway.find(reference)
    return await gateway.ask(
        events.RemoveContainer(container.id, request.flag("force"), request.flag("v"))
    )


async def rename(gateway: Gateway, request: Request, reference: str) -> Response:
    name = create.container_name(request.text("name"))
    return await gateway.ask(events.RenameContainer(gateway.find(reference).id, name))


async def inspect(gateway: Gateway, request: Request, reference: str) -> Response:
    container, engine = gateway.find(reference), None
    if container.status.on_node and container.spec.image != HOST:
        path = f"/containers/{container.definition.key}/json"
        question = Request("GET", path, request.query, version=request.version)
        with contextlib.suppress(HttpError, ConnectionError):
            engine = await gateway.call(container.status.node, question, INSPECT_SECONDS)
    return Response.of(views.inspection(gateway.core, container, engine))


async def wait(gateway: Gateway, request: Request, reference: str) -> Response:
    container = gateway.find(reference)
    condition = request.text("condition") or "not-running"
    if condition not in ("not-running", "next-exit", "removed"):
        raise StowerError(f"invalid condition: {condition[:40]!r}")
    if condition == "not-running" and not container.active:
        return Response.of(_wait_result(container.status))
    notices = gateway.watch(container, request.scope)
    ends = ("destroy",) if condition == "removed" else ("destroy", "die", events.START_FAILED)

    async def body() -> AsyncIterator[bytes]:
        async for notice in notices:
            if notice.action in ends:
                yield json_line(_wait_result(notice.status))
                return

    return Response(200, body(), {"content-type": "application/json"})


def _wait_result(status: Status) -> views.Json:
    # No "Error": the CLI would print it and exit with 125, whatever the status.
    return {"StatusCode": status.exit_code, "Error": None}
