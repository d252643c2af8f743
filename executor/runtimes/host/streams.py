"""Logs and attach for host processes, in the Engine API's forms."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from stower.common.frames import STDERR, STDOUT, frame
from stower.common.http.exchange import Request, Response
from stower.common.times import read_timestamp, show_time
from stower.common.waiting import spawn
from stower.executor.runtimes.host import journal
from stower.executor.runtimes.host.journal import Record
from stower.executor.runtimes.host.process import HostProcess

_RAW = {"content-type": "application/vnd.docker.raw-stream"}


def chosen_streams(request: Request) -> set[int]:
    return {n for n, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if request.flag(name)}


def _encode(process: HostProcess, records: Iterable[Record], streams: set[int]) -> bytes:
    chosen = (record for record in records if record.stream in streams)
    if process.spec.tty:
        return b"".join(record.data for record in chosen)
    return b"".join(frame(record.stream, record.data) for record in chosen)


def logs(request: Request, process: HostProcess) -> Response:
    since = read_timestamp("since", request.text("since"))
    until = read_timestamp("until", request.text("until")) or float("inf")
    last = int(request.text("tail")) if request.text("tail").isdecimal() else None
    reader, lines = journal.Reader(process, request.scope), journal.Lines()
    streams, stamped = chosen_streams(request), request.flag("timestamps")

    def render(records: Iterable[Record]) -> bytes:
        records = (record for record in records if since <= record.time <= until)
        if stamped:
            records = (r._replace(data=f"{show_time(r.time)} ".encode() + r.data) for r in records)
        return _encode(process, records, streams)

    async def body() -> AsyncIterator[bytes]:
        if last is not None:
            yield render(journal.tail(reader, lines, last))
        while (last is None or request.flag("follow")) and (records := reader.read()):
            yield render(lines.feed(records) if stamped else records)
        if request.flag("follow"):
            async for records in reader.follow():
                yield render(lines.feed(records) if stamped else records)
                if records[-1].time > until:
                    break
        yield render(lines.flush())

    return Response(200, body(), dict(_RAW))


def attach(
    request: Request,
    process: HostProcess,
    streams: set[int],
    with_stdin: bool,
    started: Callable[[], Awaitable[object]],
) -> Response:
    """Output from this moment on (with `logs`: from the beginning), until the run ends."""
    reader = journal.Reader(process, request.scope)
    if not request.flag("logs"):
        reader.skip_to_end()

    async def body() -> AsyncIterator[bytes]:
        if request.flag("stream"):
            await started()
        if with_stdin and request.upgraded is not None:
            request.scope.callback(spawn(_feed(process, request.upgraded)).cancel)
        async for records in reader.follow():
            yield _encode(process, records, streams)

    return Response(101 if request.upgraded is not None else 200, body(), dict(_RAW))


async def resize(request: Request, process: HostProcess) -> Response:
    await process.tell(f"resize {request.integer('h') or 0} {request.integer('w') or 0}")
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
