"""Named volumes. One is made on its node with the first container that uses it."""

import re
import secrets

import msgspec

from stower.common.docker.times import show_time
from stower.common.http.exchange import HttpError, Request, Response, json_list
from stower.common.model.protocol import VOLUME
from stower.common.runtime.waiting import paced
from stower.framework.api.docker import ownership, shared
from stower.framework.api.docker.shared import Found, Json
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import create as checks
from stower.framework.api.translate import forms, permissions, views
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.events import ReleaseVolume
from stower.framework.core.model.shared import Terms


class _VolumeForm(msgspec.Struct):
    Name: str | None = None
    Driver: str | None = None
    DriverOpts: dict[str, str] | None = None
    Labels: dict[str, str] | None = None


async def create(context: RequestContext, request: Request) -> Response:
    body = await request.json()
    form = forms.read(body, _VolumeForm)
    checks.check_labels(form.Labels or {})
    if permissions.mounts_host_path(form.DriverOpts):
        permissions.require("host-mounts", "a volume with a device", context.allowed)
    if context.user is not None:
        ownership.check_known(body, ownership.VOLUME)
        for power, option in permissions.volume_powers(form.Driver, form.DriverOpts):
            permissions.require(power, option, context.allowed)
    name = shared.checked_name(VOLUME, form.Name or secrets.token_hex(32))
    return Response.of(view_of(context, await shared.create(context, VOLUME, name, body)), 201)


async def inspect(context: RequestContext, request: Request, name: str) -> Response:
    return Response.of(view_of(context, _find(context, name)))


async def remove(context: RequestContext, request: Request, name: str) -> Response:
    if not request.flag("force") or shared.find(context, VOLUME, name):
        await shared.remove(context, VOLUME, _find(context, name), request.flag("force"))
    return Response(204)


async def list_volumes(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, ("dangling", "driver", "label", "name"))
    dangling = filters.flag("dangling")
    mounted = set() if dangling is None else await _mounted(context)

    def entry(name: str) -> Json | None:
        if (found := shared.look_up(context, VOLUME, name)) is None:
            return None
        view = view_of(context, found)
        chosen = (
            filters.matches("name", view["Name"], found.given_name)
            and shared.may_be_chosen(context, filters, found)
            and filters.among("driver", (view["Driver"],))
            and filters.has_labels(view["Labels"] or {})
            and dangling in (None, name not in mounted)
        )
        return view if chosen else None

    pages = paced(context.reactor, context.queries.shared.names(VOLUME), entry)
    volumes = [each async for page in pages for each in page]
    return Response.of({"Volumes": volumes, "Warnings": None})


async def prune(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, ("all", "label", "label!"))
    named_too = filters.flag("all") or (request.version or (1, 42)) < (1, 42)
    chosen = [
        each
        for each in shared.every(context, VOLUME)
        if filters.has_labels(each.labels)
        and shared.may_be_chosen(context, filters, each)
        and (named_too or re.fullmatch("[0-9a-f]{64}", each.given_name))
        and not (each.record and each.record.claim)  # A claimed volume waits for a replacement.
    ]
    sizes: dict[str, int] = {}
    for node in {node for each in chosen for node in each.nodes} & set(context.nodes.engines()):
        usage = await context.nodes.call(node, Request.of("GET", "/system/df", type=VOLUME), 600)
        sizes |= {each["Name"]: each["UsageData"]["Size"] for each in usage["Volumes"] or ()}
    removed = [each async for each in shared.remove_unused(context, VOLUME, chosen)]
    deleted = [shared.shown(context, each) for each in removed]
    reclaimed = sum(max(sizes.get(each.name, 0), 0) for each in removed)
    return Response.of({"VolumesDeleted": deleted, "SpaceReclaimed": reclaimed})


async def list_with_claims(context: RequestContext, request: Request) -> Response:
    """List the volumes with their claims, for `stower volumes`."""

    def row(name: str) -> Json | None:
        if (found := shared.look_up(context, VOLUME, name)) is None:
            return None
        record, users = found.record, context.queries.containers.using((VOLUME, name))
        terms, claim = (record.terms, record.claim) if record else (Terms(), None)
        return {
            "name": shared.shown(context, found),
            "id": found.id,
            "node": ",".join(found.nodes),
            "state": context.queries.shared.volume_state(record).value if record else "ready",
            "size": terms.size,
            "access": (record.access if record else terms.access).value,
            "constraints": list(map(str, terms.constraints)),
            "left_on": [node for node in record.left_on if node != record.node] if record else [],
            "sticky": terms.sticky,
            "user": found.owner,
            "claim": record
            and claim
            and {"group": claim.group, "slot": claim.number, "holder": record.holder},
            "containers": [context.name_of(each) for each in users if context.sees(each.spec.user)],
        }

    pages = paced(context.reactor, context.queries.shared.names(VOLUME), row)
    return Response(200, json_list(pages), {"content-type": "application/json"})


async def release(context: RequestContext, request: Request, name: str) -> Response:
    if (found := shared.find(context, VOLUME, name)) is None:
        raise HttpError(404, f"No such volume: {name[:300]}")
    return await context.ask(ReleaseVolume(found.name))


def _find(context: RequestContext, name: str) -> Found:
    if (found := shared.find(context, VOLUME, name)) is None:
        raise HttpError(404, f"get {name[:300]}: no such volume")
    return found


async def _mounted(context: RequestContext) -> set[str]:
    pages = paced(context.reactor, context.containers(), views.volume_names)
    return {name async for page in pages for names in page for name in names}


def view_of(context: RequestContext, found: Found) -> Json:
    config = found.config
    unplaced = {
        "CreatedAt": show_time(found.record.created_at)[:19] + "Z" if found.record else "",
        "Driver": config.get("Driver") or "local",
        "Labels": config.get("Labels"),
        "Mountpoint": "",
        "Options": config.get("DriverOpts"),
        "Scope": "local",
    }
    view: Json = (found.listed or unplaced) | {
        "Name": shared.shown(context, found),
        "Status": {"Node": ",".join(found.nodes)},
    }
    if found.record:
        view["Status"] |= {
            "ID": found.id,
            "State": context.queries.shared.volume_state(found.record).value,
        }
        view["Options"] = view["Options"] or config.get("DriverOpts")
    unlabelled = None if config.get("Labels") is None else dict[str, str]()
    return view | ({"Labels": found.labels or unlabelled} if view["Labels"] else {})
