"""What Stower adds to one `docker run`, and what it costs when it does nothing."""

import statistics
import time

import psutil

from benchmarks.result import Result
from tests.support.cluster import Cluster
from tests.support.engine import Engine

RUNS = 40
IDLE_SECONDS = 65  # Takes in one resync.


def timed(docker):
    began = time.perf_counter()
    docker("run", "--rm", "busybox", "true")
    return time.perf_counter() - began


def run():
    with Engine() as first, Engine() as second:
        nodes = [f"name=n{n},cpus=1,engine={e.address}" for n, e in enumerate((first, second), 1)]
        with Cluster(*nodes) as cluster:
            # By turns, so that both sides see the same noise. The first of each warms up.
            pairs = [(timed(cluster.docker), timed(first.docker)) for _ in range(RUNS + 1)][1:]
            ours, plain = (statistics.median(side) for side in zip(*pairs, strict=True))
            yield Result(
                f"docker run --rm busybox true, median of {RUNS}",
                f"{ours * 1000:.0f} ms ({ours / plain:.2f} times)",
                f"{plain * 1000:.0f} ms",
                "within 1.3 times",
                ours <= 1.3 * plain,
            )
            yield from idle(cluster)


def idle(cluster):
    for _ in range(3):  # Two run and one waits.
        cluster.docker("run", "-d", "--cpus=1", "busybox", "sleep", "999")
    names = ("up", "master", "framework", "n1", "n2")
    processes = {name: psutil.Process(cluster.pid(name)) for name in names}

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes.values())

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    percent = (cpu_seconds() - before) / IDLE_SECONDS * 100
    yield Result(
        "an idle cluster, 5 processes", f"{percent:.2f}% of a core", "", "under 1%", percent < 1
    )
    for name, process in processes.items():
        size = process.memory_info().rss / 1e6
        yield Result(f"memory of {name}", f"{size:.0f} MB", "", "under 100 MB", size < 100)
