"""The nodes and tasks of a simulation, read from their files."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from stower.common.config.settings import FrameworkSettings
from stower.common.errors import StowerError
from stower.common.model.protocol import Node
from stower.common.model.values import replace
from stower.common.text.units import parse_int, plural
from stower.framework.core.model.option_values import Gang
from stower.framework.core.model.spec import Spec
from stower.simulation import unknown_columns
from stower.simulation.amounts import read_span
from stower.simulation.columns import (
    MOMENTS,
    NODE_COLUMNS,
    OPTION_COLUMNS,
    TASK_COLUMNS,
    Vocabulary,
    squashed,
)
from stower.simulation.formats.reading import read_node_table, read_task_table
from stower.simulation.nodes import nodes_of
from stower.simulation.specs import specs_of
from stower.simulation.table import MOST_ROWS, Choices, Row, Table
from stower.simulation.timestamps import Timestamps

_SPEC_COLUMNS = {
    *"cpus memory memory_per_node gpus gpu_milli model nodes labels".split(),
    *OPTION_COLUMNS,
}


@dataclass(slots=True)
class Task:
    name: str
    spec: Spec
    submit: float = 0.0
    duration: float = math.inf

    # The simulation records here what became of the task.
    started: float | None = None  # This is the first start, if there were several.
    ended: float | None = None
    node: str = ""
    devices: tuple[int, ...] = ()
    preemptions: int = 0
    lost_seconds: float = 0.0  # Preemptions have thrown away so much of its work.
    refusal: str = ""


@dataclass(slots=True)
class Trace:
    nodes: list[Node]
    tasks: list[Task]
    timed: bool
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Hints:
    """What the user says of the files, where the files do not say it themselves."""

    task_columns: Choices = field(default_factory=dict)
    node_columns: Choices = field(default_factory=dict)
    date_order: str | None = None


def read_trace(
    nodes: Path | None,
    tasks: Path,
    settings: FrameworkSettings,
    ignore_times: bool,
    hints: Hints | None = None,
) -> Trace:
    hints = hints or Hints()
    all_nodes, notes = [], []
    if nodes:
        node_table = read_node_table(nodes, hints.node_columns)
        _check(node_table, NODE_COLUMNS)
        all_nodes, notes = nodes_of(node_table), node_table.notes

    table = read_task_table(tasks, hints.task_columns)
    _check(table, TASK_COLUMNS)
    if any(node.capacity.milli_gpus for node in all_nodes):
        unknown_columns.check_gpus(table)
    timestamps = None
    if not ignore_times:
        unknown_columns.check_times(table)
        if not table.titles.keys().isdisjoint(("submit", "duration", "end")):
            timestamps = Timestamps(table, hints.date_order)
    if hints.date_order and not timestamps:
        table.notes.append(f"{table.name} has no date that needs --date-order")
    widest = max((node.capacity.milli_cpus for node in all_nodes), default=None)
    all_tasks = _tasks(table, settings, timestamps, widest if table.jobs_span_nodes else None)

    first = min(task.submit for task in all_tasks)
    for task in all_tasks:
        # A float holds a date only to about a microsecond, and that error must not cause a wait.
        task.submit = round(task.submit - first, 6)
    if timestamps:
        _note_missing_times(table, all_tasks)
    _note_missing_sizes(table)
    _note_similar_users(table)
    return Trace(all_nodes, all_tasks, timestamps is not None, notes + table.notes)


def _check(table: Table, words: Vocabulary) -> None:
    unknown_columns.check_sizes(table, words)
    if not table.rows:
        raise StowerError("; ".join([f"{table.name} has no rows", *table.notes]))
    if table.unknown:
        table.notes.append(f"{table.name}: ignoring the columns {', '.join(table.unknown)}")


def _tasks(
    table: Table, settings: FrameworkSettings, timestamps: Timestamps | None, widest: int | None
) -> list[Task]:
    tasks: list[Task] = []
    gangs = 0
    columns = [column for column in table.titles if column in _SPEC_COLUMNS]
    known: dict[tuple[str | None, ...], list[Spec]] = {}  # Most rows ask for what another did.
    for row in table.rows:
        if row.cells.keys() <= {"name"} and len(table.header.filled) > 1:
            raise row.error("", "it gives no size; give one, or delete a line that is not a task")
        key = tuple(map(row.cells.get, columns))
        if key not in known:
            known[key] = specs_of(row, settings, widest)
        members = known[key]
        submit, duration = _times(row, timestamps) if timestamps else (0.0, math.inf)
        count = row.number("count", lambda text: parse_int(text, 1, MOST_ROWS), 1)
        if len(tasks) + count * len(members) > MOST_ROWS:
            raise row.error("", f"the limit is {MOST_ROWS} tasks")

        specs = []
        for _ in range(count):
            if len(members) > 1:
                gangs += 1
                gang = Gang(f"line-{row.line}.{gangs}", len(members))
                specs += [replace(member, gang=gang) for member in members]
            else:
                specs += members
        name = row.cells.get("name", f"line-{row.line}")
        for number, spec in enumerate(specs):
            tasks.append(
                Task(f"{name}-{number}" if len(specs) > 1 else name, spec, submit, duration)
            )
    if gangs:
        table.notes.append(
            f"{table.name}: split {plural(gangs, 'job')} on several nodes into a task for each node"
        )
    return tasks


def _times(row: Row, timestamps: Timestamps) -> tuple[float, float]:
    """Return when a task arrives, and for how long it runs."""
    if row.is_blank("submit"):
        raise row.error("submit", "it is empty; give seconds or a date")
    submit = timestamps.read(row, "submit", 0.0)
    if "duration" in row.cells or "end" not in row.cells:
        return submit, row.number("duration", read_span, math.inf)
    duration = timestamps.read(row, "end", 0.0) - timestamps.read(row, "start", submit)
    if duration < 0:
        raise row.error("end", "it is before the task began")
    return submit, round(duration, 6)


def _note_missing_times(table: Table, tasks: list[Task]) -> None:
    if "submit" not in table.titles:
        table.notes.append(f"{table.name} has no arrivals, so all tasks arrive at once")
    if table.titles.keys() & {*MOMENTS, "duration"} == {"submit", "end"}:
        table.notes.append(
            f"{table.name} has no starts, so a task runs from its arrival to its end"
        )
    if endless := sum(task.duration == math.inf for task in tasks):
        table.notes.append(
            f"{table.name}: tasks with no duration ({endless}) end only at a time limit"
        )


def _note_missing_sizes(table: Table) -> None:
    for column in ("cpus", "memory"):
        blanks = [row for row in table.rows if row.is_blank(column) and "flavor" not in row.cells]
        if 0 < len(blanks) < len(table.rows):
            table.notes.append(
                f"{table.name}, line {blanks[0].line}: no {column} given, in "
                f"{plural(len(blanks), 'row')} in all; they count as asking for none"
            )


def _note_similar_users(table: Table) -> None:
    spellings = defaultdict(list)
    for user in sorted({row.cells["user"] for row in table.rows if "user" in row.cells}):
        spellings[squashed(user)].append(user)
    if alike := next((users for users in spellings.values() if len(users) > 1), None):
        table.notes.append(f"{table.name}: {alike[0]!r} and {alike[1]!r} count as two users")
