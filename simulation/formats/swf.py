"""The Standard Workload Format of the Parallel Workloads Archive: 18 numbers for each job."""

import re
from collections.abc import Iterable, Iterator

from stower.common.errors import StowerError
from stower.common.text.sheets import Record
from stower.simulation.amounts import read_span
from stower.simulation.columns import vocabulary
from stower.simulation.formats.format import NEVER_RAN, keep_within_limit
from stower.simulation.table import Choices, Row, Table

_FIELDS = (
    "job submit wait run_time processors cpu_time used_memory requested_processors requested_time "
    "requested_memory status user group executable queue partition preceding_job think_time"
).split()
_WORDS = vocabulary(
    {
        "name": "job",
        "submit:s": "submit",
        "duration:s": "run_time",
        "cpus": "processors",
        "time_limit:s": "requested_time",
        **dict.fromkeys(("user", "status", "requested_processors", "requested_memory"), ""),
    },
    unused=" ".join(_FIELDS),
)
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]*)?")
_PARTIAL_RUNS = ("2", "3", "4")  # A job that was swapped out has these rows beside its summary.


def is_swf(start: list[str]) -> bool:
    """A file begins with comments such as `; Version: 2.2`, or else with its first job."""
    lines = [line.strip() for line in start if line.strip()]
    jobs = [line.split() for line in lines if not line.startswith(";")]
    if not jobs:
        return any(re.match(r";\s*\w+:", line) for line in lines)
    return len(jobs[0]) == len(_FIELDS) and all(map(_NUMBER.fullmatch, jobs[0]))


def read_swf(lines: Iterable[str], name: str, choices: Choices, flag: str) -> Table:
    table = Table(name, Record(1, _FIELDS), _WORDS, choices, flag)
    table.jobs_span_nodes = True
    table.add(_records(lines, name))
    for row in table.rows:
        if "requested_processors" in row.cells and "cpus" in table.titles:
            row.cells.setdefault("cpus", row.cells["requested_processors"])
    table.leave_out(_reason_to_leave_out)
    table.derive("memory", "requested_memory")
    for row in table.rows:
        cells = row.cells
        if "requested_memory" in cells and "memory" in table.titles:
            kib = float(cells["requested_memory"]) * float(cells.get("cpus", 1))
            cells.setdefault("memory", f"{kib:.0f}k")  # The format gives KiB for each processor.
        if limit := row.number("time_limit", read_span, 0.0):
            keep_within_limit(cells, row.number("duration", read_span, 0.0), limit)
        else:
            cells.pop("time_limit", None)
    return table


def _records(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        words = line.partition(";")[0].split()
        if not words:
            continue
        if len(words) != len(_FIELDS) or not all(map(_NUMBER.fullmatch, words)):
            raise StowerError(
                f"{name}, line {number}: {line.strip()[:80]!r} is not the {len(_FIELDS)} numbers "
                "of a job in the Standard Workload Format; write -1 for one that is unknown"
            )
        yield Record(number, ["" if word.startswith("-") else word for word in words])


def _reason_to_leave_out(row: Row) -> str:
    cells = row.cells
    if cells.get("status") in _PARTIAL_RUNS:
        return "for parts of jobs"
    if row.is_blank("duration") or (cells.get("duration") == "0" and cells.get("status") == "5"):
        return NEVER_RAN
    if row.is_blank("submit") or row.is_blank("cpus") or cells.get("cpus") == "0":
        return "for jobs whose arrival or size is unknown"
    return ""
