"""Kills what an ended job has left behind, even if that has left the job's process group.

The keeper is a subreaper, so each orphan of a job passes to the keeper's main thread. That thread
starts no job, so it has no other children. An inherited variable tells which job an orphan is of.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections import Counter

JOB_VARIABLE = "_STOWER_JOB"
_PR_SET_CHILD_SUBREAPER = 36


class Orphans:
    """Make this before any other thread, so that all of them leave SIGCHLD to its thread."""

    def __init__(self) -> None:
        self._runs: Counter[str] = Counter()  # A job has one run, and one more for each exec.
        self._counting = threading.Lock()
        self._reaping = threading.Lock()  # No process id is signalled after it may be reused.
        self._jobs: dict[int, str] = {}
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        threading.Thread(target=self._follow_exits, daemon=True).start()

    def run_begins(self, job: str) -> None:
        with self._counting:
            self._runs[job] += 1

    def run_ended(self, job: str) -> None:
        """Return at once, since a process that hangs on a file server can take long to die."""
        with self._counting:
            self._runs[job] -= 1
            if not self._runs[job]:
                del self._runs[job]
        if _children():
            threading.Thread(target=self._reap).start()

    def _follow_exits(self) -> None:
        while True:
            signal.sigwait([signal.SIGCHLD])
            self._reap()

    def _reap(self) -> None:
        """Collect the orphans that have exited, and kill those of ended jobs."""
        with self._reaping:
            # The children of each process that is collected are the next orphans.
            while ended := [pid for pid in _children() if _has_exited(pid) or self._kill(pid)]:
                for pid in ended:
                    os.waitpid(pid, 0)
                    self._jobs.pop(pid, None)

    def _kill(self, pid: int) -> bool:
        """Kill an orphan if its job has ended, and return whether it was killed."""
        job = self._jobs[pid] = self._jobs.get(pid) or _job_of(pid)
        if job and job not in self._runs:
            with contextlib.suppress(PermissionError):  # It may have become root, through sudo.
                os.kill(pid, signal.SIGKILL)
                return True
        return False


def _has_exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _job_of(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        for entry in os.fsdecode(file.read()).split("\0"):
            name, _, value = entry.partition("=")
            if name == JOB_VARIABLE:
                return value
    return ""


def _children() -> list[int]:
    # A kernel that was built without CONFIG_PROC_CHILDREN has no such file.
    with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as file:
        return [int(pid) for pid in file.read().split()]
    return []
