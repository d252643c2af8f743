"""How the time and memory of a recovery grow, and whether jobs survive a hundred kills."""

import time

from benchmarks.large import LargeCluster, run_one
from benchmarks.result import Result
from tests.support import chaos
from tests.support.cluster import Cluster

SIZES = (10_000, 100_000)
PER_NODE = 100
JOBS, KILLS = 2000, 100


def recover(containers):
    """Seconds from the restart until every node is back and one more runs, and bytes by then."""
    with LargeCluster(containers // PER_NODE, cpus=PER_NODE + 1) as cluster:
        cluster.run_arrays(containers)
        cluster.kill("master", "framework")
        began = time.perf_counter()
        cluster.start()
        cluster.wait_for_nodes()
        run_one(cluster.connect(), "one-more")
        seconds = time.perf_counter() - began
        assert cluster.running() == containers + 1
        return seconds, cluster.memory()


def run():
    growth = SIZES[1] / SIZES[0]
    (few_seconds, few_bytes), (seconds, size) = map(recover, SIZES)
    what = f"{SIZES[1]:,} containers, against {SIZES[0]:,}"
    yield Result(
        f"time to recover {what}",
        f"{seconds:.1f} s ({seconds / few_seconds:.1f} times)",
        f"{few_seconds:.1f} s",
        f"within {growth:g} times",
        seconds <= growth * few_seconds,
    )
    yield Result(
        f"memory after recovering {what}",
        f"{size / 1e6:.0f} MB ({size / few_bytes:.1f} times)",
        f"{few_bytes / 1e6:.0f} MB",
        f"within {growth:g} times",
        size <= growth * few_bytes,
    )


def kills():
    with Cluster("count=3,cpus=1", options=chaos.IMPATIENT) as cluster:
        victims = chaos.kill_and_pause(cluster, JOBS, KILLS)  # Raises at the first wrong thing.
    told = ", ".join(f"{name} {count}" for name, count in sorted(victims.items()))
    yield Result(
        f"{JOBS:,} jobs through {KILLS} kills ({told})",
        "each ran once, with its status",
        "",
        "none lost or repeated",
        victims.total() == KILLS,
    )
