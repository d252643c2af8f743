"""Nodes in the order in which a strategy prefers them, at a cost that does not grow with them.

Nodes with the same free room share a bucket and are scored as one. Each shape keeps its own ranking
of the buckets, and when it is next asked scores only those that have come since.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from stower.common.model.resources import WHOLE, Claim, Resources, split_gpus, tightest_devices
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.filters import broken_constraint
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.worth import Appraiser, Room, Shape, Worth

MOST_RANKINGS = 512
# After so many containers, or four for each node, those before count half.
MEMORY = 4096

# Lower is better: what is lost, of GPUs and of the rest; what is free, so that the fullest wins a
# tie; and the gap to use.
Score = tuple[float, float, int, int, int, int]


@dataclass(slots=True, eq=False)
class _Bucket:
    room: Room
    serial: int
    nodes: list[str] = field(default_factory=list)  # In order. Once empty, it stays so.
    worth: Worth | None = None
    scores: dict[tuple[Resources, str], Score | None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class _Ranked:
    entries: list[tuple[Score, Room, int, _Bucket]] = field(default_factory=list)
    latest: int = 0  # The serial of the last bucket that was looked at.


class _Order:
    """The ready nodes by a key that ends in their name. It catches up only when it is asked."""

    def __init__(self, ledger: Ledger, key: Callable[[Account], tuple[float, int, str]]) -> None:
        self._ledger = ledger
        self._key = key
        self._revision = -1
        self._order: SortedList[tuple[float, int, str]] = SortedList()
        self._keys: dict[Account, tuple[float, int, str]] = {}

    def accounts(self) -> Iterator[Account]:
        for account in self._ledger.changed_since(self._revision):
            if account in self._keys:
                self._order.remove(self._keys.pop(account))
            if account.ready:
                self._order.add(self._keys.setdefault(account, self._key(account)))
        self._revision = self._ledger.revision
        return (self._ledger.accounts[name] for *_, name in self._order)


class Ranking:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._mix: dict[Shape, float] = {}
        self._seen = self._seen_when_learned = self._nodes_when_learned = 0
        self._free_gpus = self._gpus_when_learned = 0
        self._appraiser = Appraiser({})
        self._serials = itertools.count(1)
        self._buckets: dict[Room, _Bucket] = {}  # Oldest first.
        self._bucket_of: dict[Account, _Bucket] = {}
        self._ranked: dict[tuple[Resources, int, str], _Ranked] = {}
        self._emptiest = _Order(ledger, _load)
        self._roomiest = _Order(ledger, lambda each: (-each.book.free.milli_cpus, 0, each.name))
        self._largest = Resources(1, 1, 1)

    def note(self, spec: Spec) -> None:
        """A container has been submitted."""
        shape = (spec.resources, tuple(rule for rule in spec.constraints if not rule.soft))
        self._mix[shape] = self._mix.get(shape, 0) + 1
        self._seen += 1

    def learn(self) -> None:
        """Take up the mix as it now is, if that is due. Every score is then void."""
        if not self._is_outdated():
            return
        nodes, before = len(self._ledger.accounts), self._seen_when_learned
        self._seen_when_learned, self._nodes_when_learned = self._seen, nodes
        self._appraiser = Appraiser(self._mix)
        if self._seen // self._memory() > max(before // self._memory(), 1):
            self._mix = {shape: count / 2 for shape, count in self._mix.items() if count > 0.25}
        self._buckets, self._bucket_of, self._ranked = {}, {}, {}
        self._free_gpus = 0
        self._ledger.unindexed = dict.fromkeys(self._ledger.accounts.values())
        self._catch_up()
        for node, _ in self._ledger.nodes():
            self._largest = self._largest.at_least(node.capacity)
        self._appraiser.weigh({room: len(each.nodes) for room, each in self._buckets.items()})
        self._gpus_when_learned = self._free_gpus

    def _memory(self) -> int:
        return max(MEMORY, 4 * len(self._ledger.accounts))

    def _is_outdated(self) -> bool:
        """The containers seen, the nodes or the free GPUs have doubled, or the last have halved."""
        self._catch_up()  # Or it would matter whether somebody had asked why.
        nodes, new = len(self._ledger.accounts), self._seen - self._seen_when_learned
        less, more = sorted((self._free_gpus, self._gpus_when_learned))
        return (
            new >= min(max(self._seen_when_learned, 1), self._memory())
            or nodes > 2 * self._nodes_when_learned
            or (more > 2 * less and new > nodes // 4)  # Or the cost would grow with the cluster.
        )

    def best_first(self, need: Need, strategy: str) -> Iterator[Account]:
        """At least the ready nodes that have room for it. Change no claim meanwhile."""
        if strategy == "spread":
            yield from self.emptiest_first()
            return
        accounts, entries, at = self._ledger.accounts, self._entries(need, strategy), 0
        while at < len(entries):
            if nodes := entries[at][-1].nodes:
                yield from map(accounts.__getitem__, nodes)
                at += 1
            else:
                del entries[at]

    def sort(self, need: Need, strategy: str, accounts: Iterable[Account]) -> list[Account]:
        """The same order, among a few."""
        self._catch_up()
        ready = [each for each in accounts if each in self._bucket_of]
        if strategy == "spread":
            return sorted(ready, key=_load)
        scored = ((self._score_of(each, need.resources, strategy), each) for each in ready)
        fitting = [(score, each.name, each) for score, each in scored if score is not None]
        return [each for *_, each in sorted(fitting)]

    def emptiest_first(self) -> Iterator[Account]:
        return self._emptiest.accounts()

    def roomiest_first(self) -> Iterator[Account]:
        """By free CPUs."""
        return self._roomiest.accounts()

    def claim(self, need: Need, strategy: str, account: Account) -> Claim:
        """The claim that `need` would make on a node that has no obstacle to it."""
        asked, gaps, devices = need.resources, account.book.gaps, need.devices
        if asked.milli_gpus and not devices:
            self._catch_up()
            if asked.milli_gpus >= WHOLE:
                devices = tightest_devices(asked.milli_gpus, gaps)
            elif strategy != "spread" and (score := self._score_of(account, asked, strategy)):
                devices = (gaps.index(score[-1]),)
            else:
                devices = (gaps.index(max(gaps)),)
        return Claim(asked, need.ports, devices)

    def _catch_up(self) -> None:
        changed, self._ledger.unindexed = self._ledger.unindexed, {}
        for account in changed:
            room = self._room(account) if account.ready else None
            if (old := self._bucket_of.get(account)) is not None:
                if old.room == room:
                    continue
                self._free_gpus -= sum(old.room.gaps)
                del self._bucket_of[account], old.nodes[bisect_left(old.nodes, account.name)]
                if not old.nodes:
                    del self._buckets[old.room]
                    old.scores.clear()
            if room is not None:
                if room not in self._buckets:
                    self._buckets[room] = _Bucket(room, next(self._serials))
                self._free_gpus += sum(room.gaps)
                self._bucket_of[account] = self._buckets[room]
                insort(self._buckets[room].nodes, account.name)

    def _room(self, account: Account) -> Room:
        book, admits = account.book, 0
        for number, rules in enumerate(self._appraiser.rule_sets):
            admits |= (not rules or not broken_constraint(rules, account)) << number
        gaps = tuple(sorted(gap for gap in book.gaps if gap > 0))
        return Room(book.free.milli_cpus, book.free.memory, gaps, admits)

    def _entries(self, need: Need, strategy: str) -> list[tuple[Score, Room, int, _Bucket]]:
        self._catch_up()
        rules, known = tuple(r for r in need.constraints if not r.soft), self._appraiser.rule_sets
        bit = 1 << known.index(rules) if rules in known else 0
        key = (need.resources, bit, strategy)
        ranked = self._ranked[key] = self._ranked.pop(key) if key in self._ranked else _Ranked()
        if len(self._ranked) > MOST_RANKINGS:
            del self._ranked[next(iter(self._ranked))]
        if len(ranked.entries) > 2 * len(self._buckets):
            ranked.entries = [entry for entry in ranked.entries if entry[-1].nodes]
        since = ranked.latest
        for bucket in reversed(self._buckets.values()):
            if bucket.serial <= since:
                break
            ranked.latest = max(ranked.latest, bucket.serial)
            if bucket.room.admits & bit == bit and (
                score := self._score(bucket, need.resources, strategy)
            ):
                insort(ranked.entries, (score, bucket.room, bucket.serial, bucket))
        return ranked.entries

    def _score_of(self, account: Account, asked: Resources, strategy: str) -> Score | None:
        return self._score(self._bucket_of[account], asked, strategy)

    def _score(self, bucket: _Bucket, asked: Resources, strategy: str) -> Score | None:
        """None if it does not fit."""
        cpus, memory, gaps, _ = bucket.room
        if cpus < asked.milli_cpus or memory < asked.memory or sum(gaps) < asked.milli_gpus:
            return None
        if (key := (asked, strategy)) not in bucket.scores:
            if len(bucket.scores) >= MOST_RANKINGS:
                bucket.scores.clear()
            loss = self._loss if strategy == "pack" else self._leftover
            bucket.scores[key] = min(
                (
                    (*loss(bucket, after), sum(gaps), cpus, memory, gap)
                    for gap, after in _outcomes(bucket.room, asked)
                ),
                default=None,
            )
        return bucket.scores[key]

    def _loss(self, bucket: _Bucket, after: Room) -> Worth:
        before = bucket.worth = bucket.worth or self._appraiser.worth(bucket.room)
        gpus, rest = self._appraiser.worth(after)
        return (round(before[0] - gpus, 9), round(before[1] - rest, 9))  # Or no two would tie.

    def _leftover(self, _bucket: _Bucket, after: Room) -> Worth:
        """Best fit: the CPUs and GPUs that are left, each as a part of the largest node's."""
        largest = self._largest
        return (after.milli_cpus / largest.milli_cpus + sum(after.gaps) / largest.milli_gpus, 0)


def _outcomes(room: Room, asked: Resources) -> Iterator[tuple[int, Room]]:
    """Each way to place it: the gap that it takes from, and the room that is left."""
    cpus, memory, gaps = room.milli_cpus - asked.milli_cpus, room.memory - asked.memory, room.gaps
    count, each = split_gpus(asked.milli_gpus)
    if each == WHOLE:
        if not count or (len(gaps) >= count and gaps[-count] == WHOLE):
            yield WHOLE, Room(cpus, memory, gaps[: len(gaps) - count], room.admits)
        return
    for at, gap in enumerate(gaps):
        if gap >= each and (not at or gaps[at - 1] != gap):
            left = sorted((*gaps[:at], *[gap - each] * (gap > each), *gaps[at + 1 :]))
            yield gap, Room(cpus, memory, tuple(left), room.admits)


def _load(account: Account) -> tuple[float, int, str]:
    book = account.book
    return (book.used.dominant_share(book.capacity), len(book.claims), account.name)
