"""What a simulation came to: as figures, as text, and as a table of placements."""

import csv
import itertools
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from stower.cli.base.output import print_table
from stower.common.model.resources import NOTHING, WHOLE, Resources
from stower.common.text.units import printable, show_milli, show_money, show_seconds
from stower.framework.core.container import Container, Definition, Status
from stower.framework.core.placement.need import Need
from stower.simulation.cluster import Sample, Simulation
from stower.simulation.trace import AMPLE, Task, Trace

Summary = dict[str, Any]
RESOURCES = ("cpus", "memory", "gpus")
_TITLES = {"cpus": "CPUs", "memory": "Memory", "gpus": "GPUs"}


def capacity(trace: Trace) -> Resources:
    """Without what the table of nodes left out."""
    if not trace.nodes:
        return NOTHING
    total, first = sum((node.capacity for node in trace.nodes), NOTHING), trace.nodes[0].capacity
    return Resources(
        total.milli_cpus * (first.milli_cpus != AMPLE.milli_cpus),
        total.memory * (first.memory != AMPLE.memory),
        total.milli_gpus,
    )


def summarize(trace: Trace, simulation: Simulation) -> Summary:
    tasks, samples, total = trace.tasks, simulation.samples, capacity(trace)
    refused = [task for task in tasks if task.refusal]
    placed = sum(task.started is not None for task in tasks)
    use = {
        name: _use(samples, dimension, whole, trace.timed)
        for dimension, (name, whole) in enumerate(zip(RESOURCES, total.amounts(), strict=True))
        if whole and simulation.cloud is None
    }
    return {
        "nodes": len(trace.nodes),
        "tasks": len(tasks),
        "placed": placed,
        "refused": len(refused),
        "unplaced": len(tasks) - placed - len(refused),
        "first_refusal": f"{refused[0].name}: {refused[0].refusal}" if refused else None,
        "preemptions": sum(task.preemptions for task in tasks),
        "seconds": max((task.ended or task.started or 0 for task in tasks), default=0)
        if trace.timed
        else None,
        "use": use,
        "all": _group("all", tasks),
        "by_size": _groups(tasks, _size_class),
        "by_user": _groups(tasks, lambda task: (0, 0, task.spec.user or "-")),
        "fairness": simulation.fairness.index,
        "pool": _pool(trace, simulation),
    }


def _pool(trace: Trace, simulation: Simulation) -> Summary | None:
    """Beside it: the cheapest machine for each task that ran on one, given up at its end."""
    if simulation.cloud is None:
        return None
    fixed, pool, alone = {node.name for node in trace.nodes}, simulation.pool, []
    for task in trace.tasks:
        if task.started is not None and task.node not in fixed:
            need = Need.of(Container(Definition("", "", "", 0, task.spec), Status()))
            prices = (each.price for sized in need.sizes() for each in pool.types.holding(sized))
            end = simulation.samples[-1].at if task.ended is None else task.ended
            hours = (simulation.boot_seconds + min(task.duration, end - task.started)) / 3600
            alone.append(min(prices, default=0) * hours / 1e6)
    return {
        "cost": simulation.cost(),
        "bought": pool.machines.books.bought,
        "peak": simulation.cloud.peak,
        "one_each": {
            "cost": math.fsum(alone),
            "bought": len(alone),
            "wait": simulation.boot_seconds,
        },
    }


def _use(samples: list[Sample], dimension: int, whole: int, timed: bool) -> dict[str, float]:
    """As parts of the cluster."""
    parts = [sample.used.amounts()[dimension] / whole for sample in samples]
    if not timed:
        return {"asked": samples[-1].arrived.amounts()[dimension] / whole, "allocated": parts[-1]}
    changes = (at for at in range(1, len(samples)) if samples[at][1:] != samples[at - 1][1:])
    busy = samples[: max(changes, default=0) + 1]
    spans = [b.at - a.at for a, b in itertools.pairwise(busy)]
    mean = (
        sum(p * s for p, s in zip(parts, spans, strict=False)) / sum(spans)
        if sum(spans)
        else parts[-1]
    )
    return {"mean": mean, "peak": max(parts)}


def _size_class(task: Task) -> tuple[int, int, str]:
    """By GPUs, or else by CPUs rounded up to a power of two."""
    size = task.spec.resources
    if size.milli_gpus:
        whole = size.milli_gpus >= WHOLE
        return (
            1,
            size.milli_gpus * whole,
            f"{show_milli(size.milli_gpus)} GPU" if whole else "part of a GPU",
        )
    cpus = 1 << max(math.ceil(size.milli_cpus / WHOLE) - 1, 0).bit_length()
    return (0, cpus, f"up to {cpus} CPU")


def _groups(tasks: list[Task], key: Callable[[Task], tuple[int, int, str]]) -> list[Summary]:
    return [
        _group(name, list(group))
        for (*_, name), group in itertools.groupby(sorted(tasks, key=key), key)
    ]


def _group(name: str, tasks: list[Task]) -> Summary:
    waits = sorted(task.started - task.submit for task in tasks if task.started is not None)
    figures = waits and (
        statistics.fmean(waits),
        statistics.median(waits),
        waits[math.ceil(0.95 * len(waits)) - 1],
        waits[-1],
    )
    named = dict(zip(("mean", "median", "p95", "longest"), figures, strict=False))
    return {"name": name, "tasks": len(tasks), "placed": len(waits), "waits": named}


def print_summary(summary: Summary) -> None:
    timed = summary["seconds"] is not None
    counts = [
        f"{summary['placed']} placed",
        f"{summary['unplaced']} {'never placed' if timed else 'passed over'}",
    ]
    counts += [f"{summary[word]} {word}" for word in ("refused", "preemptions") if summary[word]]
    took = f", in {show_seconds(summary['seconds'])}" if timed else ""
    nodes = f"{summary['nodes']} nodes" + " and a pool" * bool(summary["pool"])
    print(f"{summary['tasks']} tasks on {nodes}{took}: {', '.join(counts)}.")
    if summary["first_refusal"]:
        print(printable(f"The first to be refused was {summary['first_refusal']}"))
    print()
    heads = ("mean", "peak") if timed else ("asked", "allocated")
    uses = (
        [_TITLES[name], *(f"{use[head]:.2%}" for head in heads)]
        for name, use in summary["use"].items()
    )
    print_table(_costs(summary) if summary["pool"] else [["USE", *map(str.upper, heads)], *uses])
    for title, groups in (
        ("SIZE", [*summary["by_size"], summary["all"]]),
        ("USER", summary["by_user"]),
    ):
        if len(groups) > 1:
            print()
            heads_of_waits = ["MEAN WAIT", "MEDIAN", "95%", "LONGEST"] * timed
            print_table(
                [
                    [title, "TASKS", "PLACED", *heads_of_waits],
                    *(_cells(each, timed) for each in groups),
                ]
            )
    if summary["fairness"] is not None:
        print(f"\nFairness: {summary['fairness']:.3f} (Jain's index over users who wait).")
    elif timed:
        print("\nFairness: no two users waited at the same time.")


def _costs(summary: Summary) -> list[list[object]]:
    pool, alone = summary["pool"], summary["pool"]["one_each"]
    mean, _, high, longest = _cells(summary["all"], timed=True)[3:]
    wait = show_seconds(alone["wait"])
    return [
        ["", "COST", "MACHINES", "MEAN WAIT", "95%", "LONGEST"],
        [
            "the pool",
            show_money(pool["cost"]),
            f"{pool['bought']}, {pool['peak']} at once",
            mean,
            high,
            longest,
        ],
        ["one for each task", show_money(alone["cost"]), alone["bought"], wait, wait, wait],
    ]


def _cells(group: Summary, timed: bool) -> list[object]:
    waits = [show_seconds(round(each, 1)) for each in group["waits"].values()] or [""] * 4
    return [group["name"], group["tasks"], group["placed"], *waits * timed]


def write_placements(tasks: Iterable[Task], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("name", "node", "gpus"))
    writer.writerows(
        (t.name, t.node, "|".join(map(str, t.devices))) for t in tasks if t.started is not None
    )
