"""Classes in the order of the queue, for finding the first that is small enough for some room.

The classes are kept in blocks. Each block knows the least that any of its classes asks of each
resource, so a search skips a whole block with one comparison.
"""

import itertools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import NamedTuple

from stower.framework.core.state.equivalence_class import EquivalenceClass, Rank

Size = tuple[int, int, int]  # As `Resources.amounts` returns it.
_LARGEST_BLOCK = 48


class _Entry(NamedTuple):
    rank: Rank
    size: Size
    eq_class: EquivalenceClass


class _Block:
    __slots__ = ("entries", "least")

    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = entries
        self.measure()

    def measure(self) -> None:
        cpus, memory, gpus = map(min, zip(*map(_size, self.entries), strict=True))
        self.least: Size = (cpus, memory, gpus)


_rank, _size = attrgetter("rank"), attrgetter("size")


def _last_rank(block: _Block) -> Rank:
    return block.entries[-1].rank


def _fits(size: Size, rooms: Iterable[Size]) -> bool:
    cpus, memory, gpus = size
    return any(cpus <= room[0] and memory <= room[1] and gpus <= room[2] for room in rooms)


class SizeIndex:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @property
    def first_rank(self) -> Rank:
        return self._blocks[0].entries[0].rank

    def may_fit(self, rooms: Collection[Size]) -> bool:
        """Return False if certainly no class is small enough for one of the rooms."""
        return any(_fits(block.least, rooms) for block in self._blocks)

    def add(self, rank: Rank, size: Size, eq_class: EquivalenceClass) -> None:
        entry = _Entry(rank, size, eq_class)
        if not self._blocks:
            self._blocks.append(_Block([entry]))
            return
        at = min(bisect_left(self._blocks, rank, key=_last_rank), len(self._blocks) - 1)
        block = self._blocks[at]
        insort(block.entries, entry, key=_rank)
        if len(block.entries) > _LARGEST_BLOCK:
            half = len(block.entries) // 2
            self._blocks[at : at + 1] = [_Block(block.entries[:half]), _Block(block.entries[half:])]
        else:
            block.measure()

    def remove(self, rank: Rank) -> None:
        at = bisect_left(self._blocks, rank, key=_last_rank)
        block = self._blocks[at]
        del block.entries[bisect_left(block.entries, rank, key=_rank)]
        if block.entries:
            block.measure()
        else:
            del self._blocks[at]

    def first_fitting(self, after: Rank, rooms: Collection[Size]) -> EquivalenceClass | None:
        """Return the first class behind `after` that is no larger than one of the rooms."""
        first = bisect_right(self._blocks, after, key=_last_rank)
        for block in itertools.islice(self._blocks, first, None):
            if _fits(block.least, rooms):
                start = bisect_right(block.entries, after, key=_rank)
                for entry in block.entries[start:]:
                    if _fits(entry.size, rooms):
                        return entry.eq_class
        return None
