"""The nodes and tasks of a simulation, from Alibaba's columns or plain ones."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stower.common.config.settings import FrameworkSettings
from stower.common.docker.times import read_moment
from stower.common.errors import StowerError
from stower.common.model.protocol import DOCKER, Node, is_name
from stower.common.model.resources import WHOLE, Resources
from stower.common.text.units import MIB, TIB, parse_bytes, parse_int, parse_milli, parse_seconds
from stower.framework.api.translate import job_options
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.spec import Spec
from stower.simulation.table import Row, Table

MOST_NODES = 100_000
AMPLE = Resources(1_000_000 * WHOLE, 1024 * TIB)  # What a node has if its table does not say.
_LARGEST_IN_MIB = 1 << 24
_ROOM = {
    "cpus": ["cpu"],
    "cpu_milli": [],
    "memory": ["mem"],
    "memory_mib": ["memory_mb"],
    "memory_gib": ["memory_gb"],
}
_NODE_COLUMNS = {
    "name": ["sn", "node"],
    **_ROOM,
    "gpus": ["gpu"],
    "model": ["gpu_model"],
    "site": [],
    "labels": [],
    "count": [],
}
# Each of these is the label stower.NAME.
_OPTIONS = (
    "priority user time_limit queue_timeout preemptible supervisor constraint affinity gang".split()
)
_TASK_COLUMNS = {
    "name": ["task"],
    **_ROOM,
    "gpus": ["gpu", "num_gpu"],
    "gpu_milli": [],
    "gpu_spec": ["model"],
    "submit": ["creation_time"],
    "duration": [],
    "labels": [],
    "deletion_time": [],
    "scheduled_time": [],
    **{name: [] for name in _OPTIONS},
}
_TIMES = ("submit", "duration", "deletion_time")


@dataclass(slots=True)
class Task:
    name: str
    spec: Spec
    submit: float = 0.0
    duration: float = math.inf

    # What became of it.
    started: float | None = None  # For the first time.
    ended: float | None = None
    node: str = ""
    devices: tuple[int, ...] = ()
    preemptions: int = 0
    refusal: str = ""


@dataclass(slots=True)
class Trace:
    nodes: list[Node]
    tasks: list[Task]
    timed: bool
    notes: list[str]


def read_trace(
    nodes: Path | None, tasks: Path, settings: FrameworkSettings, ignore_times: bool
) -> Trace:
    tables = [Table(nodes, _NODE_COLUMNS)] if nodes else []
    tables.append(Table(tasks, _TASK_COLUMNS, ("qos", "pod_phase")))
    found = _nodes(tables[0]) if nodes else [], [_task(row, settings) for row in tables[-1]]
    for table, rows in zip(tables, found[-len(tables) :], strict=True):
        if not {*_ROOM, "gpus"} & set(table.titles):
            raise StowerError(f"{table.path}: its first row has none of cpus, memory and gpus")
        if not rows:
            raise StowerError(f"{table.path} has no rows")
    timed = not ignore_times and any(column in tables[-1].titles for column in _TIMES)
    first = min(task.submit for task in found[1])
    for task in found[1]:
        task.submit, task.duration = (
            (task.submit - first, task.duration) if timed else (0, math.inf)
        )
    notes = [f"{t.path}: ignoring the columns {', '.join(t.ignored)}" for t in tables if t.ignored]
    return Trace(*found, timed, notes)


def _nodes(table: Table) -> list[Node]:
    nodes: dict[str, Node] = {}
    for row in table:
        room = _room(row, row.number("gpus", lambda text: parse_int(text, 0, 1024), 0) * WHOLE)
        has_cpus, has_memory = (
            any(name.startswith(word) for name in table.titles) for word in ("cpu", "mem")
        )
        capacity = room + Resources(
            AMPLE.milli_cpus * (not has_cpus), AMPLE.memory * (not has_memory)
        )
        labels: dict[str, str] = row.get("labels", _labels, {})
        if "model" in row.cells:
            labels["gpu.model"] = row.cells["model"]
        count = row.number("count", lambda text: parse_int(text, 1, MOST_NODES), 1)
        for number in range(1, count + 1):
            given = row.cells.get("name")
            name = (
                (given if count == 1 else f"{given}-{number}")
                if given
                else f"node-{len(nodes) + 1}"
            )
            if name in nodes:
                raise row.error("name", f"{name[:80]!r} names an earlier node too")
            if len(nodes) >= MOST_NODES:
                raise row.error("count", f"the limit is {MOST_NODES} nodes")
            # A name that a real node could not have is kept as the label by which rules find it.
            known_as, named = (
                (name, {}) if is_name(name) else (f"row.{row.line}.{number}", {"node": name})
            )
            nodes[name] = Node(
                known_as,
                capacity,
                "-",
                (DOCKER,),
                site=row.cells.get("site", ""),
                labels=labels | named,
            )
    return list(nodes.values())


def _labels(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in re.split(r"[\s,;]+", text) if entry]
    if not all(key and equals for key, equals, _ in pairs):
        raise StowerError(f"{text[:80]!r} is not labels such as 'disk=ssd rack=3'")
    return {key: value for key, _, value in pairs}


def _task(row: Row, settings: FrameworkSettings) -> Task:
    room = _room(row, _gpus(row))
    if not any(name.startswith("cpu") for name in row.cells) and not room:
        room = Resources(settings.default_cpus)
    if not room:
        raise row.error("", "it asks for no CPUs, memory or GPUs")
    options = dict(
        row.get("labels", lambda text: job_options.read_options(_labels(text)), dict[str, Any]())
    )
    for column in _OPTIONS:
        field, parse = job_options.LABELS[f"stower.{column.replace('_', '-')}"]
        if column in row.cells:
            read = row.number if column in ("priority", "time_limit", "queue_timeout") else row.get
            options[field] = read(column, parse, None)
    if models := row.cells.get("gpu_spec"):
        allowed = "|".join(sorted({each.strip() for each in models.split("|")}))
        options["constraints"] = (*options.get("constraints", ()), Rule("gpu.model", allowed))
    if any(rule.key in ("container", "image") for rule in options.get("affinities", ())):
        raise row.error("affinity", "here it can be only about tasks' labels, as in app!=web")
    name = row.cells.get("name", f"line-{row.line}")
    spec = Spec("image", room, stop_timeout=0, labels=row.get("labels", _labels, {}))
    if "sticky" in options or "volume_size" in options:
        raise row.error("labels", "a simulated task has no volumes")
    try:
        spec = job_options.with_options(spec, options, settings)
    except StowerError as error:
        raise row.error("gang" if "gang" in row.cells else "labels", str(error)) from None
    if row.is_blank("submit"):
        raise row.error("submit", "it is empty; give seconds or a date")
    submit = row.number("submit", _moment, 0.0)
    duration = row.number("duration", parse_seconds, math.inf)
    if "deletion_time" in row.cells and "duration" not in row.cells:
        duration = row.number("deletion_time", _moment, 0.0) - row.number(
            "scheduled_time", _moment, submit
        )
        if duration < 0:
            raise row.error("deletion_time", "it is before the task began")
    return Task(name, spec, submit, duration)


def _moment(text: str) -> float:
    return read_moment(text, 0) if re.match(r"[0-9]{4}-", text) else parse_seconds(text)


def _gpus(row: Row) -> int:
    milli = row.number("gpus", parse_milli, 0)
    if milli > WHOLE and milli % WHOLE:
        raise row.error(
            "gpus", f"it takes whole GPUs or a part of one; did you mean {round(milli / WHOLE)}?"
        )
    if milli == WHOLE or "gpus" not in row.cells:
        return row.number("gpu_milli", lambda text: parse_int(text, 0, WHOLE), 0) or milli
    return milli


def _room(row: Row, milli_gpus: int) -> Resources:
    def whole(text: str) -> int:
        return parse_int(text, 0, 1 << 40)

    return Resources(
        row.number("cpu_milli", whole, 0) or row.number("cpus", parse_milli, 0),
        row.number("memory_mib", whole, 0) * MIB
        or row.number("memory_gib", lambda text: parse_bytes(f"{text}g"), 0)
        or row.number("memory", _memory, 0),
        milli_gpus,
    )


def _memory(text: str) -> int:
    """A bare number is MiB, unless no machine has so many."""
    bare = text[-1].isdecimal() and parse_bytes(text) < _LARGEST_IN_MIB
    return parse_bytes(f"{text}m" if bare else text)
