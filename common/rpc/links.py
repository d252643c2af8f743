"""Control streams, as batches of messages."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from stower.common.errors import StowerError
from stower.common.model.protocol import Refused
from stower.common.model.values import Message
from stower.common.rpc import wire
from stower.common.rpc.stream import DeniedError, Stream
from stower.common.rpc.uplink import Uplink
from stower.common.runtime.loop import Congestion
from stower.common.runtime.step import Connected, Disconnected, Received, Send, back_off
from stower.common.runtime.waiting import Reactor, sleep

log = logging.getLogger(__name__)

# A check raises to refuse the whole batch that holds the message.
Check = Callable[[Message], object]
# A peer that is this many messages behind is cut off, and must register again.
_MOST_UNSENT = 2_000_000


class _Outbox:
    __slots__ = ("filled", "messages")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.filled = asyncio.Event()


class Links:
    """Control streams as a core sees them: numbered links that deliver and take messages.

    Each direction is one asyncio task. Switching from Twisted to asyncio for every batch would cost
    more than gRPC does.
    """

    def __init__(
        self, reactor: Reactor, deliver: Callable[..., object], congestion: Congestion
    ) -> None:
        """`congestion` returns a Deferred to wait for before delivering more, or else None."""
        self._reactor = reactor
        self._deliver = deliver
        self._congestion = congestion
        self._read_lock = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._outboxes: dict[int, _Outbox] = {}

    def send(self, send: Send) -> None:
        if (outbox := self._outboxes.get(send.link)) is not None:
            outbox.messages.append(send.message)
            # The writer wakes in the next turn, so the rest of this step's messages join the batch.
            if len(outbox.messages) == 1:
                outbox.filled.set()
            elif len(outbox.messages) > _MOST_UNSENT:
                outbox.messages[:] = [Refused("too far behind in reading", retry=True)]
                # Messages were dropped, so no later message may be sent.
                del self._outboxes[send.link]

    def new_link(self) -> int:
        return next(self._numbers)

    async def run(
        self,
        stream: Stream,
        incoming: wire.Codec,
        outgoing: wire.Codec,
        check: Check | None = None,
        link: int | None = None,
    ) -> None:
        """Carry messages both ways until the stream breaks or either side is refused."""
        link = link or self.new_link()
        outbox = self._outboxes[link] = _Outbox()
        self._deliver(Connected(link))
        try:
            await stream.guarded(
                _first(
                    self._read(link, stream.call, incoming, check),
                    _write(outbox, stream.call, outgoing),
                )
            )
        finally:
            self._outboxes.pop(link, None)
            self._deliver(Disconnected(link))

    async def _read(self, link: int, call: Any, codec: wire.Codec, check: Check | None) -> None:
        while isinstance(data := await call.read(), bytes):
            # The lock makes one link wait for the congestion, while the others queue in order.
            async with self._read_lock:
                while (wait := self._congestion()) is not None:
                    await wait.asFuture(asyncio.get_running_loop())
            try:
                messages = codec.decode(data)
            except wire.WireError as error:
                raise ConnectionError(str(error)) from None
            if check is not None:
                for message in messages:
                    check(message)
            self._deliver(*[Received(link, message) for message in messages])
            if messages and isinstance(messages[-1], Refused):
                raise _RefusedError(messages[-1])

    async def dial(self, uplink: Uplink, method: wire.Method) -> None:
        """Keep a link to the master open. Ends only by raising the master's final refusal."""
        refusals = 0
        while True:
            waiting = self._reactor.callLater(
                2, log.warning, "waiting for the master at %s", uplink
            )
            try:
                await uplink.find_leader()
            finally:
                if waiting.active():
                    waiting.cancel()
            try:
                with contextlib.ExitStack() as scope:
                    await self.run(uplink.call(method.name, scope), method.down, method.up)
            except DeniedError as error:
                raise StowerError(f"the master refused: {error}") from None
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
    """Return or raise as the first of `works` to finish does, and cancel the others."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # asyncio would log an exception that nobody has retrieved.


class _RefusedError(Exception):
    def __init__(self, refused: Refused) -> None:
        self.refused = refused
