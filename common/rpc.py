"""gRPC under Twisted. This is the only module that crosses between Deferreds and asyncio."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import grpc
from twisted.internet.defer import CancelledError, Deferred

from stower.common import wire
from stower.common.addresses import Endpoint
from stower.common.errors import StowerError
from stower.common.loop import Congestion
from stower.common.paths import vacant_socket
from stower.common.protocol import Refused
from stower.common.step import Connected, Disconnected, Received, Send, back_off
from stower.common.trust.bundle import Bundle
from stower.common.values import Message
from stower.common.waiting import Reactor, first_of, sleep

log = logging.getLogger(__name__)

T = TypeVar("T")
Check = Callable[[Message], object]  # Raises if its batch is not to be taken.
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


class DeniedError(ConnectionError):
    """The master will not take this call from this caller, now or later."""


class Stream:
    """One gRPC call from either side, as bytes. Failures of any kind are ConnectionErrors."""

    def __init__(self, call: Any, certificate: bytes | None = None) -> None:
        self.call = call
        self.certificate = certificate  # The caller's, for a server on TCP.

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
            raise _broken(error.code(), error.details()) from None
        except _BROKEN:
            if (
                isinstance(self.call, grpc.aio.Call) and self.call.done()
            ):  # A write does not say why.
                raise _broken(*await _cross(_status(self.call))) from None
            raise ConnectionError("the stream ended") from None


async def _status(call: Any) -> tuple[grpc.StatusCode, str]:
    return await call.code(), await call.details()


def _broken(code: grpc.StatusCode, details: str | None) -> ConnectionError:
    kind = DeniedError if code is grpc.StatusCode.PERMISSION_DENIED else ConnectionError
    return kind(details or "the stream ended")


class Uplink:
    """The way to whichever master leads. Standbys do not listen, so the first to answer does."""

    def __init__(
        self,
        masters: Sequence[str | Endpoint],
        credentials: Callable[[], Bundle] | None = None,
        patience: float = wire.PATIENCE_SECONDS,
    ) -> None:
        self.masters = list(masters)
        self.patience = patience
        self.leader = self.masters[0]
        self._credentials = credentials
        self._channels: dict[tuple[str | Endpoint, bool], tuple[object, grpc.aio.Channel]] = {}

    def __str__(self) -> str:
        return ", ".join(map(str, self.masters))

    async def find_leader(self) -> None:
        async def reach(master: str | Endpoint) -> str | Endpoint:
            await _cross(self._channel(master, bulk=False).channel_ready())
            return master

        self.leader = await first_of(*map(reach, self.masters))
        await self.close(but=self.leader)

    def call(self, method: str, scope: contextlib.ExitStack, *, bulk: bool = False) -> Stream:
        """Start a call that lasts as long as `scope`.

        Bulk data has a connection of its own, so that it never delays control.
        """
        call: Any = self._channel(self.leader, bulk).stream_stream(f"/{wire.SERVICE}/{method}")()
        scope.callback(call.cancel)
        return Stream(call)

    async def close(self, but: str | Endpoint | None = None) -> None:
        for key in [key for key in self._channels if key[0] != but]:
            await _cross(self._channels.pop(key)[1].close(None))

    def _channel(self, master: str | Endpoint, bulk: bool) -> grpc.aio.Channel:
        """After a renewal it is a new one. The calls on the old one go on."""
        bundle = self._credentials() if self._credentials and isinstance(master, Endpoint) else None
        made_for, channel = self._channels.get((master, bulk), (None, None))
        if channel is None or made_for != (bundle, self.patience):
            target, options = wire.target_of(master), wire.channel_options(self.patience)
            channel = (
                grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*bundle), options)
                if bundle
                else grpc.aio.insecure_channel(target, options)
            )
            self._channels[master, bulk] = ((bundle, self.patience), channel)
        return channel


Handler = Callable[[Stream], Coroutine[Any, Any, None]]


class Listener:
    """Serves each method with its handler."""

    def __init__(self, handlers: Mapping[str, Handler], silence: float) -> None:
        self._server = grpc.aio.server(options=wire.channel_options(silence))
        methods = {name: _adapt(handler) for name, handler in handlers.items()}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)]
        )

    def add_socket(self, address: str) -> None:
        try:
            self._server.add_insecure_port(f"unix:{vacant_socket(address)}")
        except RuntimeError:
            raise StowerError(f"cannot listen on {address}") from None

    def add_port(self, endpoint: Endpoint, credentials: Callable[[], Bundle]) -> None:
        latest = credentials()

        def configuration(bundle: Bundle) -> grpc.ServerCertificateConfiguration:
            pair = (bundle.key, bundle.certificate)
            return grpc.ssl_server_certificate_configuration([pair], bundle.authority)

        def renewed() -> Any:
            nonlocal latest
            before, latest = latest, credentials()
            return None if latest is before else configuration(latest)

        secured = grpc.dynamic_ssl_server_credentials(configuration(latest), renewed, True)
        try:
            self._server.add_secure_port(str(endpoint), secured)
        except RuntimeError:
            raise StowerError(
                f"cannot listen on {endpoint}: it is in use, or is not this machine's"
            ) from None

    async def start(self) -> None:
        await _cross(self._server.start())

    async def stop(self) -> None:
        await _cross(self._server.stop(None))


def _adapt(handler: Handler) -> Any:
    async def serve(_requests: object, context: Any) -> None:
        local = context.peer().startswith("unix:")
        certificate = None if local else context.auth_context()["x509_pem_cert"][0]
        work = Deferred.fromCoroutine(handler(Stream(context, certificate)))
        context.add_done_callback(lambda _: work.cancel())
        try:
            await work.asFuture(asyncio.get_running_loop())
        except (ConnectionError, CancelledError) as error:
            codes = grpc.StatusCode
            context.set_code(
                codes.PERMISSION_DENIED if isinstance(error, DeniedError) else codes.UNAVAILABLE
            )
            context.set_details(str(error))

    return grpc.stream_stream_rpc_method_handler(serve)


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
            del self._outboxes[link]
            self._deliver(Disconnected(link))

    async def _read(self, link: int, call: Any, codec: wire.Codec, check: Check | None) -> None:
        while isinstance(data := await call.read(), bytes):
            async with self._turnstile:  # So that only one link waits, and the others keep order.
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
