"""Sums over all nodes. They are taken a few at a time, and are shared for a second."""

import math
from collections import Counter
from typing import NamedTuple

from twisted.internet.defer import DeferredLock

from stower.common.model.resources import NOTHING, Resources
from stower.common.runtime.waiting import Reactor, paced
from stower.framework.core.model.answers import NodeStatus
from stower.framework.core.queries.nodes import NodeQueries

FRESH_SECONDS = 1.0


class NodeSummary(NamedTuple):
    nodes: list[NodeStatus]  # These are in the order of their names.
    states: Counter[str]
    used: Resources


class NodeSummarizer:
    def __init__(self, reactor: Reactor, nodes: NodeQueries) -> None:
        self._reactor = reactor
        self._nodes = nodes
        self._lock = DeferredLock()
        self._last = NodeSummary([], Counter(), NOTHING)
        self._taken_at = -math.inf
        self._revision = -1

    async def take(self) -> NodeSummary:
        async with self._lock:
            now, revision = self._reactor.seconds(), self._nodes.revision()
            if self._revision != revision and now > self._taken_at + FRESH_SECONDS:
                nodes, used = [], NOTHING
                names = sorted(self._nodes.names())
                async for page in paced(self._reactor, names, self._nodes.status):
                    nodes += page
                    used = sum((each.used for each in page), used)
                self._last = NodeSummary(nodes, Counter(each.state for each in nodes), used)
                self._taken_at = now
                self._revision = revision
        return self._last
