"""Tells a framework whether this node could make a container's binds, without making any."""

from typing import Any

import msgspec

from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, fetch
from stower.common.model.protocol import SharedData
from stower.common.runtime.waiting import Reactor, in_new_thread
from stower.executor.runtimes.docker import bind_config
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.shared_data import stage

_NO_IMAGE = f"sha256:{'0' * 64}"


class _Question(msgspec.Struct):
    shared_data: SharedData | None
    mounts: list[dict[str, Any]]


async def serve(reactor: Reactor, engine: Engine, request: Request) -> Response:
    """Answer with the node's objection, which is empty if it has none."""
    question = msgspec.convert(await request.json(), _Question)
    if question.shared_data:
        return Response.of(await _objection_to_data(reactor, question.shared_data))
    return Response.of(await _engines_objection(engine, question.mounts))


async def _objection_to_data(reactor: Reactor, data: SharedData) -> str:
    """The paths are opened with the user's rights, so the answer tells no more than `ls` would."""
    bind_config.check_form(data)
    try:
        await in_new_thread(reactor, lambda: stage.find_files(data))
    except stage.MissingPathError as error:
        return f"no node that would do has the path {error.path}"
    except StowerError as error:
        return str(error)
    return ""


async def _engines_objection(engine: Engine, mounts: list[dict[str, Any]]) -> str:
    """An engine checks a container's mounts before it looks for the image, which no engine has."""
    config = {"Image": _NO_IMAGE, "HostConfig": {"Mounts": mounts}}
    try:
        await fetch(engine.request, Request.of("POST", "/containers/create", config))
    except HttpError as error:
        if error.status == 400:
            return str(error)
    return ""
