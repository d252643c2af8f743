"""Keeps containers that share a network, a volume or a namespace on one node.

A network or volume is where its record says, or else where its users are or are planned to be.
If it is nowhere yet, it goes where the things are that its users also use: two services with a
network each must not be parted if a third will join both.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from stower.common.protocol import NETWORK
from stower.framework.core.catalog import Catalog, Key
from stower.framework.core.container import CONTAINER, Container, Phase, Removal
from stower.framework.core.events import Outcome, Refusal
from stower.framework.core.placement.need import Need
from stower.framework.core.registry import Registry

_MOST_COMPANIONS = 100


@dataclass(slots=True)
class _Tie:
    users: dict[Container, None] = field(default_factory=dict)
    places: Counter[str] = field(default_factory=Counter)  # Of its users.
    neighbours: Counter[Key] = field(default_factory=Counter)  # What its users use besides.


class Ties:
    def __init__(self, registry: Registry, catalog: Catalog) -> None:
        self._registry = registry
        self._catalog = catalog
        self._ties: dict[Key, _Tie] = {}
        self._counted: dict[Container, tuple[tuple[Key, ...], str]] = {}  # Its uses and its place.
        self._planned: dict[Container, str] = {}
        self._changed = False
        registry.listeners.append(self._recount)
        for container in registry:
            self._recount(container)

    def take_change(self) -> bool:
        """Whether any need may resolve differently since the last call."""
        changed = self._changed or self._catalog.changed
        self._changed = self._catalog.changed = False
        return changed

    def users(self, kind: str, name: str) -> list[Container]:
        return list(self._ties.get((kind, name), _Tie()).users)

    def check_unused(self, kind: str, name: str) -> None:
        """As in Docker, a stopped container holds on to its volumes and not to its networks."""
        users = self.users(kind, name)
        if kind == NETWORK and any(each.active for each in users):
            message = f"error while removing network: network {name} has active endpoints"
            raise Refusal(Outcome.CONFLICT, message)
        if kind != NETWORK and users:
            ids = ", ".join(each.id for each in users[:10])
            raise Refusal(Outcome.CONFLICT, f"remove {name}: volume is in use - [{ids}]")

    def plan(self, container: Container, node: str | None) -> None:
        if container.spec.uses:
            self._planned[container] = node or ""
            if node is None:
                del self._planned[container]
            self._recount(container)

    def resolve(self, need: Need) -> Need:
        if not need.uses:
            return need
        if waits := self.conflict(need) or self._awaited(need):
            return replace(need, waits=waits)
        unrecorded = (key for key in need.uses if not self._place(key))
        need = replace(need, must_hold=tuple(k for k in unrecorded if k in self._catalog.holders))
        for key in () if need.node else self._group(need):
            if place := self._place(key):
                owner = "its" if key in need.uses else "its companions'"
                if key in need.uses or not need.must_hold:
                    return replace(need, node=place, tied_by=f"{owner} {self._name(key)} is")
        return need

    def conflict(self, need: Need) -> str:
        places = {need.node: "its files are"} if need.node else {}
        for key in need.uses:
            if place := self._place(key):
                places.setdefault(place, f"its {self._name(key)} is")
        if len(places) < 2:
            return ""
        return (
            " and ".join(f"{what} on {node}" for node, what in places.items()) + ": no node has all"
        )

    def companions(self, need: Need) -> list[Container]:
        users = (each for key in self._group(need) for each in self._ties.get(key, _Tie()).users)
        return list(itertools.islice(users, _MOST_COMPANIONS))

    def _awaited(self, need: Need) -> str:
        for kind, name in need.uses:
            other = self._registry.by_id.get(name) if kind == CONTAINER else None
            if other and other.status.phase in (Phase.QUEUED, Phase.LAUNCHING):
                return f"it waits for {other.name} to start"
        return ""

    def _group(self, need: Need) -> Iterator[Key]:
        """What it uses, and then what is connected to that, nearest first."""
        found, seen = list(need.uses), set(need.uses)
        for key in found:
            yield key
            for neighbour in self._ties.get(key, _Tie()).neighbours:
                if neighbour not in seen:
                    seen.add(neighbour)
                    found.append(neighbour)

    def _place(self, key: Key) -> str:
        if key[0] == CONTAINER:
            other = self._registry.by_id.get(key[1])
            return other.status.node if other else ""
        if (record := self._catalog.shared.get(key)) and record.node:
            return record.node
        return next(iter(self._ties[key].places), "") if key in self._ties else ""

    def _name(self, key: Key) -> str:
        kind, name = key
        return f"{kind} {self._registry.by_id[name].name if kind == CONTAINER else name}"

    def _recount(self, container: Container) -> None:
        if not (self._ties or container.spec.uses):
            return
        status = container.status
        self._changed |= (CONTAINER, container.id) in self._ties
        if status.node:
            self._planned.pop(container, None)
        uses = () if status.removal is Removal.UNCONFIRMED else container.spec.uses
        now = (uses, status.node or self._planned.get(container, ""))
        before = self._counted.get(container)
        if now == before or not (uses or before):
            return
        self._changed = True
        if before is not None:
            self._count(container, *self._counted.pop(container), -1)
        if uses:
            self._counted[container] = now
            self._count(container, *now, 1)

    def _count(self, container: Container, uses: tuple[Key, ...], place: str, sign: int) -> None:
        for key in uses:
            tie = self._ties.setdefault(key, _Tie())
            tie.places += Counter({place: sign} if place else {})
            tie.neighbours += Counter({other: sign for other in uses if other != key})
            tie.users[container] = None
            if sign < 0:
                del tie.users[container]
            if not tie.users:
                del self._ties[key]
