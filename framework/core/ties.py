"""Keeps containers that share a network, a volume or a namespace on one node.

A network or volume is where its record says, or else where its users are or are planned to be.
If it is nowhere yet, it goes where the things are that its users also use: two services with a
network each must not be parted if a third will join both.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stower.common.model.protocol import NETWORK, VOLUME
from stower.common.model.values import replace
from stower.common.text.units import some
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Phase, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Outcome, Refusal
from stower.framework.core.model.shared import Key
from stower.framework.core.model.spec import CONTAINER
from stower.framework.core.placement.need import Need
from stower.framework.core.registry import Registry

_MOST_COMPANIONS = 100


class _Use(NamedTuple):
    """What one container adds to the ties."""

    keys: tuple[Key, ...] = ()
    place: str = ""
    seen: bool = True  # By users. One that is not may still have its volumes open.
    writes: tuple[str, ...] = ()  # Only while it has a task or a plan.


@dataclass(slots=True)
class _Tie:
    users: dict[Container, None] = field(default_factory=dict)
    writers: dict[Container, str] = field(default_factory=dict)  # With their nodes.
    places: Counter[str] = field(default_factory=Counter)  # Of its users.
    neighbours: Counter[Key] = field(default_factory=Counter)  # What its users use besides.


_UNUSED = _Tie()


class Ties:
    def __init__(self, registry: Registry, ledger: Ledger, catalog: Catalog) -> None:
        self._registry = registry
        self._catalog = catalog
        self._ties: dict[Key, _Tie] = {}
        self._counted: dict[Container, _Use] = {}
        self._planned: dict[Container, str] = {}
        self._changed: set[Key] = set()
        self.listeners: list[Callable[[Key], object]] = []  # Told of each change to one.
        registry.listeners.append(self._recount)
        ledger.plan_listeners.append(self._plan)
        catalog.listeners.append(self._tell)
        for container in registry.by_key.values():
            self._recount(container)

    def _tell(self, key: Key) -> None:
        self._changed.add(key)
        for listener in self.listeners:
            listener(key)

    def take_changes(self) -> set[Key]:
        changed, self._changed = self._changed, set()
        return changed

    def is_affected(self, need: Need, changed: set[Key]) -> bool:
        """Whether it may now resolve differently."""
        return any(key in changed or not self.place(key) for key in need.uses)

    def users(self, key: Key) -> Collection[Container]:
        """Of a volume, with those whose removal their node has yet to confirm."""
        return self._ties.get(key, _UNUSED).users

    def writers(self, key: Key) -> list[Container]:
        place = self.place(key)
        return [each for each, at in self._ties.get(key, _UNUSED).writers.items() if at == place]

    def check_unused(self, kind: str, name: str, abandon: bool = False) -> None:
        """As in Docker, a stopped container holds on to its volumes and not to its networks."""
        users = [
            each for each in self.users((kind, name)) if self._counted[each].seen or not abandon
        ]
        if kind == NETWORK and any(each.active for each in users):
            message = f"error while removing network: network {name} has active endpoints"
            raise Refusal(Outcome.CONFLICT, message)
        if kind != NETWORK and users:
            ids = ", ".join(each.id[:64] for each in users[:10])
            names = some([each.name for each in users], 10)
            raise Refusal(Outcome.CONFLICT, f"remove {name}: volume is in use - [{ids}] ({names})")

    def _plan(self, container: Container, account: Account | None) -> None:
        if account is None:
            self._planned.pop(container, None)
        else:
            self._planned[container] = account.name
        self._recount(container)

    def resolve(self, need: Need) -> Need:
        if not need.uses:
            return need
        if waits := self.conflict(need) or self._awaited(need):
            return replace(need, waits=waits)
        unrecorded = (key for key in need.uses if not self.place(key))
        need = replace(need, must_hold=tuple(k for k in unrecorded if self._catalog.copies(k)))
        for key in () if need.node else self._group(need):
            if place := self.place(key):
                owner = "its" if key in need.uses else "its companions'"
                if key in need.uses or not need.must_hold:
                    return replace(need, node=place, tied_by=f"{owner} {self._name(key)} is")
        return need

    def conflict(self, need: Need) -> str:
        places = {need.node: "its files are"} if need.node else {}
        for key in need.uses:
            if place := self.place(key):
                places.setdefault(place, f"its {self._name(key)} is")
        if len(places) < 2:
            return ""
        return (
            " and ".join(f"{what} on {node}" for node, what in places.items()) + ": no node has all"
        )

    def companions(self, need: Need) -> list[Container]:
        users = (each for key in self._group(need) for each in self._ties.get(key, _UNUSED).users)
        seen = (each for each in users if self._counted[each].seen)
        return list(itertools.islice(seen, _MOST_COMPANIONS))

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
            for neighbour in self._ties.get(key, _UNUSED).neighbours:
                if neighbour not in seen:
                    seen.add(neighbour)
                    found.append(neighbour)

    def place(self, key: Key) -> str:
        if key[0] == CONTAINER:
            other = self._registry.by_id.get(key[1])
            return other.status.node if other else ""
        if (record := self._catalog.shared.get(key)) and record.node:
            return record.node
        return next(iter(self._ties[key].places), "") if key in self._ties else ""

    def _name(self, key: Key) -> str:
        kind, name = key
        return f"{kind} {self._registry.by_id[name].name if kind == CONTAINER else name}"

    def _use_of(self, container: Container) -> _Use:
        status, uses = container.status, container.uses
        seen = status.removal is not Removal.UNCONFIRMED
        if not seen:
            uses = tuple(key for key in uses if key[0] == VOLUME)
        if not (uses and (self._registry.has(container) or container in self._planned)):
            return _Use()
        live = status.claim.resources or container in self._planned
        place = status.node or self._planned.get(container, "")
        return _Use(uses, place, seen, container.writes if live else ())

    def _recount(self, container: Container) -> None:
        if (CONTAINER, container.id) in self._ties:
            self._changed.add((CONTAINER, container.id))
        if not (container.uses or container in self._counted):
            return
        before, now = self._counted.pop(container, _Use()), self._use_of(container)
        if now.keys:
            self._counted[container] = now
        if now != before:
            self._count(container, before, -1)
            self._count(container, now, 1)
            for key in dict.fromkeys((*before.keys, *now.keys)):
                self._tell(key)

    def _count(self, container: Container, use: _Use, sign: int) -> None:
        for key in dict.fromkeys(use.keys):
            tie = self._ties.get(key) or self._ties.setdefault(key, _Tie())
            if use.seen:
                _add(tie.places, [use.place] if use.place else [], sign)
                _add(tie.neighbours, [other for other in use.keys if other != key], sign)
            if sign > 0:
                tie.users[container] = None
                if key[0] == VOLUME and key[1] in use.writes:
                    tie.writers[container] = use.place
            else:
                del tie.users[container]
                tie.writers.pop(container, None)
                if not tie.users:
                    del self._ties[key]


def _add(counts: Counter[Any], items: list[Any], sign: int) -> None:
    for item in items:
        counts[item] += sign
        if not counts[item]:
            del counts[item]
