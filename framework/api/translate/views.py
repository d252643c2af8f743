"""A container as Docker's clients expect to read it."""

import re
from typing import Any

import msgspec

from stower.common.docker.words import words
from stower.common.model.protocol import HOST, NETWORK, VOLUME
from stower.common.model.resources import WHOLE, Resources
from stower.common.text.units import harmless, printable, show_age
from stower.framework.api.translate.attachments import (
    asked_endpoints,
    asked_mounts,
    shown_endpoints,
    shown_mounts,
    shown_name,
)
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.status import Desired, Phase, Status, SuspendCause
from stower.framework.core.queries.queries import Queries

Json = dict[str, Any]

_SUSPENSIONS = {
    SuspendCause.USER: "on request",
    SuspendCause.PREEMPTION: "preempted",
    SuspendCause.IDLE: "idle",
}


def room(resources: Resources) -> Json:
    def number(milli: int) -> float:
        return milli / WHOLE if milli % WHOLE else milli // WHOLE

    return {
        "cpus": number(resources.milli_cpus),
        "memory": resources.memory,
        "gpus": number(resources.milli_gpus),
    }


def config_of(container: ContainerView) -> Json:
    return msgspec.json.decode(container.spec.config.data or b"{}", type=Json)


def details_of(container: ContainerView) -> Json:
    return msgspec.json.decode(container.status.observed.details.data or b"{}", type=Json)


def labels_of(container: ContainerView, details: Json) -> dict[str, str]:
    """Return a container's own labels, and those of its image once a node has told of them."""
    inherited = {harmless(key): harmless(value) for key, value in details.get("Labels", {}).items()}
    return inherited | container.spec.labels


def without_keys(text: str) -> str:
    """Turn the names that things have on their nodes back into those that they were given."""
    return re.sub(r"\.[0-9a-f]{12}(-[0-9]+)?\b", "", text)


def exec_id(on_node: str, container: ContainerView) -> str:
    return on_node + container.id[:16]


def first_network(config: Json) -> str:
    mode = config.get("HostConfig", {}).get("NetworkMode") or "default"
    return "bridge" if mode == "default" else str(mode)


def networks_of(container: ContainerView) -> Json:
    """Return the endpoints that a container was asked to have, by network."""
    config = config_of(container)
    given = (config.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    endpoints = {
        "bridge" if name == "default" else name: each or {} for name, each in given.items()
    }
    first = first_network(config)
    if container.spec.image == HOST or first.startswith("container:"):
        return {}
    return {first: {}} | endpoints


def volume_names(container: ContainerView) -> set[str]:
    mounted = (each.get("Name") for each in details_of(container).get("Mounts", ()))
    return {*filter(None, mounted), *(name for kind, name in container.uses if kind == VOLUME)}


def endpoints_of(queries: Queries, container: ContainerView, reported: Json | None) -> Json:
    endpoints = reported or asked_endpoints(networks_of(container))
    return shown_endpoints(queries, container, endpoints)


def mounts_of(container: ContainerView, config: Json, details: Json) -> list[Json]:
    """Return the mounts that its node has reported, or else those that it was asked to have."""
    return details.get("Mounts") or asked_mounts(container, config)


def state_word(container: ContainerView) -> str:
    """Clients know a closed set of states, and `queued` is not among them."""
    status = container.status
    if status.public_phase is Phase.RUNNING:
        return "paused" if status.paused else "running"
    if status.desired is Desired.REMOVE:
        return "removing"
    if status.public_phase is Phase.EXITED:
        return "exited"
    # Not `exited`, or a client that polls would take the last run's end for the next one's.
    return "restarting" if container.active and status.started_at else "created"


def status_text(queries: Queries, container: ContainerView, now: float, reason: str) -> str:
    status = container.status
    if status.public_phase is Phase.RUNNING:
        health = (
            "health: starting" if status.observed.health == "starting" else status.observed.health
        )
        note = "Paused" if status.paused else health
        if status.paused and (cause := status.suspend_cause):
            note = f"Suspended: {_SUSPENSIONS[cause]}"
            note += ", queued to resume" if status.awaits_thaw else ""
        if not queries.nodes.is_ready(status.node):
            note = f"{status.node} is unreachable"
            if not container.wanted:
                note += "; it stops on its return"
        return f"Up {show_age(now - status.started_at)}{f' ({note})' if note else ''}"
    if status.desired is Desired.REMOVE:
        return "Removal In Progress"
    if status.public_phase in (Phase.QUEUED, Phase.LAUNCHING):
        return f"Queued: {printable(reason)}"
    if status.public_phase is Phase.CREATED:
        return "Created"
    has_exited = status.public_phase is Phase.EXITED or status.awaits_gang
    word = "Exited" if has_exited else "Restarting"
    text = f"{word} ({status.exit_code}) {show_age(now - status.finished_at)} ago"
    if status.awaits_gang:
        return f"{text} (the rest of its gang has yet to end)"
    never_ran = status.result is not None and not status.result.started_at
    if never_ran and status.outcome in (Outcome.SKIPPED, Outcome.FAILED):
        return f"{text} ({printable(without_keys(status.error))})"
    is_plain = status.outcome in (None, Outcome.SUCCEEDED, Outcome.FAILED)
    return text if is_plain else f"{text} ({outcome_word(status)})"


def outcome_word(status: Status) -> str:
    return status.outcome.value if status.outcome else ""


def node_address(queries: Queries, container: ContainerView) -> str:
    info = queries.nodes.info(container.status.node)
    return info.address if info else ""


def shown_address(bound: str, node: str) -> str | None:
    """A port on every address is shown once, with the node's: "0.0.0.0" leads a client nowhere."""
    if not node or bound not in ("0.0.0.0", "::"):
        return bound
    return node if bound == "0.0.0.0" else None


def listed_ports(queries: Queries, container: ContainerView, details: Json) -> list[Json]:
    if container.phase is not Phase.RUNNING:
        return []
    address, ports = node_address(queries, container), []
    for port in details.get("Ports", ()):
        if "IP" not in port:
            ports.append(port)
        elif (shown := shown_address(port["IP"], address)) is not None:
            ports.append({**port, "IP": shown})
    return ports


def image_id(container: ContainerView, details: Json) -> str:
    return str(details.get("ImageID") or next(iter(container.spec.image_ids), ""))


def command_of(config: Json, details: Json) -> list[str]:
    if "Path" in details:
        return [details["Path"], *details["Args"]]
    return [*words(config.get("Entrypoint")), *words(config.get("Cmd"))] or [""]


def summary(queries: Queries, container: ContainerView, now: float, reason: str) -> Json:
    config, details = config_of(container), details_of(container)
    path, *arguments = command_of(config, details)
    network_mode = config.get("HostConfig", {}).get("NetworkMode") or "default"
    if network_mode == "default":  # Today's engines say which network that is.
        network_mode = details.get("NetworkMode") or network_mode
    quoted = (f"'{word}'" if " " in word else word for word in arguments)
    return {
        "Id": container.id,
        "Names": [f"/{container.name}"],
        "Image": container.spec.image,
        "ImageID": image_id(container, details),
        "Command": " ".join((path, *quoted)),
        "Created": int(container.definition.created_at),
        "Ports": listed_ports(queries, container, details),
        "Labels": labels_of(container, details),
        "State": state_word(container),
        "Status": status_text(queries, container, now, reason),
        "HostConfig": {"NetworkMode": shown_name(queries, container, NETWORK, network_mode)},
        "NetworkSettings": {"Networks": endpoints_of(queries, container, details.get("Networks"))},
        "Mounts": shown_mounts(queries, container, mounts_of(container, config, details)),
        "Node": container.status.node,
        "Outcome": outcome_word(container.status),
        "Owner": container.spec.user,
        "Gpus": gpus_of(container),
        "Array": container.spec.array,
    }


def gpus_of(container: ContainerView) -> float | None:
    """Return None while the amount depends on a node that has yet to be chosen."""
    spec, status = container.spec, container.status
    amounts = {each.resources.milli_gpus for each in spec.flavors}
    if (spec.has_gpus_by_node or len(amounts) > 1) and not status.attempts:
        return None
    return spec.resources.milli_gpus / 1000
