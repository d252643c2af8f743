"""What networks and volumes have in common: how they are found, created and removed."""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec

from stower.common.docker.labels import COMPOSE_PROJECT, NETWORK_ID, NODE, OWNER
from stower.common.docker.names import SUFFIX_LENGTH, engine_name, given_name
from stower.common.docker.networks import PREDEFINED
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request
from stower.common.model.protocol import NETWORK, VOLUME
from stower.common.model.values import Payload
from stower.framework.api.server.request_context import RequestContext, http_error
from stower.framework.api.translate.filters import Filters
from stower.framework.api.translate.views import volume_names, without_keys
from stower.framework.api.translate.volume_options import read_terms
from stower.framework.core.model.events import CreateShared, Refusal, RemoveShared
from stower.framework.core.model.shared import SharedRecord, Terms, VolumeState
from stower.framework.core.model.viewer import only_owner

Json = dict[str, Any]
LONGEST_NAME = 255  # A volume's name is that of a folder.


class Found(NamedTuple):
    """A network or volume has a record if it was made or used through us, and may have nodes."""

    name: str  # This is its name on a node.
    record: SharedRecord | None
    nodes: list[str]
    listed: Json  # This is what its engine lists, and is empty while it is on no engine.

    @property
    def id(self) -> str:
        return self.record.id if self.record else str(self.listed.get("Id", ""))

    @property
    def owner(self) -> str:
        """It has no owner if it was made directly on an engine.

        The label stands in for a record that a restore has taken away.
        """
        if self.record:
            return self.record.owner
        return str((self.listed.get("Labels") or {}).get(OWNER, "")) if len(self.nodes) == 1 else ""

    @property
    def given_name(self) -> str:
        return given_name(self.owner, self.name)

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
    if kind == NETWORK:
        return _checked_network_name(name)
    if not re.fullmatch(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,254}", name):
        raise StowerError(
            f"{name[:300]!a} includes invalid characters for a {kind} name, only "
            '"[a-zA-Z0-9][a-zA-Z0-9_.-]" are allowed'
        )
    return name


def _checked_network_name(name: str) -> str:
    """An engine takes any name that is not blank, even one by which it cannot find the network."""
    if not name.strip():
        raise StowerError("invalid name: name is empty")
    if len(name) > LONGEST_NAME:
        raise StowerError(f"the limit of a network's name is {LONGEST_NAME} characters")
    if "/" in name or name in (".", "..") or not name.isprintable():
        raise StowerError(
            f"{name!a} includes invalid characters for a network name: a slash stands for "
            "OWNER/NAME, and control characters, '.' and '..' are not allowed"
        )
    return name


def shown(context: RequestContext, found: Found) -> str:
    """Return the name as the caller writes it: another user's has its owner."""
    return context.viewer.shown(found.owner, found.given_name)


def find(context: RequestContext, kind: str, reference: str) -> Found | None:
    """Return what the caller means by NAME or OWNER/NAME, for looking at it or removing it.

    An operator may leave out the owner if only one user has the name. That does not hold for what
    Compose has made, since an operator's own Compose would take it for part of its project.
    """
    found = find_exactly(context, kind, reference)
    if found or "/" in reference or not context.caller.operator:
        return found
    theirs = others_named(context, kind, reference)
    owners = [each.owner for each in theirs if COMPOSE_PROJECT not in each.labels]
    try:
        owner = only_owner(reference, owners)
    except Refusal as refusal:
        raise http_error(refusal) from None
    return next((each for each in theirs if each.owner == owner), None)


def find_exactly(context: RequestContext, kind: str, reference: str) -> Found | None:
    """Return what the caller means by NAME or OWNER/NAME, but never another user's by NAME."""
    owner, _, name = reference.rpartition("/")
    found = owned_by(context, kind, owner or context.caller.name, name)
    if found or owner:
        return found
    found = look_up(context, kind, name)
    return found if found and not found.owner else None


def owned_by(context: RequestContext, kind: str, owner: str, name: str) -> Found | None:
    """An operator's has the plain name on its node, as has any from before users had their own."""
    candidates = (look_up(context, kind, each) for each in (engine_name(owner, name), name))
    return next((each for each in candidates if each and each.owner == owner), None)


def others_named(context: RequestContext, kind: str, name: str) -> list[Found]:
    """Return what other users have by this name, as far as the caller may see it."""
    if not context.caller.operator:
        return []
    owners = (each for each in context.queries.shared.owners() if each != context.caller.name)
    return list(filter(None, (owned_by(context, kind, owner, name) for owner in owners)))


def look_up(context: RequestContext, kind: str, name: str) -> Found | None:
    """Return what has this name on a node, if the caller may see it."""
    found = _look_up(context, kind, name)
    if found is None or context.sees(found.owner) or (kind == NETWORK and name in PREDEFINED):
        return found
    is_anonymous = kind == VOLUME and not found.record
    return found if is_anonymous and _is_mounted_by_caller(context, found) else None


def _is_mounted_by_caller(context: RequestContext, volume: Found) -> bool:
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


def may_be_chosen(context: RequestContext, filters: Filters, found: Found) -> bool:
    """A filter by a Compose project's name leaves out other users' projects, even for operators."""
    return not filters.names_project or found.owner in ("", context.caller.name)


def find_network(context: RequestContext, reference: str) -> Found | None:
    """Find a network by its name, or by the unique beginning of its id."""
    if found := find(context, NETWORK, reference):
        return found
    matches = [each for each in every(context, NETWORK) if each.id.startswith(reference)]
    return matches[0] if len(matches) == 1 and reference else None


def name_for_new(context: RequestContext, kind: str, name: str) -> str:
    """Return what nodes will call a new network or volume of the caller's.

    An operator's keeps its plain name where that is free, so that it is easy to find on its node.
    """
    if context.caller.operator and not context.queries.shared.exists((kind, name)):
        return name
    if len(name) > (limit := LONGEST_NAME - SUFFIX_LENGTH):
        raise StowerError(f"the limit of a {kind}'s name is {limit} characters")
    return engine_name(context.caller.name, name)


def new_record(context: RequestContext, kind: str, name: str, config: Json) -> SharedRecord:
    """Make a record for the caller, by the name on nodes. The core refuses another user's name."""
    found = look_up(context, kind, name)
    if not found and context.queries.shared.exists((kind, name)):
        # Compose would take a 409 to mean that the network or volume is there to be used.
        raise HttpError(403, f"a node has another {kind} by the name {name}")
    return unchecked_record(context, kind, name, config, secrets.token_hex(32), new=not found)


def unchecked_record(
    context: RequestContext, kind: str, name: str, config: Json, record_id: str, new: bool = True
) -> SharedRecord:
    terms, labels = read_terms(config) if kind == VOLUME else Terms(), {}
    if kind == NETWORK:  # The id tells the network from a former one of that name.
        labels[NETWORK_ID] = record_id
    user, limit = context.user, context.settings.max_user_containers
    if new and user is not None and context.queries.shared.count_owned(user) >= limit:
        raise HttpError(503, f"busy: {user} has {limit} networks and volumes; remove some")
    if new and (user is not None or given_name(context.caller.name, name) != name):
        labels[OWNER] = context.caller.name  # A node that was away must not reuse another user's.
    if labels:
        config["Labels"] = (config.get("Labels") or {}) | labels
    payload, now = Payload(msgspec.json.encode(config)), context.reactor.seconds()
    return SharedRecord(kind, name, record_id, now, payload, owner=context.caller.name, terms=terms)


async def create(context: RequestContext, kind: str, name: str, config: Json) -> Found:
    context.noted["name"] = name
    existing = find_exactly(context, kind, name)
    name = existing.name if existing else name_for_new(context, kind, name)
    record = new_record(context, kind, name, config)
    terms = record.terms
    # A project's volumes must be on one node, which only its containers can choose.
    of_project = COMPOSE_PROJECT in (config.get("Labels") or {})
    place = bool(terms.size or terms.constraints or terms.sticky) and not of_project
    await context.ask(CreateShared(record, context.user is not None, place))
    if (found := look_up(context, kind, name)) is None:
        raise HttpError(409, f"{kind} {record.given_name} was removed as soon as it was created")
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
                raise HttpError(error.status, without_keys(str(error))) from None
        await context.nodes.refresh(node)
    await context.ask(RemoveShared(kind, found.name, force and bool(away)))
    publish(context, kind, "destroy", found)


async def remove_unused(
    context: RequestContext, kind: str, chosen: list[Found]
) -> AsyncIterator[Found]:
    for found in chosen:
        with contextlib.suppress(HttpError):
            await remove(context, kind, found)
            yield found


def publish(
    context: RequestContext, kind: str, action: str, found: Found, **attributes: str
) -> None:
    driver = (found.listed or found.config).get("Driver")
    if kind == NETWORK:
        actor, attributes = (
            found.id,
            attributes | {"name": found.given_name, "type": driver or "bridge"},
        )
    else:
        actor, attributes = found.given_name, {"driver": driver or "local"}
    owner = found.owner or context.caller.name
    context.app.events.add(owner, kind, action, actor, attributes, context.reactor.seconds())
