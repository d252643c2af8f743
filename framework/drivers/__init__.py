"""How the framework reaches a cluster. Its core is the same whichever driver is used."""

from typing import Protocol

from stower.common.http.exchange import Request, Response
from stower.common.protocol import FrameworkCall


class Driver(Protocol):
    """Translates between a cluster's own protocol and the messages of `stower.proto`."""

    name: str

    async def run(self) -> None:
        """Stay connected, and deliver DriverEvents to the function that the driver was given.

        Ends only by raising a StowerError, if the cluster refuses us for good.
        """

    def send(self, call: FrameworkCall) -> None:
        """May lose the call if the connection breaks: the core repeats whatever matters."""

    async def request(self, node: str, request: Request) -> Response:
        """Make an Engine API request to a node. Raises ConnectionError if it cannot be reached."""
