"""TLS on bytes, by way of `ssl`.

Docker's clients end their input by closing one half of a connection. Neither Twisted's TLS nor
`ssl.SSLSocket` can go on after that, so both of our ends carry the bytes themselves.
"""

import contextlib
import functools
import socket
import ssl
import threading

from stower.common.config.paths import nameless_file
from stower.common.errors import StowerError
from stower.common.trust.bundle import Bundle

_PIECE = 1 << 18


def keep_alive(plain: socket.socket) -> None:
    """Turn off Nagle's delay, and notice within a minute that the peer has vanished."""
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 20),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 3),
    ):
        plain.setsockopt(socket.IPPROTO_TCP, option, value)


@functools.lru_cache(4)
def _context(bundle: Bundle, serving: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    context.hostname_checks_common_name = False
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    if serving:
        context.num_tickets = 0
    try:
        context.load_verify_locations(cadata=bundle.authority.decode())
        with nameless_file() as file:  # `ssl` reads only files.
            file.write(bundle.certificate + bundle.key)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    except ssl.SSLError:
        raise StowerError("ca.pem, cert.pem and key.pem are damaged, or do not match") from None
    return context


class Session:
    """A TLS session. Methods raise ssl.SSLError. After each call, send what `outgoing` returns."""

    def __init__(self, bundle: Bundle, server: str | None = None) -> None:
        """A client gives the name of the `server` that it expects. A server gives None."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        serving = server is None
        self._tls = _context(bundle, serving).wrap_bio(
            self._incoming, self._outgoing, serving, server
        )
        self.peer: bytes | None = None  # The peer's certificate, once the handshake is done.
        self.ended = False  # The peer has said that it sends no more.

    def receive(self, data: bytes) -> bytes:
        self._incoming.write(data)
        pieces = []
        with contextlib.suppress(ssl.SSLWantReadError):
            if self.peer is None:
                self._tls.do_handshake()
                self.peer = self._tls.getpeercert(binary_form=True)
            with contextlib.suppress(ssl.SSLZeroReturnError):
                while piece := self._tls.read(1 << 14):
                    pieces.append(piece)
            self.ended = True
        return b"".join(pieces)

    def send(self, data: bytes) -> None:
        self._tls.write(data)

    def end(self) -> None:
        # `unwrap` raises because it would go on to wait for the peer's own close.
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()

    def outgoing(self) -> bytes:
        return self._outgoing.read()


class TlsSocket:
    """A blocking TLS socket on which one thread may send while another receives."""

    def __init__(self, plain: socket.socket, bundle: Bundle, server: str) -> None:
        self._plain = plain
        self._session = Session(bundle, server)
        self._lock = threading.Lock()
        self._received = memoryview(self._session.receive(b""))
        while self._session.peer is None:
            plain.sendall(self._session.outgoing())
            if not (data := plain.recv(_PIECE)):
                raise ConnectionError(0, "it hung up in the TLS handshake")
            self._received = memoryview(self._session.receive(data))

    def recv(self, size: int) -> bytes:
        while not self._received and not self._session.ended:
            if not (data := self._plain.recv(_PIECE)):
                break
            with self._lock:
                self._received = memoryview(self._session.receive(data))
        data, self._received = bytes(self._received[:size]), self._received[size:]
        return data

    def sendall(self, data: bytes) -> None:
        with self._lock:
            self._session.send(data)
            sealed = self._session.outgoing()
        self._plain.sendall(sealed)

    def shutdown(self, how: int) -> None:
        self._plain.shutdown(how)

    def close(self) -> None:
        self._plain.close()
