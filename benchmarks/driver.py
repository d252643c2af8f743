"""The driver for Kubernetes beside kube-scheduler, each on a fresh control plane of one kind."""

from benchmarks import load, peers
from benchmarks.result import compare, under


def run():
    theirs = peers.measure("kubernetes", load.CLIENTS, "rate only")["rate"]
    for how, each in (("one by one", 1), ("in arrays", load.ARRAY)):
        ours = peers.measure("on_kubernetes", each)
        work = f"{load.CONTAINERS:,} pods on {load.NODES:,} nodes, {how}"
        yield compare(work, ours["rate"], theirs, "/s", "kube-scheduler", at_least=1)
        yield under(
            "the framework's peak memory, a restart included", ours["memory"] / 1e6, 300, "MB"
        )
