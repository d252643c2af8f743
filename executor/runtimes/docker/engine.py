"""A Docker engine on a Unix socket."""

from typing import Any

from stower.common.config.paths import socket_path
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, fetch, read_version
from stower.common.runtime.waiting import Reactor
from stower.executor.runtimes.docker import http_client
from stower.executor.runtimes.docker.capabilities import Capabilities

OWN_VERSION = (1, 41)  # The executor's own calls are written against this version of the API.


class Engine:
    def __init__(self, reactor: Reactor, address: str) -> None:
        self.address = address
        self._reactor = reactor
        self._path = socket_path(address)
        self._oldest = self.newest = OWN_VERSION
        self._version_answer: dict[str, Any] = {}
        self.capabilities = Capabilities()

    async def negotiate(self) -> None:
        """Learn which API versions the engine speaks. Recent engines have dropped the old ones."""
        found = await fetch(self._send, Request.of("GET", "/version"))
        if not isinstance(found, dict) or "ApiVersion" not in found:
            raise StowerError(f"{self.address} is not a Docker engine")
        if (found.get("Platform") or {}).get("Name") == "Stower":
            raise StowerError(f"{self.address} is Stower itself, not a Docker engine")
        self._version_answer = found
        self.newest = read_version(found["ApiVersion"])
        self._oldest = read_version(found.get("MinAPIVersion") or found["ApiVersion"])

    async def learn_capabilities(self) -> None:
        """Call this after `negotiate`."""
        info = await fetch(self.request, Request("GET", "/info", version=self.newest))
        self.capabilities = Capabilities.read(self._version_answer, info)

    async def request(self, request: Request) -> Response:
        """Send a request in the version nearest to the caller's."""
        request.version = min(max(request.version or OWN_VERSION, self._oldest), self.newest)
        return await self._send(request)

    async def call(self, method: str, path: str, json: object = None, **query: object) -> Any:
        return await fetch(self.request, Request.of(method, path, json, **query))

    async def call_unless(self, status: int, method: str, path: str, **query: object) -> Any:
        """Like `call`, but return None for an error with this status."""
        try:
            return await self.call(method, path, **query)
        except HttpError as error:
            if error.status != status:
                raise
            return None

    async def _send(self, request: Request) -> Response:
        return await http_client.send(self._reactor, self._path, request)
