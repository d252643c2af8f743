"""Reads the output that a shim has recorded, and follows it."""

import fcntl
import os
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from stower.executor.runtimes.host import shim
from stower.executor.runtimes.host.process import HostProcess

_BATCH_BYTES = 1 << 20
_LONGEST_LINE = 16 << 10  # As in Docker, a longer line counts as several.


class Record(NamedTuple):
    stream: int
    time: float
    data: bytes


class Reader:
    """A place in the output. While it is open, the shim discards nothing from there on."""

    def __init__(self, process: HostProcess, scope: ExitStack) -> None:
        self._process = process
        self._scope = scope
        self._file: BinaryIO | None = None
        self._segment = 0
        scope.callback(self._close)

    def skip_to_end(self) -> None:
        self._segment = max(shim.segments(str(self._process.folder)), default=1) - 1
        while self.read():
            pass

    def read(self) -> list[Record]:
        """The next records; none at the end of what has been written so far."""
        while True:
            later = self._next_segment()  # Looked for first: if there is one, ours is complete.
            if (records := self._read_segment()) or later is None:
                return records
            self._open(later)

    async def follow(self) -> AsyncIterator[list[Record]]:
        """Every further record, until the run has ended."""
        hints = await self._process.dial("watch")
        if hints is not None:
            self._scope.callback(hints.abort)
        while True:
            running = hints is not None and bool(await hints.read())
            while records := self.read():
                yield records
            if not running:
                return

    def _next_segment(self) -> int | None:
        try:
            numbers = shim.segments(str(self._process.folder))
        except FileNotFoundError:
            return None
        return next((number for number in numbers if number > self._segment), None)

    def _open(self, segment: int) -> None:
        self._segment = segment
        try:
            file = (self._process.folder / f"log.{segment}").open("rb")
        except FileNotFoundError:
            return
        fcntl.flock(file, fcntl.LOCK_SH)
        self._close()
        self._file = file

    def _read_segment(self) -> list[Record]:
        records: list[Record] = []
        size = 0
        while self._file is not None and size < _BATCH_BYTES:
            head = self._file.read(shim.RECORD.size)
            whole = len(head) == shim.RECORD.size
            stream, time, length = shim.RECORD.unpack(head) if whole else (0, 0.0, 0)
            data = self._file.read(length)
            if not whole or len(data) < length:  # It is still being written.
                self._file.seek(-len(head) - len(data), os.SEEK_CUR)
                break
            records.append(Record(stream, time, data))
            size += length
        return records

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


class Lines:
    """Regroups records into lines, each stream by itself. A line has the time of its start."""

    def __init__(self) -> None:
        self._partial: dict[int, Record] = {}

    def feed(self, records: Iterable[Record]) -> Iterator[Record]:
        for stream, time, data in records:
            begun = self._partial.pop(stream, Record(stream, time, b""))
            start, text, line_time = 0, begun.data + data, begun.time
            while start < len(text):
                end = text.find(b"\n", start, start + _LONGEST_LINE) + 1 or start + _LONGEST_LINE
                line = Record(stream, line_time, text[start:end])
                if end > len(text):
                    self._partial[stream] = line
                else:
                    yield line
                start, line_time = end, time

    def flush(self) -> list[Record]:
        rest, self._partial = sorted(self._partial.values(), key=lambda line: line.time), {}
        return rest


def tail(reader: Reader, lines: Lines, count: int) -> deque[Record]:
    last: deque[Record] = deque(maxlen=count)
    while records := reader.read():
        last.extend(lines.feed(records))
    last.extend(lines.flush())
    return last
