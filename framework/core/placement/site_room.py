"""How many more containers of one kind each site could take.

That number is summed node by node: two nodes with one CPU free hold no container of two CPUs.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from stower.common.model.values import replace
from stower.framework.core.placement.filters import places
from stower.framework.core.state.collections import add_count, add_member, remove_member
from stower.framework.core.state.ledger import Ledger
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import Requirements

MOST_CACHED = 64


class _Share(NamedTuple):
    """What one node adds to its site."""

    site: str
    now: int
    if_empty: int


@dataclass(slots=True)
class SiteRoom:
    need: Requirements
    revision: int = -1
    now: Counter[str] = field(default_factory=Counter)
    if_empty: Counter[str] = field(default_factory=Counter)
    # The names of each site's nodes that have room, in the order in which they last changed.
    open: dict[str, dict[str, None]] = field(default_factory=dict)
    _shares: dict[str, _Share] = field(default_factory=dict)

    def copy(self) -> "SiteRoom":
        nodes = {site: names.copy() for site, names in self.open.items()}
        return SiteRoom(
            self.need,
            self.revision,
            self.now.copy(),
            self.if_empty.copy(),
            nodes,
            self._shares.copy(),
        )

    def update(self, node: NodeState) -> None:
        if old := self._shares.pop(node.name, None):
            remove_member(self.open, old.site, node.name)
            add_count(self.now, old.site, -old.now)
            add_count(self.if_empty, old.site, -old.if_empty)
        if node.info and (if_empty := places(self.need, node, empty=True)):
            new = self._shares[node.name] = _Share(
                node.info.site, places(self.need, node), if_empty
            )
            if new.now:
                add_member(self.open, new.site, node.name)
            add_count(self.now, new.site, new.now)
            add_count(self.if_empty, new.site, new.if_empty)


class SiteRoomCache:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cached: dict[Requirements, SiteRoom] = {}  # The least recently used comes first.

    def of(self, need: Requirements) -> SiteRoom:
        need = replace(need, group=("", ""), region=None)
        room = self._cached[need] = (
            self._cached.pop(need) if need in self._cached else SiteRoom(need)
        )
        if len(self._cached) > MOST_CACHED:
            del self._cached[next(iter(self._cached))]
        for node in reversed(list(self._ledger.changed_since(room.revision))):
            room.update(node)
        room.revision = self._ledger.revision
        return room

    def forget(self, node: NodeState) -> None:
        for room in self._cached.values():
            room.update(node)
