"""Converts the JSON of a container's status from the flat form of formats 1 and 2 to format 3.

This works on plain JSON and imports no model, so that later changes to the model cannot change it.
"""

from typing import Any

Json = dict[str, Any]

_SIGKILL = 9
_UNCHANGED = (
    "choice slot claimed turn queued_at attempts restarts quick_exits preemptions readers "
    "remove_volumes"
).split()


def typed_status(old: Json) -> Json:
    new = _picked(old, *_UNCHANGED)
    new["desired"] = _desired(old)
    new["run"] = _run(old)
    new["binding"] = _picked(old, "node", "instance", "devices", "gpu_ids")
    new["binding"]["has_files"] = old.get("on_node", False)
    new["observed"] = _picked(old, "started_at", "oom_killed", "health", "details", "lost")
    new["observed"]["task"] = old.get("last_run", "")
    new["hidden"] = old.get("removal") == "unconfirmed"
    if old.get("finished_at") or old.get("exit_code") or old.get("error"):
        result = _picked(old, "exit_code", "error", "node", "started_at", "finished_at")
        if old.get("phase", "created") == "created":  # A time of finishing now means an exit.
            result.pop("finished_at", None)
        new["result"] = result | {"outcome": _outcome(old)}
    return new


def _picked(old: Json, *names: str) -> Json:
    return {name: old[name] for name in names if name in old}


def _is_active(old: Json) -> bool:
    return old.get("phase", "created") not in ("created", "exited")


def _desired(old: Json) -> str:
    if old.get("removal", "none") != "none":
        return "remove"
    is_stopped_by_user = old.get("stopped") and not old.get("cause")
    return (
        "run" if old.get("start_again") or (_is_active(old) and not is_stopped_by_user) else "stop"
    )


def _run(old: Json) -> Json:
    """The framework blocks a queued container itself, if it has to wait for others."""
    phase = old.get("phase", "created")
    if not old.get("task"):
        return {"phase": phase}
    if not _is_active(old):
        return {"phase": "installing", "task": old["task"]}
    run = {"phase": phase, "stops": _stops(old), "gang_attempt": old.get("muster", "")}
    of_phase = ("released",) if phase == "launching" else ("deadline", "pid", "paused", "signals")
    return run | _picked(old, "task", "claim", *of_phase)


def _stops(old: Json) -> list[Json]:
    """The time of a stop was not stored. The start of the run stands in for it."""
    if not (kill := old.get("kill")):
        return []
    stop = {
        "at": old.get("started_at", 0.0),
        "signal": kill.get("signal", _SIGKILL),
        "grace": kill.get("grace_seconds"),
    }
    cause = old.get("cause", "")
    if cause:
        # A stop without a grace period would never end the run. The time limit then orders another.
        is_limit = "time limit" in cause and stop["grace"] is not None
        stops = [stop | {"reason": "time-limit" if is_limit else "dependency", "message": cause}]
    elif old.get("stopped"):
        return [stop | {"reason": "user"}]
    elif old.get("moving"):
        # Likewise, without this stop the container can be chosen as a victim again.
        return [stop | {"reason": "eviction"}] if stop["grace"] is not None else []
    else:
        return [stop | {"reason": "gang-retry"}]
    return [*stops, {"reason": "user"}] if old.get("start_again") else stops


def _outcome(old: Json) -> str:
    if old.get("lost"):
        return "lost"
    if "reached its time limit" in old.get("error", ""):
        return "timed-out"
    if old.get("stopped"):
        return "stopped"
    if not old.get("exit_code"):
        return "succeeded"
    return "out-of-memory" if old.get("oom_killed") else "failed"
