"""Kills what an ended job has left behind, even if that has left the job's process group.

A job's first process is a subreaper, so the job's orphans stay its children while it lives. When it
ends, they pass to the keeper's main thread. That thread starts no job, so it has no other children.
"""

import contextlib
import ctypes
import os
import signal
import threading

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_killing = threading.Lock()  # Only one thread reaps, so no id is signalled after it may be reused.


def adopt_orphans() -> None:
    """Make this process the parent of its orphaned descendants. That lasts across an exec."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_orphans() -> None:
    """Return at once, since a process that hangs on a file server can take long to die."""
    if _orphans():
        threading.Thread(target=_kill_all).start()


def _kill_all() -> None:
    with _killing:
        while killed := [pid for pid in _orphans() if _kill(pid)]:
            for pid in killed:
                os.waitpid(pid, 0)  # Its own children are the next orphans.


def _kill(pid: int) -> bool:
    with contextlib.suppress(PermissionError):  # It may have become root, through sudo.
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def _orphans() -> list[int]:
    # A kernel that was built without CONFIG_PROC_CHILDREN has no such file.
    with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as file:
        return [int(pid) for pid in file.read().split()]
    return []
