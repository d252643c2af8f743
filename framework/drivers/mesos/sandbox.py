"""Logs and attach, from the files `stdout` and `stderr` that an agent keeps for each task."""

from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from stower.common.docker.frames import STDERR, STDOUT, frame
from stower.common.docker.times import read_timestamp
from stower.common.errors import Unsupported
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.runtime.waiting import Reactor, sleep
from stower.framework.drivers.foreign import web
from stower.framework.drivers.foreign.answers import raw_stream
from stower.framework.drivers.foreign.core.runs import Run
from stower.framework.drivers.mesos.api import OPERATOR, Api
from stower.framework.drivers.mesos.core.core import MesosCore

PIECE = 64 << 10  # An agent returns no more than this at once.
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 0.5
_FILES = {STDOUT: "stdout", STDERR: "stderr"}


class _Piece(msgspec.Struct):
    size: int
    data: bytes = b""


class _Reply(msgspec.Struct):
    read_file: _Piece


class Sandbox:
    def __init__(
        self,
        reactor: Reactor,
        api: Api,
        core: MesosCore,
        until_started: Callable[[Run], Awaitable[None]],
    ) -> None:
        self._reactor = reactor
        self._api = api
        self._core = core
        self._until_started = until_started
        self.framework = ""

    async def logs(self, request: Request, container: str) -> Response:
        timed = (read_timestamp(name, request.text(name)) for name in ("since", "until"))
        if request.flag("timestamps") or any(timed):
            raise Unsupported("times in logs: a sandbox keeps none")
        if (run := self._core.runs.last.get(container)) is None:
            raise HttpError(409, "its sandbox is gone")
        lines = int(request.text("tail")) if request.text("tail").isdecimal() else None
        offsets = {each: await self._start(run, each, lines) for each in _chosen(request)}
        return raw_stream(request, self._output(run, offsets, request.flag("follow")))

    async def attach(self, request: Request, container: str) -> Response:
        runs = self._core.runs
        if (run := runs.current.get(container) or runs.last.get(container)) is None:
            raise HttpError(409, "its sandbox is gone")
        lines = None if request.flag("logs") or run.attachments else 0
        run.attachments = max(run.attachments - 1, 0)

        async def output() -> AsyncIterator[bytes]:
            await self._until_started(run)
            if run.started_at:
                offsets = {each: await self._start(run, each, lines) for each in _chosen(request)}
                async for chunk in self._output(run, offsets, request.flag("stream")):
                    yield chunk

        return raw_stream(request, output())

    async def _start(self, run: Run, stream: int, lines: int | None) -> int:
        """Return the offset at which a stream's last `lines` lines begin."""
        size = (await self._read(run, stream, 0, 0)).size
        if not lines:
            return 0 if lines is None else size
        end = size - 1  # A newline at the very end begins no line.
        while end > 0:
            begin = max(end - PIECE, 0)
            data = (await self._read(run, stream, begin, end - begin)).data
            if (count := data.count(b"\n")) >= lines:
                return begin + len(data.rsplit(b"\n", lines)[0]) + 1
            lines = lines - count
            end = begin
        return 0

    async def _output(
        self, run: Run, offsets: dict[int, int], follow: bool
    ) -> AsyncIterator[bytes]:
        pause = FIRST_POLL_SECONDS
        while True:
            # The run's end is checked before the files are read, so that no output is missed.
            is_last = run.ended or not follow
            behind = False
            for stream, offset in offsets.items():
                try:
                    piece = await self._read(run, stream, offset, PIECE)
                except ConnectionError:
                    if is_last:
                        raise
                    break  # The agent may be back soon.
                if piece.data:
                    offsets[stream] += len(piece.data)
                    behind = behind or offsets[stream] < piece.size
                    pause = FIRST_POLL_SECONDS
                    yield frame(stream, piece.data)
            if is_last and not behind:
                return
            if not behind:
                await sleep(self._reactor, pause)
                pause = min(2 * pause, LONGEST_POLL_SECONDS)

    async def _read(self, run: Run, stream: int, offset: int, length: int) -> _Piece:
        if (agent := self._core.agents.registered.get(run.instance)) is None:
            raise ConnectionError(f"node {run.node} is unreachable")
        info = agent.agent_info
        secure = self._api.master.startswith("https")
        # An agent's certificate is for its host name, not its IP address.
        named = f"{info.hostname}:{info.port}"
        url = f"https://{named}" if secure else f"http://{agent.pid.partition('@')[2] or named}"
        path = f"/frameworks/{self.framework}/executors/{run.task}/runs/latest/{_FILES[stream]}"
        call = {
            "type": "READ_FILE",
            "read_file": {"path": path, "offset": offset, "length": length},
        }
        try:
            return web.decode(await self._api.call(url + OPERATOR, call), _Reply).read_file
        except HttpError as error:
            if error.status == 404:
                raise HttpError(409, f"{run.node} has deleted its sandbox, with its logs") from None
            raise HttpError(502, f"cannot read from the agent {url}: {error}") from None
        except ConnectionError as error:
            raise ConnectionError(f"cannot read from the agent {url}: {error}") from None


def _chosen(request: Request) -> list[int]:
    return [stream for stream, name in _FILES.items() if request.flag(name)]
