"""The published traces whose columns mean something else than they would in a plain list."""

from stower.common.errors import StowerError
from stower.simulation.columns import TASK_COLUMNS, vocabulary
from stower.simulation.formats.format import NEVER_RAN, Format
from stower.simulation.table import Row, Table


def _unfinished(row: Row) -> str:
    if row.is_blank("submit") or row.is_blank("start"):
        return NEVER_RAN
    return "for jobs that have no end" if row.is_blank("end") else ""


def _convert_alibaba_2020(table: Table) -> None:
    table.leave_out(_unfinished)
    table.notes.append(f"{table.name}: this trace has no arrivals, so tasks arrive as they started")


def _convert_alibaba_2023(table: Table) -> None:
    """A pod that was never scheduled counts too, with the time from its creation to its end."""
    for row in table.rows:
        if "submit" in row.cells:
            row.cells.setdefault("start", row.cells["submit"])


def _convert_helios(table: Table) -> None:
    def reason(row: Row) -> str:
        has_size = any(row.cells.get(column, "0").strip("0.") for column in ("cpus", "gpus"))
        return _unfinished(row) or ("" if has_size else "for jobs that have no size")

    table.leave_out(reason)


def _refuse_google(table: Table) -> None:
    raise StowerError(
        f"{table.name}: like Google's traces, it has a row for each event, and sizes that are "
        f"fractions of an unknown machine; {table.found}. Make a list with one row for each task, "
        "and the columns cpus, memory, submit and duration"
    )


ALIBABA_2020 = Format(
    lambda titles: {"plancpu", "plangpu"} <= titles,
    TASK_COLUMNS
    | vocabulary(
        {
            "cpus:percent": "plan_cpu",
            "gpus:percent": "plan_gpu",
            "memory:gb": "plan_mem",
            "count": "inst_num",
            "submit:s": "start_time",
            "end:s": "end_time",
        },
        unused="gpu_type",  # This is the model that the task got, not one that it asked for.
    ),
    _convert_alibaba_2020,
)
ALIBABA_2023 = Format(
    lambda titles: {"creationtime", "deletiontime"} <= titles,
    TASK_COLUMNS
    | vocabulary(
        {"submit:s": "creation_time", "start:s": "scheduled_time", "end:s": "deletion_time"}
    ),
    _convert_alibaba_2023,
)
# Acme's trace has these columns too. In its Kalos cluster, `duration` includes the wait.
HELIOS = Format(
    lambda titles: {"gpunum", "nodenum", "submittime", "starttime", "endtime"} <= titles,
    TASK_COLUMNS
    | vocabulary({}, "duration queue vc type gpu_time fail_time stop_time shared_mem_per_pod"),
    _convert_helios,
)
GOOGLE = Format(
    lambda titles: {"eventtype", "cpurequest"} <= titles or {"collectionid", "type"} <= titles,
    TASK_COLUMNS,
    _refuse_google,
)
