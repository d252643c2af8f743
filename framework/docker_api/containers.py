"""The routes that create, start, stop, remove and describe containers."""

import contextlib
import secrets

import msgspec
from msgspec.structs import replace

from stower.common.errors import StowerError, Unsupported
from stower.common.http.exchange import (
    HttpError,
    Request,
    Response,
    Version,
    show_version,
)
from stower.common.protocol import HOST, SIGKILL
from stower.common.values import Payload
from stower.framework.core import events
from stower.framework.core.container import Container, Spec
from stower.framework.core.shared import SharedRecord
from stower.framework.docker_api import (
    capacity,
    create,
    features,
    image_names,
    mounts,
    ownership,
    policy,
    sites,
    views,
)
from stower.framework.docker_api import config as forms
from stower.framework.docker_api.filters import Filters
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.names import random_name
from stower.framework.docker_api.nodes import INSPECT_SECONDS
from stower.framework.docker_api.references import References, with_image
from stower.framework.docker_api.relay import require_files
from stower.framework.docker_api.system import api_version


async def read_spec(
    gateway: Gateway, request: Request, container_id: str, dry: bool = False
) -> tuple[Spec, tuple[SharedRecord, ...], list[str]]:
    """What a create request asks for, the volumes that it needs, and warnings."""
    body = await request.json()
    spec, warnings = create.translate(body, gateway.settings, gateway.caller.name)
    spec = features.for_driver(gateway.abilities, request, body, spec)
    create.name_host(body, container_id)
    gateway.noted["image"] = spec.image
    spec = ownership.owned(gateway, spec)
    sites.check_named(gateway, spec)
    inherited: list[Container] = []
    if spec.image != HOST:
        if spec.confined:
            ownership.check_options(body)
        config = forms.read(body, forms.Config)
        if powers := policy.check_powers(config, gateway.allowed, spec.confined):
            gateway.noted["permitted"] = powers[:20]
        spec, referred = with_image(gateway, spec, must_exist=not dry), References(gateway, body)
        spec = replace(spec, uses=referred.uses)
        inherited = list(map(gateway.find, referred.volumes_from))
        warnings += image_names.warnings(gateway, spec.image)
    spec, volumes = mounts.with_volumes(gateway, spec, body["HostConfig"])
    warnings += mounts.warnings(gateway, spec, body["HostConfig"], bool(request.text("name")))
    spec, about_capacity = capacity.fitted(gateway.core, spec, body["HostConfig"])
    warnings += about_capacity
    for other in inherited:
        if not other.active and not dry:  # One that is there only for its volumes never runs.
            await require_files(gateway, other)
    spec = replace(
        spec,
        config=Payload(msgspec.json.encode(body)),
        api_version=show_version(request.version or api_version(gateway)),
        platform=request.text("platform"),
    )
    return spec, volumes, warnings


async def create_container(gateway: Gateway, request: Request) -> Response:
    given = request.text("name") and create.container_name(request.text("name"))
    container_id = secrets.token_hex(32)
    spec, volumes, warnings = await read_spec(gateway, request, container_id)
    registry = gateway.core.registry
    while True:
        name = given or random_name(registry.has_name, container_id)
        try:
            await gateway.ask(events.CreateContainer(container_id, name, spec, volumes))
        except HttpError:
            if given or not registry.has_name(name):  # Two creates may draw the same name at once.
                raise
        else:
            gateway.subjects[f"{name}.{container_id[:12]}"] = None
            return Response.of({"Id": container_id, "Warnings": warnings}, 201)


async def start(gateway: Gateway, request: Request, reference: str) -> Response:
    if request.text("checkpoint"):
        raise HttpError(501, "Stower does not support checkpoints")
    container = gateway.find(reference)
    return await gateway.ask(events.StartContainer(container.id))


async def stop(gateway: Gateway, request: Request, reference: str) -> Response:
    return await _stop(gateway, request, gateway.find(reference), start_again=False)


async def restart(gateway: Gateway, request: Request, reference: str) -> Response:
    return await _stop(gateway, request, gateway.find(reference), start_again=True)


async def _stop(
    gateway: Gateway, request: Request, container: Container, start_again: bool
) -> Response:
    signal = features.signal_of(gateway.abilities, request, default=0)
    command = events.StopContainer(container.id, signal, request.integer("t"), start_again)
    response = await gateway.ask(command)
    if response.status == 204:
        gateway.hub.publish(container, "restart" if start_again else "stop")
    return response


async def kill(gateway: Gateway, request: Request, reference: str) -> Response:
    try:
        signal = features.signal_of(gateway.abilities, request, default=SIGKILL)
        return await gateway.ask(events.KillContainer(gateway.find(reference).id, signal))
    except Unsupported:
        raise
    except StowerError as error:
        status = error.status if isinstance(error, HttpError) else 400
        raise HttpError(status, f"cannot kill container: {reference}: {error}") from None


async def remove(gateway: Gateway, request: Request, reference: str) -> Response:
    if request.flag("link"):
        raise HttpError(501, "Stower does not support removing a link")
    container = gateway.find(reference)
    return await gateway.ask(
        events.RemoveContainer(container.id, request.flag("force"), request.flag("v"))
    )


async def rename(gateway: Gateway, request: Request, reference: str) -> Response:
    name = create.container_name(request.text("name"))
    return await gateway.ask(events.RenameContainer(gateway.find(reference).id, name))


async def inspect(gateway: Gateway, request: Request, reference: str) -> Response:
    container = gateway.find(reference)
    engine = await on_engine(gateway, container, request.flag("size"), request.version)
    return Response.of(views.inspection(gateway.core, container, engine))


async def on_engine(
    gateway: Gateway, container: Container, size: bool, version: Version | None = None
) -> views.Json | None:
    """What its engine says of it, if it has one that answers."""
    if container.status.on_node and container.spec.image != HOST:
        question = Request.of("GET", f"/containers/{container.definition.key}/json", size=int(size))
        question.version = version
        with contextlib.suppress(HttpError, ConnectionError):
            seconds = 60 if size else INSPECT_SECONDS
            return dict(await gateway.nodes.call(container.status.node, question, seconds))
    return None


async def prune(gateway: Gateway, request: Request) -> Response:
    filters = Filters(request, ("label", "label!", "until"))
    until, deleted, reclaimed = filters.until(gateway.reactor.seconds()), [], 0
    for container in gateway.containers():
        labels = views.labels_of(container, views.details_of(container))
        if (
            not container.active
            and container.definition.created_at <= until
            and filters.has_labels(labels)
        ):
            size = (await on_engine(gateway, container, size=True) or {}).get("SizeRw") or 0
            with contextlib.suppress(HttpError):  # It was started or removed meanwhile.
                await gateway.ask(events.RemoveContainer(container.id))
                deleted.append(container.id)
                reclaimed += size
    return Response.of({"ContainersDeleted": deleted or None, "SpaceReclaimed": reclaimed})
