"""Sends one request over a Unix socket. The connection lasts as long as the request's scope."""

import contextlib
from collections.abc import AsyncIterator

import h11

from stower.common.http.connection import (
    Connection,
    connect,
    header_dict,
    header_list,
    message_body,
    next_event,
)
from stower.common.http.exchange import Request, Response, chunks, end_to_end
from stower.common.waiting import Reactor, spawn


async def send(reactor: Reactor, path: str, request: Request) -> Response:
    """Return when the response's head has arrived. Raises ConnectionError if it does not."""
    connection = await connect(reactor, path)
    request.scope.callback(connection.abort)
    parser = h11.Connection(h11.CLIENT)
    # In the background, because the answer may begin before the body has been sent.
    request.scope.callback(spawn(_write_request(parser, connection, request)).cancel)
    try:
        head = await next_event(parser, connection)
    except h11.RemoteProtocolError:
        head = None
    if not isinstance(head, h11.Response | h11.InformationalResponse):
        raise ConnectionError(f"{path} closed the connection without an answer")
    headers = end_to_end(header_dict(head))
    if head.status_code == 101 and request.upgraded is not None:
        request.scope.callback(spawn(_write_raw(connection, request.upgraded)).cancel)
        return Response(101, connection.rest(parser.trailing_data[0]), headers)
    return Response(head.status_code, message_body(parser, connection), headers)


async def _write_request(parser: h11.Connection, connection: Connection, request: Request) -> None:
    headers = {**request.headers, "host": "docker"}
    if isinstance(request.body, bytes):
        headers["content-length"] = str(len(request.body))
    elif "content-length" not in headers:
        headers["transfer-encoding"] = "chunked"
    if request.upgraded is not None:
        headers |= {"connection": "Upgrade", "upgrade": "tcp"}

    async def write(event: h11.Event) -> None:
        await connection.write(*parser.send_with_data_passthrough(event) or ())

    try:
        await write(
            h11.Request(method=request.method, target=request.target, headers=header_list(headers))
        )
        async for chunk in chunks(request.body):
            await write(h11.Data(chunk))
        await write(h11.EndOfMessage())
    except (ConnectionError, h11.LocalProtocolError):
        connection.abort()  # Half a body must not pass for a whole one.


async def _write_raw(connection: Connection, source: AsyncIterator[bytes]) -> None:
    with contextlib.suppress(ConnectionError):
        async for chunk in source:
            await connection.write(chunk)
    connection.end_writing()
