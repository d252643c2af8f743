"""The output of `stower history --format csv`. Each run that began is one task."""

from collections import defaultdict
from collections.abc import Iterator

from stower.common.api.history import FIELDS
from stower.common.text.dates import parse_date
from stower.common.text.units import parse_int
from stower.simulation.amounts import read_span
from stower.simulation.columns import TASK_COLUMNS, vocabulary
from stower.simulation.formats.format import NEVER_RAN, Format
from stower.simulation.table import Row, Table

_GANG_START_SECONDS = 5.0  # The members of a gang start within so long, by their nodes' clocks.
_WORDS = (
    TASK_COLUMNS
    | vocabulary({}, unused=" ".join(FIELDS))
    | vocabulary(
        {
            **dict.fromkeys("name user cpus gpus suspended_seconds".split(), ""),
            **dict.fromkeys("gang gang_size job index".split(), ""),
            "memory:b": "memory",
            "submit": "queued_at",
            "start": "started_at",
            "duration": "seconds",
        }
    )
)


def _convert(table: Table) -> None:
    table.leave_out(lambda row: NEVER_RAN if row.is_blank("start") else "")
    table.rows.reverse()  # The history has the latest run first, and a tie goes to the earlier row.
    namesakes: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in table.rows:
        if suspended := row.number("suspended_seconds", read_span, 0.0):
            row.cells["duration"] = f"{max(_seconds(row) - suspended, 0):f}s"
        if "gang" in row.cells:
            namesakes[_gang_key(row)].append(row)
    for rows in namesakes.values():
        for members in _started_together(rows):
            for row in members:
                row.cells["gang"] = f"line-{members[0].line}:{len(members)}"


def _gang_key(row: Row) -> tuple[object, ...]:
    """Return what the runs of one gang have in common. An array may consist of several gangs."""
    key = (row.cells.get("user"), row.cells["gang"])
    if "index" not in row.cells:
        return key
    size = row.number("gang_size", parse_int, 0)
    return (*key, row.cells.get("job"), row.number("index", parse_int, 0) // size if size else 0)


def _started_together(rows: list[Row]) -> Iterator[list[Row]]:
    """Tell apart the attempts of a gang, and gangs that had the same name one after another."""
    members: list[Row] = []
    first_start = last_end = 0.0
    for row in sorted(rows, key=_start):
        start = _start(row)
        if members and (start >= last_end or start > first_start + _GANG_START_SECONDS):
            yield members
            members = []
        if not members:
            first_start = last_end = start
        members.append(row)
        last_end = max(last_end, start + _seconds(row))
    yield members


def _start(row: Row) -> float:
    return row.get("start", parse_date, 0.0)


def _seconds(row: Row) -> float:
    return row.number("duration", read_span, 0.0)


HISTORY = Format(
    lambda titles: {"queuedat", "startedat", "seconds", "outcome"} <= titles, _WORDS, _convert
)
