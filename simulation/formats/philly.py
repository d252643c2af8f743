"""The `cluster_job_log` of Microsoft's Philly trace, which is JSON."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from stower.common.errors import StowerError
from stower.common.text.sheets import Record
from stower.simulation.columns import TASK_COLUMNS
from stower.simulation.formats.format import NEVER_RAN
from stower.simulation.table import Choices, Table

_TITLES = ["name", "user", "submit", "duration", "gpus", "nodes"]


class _Server(msgspec.Struct):
    gpus: list[str]


class _Attempt(msgspec.Struct):
    detail: list[_Server]
    start_time: str | None = None
    end_time: str | None = None


class _Job(msgspec.Struct):
    jobid: str
    user: str
    submitted_time: str
    attempts: list[_Attempt]


def is_json(start: list[str]) -> bool:
    return "".join("".join(start).split()).startswith(("[{", '{"'))


def read_philly(lines: Iterable[str], name: str, choices: Choices, flag: str) -> Table:
    """Each job is one row, and messages give its number in the list as its line."""
    table = Table(name, Record(1, _TITLES), TASK_COLUMNS, choices, flag)
    text = "".join(lines)
    try:
        jobs = msgspec.json.decode(text, type=list[_Job])
        table.add(Record(number, _cells(job)) for number, job in enumerate(jobs, 1))
    except (msgspec.MsgspecError, ValueError, TypeError) as error:
        raise StowerError(
            f"{name}: it is JSON, but not the Philly trace's list of jobs ({error}); save it as CSV"
        ) from None
    table.leave_out(lambda row: NEVER_RAN if row.is_blank("gpus") else "")
    return table


def _cells(job: _Job) -> list[str]:
    """A job lasts as long as its finished attempts together, and has the size of the last."""
    seconds, servers = 0.0, list[_Server]()
    for attempt in job.attempts:
        start, end = attempt.start_time or "None", attempt.end_time or "None"
        if "None" not in (start, end) and attempt.detail:
            took = datetime.fromisoformat(end) - datetime.fromisoformat(start)
            seconds += max(took.total_seconds(), 0)
            servers = attempt.detail
    gpus = sum(len(server.gpus) for server in servers)
    size = [str(gpus or ""), str(len(servers))]
    return [job.jobid, job.user, job.submitted_time, f"{seconds:.0f}", *size]
