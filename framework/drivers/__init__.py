"""How the framework reaches a cluster. Its core is the same whichever driver is used."""

from collections.abc import Callable
from typing import Protocol

from stower.common.http.exchange import Request, Response
from stower.common.protocol import FrameworkCall


class Driver(Protocol):
    """Translates between a cluster's own protocol and the messages of `stower.proto`."""

    name: str

    async def run(self, deliver: Callable[..., object]) -> None:
        """Stay connected, and call `deliver` with each batch of DriverEvents.

        Ends only by raising a StowerError, if the cluster refuses us for good.
        """

    def send(self, call: FrameworkCall) -> None:
        """May lose the call if the connection breaks: the core repeats whatever matters."""

    async def request(self, node: str, request: Request) -> Response:
        """Make an Engine API request to a node. Raises ConnectionError if it cannot be reached."""
