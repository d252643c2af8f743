"""A container as `docker inspect` shows it."""

from stower.common.docker.mounts import named_volumes, with_volumes_renamed
from stower.common.docker.times import show_time
from stower.common.docker.words import words
from stower.common.model.protocol import HOST, NETWORK, VOLUME, SharedData
from stower.framework.api.translate import blanks
from stower.framework.api.translate.attachments import shown_mounts, shown_name
from stower.framework.api.translate.views import (
    Json,
    command_of,
    config_of,
    details_of,
    endpoints_of,
    exec_id,
    image_id,
    labels_of,
    mounts_of,
    node_address,
    outcome_word,
    room,
    shown_address,
    state_word,
    without_keys,
)
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.status import Phase, Running
from stower.framework.core.queries.queries import Queries


def inspection(
    queries: Queries, container: ContainerView, engine: Json | None, reason: str, size: bool
) -> Json:
    """Lay our record of a container over what its engine says, if it has one that answers."""
    found = engine or _from_record(container)
    if size:
        found = blanks.filled(found, blanks.SIZES)
    spec, status = container.spec, container.status
    word, address = state_word(container), node_address(queries, container)
    found["State"] |= {
        "Status": word,
        "Running": status.public_phase in (Phase.RUNNING, Phase.RESTARTING),
        "Paused": status.paused,
        "Restarting": word == "restarting",
        "OOMKilled": status.observed.oom_killed,
        "Dead": False,
        "Pid": status.run.pid if isinstance(status.run, Running) else 0,
        "ExitCode": status.exit_code,
        "Error": status.error,
        "StartedAt": show_time(status.started_at),
        "FinishedAt": show_time(status.finished_at),
    }
    found["Config"]["Labels"] = labels_of(container, details_of(container))
    found["Config"]["Image"] = spec.image
    if env := found["Config"].get("Env"):  # A client that copies a container must not copy this.
        own = [each for each in env if not each.startswith("STOWER_ATTEMPT=")]
        found["Config"]["Env"] = own or None
    found["ExecIDs"] = [exec_id(each, container) for each in found.get("ExecIDs") or ()] or None
    settings = found["NetworkSettings"]
    settings["Networks"] = endpoints_of(queries, container, settings.get("Networks"))
    for field in ("Links", "VolumesFrom"):
        if entries := found["HostConfig"].get(field):
            found["HostConfig"][field] = list(map(without_keys, entries))
    found["Mounts"] = shown_mounts(queries, container, found.get("Mounts") or [])
    found["HostConfig"] |= _with_given_names(queries, container, found["HostConfig"])
    found["HostConfig"] |= _as_given(queries, config_of(container)) | {
        "AutoRemove": spec.auto_remove,
        "RestartPolicy": {"Name": spec.restart.value, "MaximumRetryCount": spec.restart_limit},
    }
    if spec.shared_data:
        _show_shared_data(found, spec.shared_data)
    for bindings in filter(None, (found["NetworkSettings"].get("Ports") or {}).values()):
        shown = [(shown_address(each["HostIp"], address), each) for each in bindings]
        bindings[:] = [{**each, "HostIp": ip} for ip, each in shown if ip is not None]
    waiting = status.public_phase in (Phase.QUEUED, Phase.LAUNCHING)
    if waiting and spec.image != HOST:  # Compose waits for this, and gives up if there is none.
        found["State"]["Health"] = {"Status": "starting", "FailingStreak": 0, "Log": []}
    return found | {
        "Id": container.id,
        "Name": f"/{container.name}",
        "Created": show_time(container.definition.created_at),
        "RestartCount": status.restarts,
        "Node": {
            "ID": status.binding.instance,
            "Name": status.node,
            "IP": address,
            "Addr": address,
        },
        "Stower": {
            "Phase": status.public_phase.value,
            "Reason": reason if waiting or status.awaits_thaw else "",
            "Outcome": outcome_word(status),
            "Suspended": status.suspend_cause.value if status.suspend_cause else "",
            "Attempt": status.attempt,
            "RetriesUsed": status.retries_used,
            "Reserved": room(status.claim.resources if status.task else spec.resources),
            "Devices": status.claim.devices,
            "Flavor": status.choice.flavor,
            "Sticky": {
                alias: shown_name(queries, container, VOLUME, name)
                for alias, name in status.claimed
            },
            "User": spec.user,
            "Priority": spec.priority,
            "TimeLimit": spec.time_limit,
            "Constraints": list(map(str, spec.constraints)),
            "MaxParallel": spec.max_parallel,
            "Preemptions": status.preemptions,
            "Warnings": details_of(container).get("Warnings", []),
            "NameOnNode": container.definition.key,
        },
    }


def _bindings(details: Json) -> Json:
    bindings: Json = {}
    for port in details.get("Ports", ()):
        if "PublicPort" in port:
            binding = {"HostIp": port["IP"], "HostPort": str(port["PublicPort"])}
            bindings.setdefault(f"{port['PrivatePort']}/{port['Type']}", []).append(binding)
    return bindings


def _from_record(container: ContainerView) -> Json:
    config, details = config_of(container), details_of(container)
    mounts, (path, *arguments) = mounts_of(container, config, details), command_of(config, details)
    host = config.pop("HostConfig", {})
    log = host.get("LogConfig") or {}
    host["LogConfig"] = log | {"Type": log.get("Type") or None}
    config.pop("NetworkingConfig", None)
    for fields, name in ((config, "Cmd"), (config, "Entrypoint"), (host, "CapAdd")):
        if isinstance(fields.get(name), str):  # A request may give one word in place of a list.
            fields[name] = words(fields[name])
    health = container.status.observed.health
    known = {
        "Path": path,
        "Args": arguments,
        "State": {"Health": {"Status": health, "FailingStreak": 0, "Log": []}} if health else {},
        "Image": image_id(container, details),
        "Config": config,
        "HostConfig": host,
        "Mounts": mounts,
        "NetworkSettings": {
            "Ports": _bindings(details) if container.phase is Phase.RUNNING else {},
            "Networks": details.get("Networks"),
        },
    }
    return blanks.filled(known, blanks.CONTAINER)


def _show_shared_data(found: Json, data: SharedData) -> None:
    """Replace the options that the executor has given the engine with what they stand for."""
    host, (primary, *further) = found["HostConfig"], data.account.gids
    found["Config"]["User"] = f"{data.account.uid}:{primary}"
    host["GroupAdd"] = list(map(str, further)) or None
    host["Mounts"] = [each for each in host.get("Mounts") or () if each.get("Type") != "bind"]
    binds = (f"{b.source}:{b.target}:{'ro' if b.read_only else 'rw'}" for b in data.binds)
    host["Binds"] = [*(host.get("Binds") or ()), *binds]


def _with_given_names(queries: Queries, container: ContainerView, host: Json) -> Json:
    """Return the options that name networks and volumes, as the container's user wrote them."""
    names = {m.name: shown_name(queries, container, VOLUME, m.name) for m in named_volumes(host)}
    renamed = with_volumes_renamed(host, names)
    given = {field: renamed[field] for field in ("Binds", "Mounts") if host.get(field)}
    if mode := host.get("NetworkMode"):
        given["NetworkMode"] = shown_name(queries, container, NETWORK, mode)
    return given


def _as_given(queries: Queries, config: Json) -> Json:
    """Return the options that refer to other containers, with the ids that users know."""
    host, given = config.get("HostConfig", {}), {}
    for field in ("NetworkMode", "PidMode", "IpcMode"):
        if other := queries.containers.by_key((host.get(field) or "").removeprefix("container:")):
            given[field] = f"container:{other.id}"
    return given
