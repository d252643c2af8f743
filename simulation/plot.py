"""A picture of a simulation. This needs the extra `plot`."""

from pathlib import Path

from matplotlib.figure import Figure

from stower.simulation.cluster import Sample
from stower.simulation.report import RESOURCES, Summary, capacity
from stower.simulation.trace import Trace

_UNITS = (
    (3 * 86400, 86400, "days"),
    (3 * 3600, 3600, "hours"),
    (180, 60, "minutes"),
    (0, 1, "seconds"),
)


def draw(trace: Trace, samples: list[Sample], summary: Summary, path: Path) -> None:
    figure = Figure(figsize=(9, 9 if trace.timed else 7), layout="constrained")
    use, *middle, sizes = figure.subplots(3 if trace.timed else 2)
    if trace.timed:
        samples = [each for each in samples if each.at <= summary["seconds"]] or samples
        length, unit = _unit(samples[-1].at)
        along = [each.at / length for each in samples]
        middle[0].step(along, [each.waiting for each in samples], where="post", color="dimgray")
        middle[0].set(xlabel=unit, ylabel="tasks waiting")
    else:
        along = list(range(1, len(samples) + 1))
        unit = "tasks arrived"
    for dimension, whole in enumerate(capacity(trace).amounts()):
        if whole:
            parts = [100 * each.used.amounts()[dimension] / whole for each in samples]
            use.step(along, parts, where="post", label=RESOURCES[dimension])
    use.set(xlabel=unit, ylabel="allocated, %", ylim=(0, 102))
    use.set_title(
        f"{summary['placed']} of {summary['tasks']} tasks placed on {summary['nodes']} nodes"
    )
    use.legend(loc="lower right")
    groups = summary["by_size"]
    if trace.timed:
        waits = [each["waits"].get("mean", 0) for each in groups]
        length, unit = _unit(max(waits))
        heights = [wait / length for wait in waits]
        title = f"mean wait, {unit}"
    else:
        heights = [100 * each["placed"] / each["tasks"] for each in groups]
        title = "placed, %"
    sizes.barh([each["name"] for each in groups], heights, color="steelblue")
    sizes.set(xlabel=title)
    figure.savefig(path)


def _unit(seconds: float) -> tuple[int, str]:
    return next((length, name) for least, length, name in _UNITS if seconds >= least)
