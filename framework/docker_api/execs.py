"""`docker exec`.

An exec's id is the node's id for it followed by the start of its container's, so it survives a
restart of the framework. Only how its stream ended is kept here, in memory.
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
from stower.framework.docker_api.delivery import FAILED_STATUS, Delivery
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.relay import require_running, to_container
from stower.framework.docker_api.views import Json, exec_id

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
    output, outcome = response.body, gateway.hub.deliveries.add_exec(reference, container.spec.user)

    async def until_it_ends() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks(output):
                yield chunk
        except ConnectionError:
            outcome.was_cut = True
            raise
        with contextlib.suppress(HttpError, ConnectionError):
            if (code := (await _inspect(gateway, reference))["ExitCode"]) is not None:
                outcome.exit_code = code
                gateway.hub.publish(container, "exec_die", execID=reference, exitCode=str(code))

    # An engine frames by the start's option, and the other runtimes by the exec's own.
    tty = bool(found["tty"] or options.get("Tty"))
    delivery = Delivery(request, container, tty)
    delivery.delay_auto_removal(gateway.hub.submit, is_logged=False)
    response.body = delivery.stream(until_it_ends())
    return response


async def resize(gateway: Gateway, request: Request, reference: str) -> Response:
    container, path = _find(gateway, reference)
    return await to_container(gateway, container, request, f"{path}/resize")


async def inspect(gateway: Gateway, request: Request, reference: str) -> Response:
    outcome = gateway.hub.deliveries.execs.get(reference)
    try:
        found = await _inspect(gateway, reference)
    except HttpError:
        if outcome is None or outcome.exit_code is None or not gateway.sees(outcome.owner):
            raise
        # Its container has ended, and was removed as soon as the exec's stream was over.
        found = {"ID": reference, "Running": False, "ExitCode": outcome.exit_code}
    # The Docker CLI asks only after its own stream, so an earlier framework died under that one.
    is_cli = request.headers.get("user-agent", "").startswith("Docker-Client/")
    if outcome.was_cut if outcome else is_cli:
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
