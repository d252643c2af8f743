"""The classic builder. Where there are many users, the engine chooses and pulls no image."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from stower.common.docker.images import full_name, is_image_id
from stower.common.docker.limits import BUILD_SHARES
from stower.common.docker.names import engine_name, image_owner
from stower.common.docker.networks import USER_HEADER
from stower.common.docker.registry_auth import BUILD_HEADER
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.runtime.waiting import spawn
from stower.framework.api.docker import (
    build_networks,
    credentials,
    image_names,
    images,
    ownership,
    registries,
)
from stower.framework.api.docker.archives import Archive
from stower.framework.api.docker.progress import Message, Progress, respond_with
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import forms, permissions
from stower.framework.api.translate.dockerfile import Dockerfile, cache_label, check_trigger

T = TypeVar("T")


async def build(context: RequestContext, request: Request) -> Response:
    _check(context, request)
    request.query |= {"rm": ["1"], "forcerm": ["1"]}  # Nobody would see what a step leaves behind.
    request.headers[USER_HEADER] = quote(context.user or "")
    given = [full_name(name) for name in request.query.get("t", ()) if name]
    request.query["t"] = [await image_names.destination(context, name) for name in given]
    archive = await Archive.receive(context.reactor, request, request.body)
    # A build from a URL needs a permission that amounts to root, and cannot be read here.
    if context.is_alone or request.text("remote"):
        return respond_with(context, await _as_it_is(context, request, archive))
    path, dockerfile = await _dockerfile(request, archive)
    if missing := _to_pull(context, request, dockerfile):
        return respond_with(context, _after_pulls(context, request, archive, missing))
    return respond_with(context, await _rewritten(context, request, archive, path, dockerfile))


def _check(context: RequestContext, request: Request) -> None:
    if request.text("version") == "2":
        raise HttpError(
            501,
            "Stower serves BuildKit only through buildx, which Docker 23 and later use; "
            "DOCKER_BUILDKIT=0 selects the classic builder",
        )
    build_networks.find(context, request)  # A refusal comes before the context is received.
    if request.text("cgroupparent"):
        permissions.require("host-namespaces", "build --cgroup-parent", context.allowed)
    if context.user is not None:
        unset = ([""], ["null"], ["[]"], ["default"])
        given = {name: values for name, values in request.query.items() if values not in unset}
        ownership.check_known(given, ownership.BUILD)
        if (request.integer("cpushares") or 0) > BUILD_SHARES:  # A build books nothing.
            option = f"build --cpu-shares above {BUILD_SHARES}"
            permissions.require("unconfined", option, context.allowed)
        _check_ulimits(context, request)
        if request.text("remote"):
            permissions.require("host-namespaces", "having a node fetch a URL", context.allowed)


def _check_ulimits(context: RequestContext, request: Request) -> None:
    """A build's steps get the ulimits that a container could."""
    if ulimits := _argument(request, "ulimits", list[dict[str, Any]]):
        config = forms.read({"HostConfig": {"Ulimits": ulimits}}, forms.Config)
        permissions.check_powers(config, context.allowed, confined=True)
        request.query["ulimits"] = [msgspec.json.encode(ulimits).decode()]


def _argument(request: Request, name: str, kind: type[T]) -> T | None:
    if request.text(name) in ("", "null"):
        return None
    try:
        return msgspec.json.decode(request.text(name), type=kind)
    except ValueError as error:
        raise StowerError(f"{name}: {error}") from None


async def _dockerfile(request: Request, archive: Archive) -> tuple[str, Dockerfile]:
    path, text = await archive.dockerfile(request.text("dockerfile"))
    given = _argument(request, "buildargs", dict[str, str | None]) or {}
    arguments = {name: value for name, value in given.items() if value is not None}
    return path, Dockerfile(text, arguments, request.text("target"))


async def _as_it_is(
    context: RequestContext, request: Request, archive: Archive
) -> AsyncIterator[Message]:
    bases: list[str | None] = []
    with contextlib.suppress(StowerError):  # The engine will say what is wrong, if anything is.
        bases += map(context.images().resolve, (await _dockerfile(request, archive))[1].images)
    request.body = archive.unchanged()
    known = list(filter(None, bases))
    return await _run(context, request, await _choose_node(context, request, known), known)


def _to_pull(context: RequestContext, request: Request, dockerfile: Dockerfile) -> list[str]:
    view = context.images()
    in_registry = (n for n in dockerfile.images if not (is_image_id(n) or image_owner(n)[0]))
    return [name for name in in_registry if request.flag("pull") or view.resolve(name) is None]


async def _after_pulls(
    context: RequestContext, request: Request, archive: Archive, bases: list[str]
) -> AsyncIterator[Message]:
    """Pull as the caller would, so that a base that needs credentials stays the caller's."""
    for base in bases:
        pull = Request.of("POST", "/images/create", fromImage=full_name(base))
        pull.query["platform"] = request.query.get("platform", [])
        pull.headers, pull.scope = credentials.for_base_image(request, base), request.scope
        async for message in await registries.pull(context, pull):
            if "error" in message or not request.flag("q"):
                yield message
            if "error" in message:
                return
    path, dockerfile = await _dockerfile(request, archive)
    async for message in await _rewritten(context, request, archive, path, dockerfile):
        yield message


async def _rewritten(
    context: RequestContext, request: Request, archive: Archive, path: str, dockerfile: Dockerfile
) -> AsyncIterator[Message]:
    user, view = context.caller.name, context.images()
    on_engines = {name: image_names.resolve(context, name) for name in dockerfile.images}
    bases = list(dict.fromkeys(on_engines.values()))
    node = await _choose_node(context, request, bases)
    for base in bases:
        found = await context.nodes.call(node, Request.of("GET", f"/images/{base}/json"))
        for trigger in (found.get("Config") or {}).get("OnBuild") or ():
            check_trigger(trigger)
    caches = filter(None, map(view.resolve, _argument(request, "cachefrom", list[str]) or ()))
    target = request.text("target").lower()
    request.query |= {
        "dockerfile": [path],
        "pull": [],
        "cachefrom": [msgspec.json.encode(list(caches)).decode()],
        "target": [engine_name(user, target)] if target else [],
    }
    for header in (BUILD_HEADER, "content-length"):
        request.headers.pop(header, None)
    request.body = archive.with_dockerfile(path, dockerfile.rewritten(user, on_engines))
    return await _run(context, request, node, bases)


async def _choose_node(context: RequestContext, request: Request, bases: list[str]) -> str:
    """The build runs where its network is, or else its base images, or else its cache."""
    network = build_networks.find(context, request)
    if network.nodes:
        await images.bring(context, bases, node := build_networks.node_of(context, network))
        return node
    earlier = [
        node for name in request.query["t"] for node in image_names.nodes_with(context, name)
    ]
    return await images.gather(context, bases, [*earlier, context.nodes.any_engine()][0])


async def _run(
    context: RequestContext, request: Request, node: str, bases: list[str]
) -> AsyncIterator[Message]:
    warnings = [each for base in bases for each in image_names.warnings(context, base)]
    known = set(context.queries.images.all_ids())
    await build_networks.provide(context, request, node)

    async def note_leftovers() -> None:
        with contextlib.suppress(HttpError, ConnectionError):
            await context.nodes.refresh(node)
            await _note_new_images(context, node, known)

    # A client hangs up as soon as it is told of a failure, and may do so at any time.
    on_failure = request.scope.enter_context(contextlib.ExitStack())
    on_failure.callback(lambda: spawn(note_leftovers()))
    progress = await Progress.begin(context, node, request)

    async def messages() -> AsyncIterator[Message]:
        for warning in warnings:
            yield {"stream": f"Warning: {warning}\n"}
        async for message in progress.messages():
            yield message
        if progress.failed:
            return
        await _note_new_images(context, node, known, progress.image_id)
        on_failure.pop_all()
        for name in request.query["t"]:
            for image_id in await image_names.note_name(context, name, [node], context.caller.name):
                image_names.add_event(context, "tag", image_id, name)

    return messages()


async def _note_new_images(
    context: RequestContext, node: str, known: set[str], result: str = ""
) -> None:
    """The image of each step is the caller's, also in earlier stages and in a failed build."""
    if context.is_alone:
        return
    filters = msgspec.json.encode({"label": [cache_label(context.caller.name)]}).decode()
    question = Request.of("GET", "/images/json", all=1, filters=filters)
    listed = await context.nodes.call(node, question)
    for image_id in sorted({result, *(image["Id"] for image in listed)} - {"", *known}):
        if not context.queries.images.has_tag(image_id):
            await image_names.note_maker(context, image_id)


async def prune_cache(context: RequestContext, request: Request) -> Response:
    """An engine cannot prune one user's part of BuildKit's cache, so only an operator prunes."""
    nodes = context.nodes.engines() if context.user is None else []
    answers = await context.nodes.call_each(nodes, request, seconds=600, all_must=True)
    deleted = [each for answer in answers for each in answer["CachesDeleted"] or ()]
    reclaimed = sum(answer["SpaceReclaimed"] for answer in answers)
    return Response.of({"CachesDeleted": deleted or None, "SpaceReclaimed": reclaimed})
