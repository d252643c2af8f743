"""Passes a container's output to a client, so that a cut never looks like the end.

Docker's raw streams end by closing the connection, which is also what a crash does. So a failure
is told in every way that some client understands:

- Framed output ends with a `SYSTEM_ERROR` frame, and a terminal's output with a line of text.
- A chunked response lacks its last chunk. For docker-py it ends within a frame's header instead.
- The `wait` of an attached `docker run` has an `Error`, and an exec's exit status becomes 125.
- With `mark_end=1`, which the `stower` command sends, even a terminal's output is framed, and only
  whole output ends with an `END` frame. That also reveals the death of the framework itself.
"""

from collections.abc import AsyncIterator, Callable

from stower.common.errors import StowerError
from stower.common.frames import END, STDOUT, SYSTEM_ERROR, FrameAligner, frame
from stower.common.http.exchange import Body, OutputGapError, Request, chunks
from stower.common.units import printable
from stower.common.waiting import Signal
from stower.framework.core.container import Container
from stower.framework.core.events import OutputClosed, OutputOpened


class Delivery:
    """One stream of output on its way to one client. It lasts as long as its request."""

    def __init__(self, request: Request, container: Container, tty: bool) -> None:
        self._request = request
        self._container = container
        self._tty = tty
        self._cut = False
        self._delays_removal = False
        self._closed = False
        self._settled = Signal()
        self.failure = ""  # Why the client did not get all of the output.
        request.scope.callback(self._close)

    def delay_auto_removal(self, submit: Callable[..., object]) -> None:
        """Make `--rm` wait for this stream, and keep the container if the stream is cut."""
        container = self._container
        if container.spec.auto_remove:
            self._delays_removal = True
            submit(OutputOpened(container.id))
            self._request.scope.callback(lambda: submit(OutputClosed(container.id, self._cut)))

    async def outcome(self) -> str:
        """Wait until the stream has failed or is over. Return the failure, if there is one."""
        while not (self.failure or self._closed):
            await self._settled.wait()
        return self.failure

    async def stream(self, source: Body) -> AsyncIterator[bytes]:
        """Return the response's body, which ends by saying whether `source` was whole."""
        marks_end, aligner = self._request.flag("mark_end"), FrameAligner()
        try:
            async for chunk in chunks(source):
                if not self._tty:
                    yield aligner.feed(chunk)  # An error frame cannot follow half of a frame.
                elif marks_end:
                    yield frame(STDOUT, chunk)
                else:
                    yield chunk
            if aligner.is_mid_frame:
                raise ConnectionError("the stream ended within a frame")
        except (ConnectionError, StowerError) as error:
            self._fail(error)
            if self._tty and not marks_end:
                yield f"\r\nstower: {self.failure}\r\n".encode()
            else:
                yield frame(SYSTEM_ERROR, self.failure.encode())
            if self._request.upgraded is not None:
                return
            if self._tty or not _is_followed_by_docker_py(self._request):
                raise ConnectionError(self.failure) from None
            yield b"\0"
        else:
            if marks_end:
                yield frame(END, b".")

    def _fail(self, error: Exception) -> None:
        container = self._container
        # What fell into a gap is lost for good, so keeping the container would not help.
        self._cut = not isinstance(error, OutputGapError)
        cause = str(error)
        if self._cut and isinstance(error, ConnectionError):
            cause = f"the connection to {container.status.node or 'its node'} was cut ({error})"
        if self._cut and self._delays_removal:
            cause += "; the container is kept for its logs, in spite of --rm"
        self.failure = printable(f"the output of {container.name} is incomplete: {cause}")
        self._settled.wake()

    def _close(self) -> None:
        self._closed = True
        self._settled.wake()


def _is_followed_by_docker_py(request: Request) -> bool:
    """Its streams take a broken response for their end, and raise only on half of a header."""
    return request.flag("follow") and "docker-sdk-python" in request.headers.get("user-agent", "")


class Deliveries:
    """What other requests need to know of the streams: who is attached, and which execs failed."""

    MOST_FAILED_EXECS = 1024

    def __init__(self) -> None:
        self._attached: dict[Container, list[Delivery]] = {}
        self._failed_execs: dict[str, None] = {}

    def add_attached(self, container: Container, delivery: Delivery, request: Request) -> None:
        deliveries = self._attached.setdefault(container, [])
        deliveries.append(delivery)

        @request.scope.callback
        def remove() -> None:
            deliveries.remove(delivery)
            if not deliveries:
                del self._attached[container]

    def last_attached(self, container: Container) -> Delivery | None:
        deliveries = self._attached.get(container)
        return deliveries[-1] if deliveries else None

    def add_failed_exec(self, exec_id: str) -> None:
        self._failed_execs[exec_id] = None
        if len(self._failed_execs) > self.MOST_FAILED_EXECS:
            del self._failed_execs[next(iter(self._failed_execs))]

    def has_failed(self, exec_id: str) -> bool:
        return exec_id in self._failed_execs
