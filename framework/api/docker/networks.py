"""Networks. One comes to a node with the first container that joins it, and stays there."""

import contextlib
import ipaddress
import re
from urllib.parse import quote

import msgspec

from stower.common.docker.networks import PREDEFINED, USER_HEADER, is_user_network
from stower.common.docker.times import read_time, show_time
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import NETWORK
from stower.common.model.values import Payload, replace
from stower.framework.api.docker import ownership, shared
from stower.framework.api.docker.relay import refuse_host
from stower.framework.api.docker.shared import Found, Json
from stower.framework.api.docker.unserved import NOT_A_MANAGER
from stower.framework.api.server.nodes import INSPECT_SECONDS
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import create as checks
from stower.framework.api.translate import forms, permissions, views
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import ChangeContainer

_HARMLESS_OPTIONS = {
    f"com.docker.network.{name}"
    for name in (
        "driver.mtu",
        "container_iface_prefix",
        "enable_ipv4",
        "enable_ipv6",
        "bridge.enable_icc",
        "bridge.enable_ip_masquerade",
    )
}


class _Pool(msgspec.Struct):
    Subnet: str | None = None


class _Ipam(msgspec.Struct):
    Driver: str | None = None
    Config: list[_Pool] | None = None


class _NetworkForm(msgspec.Struct):
    Name: str = ""
    Driver: str | None = None
    Scope: str | None = None
    Labels: dict[str, str] | None = None
    IPAM: _Ipam | None = None
    Options: dict[str, str] | None = None


class _JoinForm(msgspec.Struct):
    Container: str = ""
    EndpointConfig: forms.Endpoint | None = None


async def create(context: RequestContext, request: Request) -> Response:
    body = await request.json()
    form = forms.read(body, _NetworkForm)
    checks.check_labels(form.Labels or {})
    if not is_user_network(shared.checked_name(NETWORK, form.Name)):
        raise HttpError(403, f"{form.Name} is a pre-defined network and cannot be created")
    if form.Driver == "overlay" or form.Scope not in (None, "", "local"):
        raise HttpError(403, f"{NOT_A_MANAGER} or overlay networks: a network is on one node")
    if form.Driver not in (None, "", "bridge"):
        permissions.require("host-namespaces", f"the driver {form.Driver[:80]}", context.allowed)
    if context.user is not None:
        _check_confined(context, body, form)
    for pool in (form.IPAM and form.IPAM.Config) or ():
        try:
            ipaddress.ip_network(pool.Subnet or "0.0.0.0/0", strict=False)
        except ValueError:
            raise StowerError(f"invalid subnet {pool.Subnet!r:.80}") from None
    found = await shared.create(context, NETWORK, form.Name, body)
    return Response.of({"Id": found.id, "Warning": ""}, 201)


def _check_confined(context: RequestContext, body: Json, form: _NetworkForm) -> None:
    ownership.check_known(body, ownership.NETWORK)
    if re.fullmatch("[0-9a-f]{64}", form.Name):  # An engine looks for an id before a name.
        raise StowerError("a network's name may not look like an id")
    if form.IPAM and (form.IPAM.Config or form.IPAM.Driver not in (None, "", "default")):
        permissions.require("subnets", "choosing a network's addresses", context.allowed)
    for option in sorted(set(form.Options or ()) - _HARMLESS_OPTIONS):
        permissions.require("host-namespaces", f"the network option {option[:80]}", context.allowed)


async def list_networks(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, ("dangling", "driver", "id", "label", "name", "scope", "type"))
    filters.check("type", ("builtin", "custom"))
    dangling = filters.flag("dangling")
    return Response.of(
        [
            view
            for found in shared.every(context, NETWORK)
            if filters.matches("name", (view := _view(context, found))["Name"], found.given_name)
            and shared.may_be_chosen(context, filters, found)
            and filters.matches("id", view["Id"])
            and filters.among("driver", (view["Driver"],))
            and filters.among("scope", (view["Scope"],))
            and filters.among(
                "type", ("builtin" if (name := found.name) in PREDEFINED else "custom",)
            )
            and filters.has_labels(view["Labels"])
            and dangling in (None, name not in PREDEFINED and not _has_members(context, name))
        ]
    )


async def inspect(context: RequestContext, request: Request, reference: str) -> Response:
    found, members = find(context, reference), {}
    if request.text("scope") not in ("", _view(context, found)["Scope"]):
        raise HttpError(404, f"network {reference[:300]} not found")
    for node in found.nodes:
        if not any(each.status.task for each in context.queries.containers.on_node(node)):
            continue
        with contextlib.suppress(HttpError, ConnectionError):
            question = Request.of("GET", f"/networks/{found.name}")
            for member in (await context.nodes.call(node, question, INSPECT_SECONDS))[
                "Containers"
            ].values():
                container = context.queries.containers.by_key(member["Name"])
                if container and context.sees(container.spec.user):
                    members[container.id] = member | {"Name": context.name_of(container)}
    return Response.of(_view(context, found) | {"Containers": members})


async def remove(context: RequestContext, request: Request, reference: str) -> Response:
    found = find(context, reference)
    if found.name in PREDEFINED:
        raise HttpError(403, f"{found.name} is a pre-defined network and cannot be removed")
    await shared.remove(context, NETWORK, found)
    return Response(204)


async def prune(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, ("label", "label!", "until"))
    until = filters.until(context.reactor.seconds())
    chosen = [
        each
        for each in shared.every(context, NETWORK)
        if each.name not in PREDEFINED
        and filters.has_labels(each.labels)
        and shared.may_be_chosen(context, filters, each)
        and read_time(_view(context, each)["Created"]) <= until
    ]
    removed = shared.remove_unused(context, NETWORK, chosen)
    deleted = [shared.shown(context, each) async for each in removed]
    return Response.of({"NetworksDeleted": deleted or None})


async def connect(context: RequestContext, request: Request, reference: str) -> Response:
    found, container, body = await _membership(context, request, reference)
    endpoint = body["EndpointConfig"] = body.get("EndpointConfig") or {}
    endpoint.pop("NetworkID", None)
    async with context.app.turn(container):
        if found.name in views.networks_of(container):
            message = f"endpoint with name {container.name} already exists in network {reference}"
            raise HttpError(403, message)
        before = container.spec
        await _set_endpoint(context, container, found.name, endpoint)  # The core may refuse this.
        try:
            if container.status.has_files:
                await provide(context, found, container.status.node)
                if is_user_network(found.name):
                    endpoint["Aliases"] = [*(endpoint.get("Aliases") or ()), container.name]
                await _tell_node(context, request, container, f"{found.name}/connect", body)
        except (HttpError, ConnectionError):
            await context.ask(ChangeContainer(container.id, before))
            raise
    shared.publish(context, NETWORK, "connect", found, container=container.id)
    return Response(200)


async def provide(context: RequestContext, found: Found, node: str) -> None:
    """Have a node make a network from our record, unless the node has it."""
    if found.record:
        config = found.config | {"Name": found.name}
        await context.nodes.call(node, Request.of("POST", "/networks/create", config))


async def disconnect(context: RequestContext, request: Request, reference: str) -> Response:
    found, container, body = await _membership(context, request, reference)
    async with context.app.turn(container):
        if found.name not in views.networks_of(container):
            raise HttpError(
                500, f"container {container.id} is not connected to network {reference}"
            )
        if container.status.has_files:
            await _tell_node(context, request, container, f"{found.name}/disconnect", body)
        await _set_endpoint(context, container, found.name, None)
    shared.publish(context, NETWORK, "disconnect", found, container=container.id)
    return Response(200)


async def _membership(
    context: RequestContext, request: Request, reference: str
) -> tuple[Found, ContainerView, Json]:
    body = await request.json()
    container = context.find(forms.read(body, _JoinForm).Container)
    refuse_host(container, "networks")
    if (found := find(context, reference)).name == "host":
        raise HttpError(
            403, "a container cannot be connected to or disconnected from the host network"
        )
    return found, container, body


async def _tell_node(
    context: RequestContext, request: Request, container: ContainerView, path: str, body: Json
) -> None:
    inner = Request.of("POST", f"/networks/{path}", body | {"Container": container.definition.key})
    inner.version = request.version
    inner.headers[USER_HEADER] = quote(container.spec.network_user)
    try:
        await context.nodes.call(container.status.node, inner)
    except HttpError as error:
        raise HttpError(error.status, views.without_keys(str(error))) from None
    await context.nodes.refresh(container.status.node, container)


async def _set_endpoint(
    context: RequestContext, container: ContainerView, name: str, endpoint: Json | None
) -> None:
    config, endpoints = views.config_of(container), views.networks_of(container)
    endpoints.pop(name, None)
    uses = tuple(each for each in container.spec.uses if each != (NETWORK, name))
    if endpoint is not None:
        endpoints[name] = endpoint
        if is_user_network(name):
            uses += ((NETWORK, name),)
    if views.first_network(config) not in endpoints:
        if is_user_network(views.first_network(config)):  # There, links were only names in DNS.
            config["HostConfig"].pop("Links", None)
        config["HostConfig"]["NetworkMode"] = next(iter(endpoints), "none")
    config["NetworkingConfig"] = {"EndpointsConfig": endpoints}
    spec = replace(container.spec, uses=uses, config=Payload(msgspec.json.encode(config)))
    await context.ask(ChangeContainer(container.id, spec))


def find(context: RequestContext, reference: str) -> Found:
    if (found := shared.find_network(context, reference)) is None:
        raise HttpError(404, f"network {reference[:300]} not found")
    return found


def _has_members(context: RequestContext, name: str) -> bool:
    return any(each.active for each in context.queries.containers.using((NETWORK, name)))


def _view(context: RequestContext, found: Found) -> Json:
    config = found.config
    ipam = config.get("IPAM") or {}
    view = found.listed or {
        "Scope": "local",
        "Driver": config.get("Driver") or "bridge",
        "IPAM": {
            "Driver": ipam.get("Driver") or "default",
            "Options": ipam.get("Options"),
            "Config": ipam.get("Config") or [],
        },
        **{
            name: bool(config.get(name))
            for name in ("EnableIPv6", "Internal", "Attachable", "Ingress", "ConfigOnly")
        },
        "EnableIPv4": config.get("EnableIPv4") is not False,
        "ConfigFrom": config.get("ConfigFrom") or {"Network": ""},
        "Options": config.get("Options") or {},
    }
    created = {"Created": show_time(found.record.created_at)} if found.record else {}
    ours = {"Name": shared.shown(context, found), "Id": found.id, "Labels": found.labels}
    return view | created | ours | {"Containers": {}, "Nodes": found.nodes}
