"""The gRPC client with which a framework or an executor reaches the master."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from stower.common.config.addresses import Endpoint
from stower.common.rpc import channels, wire
from stower.common.rpc.stream import Stream
from stower.common.runtime.asyncio_bridge import await_asyncio
from stower.common.runtime.waiting import first_of
from stower.common.trust.bundle import Bundle


class Uplink:
    """A connection to the leading master. Standbys do not listen, so the first to answer leads."""

    def __init__(
        self,
        masters: Sequence[str | Endpoint],
        credentials: Callable[[], Bundle] | None = None,
        silence_timeout: float = channels.PATIENCE_SECONDS,
    ) -> None:
        self.masters = list(masters)
        self.silence_timeout = silence_timeout
        self.leader = self.masters[0]
        self._credentials = credentials
        self._channels: dict[tuple[str | Endpoint, bool], tuple[object, grpc.aio.Channel]] = {}

    def __str__(self) -> str:
        return ", ".join(map(str, self.masters))

    async def find_leader(self) -> None:
        async def reach(master: str | Endpoint) -> str | Endpoint:
            await await_asyncio(self._channel(master, bulk=False).channel_ready())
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
            await await_asyncio(self._channels.pop(key)[1].close(None))

    def _channel(self, master: str | Endpoint, bulk: bool) -> grpc.aio.Channel:
        """Return a channel. A renewed certificate gets a new one, while earlier calls go on."""
        bundle = self._credentials() if self._credentials and isinstance(master, Endpoint) else None
        made_for, channel = self._channels.get((master, bulk), (None, None))
        if channel is None or made_for != (bundle, self.silence_timeout):
            target = channels.target_of(master)
            options = channels.channel_options(self.silence_timeout)
            channel = (
                grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*bundle), options)
                if bundle
                else grpc.aio.insecure_channel(target, options)
            )
            self._channels[master, bulk] = ((bundle, self.silence_timeout), channel)
        return channel
