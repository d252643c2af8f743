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

Check = Callable[[Message], object]  # Raises if its batch is not to be taken.
_MOST_UNSENT = 2_000_000  # Messages. A peer this far behind is cut off, and starts afresh.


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
        self._read_lock = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._outboxes: dict[int, _Outbox] = {}

    def send(self, send: Send) -> None:
        if (outbox := self._outboxes.get(send.link)) is not None:
            outbox.messages.append(send.message)
            if len(outbox.messages) == 1:  # The rest of this step joins the batch.
                outbox.filled.set()
            elif len(outbox.messages) > _MOST_UNSENT:
                outbox.messages[:] = [Refused("too far behind in reading", retry=True)]
                del self._outboxes[send.link]  # Nothing may follow the gap.

    async def run(
        self, stream: Stream, incoming: wire.Codec, outgoing: wire.Codec, check: Check | None = None
    ) -> None:
        """Carry messages both ways until the stream breaks or either side is refused."""
        link = next(self._numbers)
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
            async with self._read_lock:  # So that only one link waits, and the others keep order.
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
