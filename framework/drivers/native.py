"""The driver for Stower's own master."""

from collections.abc import Callable

from stower.common import rpc, tunnel, wire
from stower.common.http.exchange import Request, Response
from stower.common.protocol import FrameworkCall, Refused, Registered, RegisterFramework
from stower.common.step import Connected, Disconnected, LinkEvent, Received, Send
from stower.common.waiting import Reactor
from stower.framework.core.events import ClusterConnected, ClusterLost


class NativeDriver:
    name = "native"

    def __init__(self, reactor: Reactor, master: str, framework: str, epoch: int) -> None:
        self._framework = framework
        self._epoch = epoch
        self._master_epoch = 0
        self._control = rpc.Channel(master)
        self._data = rpc.Channel(master)  # Of its own, so that bulk data never delays control.
        self._links = rpc.Links(reactor, self._on_events)
        self._link: int | None = None
        self._deliver: Callable[..., object] = lambda *_: None

    async def run(self, deliver: Callable[..., object]) -> None:
        self._deliver = deliver
        await self._links.dial(self._control, wire.FRAMEWORK)

    def send(self, call: FrameworkCall) -> None:
        if self._link is not None:
            self._links.send(Send(self._link, call))

    async def request(self, node: str, request: Request) -> Response:
        return await tunnel.call(self._data, node, request)

    def _on_events(self, *events: LinkEvent) -> None:
        for event in events:
            match event:
                case Connected(link=link):
                    hello = RegisterFramework(
                        self._framework, self._epoch, self._master_epoch, True
                    )
                    self._links.send(Send(link, hello))
                case Received(link=link, message=Registered(master_epoch=epoch)):
                    self._link, self._master_epoch = link, epoch
                    self._deliver(ClusterConnected())
                case Received(message=message) if not isinstance(message, Refused):
                    self._deliver(message)
                case Disconnected() if self._link is not None:
                    self._link = None
                    self._deliver(ClusterLost())
