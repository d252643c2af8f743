"""How the framework reaches a cluster. Its core is the same whichever driver is used."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from stower.common.http.exchange import Request, Response
from stower.common.runtime.loop import Congestion
from stower.common.runtime.waiting import Reactor
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import DriverCall
from stower.framework.drivers.abilities import Abilities


class Driver(Protocol):
    """Translates between a cluster's own protocol and the messages of `stower.proto`."""

    async def run(self) -> None:
        """Stay connected, and deliver DriverEvents.

        This ends only by raising. A StowerError means that the cluster has refused us for good.
        """

    def send(self, call: DriverCall) -> None:
        """Send a call. It may be lost if the connection breaks: the core repeats what matters."""

    async def request(self, node: str, request: Request) -> Response:
        """Make an Engine API request to a node. Raises ConnectionError if it cannot be reached."""


class DriverContext(NamedTuple):
    """What a driver is given by the framework that it serves."""

    reactor: Reactor
    name: str
    epoch: int
    deliver: Callable[..., object]
    congestion: Congestion
    notes: Mapping[str, str]  # The values that the driver has stored with `Remember`.
    # The framework's containers. The driver must read them before it returns.
    containers: Iterable[ContainerView]


class DriverFactory(NamedTuple):
    """A driver whose settings have been checked, and which is ready to be started."""

    abilities: Abilities
    start: Callable[[DriverContext], Driver]
    offer_seconds: float = 1.0
