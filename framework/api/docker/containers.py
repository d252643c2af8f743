"""The routes that create, start, stop, remove and describe containers."""

import contextlib
import functools
import secrets

import msgspec

from stower.common.errors import StowerError, Unsupported
from stower.common.files import manifest
from stower.common.http.exchange import (
    HttpError,
    Request,
    Response,
    Version,
    show_version,
)
from stower.common.model.protocol import HOST, SIGKILL
from stower.common.model.values import Payload, replace
from stower.common.runtime.waiting import in_slices
from stower.common.text.units import show_seconds
from stower.framework.api.docker import (
    bind_check,
    image_names,
    mounts,
    named_uploads,
    ownership,
    predecessors,
    shared_data,
    starting,
)
from stower.framework.api.docker.references import References, check_sites, with_image
from stower.framework.api.docker.relay import require_files
from stower.framework.api.docker.system import api_version
from stower.framework.api.server.nodes import INSPECT_SECONDS
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import capacity, create, features, forms, permissions, views
from stower.framework.api.translate.filters import Filters
from stower.framework.api.translate.inspection import inspection
from stower.framework.api.translate.names import random_name
from stower.framework.core.model import events
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.model.spec import DEFAULT_STOP_TIMEOUT, Spec


async def read_spec(
    context: RequestContext, request: Request, container_id: str, dry: bool = False
) -> tuple[Spec, tuple[SharedRecord, ...], list[str]]:
    """Return what a create request asks for, the volumes that it needs, and warnings."""
    body = await request.json()
    uploads = body.pop(manifest.FIELD, None)
    spec, warnings = create.translate(body, context.settings, context.caller.name)
    spec = features.for_driver(context.abilities, request, body, spec)
    create.name_host(body, container_id)
    context.noted["image"] = spec.image
    spec = ownership.owned(context, spec)
    check_sites(context, spec)
    spec = await predecessors.resolved(context, spec)
    inherited: list[ContainerView] = []
    ownership.check_host_image(context, spec)
    if spec.image != HOST:
        if spec.confined:
            ownership.check_options(body)
        spec, about_data = shared_data.with_shared_data(context, spec, body)
        warnings += about_data
        config = forms.read(body, forms.Config)
        if powers := permissions.check_powers(config, context.allowed, spec.confined):
            context.noted["permitted"] = powers[:20]
        spec, referred = (
            with_image(context, spec, must_exist=not dry),
            References(context, body, spec),
        )
        spec = replace(spec, uses=referred.uses)
        shared_data.check_companions(context, spec, body["HostConfig"])
        await bind_check.check_binds(context, spec, body["HostConfig"])
        inherited = list(map(context.find, referred.volumes_from))
        warnings += image_names.warnings(context, spec.image_reference)
    spec, volumes, about_volumes = mounts.with_volumes(context, spec, body["HostConfig"])
    warnings += about_volumes
    warnings += mounts.warnings(context, spec, body["HostConfig"], bool(request.text("name")))
    spec, about_capacity = capacity.fitted(context.queries, spec, body["HostConfig"])
    warnings += about_capacity
    warnings += _about_grace(spec, context.settings.max_stop_timeout)
    if uploads:
        spec = await named_uploads.with_uploads(context, request, spec, body, uploads, dry)
    for other in inherited:
        if not other.active and not dry:  # A container may exist only for its volumes.
            await require_files(context, other)
    spec = replace(
        spec,
        config=Payload(msgspec.json.encode(body)),
        api_version=show_version(request.version or api_version(context)),
        platform=request.text("platform"),
    )
    return spec, volumes, warnings


def _about_grace(spec: Spec, ceiling: float) -> list[str]:
    grace = spec.grace()
    may_be_cut_short = spec.time_limit is not None or spec.interruptible
    if may_be_cut_short and (grace is None or grace > max(ceiling, DEFAULT_STOP_TIMEOUT)):
        return [
            f"at a time limit, a preemption or a drain, --stop-timeout is at most "
            f"{show_seconds(ceiling)}, which the operator sets with max_stop_timeout"
        ]
    return []


async def create_container(context: RequestContext, request: Request) -> Response:
    given = request.text("name") and create.container_name(request.text("name"))
    container_id = secrets.token_hex(32)
    spec, volumes, warnings = await read_spec(context, request, container_id)
    is_taken = functools.partial(context.queries.containers.is_name_taken, spec.user)
    while True:
        name = given or random_name(is_taken, container_id)
        try:
            command = events.CreateContainer(container_id, name, spec, volumes)
            await predecessors.ask(context, command)
        except HttpError:
            if given or not is_taken(name):  # Two creates may draw the same name at once.
                raise
        else:
            context.subjects[f"{name}.{container_id[:12]}"] = None
            return Response.of({"Id": container_id, "Warnings": warnings}, 201)


async def start(context: RequestContext, request: Request, reference: str) -> Response:
    if request.text("checkpoint"):
        raise StowerError("checkpoint is only supported in experimental mode, which Stower lacks")
    container = context.find(reference)
    ownership.check_host_image(context, container.spec)
    shared_data.check_still_allowed(context, container)
    return await starting.ask_to_start(context, container, events.StartContainer(container.id))


async def stop(context: RequestContext, request: Request, reference: str) -> Response:
    return await _stop(context, request, context.find(reference), start_again=False)


async def restart(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    ownership.check_host_image(context, container.spec)
    shared_data.check_still_allowed(context, container)
    return await _stop(context, request, container, start_again=True)


async def _stop(
    context: RequestContext, request: Request, container: ContainerView, start_again: bool
) -> Response:
    signal = features.signal_of(context.abilities, request, default=0)
    command = events.StopContainer(container.id, signal, request.integer("t"), start_again)
    if start_again:
        response = await starting.ask_to_start(context, container, command)
    else:
        response = await context.ask(command)
    if response.status == 204:
        context.app.publish(container, "restart" if start_again else "stop")
    return response


async def kill(context: RequestContext, request: Request, reference: str) -> Response:
    try:
        signal = features.signal_of(context.abilities, request, default=SIGKILL)
        return await context.ask(events.KillContainer(context.find(reference).id, signal))
    except Unsupported:
        raise
    except StowerError as error:
        status = error.status if isinstance(error, HttpError) else 400
        raise HttpError(status, f"cannot kill container: {reference}: {error}") from None


async def remove(context: RequestContext, request: Request, reference: str) -> Response:
    if request.flag("link"):
        raise HttpError(501, "Stower does not support removing a link")
    container = context.find(reference)
    return await context.ask(
        events.RemoveContainer(container.id, request.flag("force"), request.flag("v"))
    )


async def rename(context: RequestContext, request: Request, reference: str) -> Response:
    name = create.container_name(request.text("name"))
    return await context.ask(events.RenameContainer(context.find(reference).id, name))


async def inspect(context: RequestContext, request: Request, reference: str) -> Response:
    container = context.find(reference)
    engine = await on_engine(context, container, request.flag("size"), request.version)
    reason = await in_slices(context.reactor, context.reasons().of(container))
    return Response.of(inspection(context.queries, container, engine, reason, request.flag("size")))


async def on_engine(
    context: RequestContext, container: ContainerView, size: bool, version: Version | None = None
) -> views.Json | None:
    """Return what a container's engine says of it, if it has an engine that answers."""
    if container.status.has_files and container.spec.image != HOST:
        question = Request.of("GET", f"/containers/{container.definition.key}/json", size=int(size))
        question.version = version
        with contextlib.suppress(HttpError, ConnectionError):
            seconds = 60 if size else INSPECT_SECONDS
            return dict(await context.nodes.call(container.status.node, question, seconds))
    return None


async def prune(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, ("label", "label!", "until"))
    until, deleted, reclaimed = filters.until(context.reactor.seconds()), [], 0
    for container in context.containers():
        labels = views.labels_of(container, views.details_of(container))
        if (
            not container.active
            and container.definition.created_at <= until
            and filters.has_labels(labels)
            and ownership.may_be_chosen(context, filters, container.spec)
        ):
            size = (await on_engine(context, container, size=True) or {}).get("SizeRw") or 0
            with contextlib.suppress(HttpError):  # The container was started or removed meanwhile.
                await context.ask(events.RemoveContainer(container.id))
                deleted.append(container.id)
                reclaimed += size
    return Response.of({"ContainersDeleted": deleted or None, "SpaceReclaimed": reclaimed})
