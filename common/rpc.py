"""gRPC under Twisted. This is the only module that crosses between Deferreds and asyncio."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import grpc
from twisted.internet.defer import CancelledError, Deferred

from stower.common import wire
from stower.common.errors import StowerError
from stower.common.loop import Congestion
from stower.common.paths import socket_path, vacant_socket
from stower.common.protocol import Refused
from stower.common.step import Connected, Disconnected, Received, Send, back_off
from stower.common.values import Message
from stower.common.waiting import Reactor, sleep

log = logging.getLogger(__name__)

T = TypeVar("T")
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
_MOST_UNSENT = 2_000_000  # Messages. A peer this far behind is cut off, and starts afresh.


async def _cross(work: Awaitable[T]) -> T:
    """Await asyncio's work from a Twisted coroutine. Cancelling the one cancels the other."""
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


class Stream:
    """One gRPC call from either side, as bytes. Failures of any kind are ConnectionErrors."""

    def __init__(self, call: Any) -> None:
        self.call = call

    async def read(self) -> bytes | None:
        """The next message, or None when the peer has sent its last."""
        data = await self.guarded(self.call.read())
        return data if isinstance(data, bytes) else None

    async def write(self, data: bytes) -> None:
        """Returns when the peer has room for it."""
        await self.guarded(self.call.write(data))

    async def guarded(self, work: Awaitable[object]) -> object:
        try:
            return await _cross(work)
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(error.details()) from None
        except _BROKEN:
            raise ConnectionError("the stream ended") from None


class Channel:
    """A connection to the master, made when it is first needed and again after it breaks."""

    def __init__(self, address: str) -> None:
        self.address = address
        target = f"unix:{socket_path(address)}"
        self._channel = grpc.aio.insecure_channel(target, wire.channel_options())

    def call(self, method: str, scope: contextlib.ExitStack) -> Stream:
        """Start a call that lasts as long as `scope`."""
        call: Any = self._channel.stream_stream(f"/{wire.SERVICE}/{method}")()
        scope.callback(call.cancel)
        return Stream(call)

    async def ready(self) -> None:
        await _cross(self._channel.channel_ready())

    async def close(self) -> None:
        await _cross(self._channel.close(None))


Handler = Callable[[Stream], Coroutine[Any, Any, None]]


async def listen(
    address: str, handlers: Mapping[str, Handler], silence: float
) -> Callable[[], Coroutine[Any, Any, None]]:
    """Serve each method with its handler. Return a function that stops serving."""

    def adapt(handler: Handler) -> Any:
        async def serve(_requests: object, context: Any) -> None:
            work = Deferred.fromCoroutine(handler(Stream(context)))
            context.add_done_callback(lambda _: work.cancel())
            try:
                await work.asFuture(asyncio.get_running_loop())
            except (ConnectionError, CancelledError) as error:
                context.set_code(grpc.StatusCode.UNAVAILABLE)
                context.set_details(str(error))

        return grpc.stream_stream_rpc_method_handler(serve)

    server = grpc.aio.server(options=wire.channel_options(silence))
    methods = {name: adapt(handler) for name, handler in handlers.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
    try:
        server.add_insecure_port(f"unix:{vacant_socket(address)}")
    except RuntimeError:
        raise StowerError(f"cannot listen on {address}") from None
    await _cross(server.start())
    return lambda: _cross(server.stop(None))


class _Outbox:
    __slots__ = ("filled", "messages")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.filled = asyncio.Event()


class Links:
    """Control streams as a core sees them: numbered links that deliver and take messages.

    Each direction is one asyncio task, since crossing for every batch would cost more than gRPC.
    """

    def __init__(
        self, reactor: Reactor, deliver: Callable[..., object], congestion: Congestion
    ) -> None:
        """`congestion` gives what to wait for before more is delivered, if there is something."""
        self._reactor = reactor
        self._deliver = deliver
        self._congestion = congestion
        self._turnstile = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._outboxes: dict[int, _Outbox] = {}

    def send(self, send: Send) -> None:
        if (outbox := self._outboxes.get(send.link)) is not None:
            outbox.messages.append(send.message)
            if len(outbox.messages) == 1:  # The rest of this step joins the batch.
                outbox.filled.set()
            elif len(outbox.messages) > _MOST_UNSENT:
                outbox.messages[:] = [Refused("too far behind in reading", retry=True)]

    async def run(self, stream: Stream, incoming: wire.Codec, outgoing: wire.Codec) -> None:
        """Carry messages both ways until the stream breaks or either side is refused."""
        link = next(self._numbers)
        outbox = self._outboxes[link] = _Outbox()
        self._deliver(Connected(link))
        try:
            await stream.guarded(
                _first(
                    self._read(link, stream.call, incoming), _write(outbox, stream.call, outgoing)
                )
            )
        finally:
            del self._outboxes[link]
            self._deliver(Disconnected(link))

    async def _read(self, link: int, call: Any, codec: wire.Codec) -> None:
        while isinstance(data := await call.read(), bytes):
            async with self._turnstile:  # So that only one link waits, and the others keep order.
                while (wait := self._congestion()) is not None:
                    await wait.asFuture(asyncio.get_running_loop())
            try:
                messages = codec.decode(data)
            except wire.WireError as error:
                raise ConnectionError(str(error)) from None
            self._deliver(*[Received(link, message) for message in messages])
            if messages and isinstance(messages[-1], Refused):
                raise _RefusedError(messages[-1])

    async def dial(self, channel: Channel, method: wire.Method) -> None:
        """Keep a link to the master open. Ends only by raising the master's final refusal."""
        refusals = 0
        while True:
            waiting = self._reactor.callLater(
                2, log.warning, "waiting for the master at %s", channel.address
            )
            try:
                await channel.ready()
            finally:
                if waiting.active():
                    waiting.cancel()
            try:
                with contextlib.ExitStack() as scope:
                    await self.run(channel.call(method.name, scope), method.down, method.up)
            except ConnectionError as error:
                log.warning("lost the master: %s", error)
                refusals = 0
            except _RefusedError as error:
                if not error.refused.retry:
                    raise StowerError(f"the master refused: {error.refused.message}") from None
                log.warning("the master refused: %s", error.refused.message)
                refusals += 1
            await sleep(self._reactor, back_off(refusals + 1, 0.05, 5))


async def _write(outbox: _Outbox, call: Any, codec: wire.Codec) -> None:
    while await outbox.filled.wait():
        outbox.filled.clear()
        batch, outbox.messages = outbox.messages, []
        for data in codec.encode(batch):
            await call.write(data)
        if Refused in map(type, batch):
            return


async def _first(*works: Coroutine[Any, Any, None]) -> None:
    """Return or raise as the first to finish does, and cancel the others."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Or asyncio would log it.


class _RefusedError(Exception):
    def __init__(self, refused: Refused) -> None:
        self.refused = refused
