"""How the framework reaches a cluster. Its core is the same whichever driver is used."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from stower.common.http.exchange import Request, Response
from stower.common.runtime.loop import Congestion
from stower.common.runtime.waiting import Reactor
from stower.framework.core.container import Container
from stower.framework.core.model.events import DriverCall
from stower.framework.drivers.abilities import Abilities


class Driver(Protocol):
    """Translates between a cluster's own protocol and the messages of `stower.proto`."""

    async def run(self) -> None:
        """Stay connected, and deliver DriverEvents.

        Ends only by raising: a StowerError if the cluster refuses us for good.
        """

    def send(self, call: DriverCall) -> None:
        """May lose the call if the connection breaks: the core repeats whatever matters."""

    async def request(self, node: str, request: Request) -> Response:
        """Make an Engine API request to a node. Raises ConnectionError if it cannot be reached."""


class DriverContext(NamedTuple):
    """What a driver is given by the framework that it serves."""

    reactor: Reactor
    name: str
    epoch: int
    deliver: Callable[..., object]
    congestion: Congestion
    notes: Mapping[str, str]  # What it has asked to have remembered.
    containers: Iterable[Container]  # To be read at once.


class DriverFactory(NamedTuple):
    """A driver whose settings have been checked."""

    abilities: Abilities
    start: Callable[[DriverContext], Driver]
    offer_seconds: float = 1.0
