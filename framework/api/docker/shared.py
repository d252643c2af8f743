"""What networks and volumes have in common: how they are found, created and removed."""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec

from stower.common.docker.labels import NETWORK_ID, NODE, OWNER
from stower.common.docker.networks import PREDEFINED
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request
from stower.common.model.protocol import NETWORK, VOLUME
from stower.common.model.values import Payload
from stower.framework.api.server.request_context import RequestContext, http_error
from stower.framework.api.translate.views import volume_names
from stower.framework.api.translate.volume_options import read_terms
from stower.framework.core.model.events import CreateShared, Refusal, RemoveShared
from stower.framework.core.model.shared import SharedRecord, Terms, VolumeState

Json = dict[str, Any]


class Found(NamedTuple):
    """A network or volume has a record if it was made or used through us, and may have nodes."""

    name: str
    record: SharedRecord | None
    nodes: list[str]
    listed: Json  # This is what its engine lists, and is empty while it is on no engine.

    @property
    def id(self) -> str:
        return self.record.id if self.record else str(self.listed.get("Id", ""))

    @property
    def config(self) -> Json:
        return msgspec.json.decode(self.record.config.data, type=Json) if self.record else {}

    @property
    def labels(self) -> dict[str, str]:
        labels = (self.listed or self.config).get("Labels") or {}
        return {key: value for key, value in labels.items() if key not in (NETWORK_ID, NODE, OWNER)}


def checked_name(kind: str, name: str, for_engine: bool = True) -> str:
    if kind == VOLUME and for_engine and len(name) == 1:  # Docker takes that for a drive letter.
        raise StowerError(
            f"create {name!a}: volume name is too short, "
            "names should be at least two alphanumeric characters"
        )
    if not re.fullmatch(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,254}", name):
        raise StowerError(
            f"{name[:300]!a} includes invalid characters for a {kind} name, only "
            '"[a-zA-Z0-9][a-zA-Z0-9_.-]" are allowed'
        )
    return name


def look_up(context: RequestContext, kind: str, name: str) -> Found | None:
    found = _look_up(context, kind, name)
    if found is None or context.user is None or (kind == NETWORK and name in PREDEFINED):
        return found
    if found.record:
        return found if found.record.owner == context.user else None
    return found if kind == VOLUME and _is_callers(context, found) else None


def _is_callers(context: RequestContext, volume: Found) -> bool:
    """Return whether a volume is of the caller's container, or was theirs before a restore."""
    if len(volume.nodes) == 1 and (volume.listed.get("Labels") or {}).get(OWNER) == context.user:
        return True
    near = (each for node in volume.nodes for each in context.queries.containers.on_node(node))
    return any(
        each.spec.user == context.user and each.spec.confined and volume.name in volume_names(each)
        for each in near
    )


def _look_up(context: RequestContext, kind: str, name: str) -> Found | None:
    shared = context.queries.shared
    record, holders = shared.record((kind, name)), shared.copies((kind, name))
    if record and record.node:  # A copy of that name on any other node is a stranger's.
        holders = {node: each for node, each in holders.items() if node == record.node}
    if not record and not holders:
        return None
    nodes = [record.node] if record and record.node else sorted(holders)
    listed: Json = next((msgspec.json.decode(each.details.data) for each in holders.values()), {})
    return Found(name, record, nodes, listed)


def every(context: RequestContext, kind: str) -> list[Found]:
    return [
        found
        for name in context.queries.shared.names(kind)
        if (found := look_up(context, kind, name))
    ]


def network_name(context: RequestContext, reference: str) -> str | None:
    """Find a network by its name, or by the unique beginning of its id."""
    if look_up(context, NETWORK, reference):
        return reference
    matches = [each.name for each in every(context, NETWORK) if each.id.startswith(reference)]
    return matches[0] if len(matches) == 1 and reference else None


def new_record(context: RequestContext, kind: str, name: str, config: Json) -> SharedRecord:
    """Make a record for the caller. The core refuses it if another user has the name by then."""
    found = look_up(context, kind, name)
    if context.user is not None and not found and context.queries.shared.exists((kind, name)):
        # Compose would take a 409 to mean that the network or volume is there to be used.
        raise HttpError(403, f"the {kind} name {name} is in use by another user")
    return unchecked_record(context, kind, name, config, secrets.token_hex(32), new=not found)


def unchecked_record(
    context: RequestContext, kind: str, name: str, config: Json, record_id: str, new: bool = True
) -> SharedRecord:
    terms, labels = read_terms(config) if kind == VOLUME else Terms(), {}
    if kind == NETWORK:  # The id tells the network from a former one of that name.
        labels[NETWORK_ID] = record_id
    if (user := context.user) is not None and new:
        if context.queries.shared.count_owned(user) >= (
            limit := context.settings.max_user_containers
        ):
            raise HttpError(503, f"busy: {user} has {limit} networks and volumes; remove some")
        labels[OWNER] = user  # A node that was away must not reuse another user's.
    if labels:
        config["Labels"] = (config.get("Labels") or {}) | labels
    payload, now = Payload(msgspec.json.encode(config)), context.reactor.seconds()
    return SharedRecord(kind, name, record_id, now, payload, owner=context.caller.name, terms=terms)


async def create(context: RequestContext, kind: str, name: str, config: Json) -> Found:
    context.noted["name"] = name
    record = new_record(context, kind, name, config)
    terms = record.terms
    # A project's volumes must be on one node, which only its containers can choose.
    of_project = "com.docker.compose.project" in (config.get("Labels") or {})
    place = bool(terms.size or terms.constraints or terms.sticky) and not of_project
    await context.ask(CreateShared(record, context.user is not None, place))
    if (found := look_up(context, kind, name)) is None:
        raise HttpError(409, f"{kind} {name} was removed as soon as it was created")
    publish(context, kind, "create", found)
    return found


async def remove(context: RequestContext, kind: str, found: Found, force: bool = False) -> None:
    """With `force`, a volume whose node is away is forgotten, and its files stay there."""
    queries, record = context.queries, found.record
    away = [node for node in found.nodes if not queries.nodes.is_ready(node)]
    try:
        queries.shared.check_unused((kind, found.name), force and bool(away))
    except Refusal as refusal:
        error = http_error(refusal)
        raise HttpError(403 if kind == NETWORK else error.status, str(error)) from None
    state = queries.shared.volume_state(record) if record and kind == VOLUME else None
    never_made = state and record and not (found.listed or record.made)
    holders = [] if never_made or state is VolumeState.LOST else found.nodes
    for node in holders:
        if kind == VOLUME and node in away:
            if force:
                continue
            message = (
                f"node {node} is unreachable; -f forgets the volume and leaves its files there"
            )
            raise HttpError(503, message)
        try:
            await context.nodes.call(node, Request.of("DELETE", f"/{kind}s/{found.name}"))
        except HttpError as error:
            if error.status != 404:
                raise
        await context.nodes.refresh(node)
    await context.ask(RemoveShared(kind, found.name, force and bool(away)))
    publish(context, kind, "destroy", found)


async def remove_unused(
    context: RequestContext, kind: str, chosen: list[Found]
) -> AsyncIterator[str]:
    for found in chosen:
        with contextlib.suppress(HttpError):
            await remove(context, kind, found)
            yield found.name


def publish(
    context: RequestContext, kind: str, action: str, found: Found, **attributes: str
) -> None:
    driver = (found.listed or found.config).get("Driver")
    if kind == NETWORK:
        actor, attributes = found.id, attributes | {"name": found.name, "type": driver or "bridge"}
    else:
        actor, attributes = found.name, {"driver": driver or "local"}
    owner = found.record.owner if found.record else context.caller.name
    context.app.events.add(owner, kind, action, actor, attributes, context.reactor.seconds())
