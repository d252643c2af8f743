"""What volumes and sites add to the cost of a placement."""

import gc
import time

from benchmarks.result import compare
from tests.support.pair import KINDS, Storing

NODES, SITES, VOLUMES = 1000, 100, 10_000
WARM, TURNS, EACH = 1100, 90, 10


def microseconds(pair, kind, count):
    began = time.process_time()
    for _ in range(count):
        pair.place(kind)
    return 1e6 * (time.process_time() - began) / count


def run():
    """The two sides take turns so short that a drift in the machine's speed falls on both."""
    for kind in KINDS:
        sides = [(Storing(NODES, SITES, VOLUMES), kind), (Storing(NODES, 1, 0), "plain")]
        for side in sides:
            microseconds(*side, WARM)
        gc.collect()
        turns = [[microseconds(*side, EACH) for side in sides] for _ in range(TURNS)]
        ours, bare = (sum(times) / TURNS for times in zip(*turns, strict=True))
        work = f"a placement among {VOLUMES:,} volumes and {SITES} sites: {kind}"
        yield compare(work, ours, bare, "µs", "plain, with neither", at_most=1.5)
