"""What the state of one of our pods means for its task."""

import re

from stower.common.model.protocol import Fault, TaskState
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.kubernetes.core.objects import (
    ContainerStateDetails,
    OwnPodStatus,
    seconds,
)

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_NO_START = ("StartError", "ContainerCannotRun")
# A kubelet gives this reason when it has found no container for a pod.
_NOT_SEEN = "ContainerStatusUnknown"
# A kubelet retries after any error. Only the error's text tells whether that may help.
_WILL_NOT_PULL = re.compile(
    "not found|not present|does not exist|denied|unauthorized|forbidden|"
    "manifest unknown|no match for|invalid",
    re.IGNORECASE,
)
_MAY_PASS = re.compile("deadline exceeded|time(d )?out|is reserved|already in use|[Uu]navailable")


def lacked_room(own: OwnPodStatus) -> bool:
    return own.reason.startswith("OutOf") or own.reason == "NodePorts"


def was_refused(run: Run, own: OwnPodStatus) -> bool:
    """Whether a node refused an ended run's pod. A node under pressure says "Evicted"."""
    turned_away = own.reason or own.deleting
    return bool(turned_away) and not run.started_at and run.grace is None


def follow(runs: Runs, run: Run, own: OwnPodStatus, pod_ended: bool) -> None:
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
        _waiting(runs, run, waiting.reason, waiting.message or waiting.reason)


def _waiting(runs: Runs, run: Run, reason: str, message: str) -> None:
    if reason in _NO_IMAGE and _WILL_NOT_PULL.search(f"{reason} {message}"):
        runs.end(run, TaskState.DROPPED, message, Fault.IMAGE)
    elif reason in _NO_CONTAINER and not _MAY_PASS.search(message):
        runs.end(run, TaskState.FAILED, message)
    elif reason in (*_NO_IMAGE, *_NO_CONTAINER):
        runs.delayed(run, message)


def interference(own: OwnPodStatus) -> str:
    if own.disruption or own.reason == "Evicted":
        return f"its pod was evicted: {own.disruption or own.message}"
    return "its pod was deleted" if own.deleting else ""


def _exited(runs: Runs, run: Run, own: OwnPodStatus, ended: ContainerStateDetails) -> None:
    runs.started(run, seconds(ended.started_at))
    # The pod was evicted or deleted, so its exit status says nothing of its work.
    if run.grace is None and interference(own):
        runs.vanished(run, interference(own))
    else:
        at = seconds(ended.finished_at)
        runs.exited(run, ended.exit_code, at, oom_killed=ended.reason == "OOMKilled")
