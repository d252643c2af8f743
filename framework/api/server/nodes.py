"""Requests to nodes."""

import contextlib
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from stower.common.http.exchange import HttpError, Request, Response, fetch
from stower.common.model.protocol import Refresh
from stower.common.runtime.waiting import Reactor, each_of, within
from stower.framework.api.server.answers import Answers
from stower.framework.core.model.container import ContainerView
from stower.framework.core.queries.nodes import NodeQueries
from stower.framework.drivers import Driver

T = TypeVar("T")

INSPECT_SECONDS = 2  # After this, what a stuck node holds is described from our own records.
_REFRESH_SECONDS = 10
_NODES_AT_A_TIME = 8


class NodeClient:
    def __init__(
        self, reactor: Reactor, nodes: NodeQueries, driver: Driver, answers: Answers
    ) -> None:
        self._reactor = reactor
        self._nodes = nodes
        self._driver = driver
        self._answers = answers

    async def relay(self, node: str, request: Request) -> Response:
        """Pass a request to a node and its response back. Both are streamed."""
        if not self._nodes.is_ready(node):
            raise HttpError(503, f"node {node} is unreachable")
        return await self._driver.request(node, request)

    async def call(self, node: str, request: Request, seconds: float = 60) -> Any:
        """Make a request of our own to a node, and return its JSON."""
        try:
            return await within(
                self._reactor, seconds, fetch(lambda r: self.relay(node, r), request)
            )
        except TimeoutError:
            raise HttpError(503, f"node {node} did not answer in {seconds:g} s") from None

    async def call_each(
        self, nodes: Iterable[str], request: Request, seconds: float = 20, all_must: bool = False
    ) -> list[Any]:
        """Ask several nodes the same. Unless `all_must` answer, one is enough."""
        return await self.for_each(
            nodes, lambda n: self.call(n, request.again(), seconds), all_must
        )

    async def for_each(
        self,
        nodes: Iterable[str],
        work: Callable[[str], Coroutine[Any, Any, T]],
        all_must: bool = True,
    ) -> list[T]:
        results, errors = [], []

        async def attempt(node: str) -> None:
            try:
                results.append(await work(node))
            except (HttpError, ConnectionError) as error:
                errors.append(error)

        await each_of(attempt, nodes, _NODES_AT_A_TIME)
        if errors and (all_must or not results):
            raise errors[0]
        return results

    async def refresh(self, node: str, container: ContainerView | None = None) -> None:
        """Return when the core knows of a change that was just made on a node.

        That is the container's state, or else the node's holdings. If the node is slow to say,
        the change is learned later.
        """
        key = container.definition.key if container else ""
        echo = self._answers.to(lambda number: self._driver.send(Refresh(node, number, key)))
        with contextlib.suppress(TimeoutError):
            await within(self._reactor, _REFRESH_SECONDS, echo)

    async def refresh_each(self, nodes: Iterable[str]) -> None:
        await self.for_each(nodes, self.refresh)

    def engines(self) -> list[str]:
        return self._nodes.engines()

    def with_disk(self, nodes: Iterable[str]) -> list[str]:
        """Leave out the nodes that are short of disk, which refuse new images."""
        short = set(self._nodes.short_of_disk())
        return [node for node in nodes if node not in short]

    def any_engine(self) -> str:
        if (node := self._nodes.lasting_engine()) is None:
            raise HttpError(503, "no node has a Docker engine that answers")
        return node
