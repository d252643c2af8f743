"""Containers that wait, in lines of one shape, user and priority, so that a line is judged once."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from stower.framework.core.container import Container
from stower.framework.core.ledger import Account
from stower.framework.core.model.options import Gang
from stower.framework.core.placement.need import Need, names


def _turn(container: Container) -> int:
    return container.status.turn


def _brevity(container: Container) -> tuple[float, int]:
    return (container.spec.longest, container.status.turn)


class Search(NamedTuple):
    """One that went through all nodes, for those that lack nothing but room."""

    need: Need
    revision: int  # The ledger's.
    found: list[Account]


@dataclass(slots=True, eq=False)
class Line:
    """The members of a gang stand in one line, and its `need` is only that of the first to come."""

    key: Hashable
    need: Need
    user: str
    priority: int
    gang: Gang | None
    containers: "SortedKeyList[Container, int]" = field(
        default_factory=lambda: SortedKeyList(key=_turn)
    )
    # Those that have a time limit, shortest first.
    limited: "SortedKeyList[Container, tuple[float, int]] | None" = None
    blocked: bool = False  # It fitted nowhere, so only a node that opens up can help.
    rested_until: float = 0.0  # No room could be held for it, and we do not look again before then.
    search: Search | None = None

    @classmethod
    def of(cls, container: Container) -> "Line":
        need, spec = Need.of(container), container.spec
        return cls(_key(container, need), need, spec.user, spec.priority, spec.gang)

    def add(self, container: Container) -> None:
        self.containers.add(container)
        if container.spec.time_limit is not None:
            self.limited = self.limited or SortedKeyList(key=_brevity)
            self.limited.add(container)

    @property
    def turn(self) -> int:
        return self.containers[0].status.turn

    @property
    def missing(self) -> int:
        """How many members of its gang have yet to be started."""
        return max(self.gang.size - len(self.containers), 0) if self.gang else 0

    @property
    def seeks_itself(self) -> bool:
        """Whether it is a gang with a member that must be beside another.

        No room is held or made for it: where one could go depends on where the others will.
        """
        members = self.front() if self.gang else []
        rules = {r for each in members for r in each.spec.affinities if not (r.negated or r.soft)}
        return any(names(rule, each) for rule in rules for each in members)

    def front(self) -> list[Container]:
        """Those that go next: the first, or a gang's worth."""
        return self.containers[: self.gang.size] if self.gang else [self.containers[0]]


def _key(container: Container, need: Need) -> Hashable:
    spec = container.spec
    return (spec.gang or need, spec.user, spec.priority)


class Queue:
    def __init__(self) -> None:
        self._lines: dict[Hashable, Line] = {}
        self.line_of: dict[Container, Line] = {}

    def __contains__(self, container: Container) -> bool:
        return container in self.line_of

    def __iter__(self) -> Iterator[Line]:
        return iter(self._lines.values())

    def __len__(self) -> int:
        return len(self.line_of)

    def line_like(self, container: Container) -> Line | None:
        """The line that it would join."""
        return self._lines.get(_key(container, Need.of(container)))

    def add(self, container: Container) -> Line:
        if (line := self.line_like(container)) is None:
            line = Line.of(container)
            self._lines[line.key] = line
        line.add(container)
        self.line_of[container] = line
        return line

    def remove(self, container: Container) -> Line:
        line = self.line_of.pop(container)
        line.containers.remove(container)
        if line.limited and container.spec.time_limit is not None:
            line.limited.remove(container)
        if not line.containers:
            del self._lines[line.key]
        return line
