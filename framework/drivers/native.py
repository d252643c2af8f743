"""The driver for Stower's own master."""

from collections.abc import Callable

from stower.common import rpc, tunnel, wire
from stower.common.http.exchange import Request, Response
from stower.common.loop import Congestion
from stower.common.protocol import FrameworkCall
from stower.common.step import LinkEvent
from stower.common.waiting import Reactor
from stower.framework.drivers.session import Session


class NativeDriver:
    name = "native"

    def __init__(
        self,
        reactor: Reactor,
        uplink: rpc.Uplink,
        name: str,
        epoch: int,
        deliver: Callable[..., object],
        congestion: Congestion,
    ) -> None:
        self._uplink = uplink
        self._links = rpc.Links(reactor, self._on_events, congestion)
        self._session = Session(name, epoch, self._links.send, deliver)

    async def run(self) -> None:
        await self._links.dial(self._uplink, wire.FRAMEWORK)

    def send(self, call: FrameworkCall) -> None:
        self._session.send(call)

    async def request(self, node: str, request: Request) -> Response:
        return await tunnel.call(self._uplink, node, request)

    def _on_events(self, *events: LinkEvent) -> None:
        self._session.on_events(*events)
