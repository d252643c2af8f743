"""A socket that is read and written by coroutines, with flow control both ways."""

import fcntl
import os
import select
import socket
import struct
import termios
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from twisted.internet.endpoints import UNIXClientEndpoint, connectProtocol
from twisted.internet.error import ConnectError
from twisted.internet.interfaces import IHalfCloseableProtocol, IPushProducer
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from stower.common.http.exchange import Peer
from stower.common.runtime.waiting import Reactor, Signal, sleep

CHUNK = 1 << 20  # Each piece of bulk data has a fixed cost, so pieces may grow this large.
_READ_BYTES = CHUNK // 4
_BULK = 16 << 10  # This much at once is bulk data, and not someone typing.
_GATHER_SECONDS = 0.005


@implementer(IHalfCloseableProtocol, IPushProducer)
class Connection(Protocol):
    transport: Any

    def __init__(self, on_connect: Callable[["Connection"], object] | None = None) -> None:
        self._on_connect = on_connect
        self._received: deque[bytes] = deque()
        self._buffered = 0
        self._readable = Signal()
        self._writable = Signal()
        self._congested = False
        self._gathering = False
        self.peer_done = False  # The peer has sent its last byte. It may still be reading.
        self.lost = False
        # This is called when `peer_done` or `lost` becomes true.
        self.on_hang_up: Callable[[], object] = lambda: None

    @property
    def peer(self) -> Peer:
        if (sock := getattr(self.transport, "socket", None)) is None:
            return None
        credentials = struct.Struct("iII")
        found = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
        return int(credentials.unpack(found)[1])

    async def read(self) -> bytes:
        """Return all bytes that have arrived, or b"" at the end of the stream."""
        while not self._received and not self.peer_done:
            await self._readable.wait()
        if _BULK <= self._buffered < CHUNK and not self.peer_done:
            await self._gather()
        data = b"".join(self._received)
        self._received.clear()
        if self._buffered >= CHUNK and not self.peer_done:
            self.transport.resumeProducing()
        self._buffered = 0
        return data

    async def _gather(self) -> None:
        """Wait briefly for more bulk data, so that it is passed on in fewer, larger pieces."""
        timer = self.transport.reactor.callLater(_GATHER_SECONDS, self._readable.wake)
        self._gathering = True
        try:
            await self._readable.wait()
        finally:
            self._gathering = False
            if timer.active():
                timer.cancel()

    async def rest(self, first: bytes = b"") -> AsyncIterator[bytes]:
        if first:
            yield first
        while data := await self.read():
            yield data

    async def write(self, *pieces: bytes) -> None:
        """Return when the kernel has taken the bytes, so that they outlive this process."""
        if self.lost:
            raise ConnectionError("the connection was closed")
        # Twisted pauses a producer that overfills its buffer, until that buffer is empty. The same
        # attribute is the size of its reads, so it is lowered only for this call.
        self.transport.bufferSize = 0
        self.transport.writeSequence(pieces)
        self.transport.bufferSize = _READ_BYTES
        while self._congested and not self.lost:
            await self._writable.wait()

    async def until_read(self) -> None:
        """Return when the peer has read all that was written, or after about a second.

        On TCP the bytes need only have arrived, since TLS keeps separate writes apart.
        """
        if not hasattr(self.transport, "socket"):
            return
        for _ in range(1000):
            await sleep(self.transport.reactor, 0.001)
            if self.lost or not any(
                fcntl.ioctl(self.transport.fileno(), termios.TIOCOUTQ, bytes(4))
            ):
                return

    def abandoned(self, upgraded: bool) -> bool:
        """Whether the peer has closed both ways, and we have read all that it sent."""
        if self.lost:
            return True
        poll = select.poll()
        poll.register(self.transport.fileno(), select.POLLHUP)
        return not self._received and bool(poll.poll(0))

    def end_writing(self) -> None:
        if not self.lost:
            self.transport.loseWriteConnection()

    def close(self) -> None:
        """Close once all that was written has gone out."""
        if not self.lost:
            self.transport.unregisterProducer()
            self.transport.loseConnection()

    def abort(self) -> None:
        if not self.lost:
            self.transport.abortConnection()

    # The methods below are called by Twisted.

    def connectionMade(self) -> None:
        self.transport.bufferSize = _READ_BYTES
        self.transport.SEND_LIMIT = CHUNK
        if hasattr(self.transport, "socket") and self.transport.socket.family == socket.AF_UNIX:
            self.transport.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)
        self.transport.registerProducer(self, True)
        if self._on_connect is not None:
            self._on_connect(self)

    def dataReceived(self, data: bytes) -> None:
        self._received.append(data)
        self._buffered += len(data)
        if self._buffered >= CHUNK:
            self.transport.pauseProducing()
        if self._buffered >= CHUNK or not self._gathering:
            self._readable.wake()

    def readConnectionLost(self) -> None:
        self.peer_done = True
        self.on_hang_up()
        self._readable.wake()

    def writeConnectionLost(self) -> None:
        pass

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.lost = True
        self.readConnectionLost()
        self._writable.wake()

    def pauseProducing(self) -> None:
        self._congested = True

    def resumeProducing(self) -> None:
        self._congested = False
        self._writable.wake()

    def stopProducing(self) -> None:
        pass


async def connect(reactor: Reactor, path: str) -> Connection:
    connection = Connection()
    try:
        await connectProtocol(UNIXClientEndpoint(reactor, path), connection)
    except ConnectError as error:
        raise ConnectionError(
            f"cannot connect to {path}: {os.strerror(error.osError) if error.osError else error}"
        ) from None
    return connection
