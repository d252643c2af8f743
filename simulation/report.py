"""The results of a simulation: its figures, and a table of placements."""

import csv
import itertools
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from stower.common.model.resources import NOTHING, WHOLE, Resources
from stower.common.text.units import show_milli
from stower.framework.core.state.container import Container
from stower.framework.core.state.requirements import Requirements
from stower.simulation.cluster import Sample, Simulation
from stower.simulation.nodes import AMPLE
from stower.simulation.trace import Task, Trace

Summary = dict[str, Any]
RESOURCES = ("cpus", "memory", "gpus")


def capacity(trace: Trace) -> Resources:
    """Return the nodes' total capacity, with zero for a resource that their table left out."""
    if not trace.nodes:
        return NOTHING
    total = sum((node.capacity for node in trace.nodes), NOTHING)
    first = trace.nodes[0].capacity
    return Resources(
        0 if first.milli_cpus == AMPLE.milli_cpus else total.milli_cpus,
        0 if first.memory == AMPLE.memory else total.memory,
        total.milli_gpus,
    )


def summarize(trace: Trace, simulation: Simulation) -> Summary:
    tasks = trace.tasks
    samples = simulation.samples
    total = capacity(trace)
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
        "lost_hours": {
            "cpus": _hours_lost(tasks, lambda size: size.milli_cpus),
            "gpus": _hours_lost(tasks, lambda size: size.milli_gpus),
        },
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


def _hours_lost(tasks: list[Task], milli_of: Callable[[Resources], int]) -> float:
    return math.fsum(t.lost_seconds * milli_of(t.spec.resources) for t in tasks) / WHOLE / 3600


def _pool(trace: Trace, simulation: Simulation) -> Summary | None:
    """Return the pool's cost, beside that of buying the cheapest machine for each task alone."""
    if simulation.cloud is None:
        return None
    fixed = {node.name for node in trace.nodes}
    pool = simulation.pool
    alone = []
    for task in trace.tasks:
        if task.started is not None and task.node not in fixed:
            need = Requirements.of(Container.draft(task.spec))
            prices = (each.price for sized in need.sizes() for each in pool.types.holding(sized))
            end = simulation.samples[-1].at if task.ended is None else task.ended
            hours = (simulation.boot_seconds + min(task.duration, end - task.started)) / 3600
            alone.append(min(prices, default=0) * hours / 1e6)
    return {
        "cost": simulation.cost(),
        "bought": pool.machines.totals.bought,
        "peak": simulation.cloud.peak,
        "one_each": {
            "cost": math.fsum(alone),
            "bought": len(alone),
            "wait": simulation.boot_seconds,
        },
    }


def _use(samples: list[Sample], dimension: int, whole: int, timed: bool) -> dict[str, float]:
    """Return the use of one resource, as fractions of the cluster's capacity."""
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
    """Classify a task by its GPUs, or else by its CPUs rounded up to a power of two."""
    size = task.spec.resources
    if size.milli_gpus >= WHOLE:
        return (1, size.milli_gpus, f"{show_milli(size.milli_gpus)} GPU")
    if size.milli_gpus:
        return (1, 0, "part of a GPU")
    cpus = 1 << max(math.ceil(size.milli_cpus / WHOLE) - 1, 0).bit_length()
    return (0, cpus, f"up to {cpus} CPU")


def _groups(tasks: list[Task], key: Callable[[Task], tuple[int, int, str]]) -> list[Summary]:
    return [
        _group(name, list(group))
        for (*_, name), group in itertools.groupby(sorted(tasks, key=key), key)
    ]


def _group(name: str, tasks: list[Task]) -> Summary:
    waits = sorted(task.started - task.submit for task in tasks if task.started is not None)
    figures = {}
    if waits:
        figures = {
            "mean": statistics.fmean(waits),
            "median": statistics.median(waits),
            "p95": waits[math.ceil(0.95 * len(waits)) - 1],
            "longest": waits[-1],
        }
    return {"name": name, "tasks": len(tasks), "placed": len(waits), "waits": figures}


def write_placements(tasks: Iterable[Task], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("name", "node", "gpus"))
    writer.writerows(
        (t.name, t.node, "|".join(map(str, t.devices))) for t in tasks if t.started is not None
    )
