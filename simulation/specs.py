"""Works out what the tasks of one row ask for: their sizes and their job options."""

import math
from functools import partial

from stower.common.config.settings import FrameworkSettings
from stower.common.errors import StowerError
from stower.common.model.resources import WHOLE, Resources
from stower.common.model.values import replace
from stower.common.text.units import parse_int
from stower.framework.api.translate import job_options
from stower.framework.core.model.option_values import LARGEST_GANG, Gang
from stower.framework.core.model.options import Option, RequestedOptions
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.spec import Spec
from stower.simulation.amounts import read_bytes, read_milli, read_span
from stower.simulation.columns import OPTION_COLUMNS
from stower.simulation.nodes import read_labels
from stower.simulation.table import Row

_NUMERIC_TYPES = (int, float, int | None, float | None)


def specs_of(row: Row, settings: FrameworkSettings, widest: int | None) -> list[Spec]:
    """Return one spec, or for a job on several nodes one for each member of its gang.

    If `widest` is given, a job with more milli-CPUs than that is taken to span nodes.
    """
    total = Resources(
        row.number("cpus", read_milli, 0), row.number("memory", read_bytes, 0), _gpus(row)
    )
    nodes = row.number("nodes", lambda text: parse_int(text, 0, LARGEST_GANG), 1) or 1
    if widest and total.milli_cpus <= widest * LARGEST_GANG:
        nodes = max(nodes, math.ceil(total.milli_cpus / widest))
    if "memory" not in row.cells:
        total += Resources(memory=row.number("memory_per_node", read_bytes, 0) * nodes)
    if "cpus" not in row.cells and not total:
        total = Resources(settings.default_cpus * nodes)
    if not total:
        raise row.error("", "it asks for no CPUs, memory or GPUs")

    labels: dict[str, str] = row.get("labels", read_labels, {})
    options = _options(row, labels)
    if nodes > 1:
        if options.gang:
            raise row.error("gang", "a job on several nodes is a gang already; leave this empty")
        options = replace(options, gang=Gang("unnamed", nodes))
    sizes = _divided(total, nodes)
    try:
        specs = {
            size: job_options.with_options(
                Spec("image", size, stop_timeout=0, labels=labels), options, settings
            )
            for size in set(sizes)
        }
    except StowerError as error:
        raise row.error("gang" if "gang" in row.cells else "labels", str(error)) from None
    return [specs[size] for size in sizes]


def _divided(total: Resources, nodes: int) -> list[Resources]:
    """Divide a job evenly, except that no GPU is divided."""
    if nodes == 1:
        return [total]
    each, spare = divmod(math.ceil(total.milli_gpus / WHOLE), nodes)
    cpus, memory = total.milli_cpus // nodes, total.memory // nodes
    counts = [each + 1] * spare + [each] * (nodes - spare)
    return [Resources(cpus if cpus or gpus else 1, memory, gpus * WHOLE) for gpus in counts]


def _gpus(row: Row) -> int:
    milli = row.number("gpus", read_milli, 0)
    if milli > WHOLE and milli % WHOLE:
        raise row.error(
            "gpus", f"it takes whole GPUs or a part of one; did you mean {round(milli / WHOLE)}?"
        )
    if milli == WHOLE or "gpus" not in row.cells:
        return row.number("gpu_milli", lambda text: parse_int(text, 0, WHOLE), 0) or milli
    return milli


def _options(row: Row, labels: dict[str, str]) -> RequestedOptions:
    """Read a task's job options. An option's own column overrides its label."""
    texts = dict(labels)
    for column in row.cells:
        if field := OPTION_COLUMNS.get(column):
            read = row.number if field.type in _NUMERIC_TYPES else row.get
            texts[field.option.label] = read(column, partial(_checked, field.option), "")
    try:
        options = job_options.read_options(texts)
    except StowerError as error:
        raise row.error("labels", str(error)) from None
    if models := row.cells.get("model"):
        allowed = "|".join(sorted({each.strip() for each in models.split("|")}))
        options = replace(options, constraints=(*options.constraints, Rule("gpu.model", allowed)))
    if any(rule.key in ("container", "image") for rule in options.affinities):
        raise row.error("affinity", "here it can be only about tasks' labels, as in app!=web")
    if options.sticky_names or options.volume_size:
        raise row.error("labels", "a simulated task has no volumes")
    return options


def _checked(option: Option, text: str) -> str:
    """Parse a cell by itself, so that an error names the cell's column."""
    if option.metavar == "TIME" and text[0].isdecimal():
        text = f"{read_span(text):f}"
    option.parse(text)
    return text
