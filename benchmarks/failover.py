"""How soon a standby serves, and what PostgreSQL costs."""

import statistics
import time

from benchmarks import load
from benchmarks.large import LargeCluster
from benchmarks.result import compare
from tests.support.failover import Standbys
from tests.support.postgres import Postgres

LEASE, REPEATS, CONTAINERS = 5, 2, 3000


def outages(cluster, how):
    """From the fault until a container that is asked for then has started."""
    for number, role in enumerate(("master", "framework") * REPEATS):
        cluster.wait_for_standbys()
        began = time.perf_counter()
        with cluster.broken(how, role):
            cluster.run_one(f"{how}{number}", "true")
            seconds = time.perf_counter() - began
        yield seconds


def rate(store, work):
    with LargeCluster(load.NODES, load.CPUS, store) as cluster:
        return CONTAINERS / load.timed(work, cluster)


def run():
    with Standbys(LEASE) as cluster:
        longest = {how: max(outages(cluster, how)) for how in ("kill", "pause", "partition")}
    for how, seconds in longest.items():
        yield compare(f"service is back after a {how}", seconds, LEASE, "s", "the lease", at_most=2)
    works = {
        "one by one": lambda cluster: cluster.run_one_by_one(CONTAINERS, load.CLIENTS),
        "as arrays": lambda cluster: cluster.run_arrays(CONTAINERS),
    }
    with Postgres() as postgres:
        for name, work in works.items():
            turns = [(rate(postgres.new_database(), work), rate("sqlite", work)) for _ in range(3)]
            rates = map(statistics.median, zip(*turns, strict=True))
            yield compare(
                f"launches on PostgreSQL, {name}", *rates, "a second", "SQLite", at_least=0.5
            )
