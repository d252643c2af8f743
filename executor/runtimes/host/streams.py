"""Logs and attach for host processes, in the Engine API's forms."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

from stower.common.docker.frames import STDERR, STDOUT, frame
from stower.common.docker.times import read_timestamp, show_time
from stower.common.http.exchange import OutputGapError, Request, Response
from stower.common.runtime.waiting import paced, spawn
from stower.executor.runtimes.host import journal
from stower.executor.runtimes.host.journal import Record
from stower.executor.runtimes.host.process import HostProcess
from stower.executor.runtimes.host.shim import GAP

_RAW = {"content-type": "application/vnd.docker.raw-stream"}


def chosen_streams(request: Request) -> set[int]:
    return {n for n, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if request.flag(name)}


class _Renderer:
    """Turns records into a response's bytes, with a mark wherever output is missing."""

    def __init__(
        self, tty: bool, streams: set[int], since: float = 0.0, until: float = math.inf
    ) -> None:
        self._tty = tty
        self._streams = streams
        self._since = since
        self._until = until
        self._last_time = 0.0
        self._gap = b""  # The cause of a gap that is yet to be marked.
        self._first_marked = b""

    @property
    def is_past_until(self) -> bool:
        return self._last_time > self._until

    def render(self, record: Record) -> bytes:
        # A gap has no time of its own, so the records around it decide whether it is in range.
        if record.stream == GAP:
            if not self.is_past_until:
                self._gap = record.data
            return b""
        self._last_time = record.time
        if record.time < self._since:
            self._gap = b""
            return b""
        if record.time > self._until or record.stream not in self._streams:
            return self._mark()
        return self._mark() + self._encode(record.stream, record.data)

    def render_stamped(self, line: Record) -> bytes:
        if line.stream != GAP:
            line = Record(line.stream, line.time, f"{show_time(line.time)} ".encode() + line.data)
        return self.render(line)

    async def finish(self) -> AsyncIterator[bytes]:
        """Yield the last mark, and then fail the stream if any gap was marked."""
        yield self._mark()
        if self._first_marked:
            raise OutputGapError(self._first_marked.decode())

    def _mark(self) -> bytes:
        cause, self._gap = self._gap, b""
        if not (cause and self._streams):
            return b""
        self._first_marked = self._first_marked or cause
        newline = b"\r\n" if self._tty else b"\n"
        text = newline + b"[stower: output is missing here: " + cause + b"]" + newline
        return self._encode(STDERR if STDERR in self._streams else STDOUT, text)

    def _encode(self, stream: int, data: bytes) -> bytes:
        return data if self._tty else frame(stream, data)


def logs(request: Request, process: HostProcess) -> Response:
    since = read_timestamp("since", request.text("since"))
    until = read_timestamp("until", request.text("until")) or math.inf
    renderer = _Renderer(process.spec.tty, chosen_streams(request), since, until)
    reader = journal.Reader(process, request.scope)
    lines = journal.Lines()

    async def body() -> AsyncIterator[bytes]:
        if request.text("tail").isdecimal():
            # Twelve digits already ask for more lines than a log can hold.
            await reader.skip_to_last_lines(int(request.text("tail").lstrip("0")[:12] or 0))
        batches = reader.follow() if request.flag("follow") else reader.so_far()
        async for records in batches:
            if request.flag("timestamps"):
                pages = paced(process.reactor, lines.feed(records), renderer.render_stamped)
                async for page in pages:
                    yield b"".join(page)
            else:
                yield b"".join(map(renderer.render, records))
            if renderer.is_past_until:
                break
        yield b"".join(map(renderer.render_stamped, lines.flush()))
        async for mark in renderer.finish():
            yield mark

    return Response(200, body(), dict(_RAW))


async def attach(
    request: Request,
    process: HostProcess,
    streams: set[int],
    with_stdin: bool,
    started: Callable[[], Awaitable[object]],
) -> Response:
    """Stream the output from now (with `logs`, from the beginning) until the run ends."""
    renderer = _Renderer(process.spec.tty, streams)
    reader = journal.Reader(process, request.scope, lossless=True)
    if not request.flag("logs"):
        await reader.skip_to_last_lines(0)

    async def body() -> AsyncIterator[bytes]:
        if request.flag("stream"):
            await started()
        if with_stdin and request.upgraded is not None:
            request.scope.callback(spawn(_feed(process, request.upgraded)).cancel)
        async for records in reader.follow():
            yield b"".join(map(renderer.render, records))
        async for mark in renderer.finish():
            yield mark

    return Response(101 if request.upgraded is not None else 200, body(), dict(_RAW))


async def resize(request: Request, process: HostProcess) -> Response:
    await process.send_command(f"resize {request.integer('h') or 0} {request.integer('w') or 0}")
    return Response(200)


async def _feed(process: HostProcess, source: AsyncIterator[bytes]) -> None:
    if (stdin := await process.dial(f"stdin {int(process.spec.stdin_once)}")) is None:
        return
    try:
        with contextlib.suppress(ConnectionError):
            async for chunk in source:
                await stdin.write(chunk)
    finally:
        stdin.close()
