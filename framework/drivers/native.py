"""The driver for Stower's own master."""

from stower.common.config.addresses import Endpoint
from stower.common.config.home import Home
from stower.common.http.exchange import Request, Response
from stower.common.rpc import tunnel, wire
from stower.common.rpc.links import Links
from stower.common.rpc.uplink import Uplink
from stower.common.runtime.step import LinkEvent
from stower.framework.core.model.events import DriverCall
from stower.framework.drivers import Kind, Wiring
from stower.framework.drivers.abilities import NATIVE
from stower.framework.drivers.session import Session


def kind(home: Home, masters: list[str | Endpoint]) -> Kind:
    def start(wiring: Wiring) -> NativeDriver:
        credentials = home.framework_credentials(wiring.name)
        return NativeDriver(wiring, Uplink(masters, credentials, home.patience))

    return Kind(NATIVE, start)


class NativeDriver:
    def __init__(self, wiring: Wiring, uplink: Uplink) -> None:
        self._uplink = uplink
        self._links = Links(wiring.reactor, self._on_events, wiring.congestion)
        self._session = Session(wiring.name, wiring.epoch, self._links.send, wiring.deliver)

    async def run(self) -> None:
        await self._links.dial(self._uplink, wire.FRAMEWORK)

    def send(self, call: DriverCall) -> None:
        self._session.send(call)

    async def request(self, node: str, request: Request) -> Response:
        return await tunnel.call(self._uplink, node, request)

    def _on_events(self, *events: LinkEvent) -> None:
        self._session.on_events(*events)
