"""Pull, import, load, commit, build and push: each streams an engine's progress to the client.

Before the last of it is sent, the node reports what it now holds, so that a client can go straight
on to use the image.
"""

import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from stower.common.docker.images import full_name, is_image_id, split_name
from stower.common.docker.networks import USER_HEADER
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, json_line, json_lines
from stower.common.model.protocol import HOST
from stower.common.model.values import Payload
from stower.framework.api.docker import image_names, images, ownership, uploads
from stower.framework.api.docker.relay import refuse_host, require_files
from stower.framework.api.server.image_transfer import copy_images
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import permissions
from stower.framework.core.model.events import NoteDigest, TagImage

Message = dict[str, Any]
MOST_CREDENTIALS = 10_000


@dataclass(slots=True)
class Progress:
    """What an engine's stream of progress has told so far."""

    failed: bool = False
    built: str = ""  # This is the id of the image that was built.
    loaded: list[str] = field(default_factory=list)  # These are names or ids.
    digests: dict[str, str] = field(
        default_factory=dict
    )  # A pushed tag is its own key, and a pull has "".

    def read(self, message: Message) -> None:
        if "error" in message:
            self.failed = True
        self.built = (message.get("aux") or {}).get("ID") or self.built
        self.loaded += re.findall(r"^Loaded image(?: ID)?: (\S+)", message.get("stream", ""))
        if match := re.match(r"(?:(\S+): d|D)igest: (sha256:\w+)", message.get("status", "")):
            self.digests[match[1] or ""] = match[2]


async def _with_progress(
    context: RequestContext,
    node: str,
    request: Request,
    finish: Callable[[Progress], Awaitable[None]],
    warnings: Iterable[str] = (),
) -> Response:
    """`finish` is called if all went well, with what the engine has said."""
    known = set(context.queries.images.all_ids())
    response = await (await context.nodes.relay(node, request)).checked()

    async def body() -> AsyncIterator[bytes]:
        progress = Progress()
        for warning in warnings:
            yield json_line({"stream": f"Warning: {warning}\n"})
        try:
            async for message in json_lines(response.body):
                progress.read(message)
                yield json_line(message)[:-1] + b"\r\n"
            await context.nodes.refresh(node)
            if not progress.failed:
                if progress.built and progress.built not in known:
                    await _note_maker(context, progress.built)
                await finish(progress)
        except (StowerError, ConnectionError) as error:
            yield json_line({"error": str(error), "errorDetail": {"message": str(error)}})

    return Response(200, body(), {"content-type": "application/json"})


async def _note_maker(context: RequestContext, image_id: str) -> None:
    """Record who made an image, so that the user can remove it when it has no name."""
    if context.user is not None:
        await context.ask(TagImage(image_id, (image_id,), context.user))


def _remember_credentials(context: RequestContext, request: Request, name: str) -> None:
    """Keep credentials that worked, in memory, so that nodes can pull this user's images."""
    known, key = context.app.credentials, (context.caller.name, split_name(name)[0])
    known.pop(key, None)
    known[key] = Payload(request.headers.get("x-registry-auth", "").encode("latin-1"))
    if len(known) > MOST_CREDENTIALS:
        del known[next(iter(known))]


async def create(context: RequestContext, request: Request) -> Response:
    return await (_pull if request.text("fromImage") else _import)(context, request)


async def _pull(context: RequestContext, request: Request) -> Response:
    """Pull on one node. Another node pulls when a container needs the image there."""
    name = full_name(request.text("fromImage"), request.text("tag"))
    if name == full_name(HOST):
        raise StowerError("the image 'host' stands for a plain process, and cannot be pulled")
    catalog = context.queries.images
    every_tag = not (request.text("tag") or split_name(request.text("fromImage"))[1])
    image_names.check_pull(context, name, every_tag)
    before = catalog.giver(name) if catalog.has_name(name) else None
    # By its name, so that simultaneous pulls meet on one node and are done once.
    nodes = (
        images.nodes_with(context, name) or context.nodes.engines() or [context.nodes.any_engine()]
    )
    node = nodes[zlib.crc32(name.encode()) % len(nodes)]

    async def finish(progress: Progress) -> None:
        _remember_credentials(context, request, name)
        ids = images.ids_on(context, name, [node])
        await context.ask(image_names.after_pull(context, name, before, ids))
        if not every_tag and (digest := progress.digests.get("")):
            await context.ask(NoteDigest(name, digest))
        images.publish(context, "pull", name, split_name(name)[0])

    return await _with_progress(context, node, request, finish)


async def _import(context: RequestContext, request: Request) -> Response:
    name = request.text("repo") and full_name(request.text("repo"), request.text("tag"))
    if context.user is not None and request.text("fromSrc") != "-":
        permissions.require("host-namespaces", "having a node fetch a URL", context.allowed)
    if name:
        image_names.claim(context, request, name)
    node = [*images.nodes_with(context, name), context.nodes.any_engine()][0]

    async def finish(_: Progress) -> None:
        if not name:
            return
        for image_id in await images.note_name(context, name, [node]):
            images.publish(context, "import", image_id, image_id)

    return await _with_progress(context, node, request, finish)


async def load(context: RequestContext, request: Request) -> Response:
    """Load an image on every node that answers, which spreads it without a registry."""
    first = context.nodes.any_engine()
    if context.user is not None:
        for name in await uploads.names_to_load(context.reactor, request):
            image_names.claim(context, request, full_name(name))

    async def finish(progress: Progress) -> None:
        loaded = progress.loaded
        others = [node for node in context.nodes.engines() if node != first]
        for name in loaded:
            if not is_image_id(name):
                await images.note_name(context, full_name(name), [first])
            for image_id in context.queries.images.ids(name):
                images.publish(context, "load", image_id, image_id)
        await context.nodes.for_each(
            others, lambda node: copy_images(context.reactor, context.nodes, loaded, first, node)
        )

    return await _with_progress(context, first, request, finish)


async def push(context: RequestContext, request: Request, reference: str) -> Response:
    catalog, tag = context.queries.images, request.text("tag")
    repository, version = split_name(reference)
    every_tag = [n for n in catalog.all_names() if "@" not in n and split_name(n)[0] == repository]
    names = [full_name(reference, tag)] if tag or version else every_tag
    if not any(catalog.has_name(name) for name in names):
        return await images.to_any_engine(context, request)  # The engine words the error.
    node = await images.gather(context, names)

    async def finish(progress: Progress) -> None:
        _remember_credentials(context, request, reference)
        for tag, digest in progress.digests.items():
            await context.ask(NoteDigest(full_name(repository, tag), digest))
        for name in names:
            images.publish(context, "push", name, repository)

    return await _with_progress(context, node, request, finish)


async def commit(context: RequestContext, request: Request) -> Response:
    container = context.find(request.text("container"))
    refuse_host(container, "commit")
    if name := request.text("repo") and full_name(request.text("repo"), request.text("tag")):
        image_names.claim(context, request, name)
    await require_files(context, container)
    node, request.query["container"] = container.status.node, [container.definition.key]
    created = await context.nodes.call(node, request.again(await request.json()), 3600)
    await context.nodes.refresh(node, container)  # The commit has paused the container.
    await context.nodes.refresh(node)
    if name:
        await images.note_name(context, name, [node])
    await _note_maker(context, created["Id"])
    context.app.publish(container, "commit", imageID=created["Id"], comment=request.text("comment"))
    return Response.of(created, 201)


async def build(context: RequestContext, request: Request) -> Response:
    if request.text("version") == "2":
        raise HttpError(501, permissions.NO_BUILDKIT)
    network = request.text("networkmode")
    if network not in ("", "default", "bridge", "none", "host"):
        raise HttpError(501, "Stower does not support building on a user's or container's network")
    if network == "host" or request.text("cgroupparent"):
        permissions.require(
            "host-namespaces", "build --network host or --cgroup-parent", context.allowed
        )
    request.query |= {"rm": ["1"], "forcerm": ["1"]}  # Nobody would see what a step leaves behind.
    request.headers[USER_HEADER] = quote(context.user or "")
    names = [full_name(name) for name in request.query.get("t", ()) if name]
    if context.user is not None:
        _check_confined_build(context, request)
    for name in names:
        image_names.claim(context, request, name)
    bases = await uploads.bases_of_build(context.reactor, request)
    if request.flag("pull"):
        for base in bases:
            image_names.check_pull(context, full_name(base))
    catalog = context.queries.images
    # The build runs where its base images are, or else where its cache is.
    earlier = [node for name in names for node in images.nodes_with(context, name)]
    preferred = [*earlier, context.nodes.any_engine()][0]
    node = await images.gather(context, [base for base in bases if catalog.ids(base)], preferred)

    async def finish(_: Progress) -> None:
        for name in names:
            for image_id in await images.note_name(context, name, [node]):
                images.publish(context, "tag", image_id, name)

    warnings = [each for base in bases for each in image_names.warnings(context, base)]
    return await _with_progress(context, node, request, finish, warnings)


def _check_confined_build(context: RequestContext, request: Request) -> None:
    unset = ([""], ["null"], ["[]"], ["default"])
    given = {name: values for name, values in request.query.items() if values not in unset}
    ownership.check_known(given, ownership.BUILD)
    if request.text("remote"):
        permissions.require("host-namespaces", "having a node fetch a URL", context.allowed)


async def prune_build_cache(context: RequestContext, request: Request) -> Response:
    """The cache is BuildKit's, so none of it is a user's."""
    nodes = context.nodes.engines() if context.user is None else []
    answers = await context.nodes.call_each(nodes, request, seconds=600, all_must=True)
    deleted = [each for answer in answers for each in answer["CachesDeleted"] or ()]
    reclaimed = sum(answer["SpaceReclaimed"] for answer in answers)
    return Response.of({"CachesDeleted": deleted or None, "SpaceReclaimed": reclaimed})
