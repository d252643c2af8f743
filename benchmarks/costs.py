"""Where time and memory go: what each process spends on a container and on a node."""

from benchmarks import load, scale
from benchmarks.large import DAEMONS, LargeCluster, cpu_seconds
from benchmarks.result import Result, show

WAYS = {
    f"one by one from {load.CLIENTS} clients": lambda cluster: cluster.run_one_by_one(
        load.CONTAINERS, load.CLIENTS
    ),
    f"from {load.MANY_CLIENTS} clients": lambda cluster: cluster.run_one_by_one(
        load.CONTAINERS, load.MANY_CLIENTS
    ),
    "in arrays": lambda cluster: cluster.run_arrays(load.CONTAINERS),
}


def cost(work, number, unit):
    return Result(work, show(number, unit), "", "", None)


def kilobytes(process):
    return process.memory_info().rss / 1000


def growth(cluster, account, work, *arguments):
    """By how much the work raises an account of each process."""
    before = {name: account(process) for name, process in cluster.processes.items()}
    work(*arguments)
    return {name: account(cluster.processes[name]) - was for name, was in before.items()}


def run():
    for way, launch in WAYS.items():
        with LargeCluster(load.NODES, load.CPUS) as cluster:
            for name, seconds in growth(cluster, cpu_seconds, launch, cluster).items():
                each = 1e6 * seconds / load.CONTAINERS
                yield cost(f"CPU time of the {name} for a container, {way}", each, "µs")
    yield from largest()


def largest():
    with LargeCluster(1, cpus=20) as cluster:
        for what, count, work, arguments in (
            ("node", scale.NODES, cluster.add_fleet, ("more", scale.NODES, 20)),
            ("container", scale.CONTAINERS, cluster.run_arrays, (scale.CONTAINERS,)),
        ):
            grown = growth(cluster, kilobytes, work, *arguments)
            for name in DAEMONS:
                yield cost(f"memory of the {name} for a {what}", grown[name] / count, "KB")
        cluster.restart_master()
        each = 1000 * cpu_seconds(cluster.processes["master"]) / scale.NODES
        yield cost("CPU time of a restarted master for a node with 10 tasks", each, "ms")
