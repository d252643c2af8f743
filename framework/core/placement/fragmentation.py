"""What a node's free room is worth to the containers that this cluster gets.

`pack` puts a container where that falls the least. Each kind of container in the mix weighs its
number over the room that the whole cluster has for it, so room that few nodes have is dear.

A GPU's free part is worth its size times the square root of the weight of the kinds that could use
it. The root is there because a gap that a quarter of the work fits is nearly sure to be filled, and
so is worth much more than a quarter. A kind counts less as the node runs short of the CPUs or
memory that it would need to use all the GPU room there. CPUs and memory are worth the weighted
number of containers without GPUs that they would hold, and decide only where GPUs do not.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from stower.common.model.resources import WHOLE, Resources, split_gpus
from stower.common.text.units import GIB
from stower.framework.core.model.rules import Rule

Rules = tuple[Rule, ...]
WorkloadShape = tuple[Resources, Rules]
FragmentationScore = tuple[float, float]  # The worth of the GPUs, and that of CPUs and memory.

# These limits bound the cost of one score. What they leave out is the rarest.
MOST_RULE_SETS, MOST_GPU_SIZES, MOST_PLAIN_SHAPES = 32, 32, 16
# This is counted in every mix, so that GPUs are kept usable before anyone has asked for one.
_ONE_GPU: WorkloadShape = (Resources(WHOLE, GIB, WHOLE), ())


class Room(NamedTuple):
    """All that the worth of a node depends on."""

    milli_cpus: int
    memory: int
    gaps: tuple[int, ...]  # So much is free of each GPU that is not full, in rising order.
    admits: int  # This has a bit for each of the mix's sets of constraints that the node meets.


class _Kind(NamedTuple):
    milli_cpus: float
    memory: float
    devices: int
    each: int  # It takes so many thousandths of each device.

    def places(self, gaps: tuple[int, ...]) -> int:
        """Return how many containers of this kind the GPUs alone would hold."""
        return sum(gap // self.each for gap in gaps) // self.devices

    def support(self, room: Room, places: int) -> float:
        """Return, from 0 to 1, how well the CPUs and memory suffice to fill those places."""
        copies = min(room.milli_cpus / self.milli_cpus, room.memory / self.memory)
        return copies / math.hypot(copies, places) if copies >= 1 and places else 0.0


class FragmentationScorer:
    """A scorer is made from the mix of containers and the cluster as they are at one moment."""

    def __init__(self, mix: Mapping[WorkloadShape, float]) -> None:
        self._mix = dict(sorted({_ONE_GPU: 1.0, **mix}.items(), key=lambda pair: -pair[1]))
        sets: defaultdict[Rules, float] = defaultdict(float)
        for (_, rules), count in self._mix.items():
            sets[rules] += count
        self.rule_sets = sorted(sets, key=lambda each: -sets[each])[:MOST_RULE_SETS]
        # For each kind, these have the weight of each set of constraints, by the set's bit.
        self._for_gpus: dict[_Kind, dict[int, float]] = {}
        self._plain: dict[tuple[int, int], dict[int, float]] = {}
        self._sort_into_kinds()
        self._by_gaps: dict[
            tuple[tuple[int, ...], int], list[tuple[float, float, int, int, float]]
        ] = {}
        self._by_admits: dict[int, list[tuple[int, int, float]]] = {}

    def _sort_into_kinds(self) -> None:
        """Shapes with the same GPUs are one kind, with their mean CPUs and memory."""
        bits = {rules: 1 << number for number, rules in enumerate(self.rule_sets)}
        groups: dict[object, list[tuple[Resources, int, float]]] = {}
        for (size, rules), count in self._mix.items():
            if rules in bits:
                groups.setdefault(size.milli_gpus or size, []).append((size, bits[rules], count))
        for group in sorted(groups.values(), key=lambda each: -sum(n for *_, n in each)):
            counts: defaultdict[int, float] = defaultdict(float)
            for _, bit, count in group:
                counts[bit] += count
            first, total = group[0][0], sum(counts.values())
            if first.milli_gpus and len(self._for_gpus) < MOST_GPU_SIZES:
                cpus = sum(size.milli_cpus * count for size, _, count in group) / total
                memory = sum(size.memory * count for size, _, count in group) / total
                kind = _Kind(max(cpus, 1e-9), max(memory, 1e-9), *split_gpus(first.milli_gpus))
                self._for_gpus[kind] = counts
            elif not first.milli_gpus and len(self._plain) < MOST_PLAIN_SHAPES:
                self._plain[first.milli_cpus, first.memory] = counts
        self._for_gpus = dict(sorted(self._for_gpus.items(), key=lambda pair: pair[0].each))

    def weigh(self, rooms: Mapping[Room, int]) -> None:
        """Divide each kind's number by the room that these nodes have for it. Call it once."""
        for kind, weights in self._for_gpus.items():
            usable: defaultdict[int, float] = defaultdict(float)
            for room, nodes in rooms.items():
                fitting = sum(gap for gap in room.gaps if gap >= kind.each)
                if fitting:
                    usable[room.admits] += (
                        nodes * fitting * kind.support(room, kind.places(room.gaps))
                    )
            _divide(weights, usable, kind.each * kind.devices)
        for (cpus, memory), weights in self._plain.items():
            usable = defaultdict(float)
            for room, nodes in rooms.items():
                usable[room.admits] += nodes * _copies(room, cpus, memory)
            _divide(weights, usable, 1)

    def worth(self, room: Room) -> FragmentationScore:
        plain = sum(
            w * _copies(room, cpus, memory) for cpus, memory, w in self._plain_for(room.admits)
        )
        return (self._gpu_worth(room) if room.gaps else 0.0, plain)

    def _gpu_worth(self, room: Room) -> float:
        """This is where the time of a placement goes, so `_Kind.support` is written out."""
        cpus, memory, gaps, _ = room
        demand = [0.0] * len(gaps)  # Each kind is counted at the first gap that it fits.
        for kind_cpus, kind_memory, places, first, weight in self._kinds_for(gaps, room.admits):
            copies = min(cpus / kind_cpus, memory / kind_memory)
            if copies >= 1:
                demand[first] += weight * copies / math.hypot(copies, places)
        worth = fitting = 0.0
        for gap, more in zip(gaps, demand, strict=True):
            fitting += more
            worth += gap * math.sqrt(fitting)
        return worth

    def _kinds_for(
        self, gaps: tuple[int, ...], admits: int
    ) -> list[tuple[float, float, int, int, float]]:
        if (found := self._by_gaps.get((gaps, admits))) is None:
            if len(self._by_gaps) > 20_000:
                self._by_gaps.clear()
            found = self._by_gaps[gaps, admits] = [
                (kind.milli_cpus, kind.memory, places, bisect_left(gaps, kind.each), weight)
                for kind, weights in self._for_gpus.items()
                if (places := kind.places(gaps)) and (weight := _weight(weights, admits))
            ]
        return found

    def _plain_for(self, admits: int) -> list[tuple[int, int, float]]:
        if admits not in self._by_admits:
            kinds = self._plain.items()
            self._by_admits[admits] = [(*size, _weight(weights, admits)) for size, weights in kinds]
        return self._by_admits[admits]


def _copies(room: Room, milli_cpus: int, memory: int) -> int:
    if not (milli_cpus and memory):
        return room.milli_cpus // milli_cpus if milli_cpus else room.memory // memory
    return min(room.milli_cpus // milli_cpus, room.memory // memory)


def _weight(weights: Mapping[int, float], admits: int) -> float:
    return sum(weight for bit, weight in weights.items() if admits & bit)


def _divide(weights: dict[int, float], usable: Mapping[int, float], one: int) -> None:
    for bit in weights:
        weights[bit] /= one + sum(room for admits, room in usable.items() if admits & bit)
