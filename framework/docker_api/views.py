"""A container as Docker's clients expect to read it."""

from typing import Any

import msgspec

from stower.common.resources import WHOLE, Resources
from stower.common.times import show_time
from stower.common.units import printable, show_age
from stower.framework.core.container import Container, Phase, Removal
from stower.framework.core.core import FrameworkCore
from stower.framework.docker_api.config import words

Json = dict[str, Any]

# What an engine fills in. Clients index these without looking.
_CONFIG: Json = {
    **dict.fromkeys(("Hostname", "Domainname", "User", "WorkingDir"), ""),
    **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr", "Tty"), False),
    **dict.fromkeys(("OpenStdin", "StdinOnce"), False),
    **dict.fromkeys(("Env", "Cmd", "Entrypoint", "Volumes", "OnBuild")),
}
_HOST_CONFIG: Json = {
    **dict.fromkeys(("NanoCpus", "CpuShares", "Memory", "MemoryReservation"), 0),
    "NetworkMode": "default",
    "LogConfig": {"Type": "json-file", "Config": {}},
}


def room(resources: Resources) -> Json:
    def number(milli: int) -> float:
        return milli / WHOLE if milli % WHOLE else milli // WHOLE

    return {
        "cpus": number(resources.milli_cpus),
        "memory": resources.memory,
        "gpus": number(resources.milli_gpus),
    }


def config_of(container: Container) -> Json:
    return msgspec.json.decode(container.spec.config.data or b"{}", type=Json)


def details_of(container: Container) -> Json:
    return msgspec.json.decode(container.status.details.data or b"{}", type=Json)


def labels_of(container: Container, details: Json) -> dict[str, str]:
    """Its own labels, and those of its image once a node has told of them."""
    return {**details.get("Labels", {}), **container.spec.labels}


def state_word(container: Container) -> str:
    """Clients know a closed set of states, and `queued` is not among them."""
    status = container.status
    if status.phase is Phase.RUNNING:
        return "paused" if status.paused else "running"
    if status.removal is not Removal.NONE:
        return "removing"
    if status.phase is Phase.EXITED:
        return "exited"
    # Not `exited`, or a client that polls would take the last run's end for the next one's.
    return "restarting" if container.active and status.started_at else "created"


def status_text(core: FrameworkCore, container: Container, now: float) -> str:
    status = container.status
    if status.phase is Phase.RUNNING:
        health = "health: starting" if status.health == "starting" else status.health
        note = "Paused" if status.paused else health
        if not core.ledger.account(status.node).ready:
            note = f"{status.node} is unreachable"
        return f"Up {show_age(now - status.started_at)}{f' ({note})' if note else ''}"
    if status.removal is not Removal.NONE:
        return "Removal In Progress"
    if status.phase in (Phase.QUEUED, Phase.LAUNCHING):
        return f"Queued: {printable(core.reason(container))}"
    if status.phase is Phase.CREATED:
        return "Created"
    word = "Exited" if status.phase is Phase.EXITED else "Restarting"
    return f"{word} ({status.exit_code}) {show_age(now - status.finished_at)} ago"


def node_address(core: FrameworkCore, container: Container) -> str:
    account = core.ledger.accounts.get(container.status.node)
    return account.node.address if account and account.node else ""


def shown_address(bound: str, node: str) -> str | None:
    """A port on every address is shown once, with the node's: "0.0.0.0" leads a client nowhere."""
    if not node or bound not in ("0.0.0.0", "::"):
        return bound
    return node if bound == "0.0.0.0" else None


def listed_ports(core: FrameworkCore, container: Container, details: Json) -> list[Json]:
    if container.status.phase is not Phase.RUNNING:
        return []
    address, ports = node_address(core, container), []
    for port in details.get("Ports", ()):
        if "IP" not in port:
            ports.append(port)
        elif (shown := shown_address(port["IP"], address)) is not None:
            ports.append({**port, "IP": shown})
    return ports


def _command(config: Json, details: Json) -> list[str]:
    if "Path" in details:
        return [details["Path"], *details["Args"]]
    return [*words(config.get("Entrypoint")), *words(config.get("Cmd"))] or [""]


def summary(core: FrameworkCore, container: Container, now: float) -> Json:
    config, details = config_of(container), details_of(container)
    path, *arguments = _command(config, details)
    quoted = (f"'{word}'" if " " in word else word for word in arguments)
    labels = labels_of(container, details)
    return {
        "Id": container.id,
        "Names": [f"/{container.name}"],
        "Image": container.spec.image,
        "ImageID": details.get("ImageID", ""),
        "Command": " ".join((path, *quoted)),
        "Created": int(container.definition.created_at),
        "Ports": listed_ports(core, container, details),
        # `docker ps --format {{.Labels}}` prints these as they are.
        "Labels": {printable(key): printable(value) for key, value in labels.items()},
        "State": state_word(container),
        "Status": status_text(core, container, now),
        "HostConfig": {"NetworkMode": config.get("HostConfig", {}).get("NetworkMode") or "default"},
        "NetworkSettings": {"Networks": details.get("Networks", {})},
        "Mounts": details.get("Mounts", []),
        "Node": container.status.node,
    }


def inspection(core: FrameworkCore, container: Container, engine: Json | None) -> Json:
    """Our record of a container, laid over what its engine says, if it has one that answers."""
    found = engine or _from_record(container)
    spec, status = container.spec, container.status
    word, address = state_word(container), node_address(core, container)
    found["State"] |= {
        "Status": word,
        "Running": status.phase in (Phase.RUNNING, Phase.RESTARTING),
        "Paused": status.paused,
        "Restarting": word == "restarting",
        "OOMKilled": status.oom_killed,
        "Dead": False,
        "Pid": status.pid,
        "ExitCode": status.exit_code,
        "Error": status.error,
        "StartedAt": show_time(status.started_at),
        "FinishedAt": show_time(status.finished_at),
    }
    found["Config"]["Labels"] = labels_of(container, details_of(container))
    found["HostConfig"] |= {
        "AutoRemove": spec.auto_remove,
        "RestartPolicy": {"Name": spec.restart.value, "MaximumRetryCount": spec.restart_limit},
    }
    for bindings in filter(None, (found["NetworkSettings"].get("Ports") or {}).values()):
        shown = [(shown_address(each["HostIp"], address), each) for each in bindings]
        bindings[:] = [{**each, "HostIp": ip} for ip, each in shown if ip is not None]
    waiting = status.phase in (Phase.QUEUED, Phase.LAUNCHING)
    return found | {
        "Id": container.id,
        "Name": f"/{container.name}",
        "Created": show_time(container.definition.created_at),
        "RestartCount": status.restarts,
        "Node": {"ID": status.instance, "Name": status.node, "IP": address, "Addr": address},
        "Stower": {
            "Phase": status.phase.value,
            "Reason": core.reason(container) if waiting else "",
            "Reserved": room(status.claim.resources if status.task else spec.resources),
            "NameOnNode": container.definition.key,
        },
    }


def _from_record(container: Container) -> Json:
    config, details = config_of(container), details_of(container)
    host = {
        name: value for name, value in config.pop("HostConfig", {}).items() if value is not None
    }
    if not (host.get("LogConfig") or {}).get("Type"):
        host.pop("LogConfig", None)
    endpoints = (config.pop("NetworkingConfig", None) or {}).get("EndpointsConfig") or {}
    path, *arguments = _command(config, details)
    health = container.status.health
    return {
        "Path": path,
        "Args": arguments,
        "State": {"Health": {"Status": health, "FailingStreak": 0, "Log": []}} if health else {},
        "Image": details.get("ImageID", ""),
        "Platform": "linux",
        "ExecIDs": None,
        "Config": _CONFIG | config,
        "HostConfig": _HOST_CONFIG | host,
        "Mounts": details.get("Mounts", []),
        "NetworkSettings": {
            "IPAddress": "",
            "Ports": {},
            "Networks": details.get("Networks") or {n: e or {} for n, e in endpoints.items()},
        },
    }
