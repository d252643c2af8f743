"""What removing a large array costs other users, and whether the database shrinks again."""

import time

from benchmarks.result import Result, under
from tests.support.cluster import Cluster

ENDED, QUEUED = 9000, 100_000
LONGEST_RUN_SECONDS, MOST_MEGABYTES = 1, 20


def megabytes(cluster):
    """Return the size of all the cluster's databases and their logs."""
    return sum(path.stat().st_size for path in cluster.folder.rglob("*.db*")) / 1e6


def run_seconds(cluster):
    began = time.perf_counter()
    cluster.stower("run", "--rm", "host", "true")
    return time.perf_counter() - began


def measure_removal(cluster, array, what):
    """Run one job after another while the array is removed, and for five seconds more."""
    size, began = megabytes(cluster), time.perf_counter()
    removal, waits = cluster.background("stower", "rm", "-f", array), []
    while removal.poll() is None:
        waits.append(run_seconds(cluster))
    assert removal.returncode == 0, removal.stderr.read()
    ended = time.perf_counter()
    while time.perf_counter() < ended + 5:
        waits.append(run_seconds(cluster))
    yield Result(f"`rm` of {what}", f"{ended - began:.1f} s", "", "", None)
    yield under("the slowest `run` meanwhile", max(waits), LONGEST_RUN_SECONDS, "s")
    yield under(
        f"the databases after it, from {size:.0f} MB", megabytes(cluster), MOST_MEGABYTES, "MB"
    )


def run():
    with Cluster("cpus=2") as cluster:
        cluster.stower("run", "-d", "--name=ended", f"--count={ENDED}", "host", "true")
        cluster.stower("wait", "ended", timeout=1800)
        yield from measure_removal(cluster, "ended", f"{ENDED:,} ended jobs")
        waiting = ["--name=queued", f"--count={QUEUED}", "--affinity=container==absent"]
        cluster.stower("run", "-d", *waiting, "host", "true")
        yield from measure_removal(cluster, "queued", f"{QUEUED:,} queued jobs")
