"""Starts a container, and stays attached to it until it has come to rest."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from stower.common.api.client import ApiError, ClientSocket, container_path
from stower.common.api.output import Frames, OutputCursor
from stower.common.api.reconnecting import Connection, Outage
from stower.common.docker.frames import NOTE, STARTED
from stower.common.errors import StowerError

_POLL_SECONDS = 1
_REMOVAL_SECONDS = 5  # Another client's unread stream holds up `run --rm` this long.


class StartError(StowerError):
    """The cluster has refused the start, or the start has failed."""


def start(connection: Connection, container: str) -> None:
    """Start a container that has never been started, once, even if the answer is lost."""
    outage = Outage(connection)
    while True:
        try:
            return _start(connection, container, may_have_started=outage.has_happened)
        except StowerError as error:
            outage.wait_or_raise(error)


def _start(connection: Connection, container: str, may_have_started: bool) -> None:
    api = connection.api
    if may_have_started:
        while _is_start_awaited(found := api.call("GET", container_path(container, "json"))):
            time.sleep(_POLL_SECONDS)  # Another start could run it twice, if it had just ended.
        if found["Stower"]["Phase"] != "created":
            return
    try:
        api.call("POST", container_path(container, "start"))
    except ApiError as error:
        raise StartError(str(error)) from None


def _is_start_awaited(inspection: dict[str, Any]) -> bool:
    is_asked = inspection["Config"]["Labels"].get("stower.wait-for-start") == "true"
    return is_asked and inspection["Stower"]["Phase"] in ("queued", "launching")


class _Input:
    """Copies input to whichever stream is connected to a run. Between two such, input waits."""

    def __init__(self, read: Callable[[], bytes], is_tty: bool) -> None:
        self._read = read
        self._is_tty = is_tty
        self._stream: ClientSocket | None = None
        self._changed = threading.Condition()
        self._has_data = False
        self.was_empty = False
        threading.Thread(target=self._copy, daemon=True).start()

    def connect(self, stream: ClientSocket | None) -> None:
        with self._changed:
            self._stream = stream
            self._changed.notify()

    def _connected(self) -> ClientSocket:
        with self._changed:
            while self._stream is None:
                self._changed.wait()
            return self._stream

    def _copy(self) -> None:
        self._connected()
        while data := self._next():
            self._has_data = True
            with contextlib.suppress(OSError):  # The reader of the output notices a cut.
                self._connected().sendall(data)
        self.was_empty = not self._has_data
        if not self._is_tty:  # An engine would take this as the end of a terminal's output too.
            with contextlib.suppress(OSError):
                self._connected().shutdown(socket.SHUT_WR)

    def _next(self) -> bytes:
        try:
            return self._read()
        except OSError:
            return b""


class Attachment:
    def __init__(
        self,
        connection: Connection,
        container: str,
        read_input: Callable[[], bytes] | None,
        is_tty: bool,
    ) -> None:
        """`container` is the id of a container that has never been started."""
        self._connection = connection
        self._container = container
        self._input = _Input(read_input, is_tty) if read_input else None
        self._cursor = OutputCursor()

    @property
    def ending(self) -> dict[str, Any]:
        """How the container has ended, once `run` has returned."""
        assert self._cursor.ending is not None
        return self._cursor.ending

    def run(self, on_start: Callable[[], object] = lambda: None) -> Frames:
        """Yield the output by stream, and a `STARTED` frame whenever a run is connected."""
        outage, is_started = Outage(self._connection), False
        while self._cursor.ending is None:
            try:
                # The attach comes first, so that `--rm` waits for it.
                with contextlib.closing(self._attach(outage.has_happened)) as stream:
                    outage.note_opened()
                    if not is_started:
                        _start(self._connection, self._container, outage.has_happened)
                        is_started = True
                        on_start()
                    yield from self._read(stream)
            except StowerError as error:
                if self._input:
                    self._input.connect(None)
                outage.wait_or_raise(error)

    def _attach(self, is_resumed: bool) -> ClientSocket:
        return self._connection.api.upgrade(
            container_path(self._container, "attach"),
            stream=1,
            stdout=1,
            stderr=1,
            stdin=int(self._input is not None and not self._input.was_empty),
            resumable=1,
            resumed=int(is_resumed),
            cursor=self._cursor.text,
        )

    def _read(self, stream: ClientSocket) -> Frames:
        for kind, data in self._cursor.read(iter(functools.partial(stream.recv, 1 << 20), b"")):
            if kind == NOTE:
                self._connection.on_note(data.decode())
                continue
            yield kind, data
            if kind == STARTED and self._input:
                self._input.connect(stream)

    def await_removal(self) -> None:
        """Return when `--rm` has freed the container's name, or when that takes too long."""
        api = self._connection.api.with_timeout(_REMOVAL_SECONDS)
        with contextlib.suppress(StowerError):
            api.call("POST", container_path(self._container, "wait"), condition="removed")
