"""Divides a group among sites, one member at a time, by how many more each site could take.

That number is summed node by node: two nodes with one CPU free hold no container of two.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from stower.common.model.protocol import Node
from stower.common.model.values import replace
from stower.framework.core.container import Container, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.options import Split
from stower.framework.core.model.policy import Policy
from stower.framework.core.placement.filters import places
from stower.framework.core.placement.need import Need
from stower.framework.core.registry import Registry

MOST_TALLIES = 64


@dataclass(slots=True)
class _Tally:
    """For one need. It is brought up to date from the nodes that have changed."""

    revision: int = -1
    nodes: dict[Account, tuple[Node, int, int]] = field(default_factory=dict)
    room: Counter[str] = field(default_factory=Counter)  # By site.
    whole: Counter[str] = field(default_factory=Counter)  # The same, if they were empty.
    open: dict[str, dict[Account, None]] = field(default_factory=dict)  # Its nodes with room.


@dataclass(slots=True)
class _Group:
    members: dict[Container, str | None] = field(default_factory=dict)  # With their sites.
    placed: Counter[str] = field(default_factory=Counter)
    ran_in: str | None = None  # It stays in that site's region, even between two waves.


class Sites:
    def __init__(self, registry: Registry, ledger: Ledger, policy: Policy) -> None:
        self._registry = registry
        self._ledger = ledger
        self._policy = policy
        self._tallies: dict[Need, _Tally] = {}
        self._groups: dict[tuple[str, str], _Group] = {}
        self._group_of: dict[Container, tuple[str, str]] = {}
        self._planned: dict[Container, str] = {}
        registry.listeners.append(self._recount)
        ledger.plan_listeners.append(self._plan)
        for container in registry:
            self._recount(container)

    def resolve(self, need: Need, container: Container) -> Need:
        """Name its region: that of its group, or else the roomiest of those that could hold all."""
        if need.split is not Split.ONE_REGION or need.node:
            return need
        group = self._groups.get(need.group) or _Group()
        if (site := next(iter(group.placed), group.ran_in)) is not None:
            return replace(need, region=self._policy.region(site))
        tally, room, whole = self._tally(need), Counter[str](), Counter[str]()
        for site, count in tally.whole.items():
            room[self._policy.region(site)] += tally.room[site]
            whole[self._policy.region(site)] += count
        size = container.spec.gang.size if container.spec.gang else max(len(group.members), 1)
        best = max(sorted(whole), key=lambda r: (min(whole[r], size), room[r]), default=None)
        return replace(need, region=best)

    def best_first(self, need: Need) -> Iterator[dict[Account, None]]:
        """For each site that has room for it, the nodes that do, in the order of their changes."""
        tally = self._tally(need)
        room = tally.room
        if need.region is not None:
            room = Counter({s: n for s, n in room.items() if self._policy.region(s) == need.region})
        placed = (self._groups.get(need.group) or _Group()).placed
        if need.split is Split.SPREAD:  # Sainte-Laguë's method: shares in proportion to room.
            had = ((site, left + (n := placed.get(site, 0)), n) for site, left in room.items())
            ranks = [(-whole / (2 * n + 1), -whole, site) for site, whole, n in had]
        else:
            ranks = [(-placed.get(site, 0), -left, site) for site, left in room.items()]
        return (tally.open[site] for _, _, site in sorted(ranks))

    def _tally(self, need: Need) -> _Tally:
        need = replace(need, group=("", ""), region=None)
        tally = self._tallies[need] = self._tallies.pop(need) if need in self._tallies else _Tally()
        if len(self._tallies) > MOST_TALLIES:
            del self._tallies[next(iter(self._tallies))]
        for account in reversed(list(self._ledger.changed_since(tally.revision))):
            if old := tally.nodes.pop(account, None):
                _count(tally, account, *old, sign=-1)
            if account.node and (whole := places(need, account, empty=True)):
                tally.nodes[account] = (account.node, places(need, account), whole)
                _count(tally, account, *tally.nodes[account], sign=1)
        tally.revision = self._ledger.revision
        return tally

    def _plan(self, container: Container, account: Account | None) -> None:
        self._planned.pop(container, None)
        if account and account.node:
            self._planned[container] = account.node.site
        self._recount(container)

    def _recount(self, container: Container) -> None:
        spec, status = container.spec, container.status
        if spec.split is None:
            return
        key = self._group_of.setdefault(container, (spec.user, container.group))
        group = self._groups.get(key) or self._groups.setdefault(key, _Group())
        if (old := group.members.pop(container, None)) is not None:
            _add(group.placed, old, -1)
        is_real = self._registry.has(container) or container in self._planned  # Not a dry run's.
        if status.removal is Removal.UNCONFIRMED or not is_real:
            del self._group_of[container]
            if not group.members:
                del self._groups[key]
            return
        site = status.choice.site if status.claim.resources else self._planned.get(container)
        group.members[container] = site
        if site is not None:
            _add(group.placed, site, 1)
        if status.started_at and status.node and not spec.gang:
            group.ran_in = status.choice.site


def _count(tally: _Tally, account: Account, node: Node, room: int, whole: int, sign: int) -> None:
    if room and sign > 0:
        tally.open.setdefault(node.site, {})[account] = None
    elif room:
        del tally.open[node.site][account]
    _add(tally.room, node.site, sign * room)
    _add(tally.whole, node.site, sign * whole)


def _add(counts: Counter[str], site: str, change: int) -> None:
    counts[site] += change
    if not counts[site]:
        del counts[site]
