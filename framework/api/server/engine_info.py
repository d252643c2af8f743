"""What `docker info` takes from an engine. Clients poll that route, so the answer is kept."""

import contextlib
from typing import Any

from stower.common.http.exchange import HttpError, Request
from stower.common.runtime.waiting import Reactor, spawn
from stower.framework.api.server.nodes import INSPECT_SECONDS, NodeClient
from stower.framework.core.queries.nodes import NodeQueries

Json = dict[str, Any]

_FRESH_SECONDS = 60
# An engine's other fields are about its own machine, and a proxy's address may hold a password.
_FIELDS = "SecurityOptions DefaultRuntime CgroupDriver CgroupVersion LoggingDriver InitBinary"


class EngineInfo:
    def __init__(self, reactor: Reactor, queries: NodeQueries, nodes: NodeClient) -> None:
        self._reactor = reactor
        self._queries = queries
        self._nodes = nodes
        self._known: Json = {}
        self._asked_at: float | None = None

    async def current(self) -> Json:
        """Until an engine has been asked, a call waits for it. Later ones take what is known."""
        if not self._queries.has_engine():
            return {}
        if self._asked_at is None:
            await self._ask()
        elif (now := self._reactor.seconds()) - self._asked_at > _FRESH_SECONDS:
            self._asked_at = now
            spawn(self._ask())
        return self._known

    async def _ask(self) -> None:
        # Clients look for NVIDIA's runtime, so a node with GPUs is asked if there is one.
        if node := max(self._queries.engines(), key=self._has_gpus, default=None):
            with contextlib.suppress(HttpError, ConnectionError):
                found = await self._nodes.call(node, Request.of("GET", "/info"), INSPECT_SECONDS)
                self._known = _shown(found)
        self._asked_at = self._reactor.seconds()

    def _has_gpus(self, name: str) -> bool:
        node = self._queries.info(name)
        return bool(node and node.capacity.milli_gpus)


def _shown(found: Json) -> Json:
    plugins, runtimes = found.get("Plugins") or {}, found.get("Runtimes") or {}
    drivers = [each for each in plugins.get("Network") or () if each != "overlay"]
    return {name: found.get(name) for name in _FIELDS.split()} | {
        "Runtimes": {name: {"path": each.get("path", "")} for name, each in runtimes.items()},
        "Plugins": {"Volume": plugins.get("Volume"), "Log": plugins.get("Log"), "Network": drivers},
    }
