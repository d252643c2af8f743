"""What the state of one of our pods means for its task."""

from stower.common.protocol import Fault, TaskState
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.kubernetes.core.objects import Own, Process, seconds

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_NO_START = ("StartError", "ContainerCannotRun")
_NOT_SEEN = "ContainerStatusUnknown"  # A kubelet makes this end up, if it has found no container.


def lacked_room(own: Own) -> bool:
    return own.reason.startswith("OutOf") or own.reason == "NodePorts"


def follow(runs: Runs, run: Run, own: Own, pod_ended: bool) -> None:
    waiting, running, ended = own.state.waiting, own.state.running, own.state.terminated
    if running:
        runs.started(run, seconds(running.started_at))
    if ended and ended.reason in _NO_START:
        runs.end(run, TaskState.FAILED, ended.message or ended.reason)
    elif ended and ended.reason != _NOT_SEEN:
        _exited(runs, run, own, ended)
    elif pod_ended or ended:
        if run.started_at or run.grace is not None or interference(own):
            runs.vanished(run, interference(own) or f"its pod has failed: {own.message}")
        else:
            message = f"{run.node} refused its pod: {own.message or own.reason}"
            runs.end(
                run, TaskState.DROPPED, message, Fault.NONE if lacked_room(own) else Fault.NODE
            )
    elif waiting and not run.started_at:
        if waiting.reason in _NO_IMAGE:
            runs.end(run, TaskState.DROPPED, waiting.message or waiting.reason, Fault.IMAGE)
        elif waiting.reason in _NO_CONTAINER:
            runs.end(run, TaskState.FAILED, waiting.message or waiting.reason)


def interference(own: Own) -> str:
    if own.disruption or own.reason == "Evicted":
        return f"its pod was evicted: {own.disruption or own.message}"
    return "its pod was deleted" if own.deleting else ""


def _exited(runs: Runs, run: Run, own: Own, ended: Process) -> None:
    runs.started(run, seconds(ended.started_at))
    if run.grace is None and interference(own):  # Its exit status says nothing of its work.
        runs.vanished(run, interference(own))
    else:
        at = seconds(ended.finished_at)
        runs.exited(run, ended.exit_code, at, oom_killed=ended.reason == "OOMKilled")
