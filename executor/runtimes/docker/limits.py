"""The limits and weights that a container gets on an engine, besides those that it declares."""

from collections.abc import Mapping
from typing import Any

from stower.common.docker.limits import declared_resources
from stower.common.model.protocol import MEMORY_LIMIT
from stower.common.model.resources import Resources
from stower.executor.runtimes.docker.capabilities import Capabilities
from stower.executor.runtimes.limits import ContainerLimits, cpu_shares, oom_score_adj

Json = dict[str, Any]
_LOG_FILES = 4


def for_create(
    host: Json, booked: Resources, limits: ContainerLimits, engine: Capabilities
) -> tuple[Json, list[str]]:
    """Return the HostConfig that the engine gets, and a warning for each option overruled."""
    changes = updatable_limits(host, booked, limits, engine)
    # Only an operator, or a user with the permission, can have asked for less than zero.
    if 0 <= (host.get("OomScoreAdj") or 0) < (least := least_oom_score_adj(host, booked, engine)):
        changes["OomScoreAdj"] = least
    if log_config := _rotating_log(host.get("LogConfig") or {}, limits.log_bytes, engine):
        changes["LogConfig"] = log_config
    return host | changes, overruled(host, changes)


def updatable_limits(
    host: Mapping[str, Any], booked: Resources, limits: ContainerLimits, engine: Capabilities
) -> Json:
    """Return the fields of a HostConfig that must change, of those that an update can change."""
    changes = {}
    shares = host.get("CpuShares") or 0
    # Shares are the booking itself unless there is a hard limit, which overrules them.
    hard_limit = declared_resources({**host, "CpuShares": 0}).milli_cpus
    milli_cpus = hard_limit or (0 if shares else booked.milli_cpus)
    if engine.has_cpu_shares and milli_cpus and shares != cpu_shares(milli_cpus):
        changes["CpuShares"] = cpu_shares(milli_cpus)
    is_bounded = 0 < (host.get("PidsLimit") or 0) <= limits.processes
    if engine.has_pids_limit and limits.processes and not is_bounded:
        changes["PidsLimit"] = limits.processes
    return changes


def least_oom_score_adj(host: Mapping[str, Any], booked: Resources, engine: Capabilities) -> int:
    """A container with a memory limit cannot exceed its booking, so it is killed last."""
    if host.get("Memory") and MEMORY_LIMIT not in engine.lacks:
        return 0
    return oom_score_adj(declared_resources(host).memory or booked.memory, engine.memory)


def overruled(asked: Mapping[str, Any], changes: Mapping[str, Any]) -> list[str]:
    texts = {
        "CpuShares": "--cpu-shares is {}, since the weight follows the CPUs that are booked",
        "PidsLimit": "--pids-limit is {}, the most that this node allows",
        "OomScoreAdj": "--oom-score-adj is {}, the least for the memory that is booked",
    }
    return [
        text.format(changes[field])
        for field, text in texts.items()
        if asked.get(field) and field in changes
    ]


def _rotating_log(given: Json, log_bytes: int, engine: Capabilities) -> Json | None:
    """Bound the drivers that write files without end. The driver `local` rotates by itself."""
    options = given.get("Config") or {}
    driver = given.get("Type") or engine.log_driver
    if not log_bytes or "max-size" in options:
        return None
    if engine.is_podman and driver in ("", "json-file", "k8s-file"):  # It keeps only one file.
        return given | {"Config": options | {"max-size": str(log_bytes)}}
    if driver != "json-file":
        return None
    asked_files = str(options.get("max-file", ""))
    files = max(int(asked_files), 1) if asked_files.isdecimal() else _LOG_FILES
    rotation = {"max-size": str(max(log_bytes // files, 1)), "max-file": str(files)}
    return {"Type": driver, "Config": rotation | options}
