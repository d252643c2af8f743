"""Serves a handler over HTTP/1.1.

twisted.web reads a whole body before it calls anyone and cannot hand over an upgraded connection,
so this drives the parser directly.
"""

import contextlib
import http
from collections.abc import AsyncIterator, Callable

from twisted.internet.base import BasePort
from twisted.internet.error import CannotListenError
from twisted.internet.protocol import Factory

from stower.common.config.addresses import Endpoint
from stower.common.config.paths import vacant_socket
from stower.common.errors import StowerError
from stower.common.http.connection import Connection
from stower.common.http.exchange import (
    MAX_JSON,
    Body,
    Handler,
    HttpError,
    Peer,
    Request,
    Response,
    chunks,
    end_to_end,
    respond,
)
from stower.common.http.limiter import MAX_CONNECTIONS, ConnectionLimiter
from stower.common.http.messages import Head, Reader, head_bytes, write_body
from stower.common.runtime.waiting import Reactor, spawn, within
from stower.common.trust.bundle import Bundle

_LINGER_SECONDS = 2
_PEER_CHECK_SECONDS = 5
_REASONS = {status.value: status.phrase for status in http.HTTPStatus} | {101: "UPGRADED"}


class Server:
    def __init__(
        self,
        reactor: Reactor,
        handler: Handler,
        headers: dict[str, str],
        principal: Callable[[Peer], str | None] = lambda _: None,
    ) -> None:
        """`headers` are added to every response. Peers with one `principal` share their limits."""
        self.reactor = reactor
        self.handler = handler
        self.headers = headers
        self.principal = principal
        self.limiter = ConnectionLimiter(reactor)

    def listen(self, address: str, mode: int = 0o600) -> BasePort:
        factory = Factory.forProtocol(self.connection)
        try:
            return self.reactor.listenUNIX(vacant_socket(address), factory, MAX_CONNECTIONS, mode)
        except CannotListenError as error:
            raise StowerError(f"cannot listen on {address}: {error.socketError}") from None

    def listen_securely(self, endpoint: Endpoint, credentials: Callable[[], Bundle]) -> BasePort:
        # Importing `ssl` late saves memory in a cluster without TCP.
        from stower.common.http.secure import SecureConnection

        def connection() -> Connection:
            made = SecureConnection(credentials(), self._serve_connection)
            self.limiter.await_handshake(made)
            return made

        return self._listen_on(endpoint, connection)

    def listen_plainly(self, endpoint: Endpoint) -> BasePort:
        """Listen on TCP without TLS, so callers are anonymous."""
        return self._listen_on(endpoint, self.connection)

    def _listen_on(self, endpoint: Endpoint, connection: Callable[[], Connection]) -> BasePort:
        factory = Factory.forProtocol(connection)
        try:
            return self.reactor.listenTCP(endpoint.port, factory, MAX_CONNECTIONS, endpoint.host)
        except CannotListenError as error:
            cause = getattr(error.socketError, "strerror", error)
            raise StowerError(f"cannot listen on {endpoint}: {cause}") from None

    def cut(self, chosen: Callable[[Peer], bool]) -> None:
        for connection in list(self.limiter.connections):
            if not connection.lost and chosen(connection.peer):
                connection.abort()

    def connection(self) -> Connection:
        return Connection(self._serve_connection)

    def _serve_connection(self, connection: Connection) -> None:
        _ConnectionHandler(self, connection)


class _ConnectionHandler:
    """Serves the requests on one connection, one after the other."""

    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self._reader = Reader(connection, requests=True)
        self._upgraded = False
        self._peer = connection.peer
        self._principal = server.principal(self._peer)
        self._refusal = server.limiter.admit(connection, self._principal)
        self._work = spawn(self._run())
        connection.on_hang_up = self._on_hang_up

    def _on_hang_up(self) -> None:
        # Input that was sent just before closing gets time to reach a container.
        self._check_peer(wait_first=self._upgraded and not self._connection.lost)

    def _check_peer(self, wait_first: bool = False) -> None:
        """Cancel the request if the peer has gone, or else check again later.

        A client ends its input by closing its sending half. No event reports that it has then
        closed its receiving half too, so that is polled.
        """
        if not wait_first and self._connection.abandoned(self._upgraded):
            self._work.cancel()
        elif not self._connection.lost and not self._work.called:
            self._server.reactor.callLater(_PEER_CHECK_SECONDS, self._check_peer)

    async def _run(self) -> None:
        try:
            while await self._exchange():
                pass
            if not self._connection.peer_done:
                await self._linger()
        except ConnectionError:
            pass
        finally:
            self._server.limiter.leave(self._connection)
            self._connection.close()

    async def _linger(self) -> None:
        """Discard input for a while. Closing with unread input would reset the connection, and the
        client would lose the end of the response."""

        async def discard() -> None:
            while await self._connection.read():
                pass

        self._connection.end_writing()
        with contextlib.suppress(TimeoutError):
            await within(self._server.reactor, _LINGER_SECONDS, discard())

    async def _exchange(self) -> bool:
        """Serve one request. Return whether another may follow."""
        reader = self._reader
        try:
            if self._refusal:
                raise HttpError(503, self._refusal)
            if (head := await reader.head()) is None:
                return False
            await self._server.limiter.wait_for_turn(self._principal)
            request = await self._request(head)
        except HttpError as error:
            await self._respond(Response.error(error), None)
            return False
        with request.scope:
            again = await self._respond(await respond(self._server.handler, request), head)
        reader.arrived()  # Skip any unread body that has already arrived.
        return again and not reader.in_body

    async def _request(self, head: Head) -> Request:
        request = Request.parse(head.method, head.target, end_to_end(head.headers))
        request.peer = self._peer
        if head.upgrade:
            self._upgraded = True
            request.body, request.upgraded = await self._reader.upgrade(head, MAX_JSON)
        else:
            request.body = self._body(head)
        return request

    async def _body(self, head: Head) -> AsyncIterator[bytes]:
        if head.headers.get("expect", "").lower() == "100-continue":
            await self._connection.write(_head(100, {}))
        async for chunk in self._reader.body():
            yield chunk

    async def _respond(self, response: Response, asked: Head | None) -> bool:
        """Return whether the connection can carry another exchange."""
        headers = {**end_to_end(response.headers), **self._server.headers}
        status, body, connection = response.status, response.body, self._connection
        if status == 101:
            await self._stream_raw(body, headers)
            return False
        bodiless = status in (204, 304) or bool(asked and asked.method == "HEAD")
        again = bool(asked and asked.keep_alive and not asked.upgrade and asked.version == "1.1")
        if not again:
            headers["connection"] = "close"
        if isinstance(body, bytes) and (body or not bodiless):
            headers["content-length"] = str(len(body))
        if bodiless or isinstance(body, bytes):
            whole = body if isinstance(body, bytes) and not bodiless else b""
            await connection.write(_head(status, headers) + whole)
            return again
        if "content-length" not in headers and asked and asked.version == "1.1":
            headers["transfer-encoding"] = "chunked"
        # The head goes out at once, because `docker run` waits for it.
        await connection.write(_head(status, headers))
        await write_body(connection, body, headers)
        return again

    async def _stream_raw(self, body: Body, headers: dict[str, str]) -> None:
        await self._connection.write(
            _head(101, headers | {"connection": "Upgrade", "upgrade": "tcp"})
        )
        first = True
        async for chunk in chunks(body):
            if not chunk:
                continue
            if first:  # docker-py loses whatever it reads together with the head.
                first = False
                await self._connection.until_read()
            await self._connection.write(chunk)


def _head(status: int, headers: dict[str, str]) -> bytes:
    return head_bytes(f"HTTP/1.1 {status} {_REASONS.get(status, '')}", headers)
