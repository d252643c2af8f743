"""What a status means for the task that it is about."""

import re
import signal

from stower.common.model.protocol import SIGKILL, Fault, TaskState
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.mesos.core.messages import Status

UNDER_WAY = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING")
# The last three states are not certain. If such a task turns up, it is killed as an orphan.
_GONE = ("TASK_DROPPED", "TASK_GONE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN", "TASK_LOST")
_ENDING = re.compile(
    r"(?:Command|Container) (?:exited with status ([0-9]{1,3})|terminated with signal ([^(]+))"
)
_SIGNALS = {signal.strsignal(number): number for number in range(1, 32)}


def exit_code(status: Status) -> int | None:
    """Return the exit code, which a Mesos executor gives only in the status's message."""
    if status.state == "TASK_FINISHED":
        return 0
    if not (match := _ENDING.match(status.message)):
        return None
    return int(match[1]) if match[1] else 128 + _SIGNALS.get(match[2].strip(), SIGKILL)


def _looks_like_oom(run: Run, status: Status, code: int) -> bool:
    """Whether a task with a memory limit died of a SIGKILL that neither we nor Mesos sent.

    Only Mesos's own containerizer gives a reason for an OOM kill, and only if it notices before
    the executor reports the exit. For a Docker container, the exit status is all that is known.
    """
    unasked = status.state == "TASK_FAILED" and run.grace is None
    return unasked and run.has_memory_limit and code == 128 + SIGKILL


def follow(runs: Runs, run: Run, status: Status) -> None:
    state = status.state
    message = status.message or status.state
    code = exit_code(status)
    if state == "TASK_RUNNING":
        runs.started(run, status.timestamp)
    elif state == "TASK_ERROR":
        runs.end(run, TaskState.FAILED, f"Mesos refused it: {message}")
    elif state in _GONE:
        runs.vanished(run, f"Mesos has lost it: {message}")
    elif state == "TASK_KILLED" and (run.grace is None or code is None):
        runs.vanished(run, f"Mesos killed it: {message}")
    elif state not in ("TASK_FINISHED", "TASK_FAILED", "TASK_KILLED"):
        return
    elif status.reason == "REASON_CONTAINER_LIMITATION_MEMORY":
        runs.exited(run, 128 + SIGKILL, status.timestamp, oom_killed=True)
    elif code is not None:
        runs.exited(run, code, status.timestamp, oom_killed=_looks_like_oom(run, status, code))
    elif run.started_at or status.reason == "REASON_RECONCILIATION":  # The task may have run.
        runs.end(run, TaskState.LOST, f"it failed, with no exit status: {message}")
    else:
        no_image = re.search(r"\bpull\b|manifest|[Ff]ailed to (fetch|provision)", message)
        runs.end(run, TaskState.DROPPED, message, Fault.IMAGE if no_image else Fault.UNKNOWN)
