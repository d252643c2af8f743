"""A server's connection under mutual TLS."""

import ssl
from collections.abc import Callable

from stower.common.http.connection import Connection
from stower.common.trust.bundle import Bundle
from stower.common.trust.tls import Session, keep_alive


class SecureConnection(Connection):
    def __init__(self, bundle: Bundle, on_secured: Callable[[Connection], object]) -> None:
        super().__init__()
        self._session = Session(bundle)
        self._on_secured = on_secured
        self._refused = self._closed_by_peer = False

    @property
    def peer(self) -> bytes | None:
        return self._session.peer

    async def write(self, *pieces: bytes) -> None:
        try:
            self._session.send(b"".join(pieces))
        except ssl.SSLError:
            raise ConnectionError("the connection was closed") from None
        await super().write(self._session.outgoing())

    def abandoned(self, upgraded: bool) -> bool:
        """Whether the peer has gone. On TCP, a close looks the same as the end of input.

        Only a raw stream has a use for the end of input. A client that means only to end its input
        closes either TLS or TCP, and not both.
        """
        both = self._session.ended and self._closed_by_peer and not self._received
        return super().abandoned(upgraded) or both or (self.peer_done and not upgraded)

    def end_writing(self) -> None:
        self._send_close_notify()
        super().end_writing()

    def close(self) -> None:
        self._send_close_notify()
        super().close()

    def _send_close_notify(self) -> None:
        if not self.lost:
            self._session.end()
            self.transport.write(self._session.outgoing())

    def connectionMade(self) -> None:
        super().connectionMade()
        keep_alive(self.transport.socket)

    def dataReceived(self, data: bytes) -> None:
        if self._refused or self._session.ended:
            return
        was_secured = self.peer is not None
        try:
            plain = self._session.receive(data)
        except ssl.SSLError:
            # Closing at once could reset the connection before the alert has been read.
            self._refused = True
            self.transport.write(self._session.outgoing())
            super().end_writing()
            if was_secured:
                self.abort()
            return
        self.transport.write(self._session.outgoing())
        if not was_secured and self.peer is not None:
            self._on_secured(self)
        if plain:
            super().dataReceived(plain)
        if self._session.ended:
            super().readConnectionLost()

    def readConnectionLost(self) -> None:
        self._closed_by_peer = True
        super().readConnectionLost()
