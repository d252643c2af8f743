"""The driver for Stower's own master."""

from stower.common.config.addresses import Endpoint
from stower.common.http.exchange import Request, Response
from stower.common.rpc import tunnel, wire
from stower.common.rpc.links import Links
from stower.common.rpc.uplink import Uplink
from stower.common.runtime.step import LinkEvent
from stower.common.service.home import Home
from stower.framework.core.model.events import DriverCall
from stower.framework.drivers import DriverContext, DriverFactory
from stower.framework.drivers.abilities import NATIVE
from stower.framework.drivers.session import Session


def factory(home: Home, masters: list[str | Endpoint]) -> DriverFactory:
    def start(context: DriverContext) -> NativeDriver:
        credentials = home.framework_credentials(context.name)
        return NativeDriver(context, Uplink(masters, credentials, home.silence_timeout))

    return DriverFactory(NATIVE, start)


class NativeDriver:
    def __init__(self, context: DriverContext, uplink: Uplink) -> None:
        self._uplink = uplink
        self._links = Links(context.reactor, self._on_events, context.congestion)
        self._session = Session(context.name, context.epoch, self._links.send, context.deliver)

    async def run(self) -> None:
        await self._links.dial(self._uplink, wire.FRAMEWORK)

    def send(self, call: DriverCall) -> None:
        self._session.send(call)

    async def request(self, node: str, request: Request) -> Response:
        return await tunnel.call(self._uplink, node, request)

    def _on_events(self, *events: LinkEvent) -> None:
        self._session.on_events(*events)
