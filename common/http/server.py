"""Serves a handler over HTTP/1.1.

twisted.web reads a whole body before it calls anyone and cannot hand over an upgraded connection,
so this drives h11 directly.
"""

import contextlib
import http
from collections.abc import AsyncIterator
from typing import Any

import h11
from twisted.internet.error import CannotListenError
from twisted.internet.protocol import Factory

from stower.common.errors import StowerError
from stower.common.http.connection import (
    Connection,
    header_dict,
    header_list,
    message_body,
    next_event,
)
from stower.common.http.exchange import (
    MAX_JSON,
    Handler,
    HttpError,
    Request,
    Response,
    end_to_end,
    read_all,
    respond,
)
from stower.common.paths import vacant_socket
from stower.common.waiting import Reactor, spawn, within

MAX_HEAD = 64 << 10
MAX_CONNECTIONS = 4096
_LINGER_SECONDS = 2
_LOOK_SECONDS = 5


class Server(Factory):
    def __init__(self, reactor: Reactor, handler: Handler, headers: dict[str, str]) -> None:
        """`headers` go out with every response."""
        self.reactor = reactor
        self.handler = handler
        self.headers = headers
        self.connections: set[Connection] = set()

    def listen(self, address: str) -> Any:
        try:
            return self.reactor.listenUNIX(vacant_socket(address), self, MAX_CONNECTIONS, 0o600)
        except CannotListenError as error:
            raise StowerError(f"cannot listen on {address}: {error.socketError}") from None

    def buildProtocol(self, addr: object) -> Connection:
        return Connection(lambda connection: _Conversation(self, connection))


class _BrokenBodyError(HttpError, ConnectionError):
    """The client's fault to whoever answers it, and a broken stream to whoever passes it on."""

    def __init__(self) -> None:
        super().__init__(400, "the request's body is malformed or was cut short")


class _Conversation:
    """The exchanges on one connection, one after the other."""

    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._upgraded = False
        self._one_too_many = len(server.connections) >= MAX_CONNECTIONS
        if not self._one_too_many:
            server.connections.add(connection)
        self._work = spawn(self._run())
        connection.on_hang_up = self._on_hang_up

    def _on_hang_up(self) -> None:
        # Input that was sent just before closing gets time to reach a container.
        self._look_for_peer(patient=self._upgraded and not self._connection.lost)

    def _look_for_peer(self, patient: bool = False) -> None:
        """Closing its sending half is how a client ends its input. No event tells of the other."""
        if not patient and self._connection.abandoned():
            self._work.cancel()
        elif not self._connection.lost:
            self._server.reactor.callLater(_LOOK_SECONDS, self._look_for_peer)

    async def _run(self) -> None:
        parser = self._parser
        try:
            while await self._exchange() and parser.our_state is parser.their_state is h11.DONE:
                parser.start_next_cycle()
            if parser.their_state not in (h11.DONE, h11.MUST_CLOSE, h11.CLOSED):
                await self._linger()
        except ConnectionError:
            pass
        finally:
            self._server.connections.discard(self._connection)
            self._connection.close()

    async def _linger(self) -> None:
        """Closing with input unread would reset the connection and lose the end of our answer."""

        async def discard() -> None:
            while await self._connection.read():
                pass

        self._connection.end_writing()
        with contextlib.suppress(TimeoutError):
            await within(self._server.reactor, _LINGER_SECONDS, discard())

    async def _exchange(self) -> bool:
        """Serve one request. Return whether another may follow."""
        try:
            request = await self._read_request()
        except HttpError as error:
            await self._respond(Response.error(error), "GET", close=True)
            return False
        if request is None:
            return False
        with request.scope:
            await self._respond(await respond(self._server.handler, request), request.method)
        if self._parser.their_state is h11.SEND_BODY:
            with contextlib.suppress(h11.RemoteProtocolError):  # Skip a body that has arrived.
                while isinstance(self._parser.next_event(), h11.Data):
                    pass
        return True

    async def _read_request(self) -> Request | None:
        if self._one_too_many:
            raise HttpError(503, f"busy: the limit of {MAX_CONNECTIONS} connections is reached")
        try:
            head = await next_event(self._parser, self._connection)
        except h11.RemoteProtocolError as error:
            # h11's message may quote a header, and headers carry credentials.
            too_long = error.error_status_hint == 431
            raise (_head_too_large() if too_long else HttpError(400, "malformed HTTP")) from None
        if not isinstance(head, h11.Request):
            return None
        if len(head.target) + sum(len(a) + len(b) for a, b in head.headers) > MAX_HEAD:
            raise _head_too_large()
        headers = header_dict(head)
        request = Request.parse(head.method.decode(), head.target.decode(), end_to_end(headers))
        request.body, request.peer = self._body(), self._connection.peer_uid
        if "upgrade" in headers:
            self._upgraded = True
            request.body = await read_all(request.body, MAX_JSON)
            request.upgraded = self._connection.rest(self._parser.trailing_data[0])
        return request

    async def _body(self) -> AsyncIterator[bytes]:
        if self._parser.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        try:
            async for chunk in message_body(self._parser, self._connection):
                yield chunk
        except ConnectionError:
            raise _BrokenBodyError from None

    async def _respond(self, response: Response, method: str, close: bool = False) -> None:
        headers = {**end_to_end(response.headers), **self._server.headers}
        status, body = response.status, response.body
        if status == 101:
            headers |= {"connection": "Upgrade", "upgrade": "tcp"}
            await self._send(h11.InformationalResponse(**_head(status, headers)))
            assert not isinstance(body, bytes)
            first = True
            async for chunk in body:
                if first:  # docker-py loses whatever it reads together with the head.
                    first = False
                    await self._connection.until_read()
                await self._connection.write(chunk)
            return
        if close:
            headers["connection"] = "close"
        if status in (204, 304):
            body = b""
        elif isinstance(body, bytes) and (body or method != "HEAD"):
            headers["content-length"] = str(len(body))
        head = h11.Response(**_head(status, headers))
        if method == "HEAD" or isinstance(body, bytes):
            data = [h11.Data(body)] if isinstance(body, bytes) and body and method != "HEAD" else []
            await self._send(head, *data, h11.EndOfMessage())
            return
        await self._send(head)  # At once: `docker run` goes on only when it has these.
        async for chunk in body:
            if chunk:
                await self._send(h11.Data(chunk))
        await self._send(h11.EndOfMessage())

    async def _send(self, *events: h11.Event) -> None:
        pieces = [self._parser.send_with_data_passthrough(event) or [] for event in events]
        await self._connection.write(*(piece for group in pieces for piece in group))


def _head(status: int, headers: dict[str, str]) -> dict[str, Any]:
    reason = "UPGRADED" if status == 101 else http.HTTPStatus(status).phrase
    return {"status_code": status, "headers": header_list(headers), "reason": reason}


def _head_too_large() -> HttpError:
    return HttpError(431, f"the request's line and headers exceed the limit of {MAX_HEAD} bytes")
