"""`docker exec`. Kubernetes has no exec before it starts, so its options wait here."""

import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec

from stower.common.errors import StowerError, Unsupported
from stower.common.http.exchange import HttpError, Request, Response
from stower.framework.drivers.foreign.answers import raw_stream
from stower.framework.drivers.kubernetes.api import Api
from stower.framework.drivers.kubernetes.channels import Channels
from stower.framework.drivers.kubernetes.core.objects import MAIN

MOST_KEPT = 10_000  # This many execs are kept, so that their exit statuses can be read.


class _Options(msgspec.Struct):
    Cmd: list[str] | None = None
    Tty: bool | None = None
    AttachStdin: bool | None = None
    AttachStdout: bool | None = None
    AttachStderr: bool | None = None
    ConsoleSize: tuple[int, int] | None = None


@dataclass(slots=True)
class _Exec:
    options: _Options
    size: tuple[int, int] | None
    started: bool = False
    running: bool = False
    channels: Channels | None = None


class Execs:
    def __init__(self, api: Api, path_of: Callable[[str], str]) -> None:
        self._api = api
        self._path_of = path_of
        # The execs are keyed by container and id, oldest first.
        self._all: dict[tuple[str, str], _Exec] = {}

    async def create(self, request: Request, container: str) -> Response:
        body = await request.json()
        for name in ("Env", "WorkingDir", "User", "Privileged", "Detach"):
            if body.get(name):
                raise Unsupported(f"exec with {name}")
        try:
            options = msgspec.convert(body, _Options)
        except ValueError as error:
            raise StowerError(str(error)) from None
        if not options.Cmd:
            raise StowerError("No exec command specified")
        if len(self._all) >= MOST_KEPT:
            del self._all[next(iter(self._all))]
        name = secrets.token_hex(32)
        self._all[container, name] = _Exec(options, options.ConsoleSize)
        return Response.of({"Id": name}, 201)

    async def start(self, request: Request, container: str, name: str) -> Response:
        found = self._find(container, name)
        if (await request.json()).get("Detach"):
            raise Unsupported("exec with Detach")
        if found.started:
            raise HttpError(409, "the exec has been started before")
        found.started = True
        options = found.options
        source = request.upgraded if options.AttachStdin else None
        tty = bool(options.Tty)
        socket = await self._api.socket(
            request.scope,
            f"{self._path_of(container)}/exec",
            container=MAIN,
            command=options.Cmd,
            stdin=int(source is not None),
            stdout=int(bool(options.AttachStdout or not options.AttachStderr)),
            stderr=int(bool(options.AttachStderr and not tty)),
            tty=int(tty),
        )
        channels = found.channels = Channels(socket, tty)
        found.running = True
        request.scope.callback(setattr, found, "running", False)
        if tty and found.size:
            await channels.resize(*found.size)
        if source is not None:
            channels.feed(request.scope, source)

        async def output() -> AsyncIterator[bytes]:
            async for chunk in channels.output():
                yield chunk
            found.running = False
            # The stream was cut off, which must not look like a success.
            if channels.exit_code is None:
                channels.exit_code = 255

        return raw_stream(request, output())

    async def resize(self, request: Request, container: str, name: str) -> Response:
        found = self._find(container, name)
        found.size = (request.integer("h") or 0, request.integer("w") or 0)
        if found.channels and found.running:
            await found.channels.resize(*found.size)
        return Response(200)

    async def inspect(self, request: Request, container: str, name: str) -> Response:
        found = self._find(container, name)
        options = found.options
        (program, *arguments) = found.options.Cmd or [""]
        process = {"tty": bool(options.Tty), "entrypoint": program, "arguments": arguments}
        return Response.of(
            {
                "Running": found.running,
                "ExitCode": found.channels.exit_code if found.channels else None,
                "Pid": 0,
                "OpenStdin": bool(options.AttachStdin),
                "OpenStdout": bool(options.AttachStdout),
                "OpenStderr": bool(options.AttachStderr),
                "ProcessConfig": process,
            }
        )

    def _find(self, container: str, name: str) -> _Exec:
        if (container, name) not in self._all:
            raise HttpError(404, "No such exec instance")
        return self._all[container, name]
