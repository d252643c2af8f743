"""One gRPC call, as a Twisted coroutine sees it."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import grpc

from stower.common.runtime.asyncio_bridge import await_asyncio

_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class DeniedError(ConnectionError):
    """The master will not take this call from this caller, now or later."""


class Stream:
    """One gRPC call from either side, as bytes. Failures of any kind are ConnectionErrors."""

    def __init__(self, call: Any, certificate: bytes | None = None) -> None:
        self.call = call
        self.certificate = certificate  # On a server, this is the certificate of a caller on TCP.

    async def read(self) -> bytes | None:
        """Return the next message, or None when the peer has sent its last."""
        data = await self.guarded(self.call.read())
        return data if isinstance(data, bytes) else None

    async def write(self, data: bytes) -> None:
        """Send a message, and return when the peer has room for it."""
        await self.guarded(self.call.write(data))

    async def guarded(self, work: Awaitable[object]) -> object:
        try:
            return await await_asyncio(work)
        except grpc.aio.AioRpcError as error:
            raise _broken(error.code(), error.details()) from None
        except _BROKEN:
            # A failed write does not give its cause, so ask the call for its status.
            if isinstance(self.call, grpc.aio.Call) and self.call.done():
                raise _broken(*await await_asyncio(_status(self.call))) from None
            raise ConnectionError("the stream ended") from None


async def _status(call: Any) -> tuple[grpc.StatusCode, str]:
    return await call.code(), await call.details()


def _broken(code: grpc.StatusCode, details: str | None) -> ConnectionError:
    kind = DeniedError if code is grpc.StatusCode.PERMISSION_DENIED else ConnectionError
    return kind(details or "the stream ended")
