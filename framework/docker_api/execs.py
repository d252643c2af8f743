"""`docker exec`.

An exec's id is the node's id for it followed by the start of its container's, so nothing about it
has to be kept here, and it survives a restart of the framework.
"""

import contextlib
import re
from collections.abc import AsyncIterator

import msgspec

from stower.common.http.exchange import HttpError, Request, Response, chunks, fetch, read_all
from stower.common.words import Words, words
from stower.framework.core.container import Container
from stower.framework.docker_api import config as forms
from stower.framework.docker_api import ownership, policy
from stower.framework.docker_api.delivery import Delivery
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.relay import require_running, to_container
from stower.framework.docker_api.views import Json, exec_id
from stower.framework.docker_api.wait import FAILED_STATUS

_ID = re.compile(r"([0-9a-f]{64})([0-9a-f]{16})")


class _ExecForm(msgspec.Struct):
    Cmd: Words = None
    Privileged: bool | None = None


async def create(gateway: Gateway, request: Request, reference: str) -> Response:
    container, body = gateway.find(reference), await request.json()
    options = forms.read(body, _ExecForm)
    if gateway.user is not None:
        ownership.check_known(body, ownership.EXEC)
    if options.Privileged:
        policy.require("privileged", "exec --privileged", gateway.allowed)
        gateway.noted["permitted"] = ["--privileged"]
    require_running(container)
    if container.status.paused:
        raise HttpError(409, f"Container {reference} is paused, unpause the container before exec")
    response = await to_container(gateway, container, request.with_json(body), "exec")
    created = exec_id(msgspec.json.decode(await read_all(response.body))["Id"], container)
    command = _command_line(*words(options.Cmd))
    gateway.hub.publish(container, f"exec_create: {command}", execID=created)
    return Response.of({"Id": created}, 201)


async def start(gateway: Gateway, request: Request, reference: str) -> Response:
    container, path = _find(gateway, reference)
    found = (await _inspect(gateway, reference))["ProcessConfig"]
    options = await request.json()
    response = await to_container(gateway, container, request, f"{path}/start")
    command = _command_line(found["entrypoint"], *found["arguments"] or ())
    gateway.hub.publish(container, f"exec_start: {command}", execID=reference)
    output = response.body

    async def until_it_ends() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks(output):
                yield chunk
        except ConnectionError:
            gateway.hub.deliveries.add_failed_exec(reference)
            raise
        with contextlib.suppress(HttpError, ConnectionError):
            if (code := (await _inspect(gateway, reference))["ExitCode"]) is not None:
                gateway.hub.publish(container, "exec_die", execID=reference, exitCode=str(code))

    # An engine frames by the start's option, and the other runtimes by the exec's own.
    tty = bool(found["tty"] or options.get("Tty"))
    response.body = Delivery(request, container, tty).stream(until_it_ends())
    return response


async def resize(gateway: Gateway, request: Request, reference: str) -> Response:
    container, path = _find(gateway, reference)
    return await to_container(gateway, container, request, f"{path}/resize")


async def inspect(gateway: Gateway, request: Request, reference: str) -> Response:
    found = await _inspect(gateway, reference)
    if gateway.hub.deliveries.has_failed(reference):
        # Clients take the status from here once the stream is over, and read a null as 0.
        found["ExitCode"] = found["ExitCode"] or FAILED_STATUS
    return Response.of(found)


async def _inspect(gateway: Gateway, reference: str) -> Json:
    container, path = _find(gateway, reference)
    found: Json = await fetch(
        lambda request: to_container(gateway, container, request, f"{path}/json"),
        Request("GET", ""),
    )
    return found | {"ID": reference, "ContainerID": container.id}


def _command_line(program: str = "", *arguments: str) -> str:
    return f"{program} {' '.join(arguments)}"  # To the space, as an engine's events have it.


def _find(gateway: Gateway, reference: str) -> tuple[Container, str]:
    with contextlib.suppress(HttpError):
        if (match := _ID.fullmatch(reference)) and (found := gateway.find(match[2])).status.on_node:
            return found, f"exec/{match[1]}"
    raise HttpError(404, f"No such exec instance: {reference[:100]}")
