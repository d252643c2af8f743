"""The only bridge from Twisted's coroutines to asyncio's, which share an event loop."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from twisted.internet.defer import Deferred

T = TypeVar("T")


async def await_asyncio(work: Awaitable[T]) -> T:
    """Await asyncio work from a Twisted coroutine. Cancelling the coroutine cancels the work."""
    future = asyncio.ensure_future(work)

    def cancel(_: object) -> None:
        future.cancel()

    result: Deferred[T] = Deferred(cancel)

    def deliver(_: object) -> None:
        error = ConnectionError("the stream ended") if future.cancelled() else future.exception()
        if result.called:
            return
        if error is None:
            result.callback(future.result())
        else:
            result.errback(error)

    future.add_done_callback(deliver)
    return await result
