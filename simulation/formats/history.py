"""The output of `stower history --format csv`. Each run that began is one task."""

from collections import defaultdict

from stower.common.api.history import FIELDS
from stower.simulation.amounts import read_span
from stower.simulation.columns import vocabulary
from stower.simulation.formats.format import NEVER_RAN, Format
from stower.simulation.table import Row, Table

_WORDS = vocabulary({}, unused=" ".join(FIELDS)) | vocabulary(
    {
        **dict.fromkeys(("name", "user", "cpus", "gpus", "priority", "time_limit"), ""),
        "memory:b": "memory",
        "submit": "queued_at",
        "start": "started_at",
        "duration": "seconds",
        "suspended_seconds": "",
        "gang": "",
        "attempt": "",
        "run": "",
        "job": "",
    }
)


def _convert(table: Table) -> None:
    table.leave_out(lambda row: NEVER_RAN if row.is_blank("start") else "")
    gangs: dict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for row in table.rows:
        if suspended := row.number("suspended_seconds", read_span, 0.0):
            seconds = max(row.number("duration", read_span, 0.0) - suspended, 0)
            row.cells["duration"] = f"{seconds:f}s"
        if "gang" in row.cells:
            gangs[tuple(map(row.cells.get, ("user", "gang", "job", "run")))].append(row)
    for members in gangs.values():
        for row in members:
            row.cells["gang"] = f"line-{members[0].line}:{len(members)}"


HISTORY = Format(lambda titles: {"queuedat", "startedat", "seconds"} <= titles, _WORDS, _convert)
