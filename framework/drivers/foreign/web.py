"""HTTP to a cluster, through aiohttp. Every failure of the connection is a ConnectionError."""

import os
import ssl
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack
from typing import Any, TypeVar

import aiohttp
import msgspec

from stower.common.http.exchange import Body, Response, chunks, read_all
from stower.common.runtime.asyncio_bridge import await_asyncio

T = TypeVar("T")

CONNECT_SECONDS, ANSWER_SECONDS = 10, 70  # An API server gives up on a call after 60 seconds.
LARGEST_REPLY = 512 << 20


async def guarded(work: Awaitable[T]) -> T:
    try:
        return await await_asyncio(work)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ConnectionError(_cause(error)) from None


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        plain = (cause.errno or 0) > 0 and not isinstance(cause, ssl.SSLError)
        return os.strerror(cause.errno or 0) if plain else str(cause.strerror or cause)
    if isinstance(error, aiohttp.WSServerHandshakeError):
        return f"the stream was refused with status {error.status}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not HTTP"
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    return "it does not answer" if isinstance(error, TimeoutError) else str(error)


async def open_stream(
    session: aiohttp.ClientSession,
    scope: ExitStack,
    method: str,
    url: str,
    silence: float | None,
    **options: Any,
) -> Response:
    """Stream a response until `scope` closes, or the server is silent for `silence` seconds."""
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence)

    async def begin() -> aiohttp.ClientResponse:
        return await session.request(method, url, timeout=timeout, allow_redirects=False, **options)

    reply = await guarded(begin())
    scope.callback(reply.close)

    async def body() -> AsyncIterator[bytes]:
        while data := await guarded(reply.content.readany()):
            yield data

    return Response(reply.status, body(), {k.lower(): v for k, v in reply.headers.items()})


async def call(
    session: aiohttp.ClientSession, method: str, url: str, **options: Any
) -> tuple[int, bytes]:
    """Return the response's status and its whole body."""
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=ANSWER_SECONDS)

    async def whole() -> tuple[int, bytes]:
        asking = session.request(method, url, timeout=timeout, allow_redirects=False, **options)
        async with asking as reply:
            return reply.status, await read_all(reply.content.iter_any(), LARGEST_REPLY)

    return await guarded(whole())


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise ConnectionError(f"its reply is malformed: {error}") from None


async def lines(body: Body, longest: int) -> AsyncIterator[list[bytes]]:
    """Yield a body's lines, in batches of those that arrived together."""
    rest = b""
    async for chunk in chunks(body):
        *whole, rest = (rest + chunk).split(b"\n")
        if len(rest) > longest:
            raise ConnectionError("its reply is malformed: a line does not end")
        yield whole
