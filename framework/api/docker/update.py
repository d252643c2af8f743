"""`docker update`: the room is booked first, then the engine is told, then the change is stored."""

import contextlib

import msgspec

from stower.common.docker.limits import declared_resources
from stower.common.errors import StowerError, with_notes
from stower.common.http.exchange import HttpError, Request, Response, read_all
from stower.common.model.protocol import HOST
from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import Payload, replace
from stower.common.text.units import printable
from stower.framework.api.docker import ownership
from stower.framework.api.docker.relay import to_container
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import create, forms, permissions, views
from stower.framework.api.translate.job_options import check_combination
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import ChangeContainer, ReserveRoom
from stower.framework.core.model.spec import Spec

# An update's body has the same fields as part of HostConfig, and an engine applies only these.
_RESOURCES = ("blkio", "cpu", "nanocpus", "memory", "kernelmemory", "pidslimit", "restartpolicy")


async def update(context: RequestContext, request: Request, reference: str) -> Response:
    container, body = context.find(reference), await request.json()
    given = forms.read(body, forms.Limits).RestartPolicy
    size_notes = tuple(warnings := create.normalize_limits(body))
    changes = {name: value for name, value in body.items() if forms.is_set(value)}
    for name in [name for name in changes if not name.lower().startswith(_RESOURCES)]:
        del changes[name]  # Some clients send a container's whole HostConfig back.
        warnings.append(f"{printable(name[:80])} cannot be changed, and stays as it is")
    if context.user is not None:
        ownership.check_known(changes, ownership.HOST_CONFIG)
    if container.spec.image == HOST:
        permissions.check_host_runtime({"HostConfig": changes})
    async with context.app.turn(container):
        if context.user is not None and "unconfined" not in context.allowed:
            changes = _with_swap_lowered(container, changes)
        spec = _changed(container, changes)
        if spec.resources != container.spec.resources:
            spec = replace(spec, size_notes=size_notes)
        if context.user is not None:
            _check_powers(context, spec, changes)
        if given and given.Name:
            restart, limit = create.restart_policy(given, spec.auto_remove)
            spec = replace(spec, restart=restart, restart_limit=limit)
            check_combination(spec)
        warnings += await _apply(context, container, spec, changes, request)
    context.app.publish(container, "update")
    return Response.of({"Warnings": warnings or None})


def _with_swap_lowered(container: ContainerView, changes: views.Json) -> views.Json:
    """An engine would leave a container whose limit falls with all the swap of its former limit."""
    host, memory = views.config_of(container)["HostConfig"], changes.get("Memory")
    swap = host.get("MemorySwap") or 2 * (host.get("Memory") or 0)
    if memory and swap > 2 * memory and container.spec.image != HOST:
        return {"MemorySwap": 2 * memory} | changes
    return changes


def _check_powers(context: RequestContext, spec: Spec, changes: views.Json) -> None:
    """Swap is judged against the memory that is booked, which this update may leave as it is."""
    limits = forms.read(changes | {"Memory": spec.resources.memory}, forms.Limits)
    for power, option in permissions.unbooked_powers(limits):
        permissions.require(power, option, context.allowed)


def _changed(container: ContainerView, changes: views.Json) -> Spec:
    config, before = views.config_of(container), container.spec.resources
    host = config["HostConfig"] = config["HostConfig"] | changes
    create.check_cpu_options(forms.read(host, forms.Limits))
    declared = declared_resources(host)
    touched = declared_resources(changes | _period(changes, host))
    resources = Resources(
        declared.milli_cpus if touched.milli_cpus else before.milli_cpus,
        declared.memory if touched.memory else before.memory,
        before.milli_gpus,
    )
    return replace(container.spec, resources=resources, config=Payload(msgspec.json.encode(config)))


def _period(changes: views.Json, host: views.Json) -> views.Json:
    """A new period changes what the old quota comes to."""
    return {"CpuQuota": host.get("CpuQuota")} if "CpuPeriod" in changes else {}


async def _reserve(context: RequestContext, container: ContainerView, spec: Spec) -> None:
    try:
        await context.ask(ReserveRoom(container.id, spec.resources))
    except HttpError as error:
        raise HttpError(error.status, with_notes(str(error), spec.size_notes)) from None


async def _apply(
    context: RequestContext,
    container: ContainerView,
    spec: Spec,
    changes: views.Json,
    request: Request,
) -> list[str]:
    """Return the node's warnings."""
    warnings: list[str] = []
    for_engine = {name: value for name, value in changes.items() if name != "RestartPolicy"}
    is_resized = spec.resources != container.spec.resources
    try:
        if is_resized:
            await _reserve(context, container, spec)
        if container.status.has_files and for_engine:
            inner = Request.of("POST", "", for_engine)
            inner.version = request.version
            with inner.scope:
                response = await to_container(context, container, inner, "update")
                answer = msgspec.json.decode(await read_all(response.body) or b"{}")
            warnings = answer.get("Warnings") or []
            await context.nodes.refresh(container.status.node, container)
        await context.ask(ChangeContainer(container.id, spec))
    finally:
        if is_resized:
            with contextlib.suppress(StowerError):
                await context.ask(ReserveRoom(container.id, NOTHING))
    return warnings
