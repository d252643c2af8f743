"""Which containers share each network, volume or namespace, and on which node they are."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stower.common.model.protocol import VOLUME
from stower.framework.core.model.shared import Key
from stower.framework.core.model.spec import CONTAINER
from stower.framework.core.state.catalog import Catalog
from stower.framework.core.state.collections import add_count
from stower.framework.core.state.container import Container
from stower.framework.core.state.container_index import ContainerIndex
from stower.framework.core.state.plans import Assignment


class _Use(NamedTuple):
    """What one container adds to the index."""

    keys: tuple[Key, ...] = ()
    node: str = ""
    hidden: bool = False  # A hidden container may still have its volumes open.
    writes: tuple[str, ...] = ()  # A container writes only while it has a task or a plan.


@dataclass(slots=True)
class _Sharers:
    users: dict[Container, None] = field(default_factory=dict)
    writers: dict[Container, str] = field(default_factory=dict)  # Each has its node beside it.
    nodes: Counter[str] = field(default_factory=Counter)
    neighbours: Counter[Key] = field(default_factory=Counter)  # What the users use besides.


_UNUSED = _Sharers()


class ColocationIndex:
    def __init__(self, containers: ContainerIndex[Container], catalog: Catalog) -> None:
        self._containers = containers
        self._catalog = catalog
        self._sharers: dict[Key, _Sharers] = {}
        self._counted: dict[Container, _Use] = {}

    def users(self, key: Key) -> Collection[Container]:
        """The users of a volume include the hidden ones."""
        return self._sharers.get(key, _UNUSED).users

    def writers(self, key: Key) -> list[Container]:
        node = self.location(key)
        return [each for each, at in self._sharers.get(key, _UNUSED).writers.items() if at == node]

    def location(self, key: Key) -> str:
        """Return the node that a record names, or else where the users are or are planned to be."""
        if key[0] == CONTAINER:
            other = self._containers.by_id.get(key[1])
            return other.status.node if other else ""
        if (record := self._catalog.shared.get(key)) and record.node:
            return record.node
        return next(iter(self._sharers.get(key, _UNUSED).nodes), "")

    def connected(self, keys: Iterable[Key]) -> Iterator[Key]:
        """Yield the keys, then all that their users use besides, and so on, nearest first."""
        found = list(keys)
        seen = set(found)
        for key in found:
            yield key
            for neighbour in self._sharers.get(key, _UNUSED).neighbours:
                if neighbour not in seen:
                    seen.add(neighbour)
                    found.append(neighbour)

    def update(self, container: Container, plan: Assignment | None) -> Iterable[Key]:
        """Return the keys whose users have changed."""
        if not (container.uses or container in self._counted):
            return ()
        before = self._counted.pop(container, _Use())
        after = self._use_of(container, plan)
        if after.keys:
            self._counted[container] = after
        if after == before:
            return ()
        self._count(container, before, -1)
        self._count(container, after, 1)
        return dict.fromkeys((*before.keys, *after.keys))

    def _use_of(self, container: Container, plan: Assignment | None) -> _Use:
        status, uses = container.status, container.uses
        if status.hidden:
            uses = tuple(key for key in uses if key[0] == VOLUME)
        if not uses or container not in self._containers:
            return _Use()
        node = status.node or (plan.node.name if plan else "")
        writes = container.writes if plan or status.claim.resources else ()
        return _Use(uses, node, status.hidden, writes)

    def _count(self, container: Container, use: _Use, change: int) -> None:
        for key in dict.fromkeys(use.keys):
            if key not in self._sharers:
                self._sharers[key] = _Sharers()
            sharers = self._sharers[key]
            if not use.hidden:
                if use.node:
                    add_count(sharers.nodes, use.node, change)
                for other in use.keys:
                    if other != key:
                        add_count(sharers.neighbours, other, change)
            if change > 0:
                sharers.users[container] = None
                if key[0] == VOLUME and key[1] in use.writes:
                    sharers.writers[container] = use.node
            else:
                del sharers.users[container]
                sharers.writers.pop(container, None)
                if not sharers.users:
                    del self._sharers[key]
