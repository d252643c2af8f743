"""The output of Slurm's `sacct --parsable2` or `--parsable`."""

import re

from stower.common.errors import StowerError
from stower.common.text.units import parse_int
from stower.simulation.amounts import read_bytes, read_milli, read_span
from stower.simulation.columns import vocabulary
from stower.simulation.formats.format import NEVER_RAN, Format, keep_within_limit
from stower.simulation.table import Row, Table

COMMAND = "sacct -a -X -P -o JobID,User,Submit,Start,Elapsed,Timelimit,AllocTRES,State"
_NO_VALUE = {"unknown", "none", "unlimited", "partition_limit", "invalid", "n/a", "(null)"}
_OWN_TITLES = set("alloctres reqtres alloccpus reqcpus reqmem jobidraw elapsedraw".split())
# Where several of sacct's fields can give one of our columns, the first that the file has is used.
_FALLBACKS = {
    "cpus": ("alloc_cpus", "n_cpus", "req_cpus"),
    "nodes": ("alloc_nodes", "n_nodes", "req_nodes"),
    "duration": ("elapsed_raw", "elapsed"),
    "time_limit": ("timelimit_raw",),
}
_OTHER_FIELDS = "alloc_tres req_tres alloc_gres req_gres req_mem state".split()
_WORDS = vocabulary(
    {
        "name": "JobID JobIDRaw",
        "user": "UID",
        **dict.fromkeys(("submit", "start", "end", "time_limit", *_OTHER_FIELDS), ""),
        **{field: "" for fields in _FALLBACKS.values() for field in fields},
        "timelimit_raw:min": "TimelimitRaw",
    },
    # Slurm's priority changes as a job waits, and means something else than ours.
    unused="JobName Account Partition QOS Priority Group Cluster ExitCode NodeList Eligible "
    "Constraints MaxRSS MaxVMSize AveRSS TotalCPU CPUTime CPUTimeRAW NTasks Suspended WorkDir",
)


def _matches(titles: set[str]) -> bool:
    return bool(titles & _OWN_TITLES) or {"jobid", "elapsed", "ncpus"} <= titles


def _convert(table: Table) -> None:
    for column, fields in _FALLBACKS.items():
        for field in fields:
            table.derive(column, field)
    for field in ("alloc_tres", "req_tres"):
        for column in ("cpus", "memory", "gpus", "nodes"):
            table.derive(column, field)
    table.derive("memory", "req_mem")
    table.derive("gpus", "alloc_gres")
    table.derive("gpus", "req_gres")
    table.gpus_advice = f"Export it with: {COMMAND}"
    table.jobs_span_nodes = "nodes" not in table.titles
    has_span = "duration" in table.titles or {"start", "end"} <= table.titles.keys()
    if not has_span or "submit" not in {*table.titles, *table.declined}:
        raise StowerError(
            f"{table.name}: it lacks Submit or Elapsed; {table.found}. Export it with: {COMMAND}"
        )

    for row in table.rows:
        row.cells = {
            column: text
            for column, text in row.cells.items()
            if column in ("name", "user") or text.lower() not in _NO_VALUE
        }
    seen: set[tuple[str | None, ...]] = set()
    table.leave_out(lambda row: _reason_to_leave_out(row, seen))
    if running := sum(row.cells.get("state") == "RUNNING" for row in table.rows):
        table.notes.append(
            f"{table.name}: jobs that were still running ({running}) end when it was written"
        )
    for row in table.rows:
        _rewrite(row, table)


def _reason_to_leave_out(row: Row, seen: set[tuple[str | None, ...]]) -> str:
    cells = row.cells
    if "." in cells.get("name", "") or ("name" not in cells and row.is_blank("user")):
        return "for steps of jobs"
    state = cells.get("state", "")
    took_no_time = not cells.get("elapsed", cells.get("elapsed_raw", "1")).strip("0:")
    was_withdrawn = state.startswith(("PENDING", "CANCELLED", "DEADLINE")) and took_no_time
    if was_withdrawn or row.is_blank("start") or (row.is_blank("alloc_tres") and took_no_time):
        return NEVER_RAN
    if "duration" not in cells and cells.keys().isdisjoint(("elapsed", "elapsed_raw", "end")):
        return "for jobs that have no end"
    # A job that spans the turn of a month is in the exports of both months.
    key = (cells.get("name", str(row.line)), cells.get("submit"), cells.get("start"))
    if key in seen:
        return "for jobs that are listed twice"
    seen.add(key)
    return ""


def _rewrite(row: Row, table: Table) -> None:
    cells = row.cells
    tres: dict[str, str] = {}
    for field in ("req_tres", "alloc_tres"):
        tres |= row.get(field, _read_tres, dict[str, str]())
    for column in ("cpus", "nodes"):
        for field in _FALLBACKS[column]:
            if count := row.get(field, _read_count, 0):
                tres.setdefault(column, str(count))
    nodes = int(tres.get("nodes", 1))
    if "req_mem" in cells and "memory" not in tres:
        size, per = row.get("req_mem", _read_requested_memory, (0, ""))
        if (per == "c" and "cpus" not in tres) or (per == "n" and size and "nodes" not in tres):
            raise row.error("req_mem", f"it needs the job's CPUs and nodes; export with: {COMMAND}")
        times = {"c": int(tres.get("cpus", 1)), "n": nodes, "": 1}[per]
        tres["memory"] = f"{size * times}b"
    if gpus := row.get("alloc_gres", _count_gpus, 0) or row.get("req_gres", _count_gpus, 0) * nodes:
        tres.setdefault("gpus", str(gpus))
    for column, text in tres.items():
        if column not in table.declined:
            cells.setdefault(column, text)

    for field in _FALLBACKS["duration"]:
        if field in cells:
            cells.setdefault("duration", f"{row.get(field, _read_elapsed, 0.0):f}s")
    limit = row.get("time_limit", _read_elapsed, 0.0) or row.number("timelimit_raw", read_span, 0.0)
    cells.pop("time_limit", None)
    if limit and "time_limit" not in table.declined:
        keep_within_limit(cells, row.number("duration", read_span, 0.0), limit)


def _read_tres(text: str) -> dict[str, str]:
    """Read a list such as `cpu=4,gres/gpu=2,mem=32G,node=1`, whose amounts are the whole job's."""
    entries = [entry.partition("=") for entry in text.split(",")]
    if not all(equals and value for _, equals, value in entries):
        raise StowerError(f"{text[:80]!r} is not a list such as cpu=4,mem=32G; use sacct -P")
    tres = {key: value for key, _, value in entries}
    cells = {
        column: str(_read_count(tres[key]))
        for key, column in (("cpu", "cpus"), ("node", "nodes"), ("gres/gpu", "gpus"))
        if key in tres
    }
    if typed := [_read_count(tres[key]) for key in tres if key.startswith("gres/gpu:")]:
        cells.setdefault("gpus", str(sum(typed)))
    if "mem" in tres:
        cells["memory"] = f"{read_bytes(tres['mem'])}b"
    return cells


def _read_count(text: str) -> int:
    """sacct shortens 2048 to 2K."""
    return read_milli(text[:-1]) * 1024 // 1000 if text.endswith("K") else parse_int(text)


def _read_requested_memory(text: str) -> tuple[int, str]:
    """Before Slurm 21.08, the size ended in `c` if it was for each CPU, and `n` for each node."""
    per = text[-1] if text[-1] in "cn" else ""
    return read_bytes(text.removesuffix(per).removesuffix("?")), per


def _count_gpus(text: str) -> int:
    """Read an older Slurm's list of generic resources, such as `gpu:v100:2,mps:1`."""
    entries = (entry.split(":") for entry in text.split(","))
    return sum(
        parse_int(parts[-1]) if parts[-1].isdecimal() else 1
        for parts in entries
        if parts[0] == "gpu"
    )


def _read_elapsed(text: str) -> float:
    """Slurm writes [DAYS-][HOURS:]MINUTES:SECONDS."""
    return read_span(f"0:{text}" if re.fullmatch(r"[0-9]{2}:[0-9.]+", text) else text)


SACCT = Format(_matches, _WORDS, _convert)
