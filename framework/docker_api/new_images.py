"""Pull, import, load, commit, build and push: each streams an engine's progress to the client.

Before the last of it is sent, the node reports what it now holds, so that a client can go straight
on to use the image.
"""

import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, json_line, json_lines
from stower.common.images import full_name, is_image_id, split_name
from stower.common.protocol import HOST
from stower.common.values import Payload
from stower.framework.core.events import NoteDigest, TagImage
from stower.framework.docker_api import image_names, images, ownership, policy, uploads
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.image_transfer import copy_images
from stower.framework.docker_api.relay import refuse_host, require_files

Message = dict[str, Any]
MOST_CREDENTIALS = 10_000


@dataclass(slots=True)
class Progress:
    """What an engine's stream of progress has told so far."""

    failed: bool = False
    built: str = ""  # The image's id.
    loaded: list[str] = field(default_factory=list)  # Names or ids.
    digests: dict[str, str] = field(default_factory=dict)  # Pushed, by tag; pulled, under "".

    def read(self, message: Message) -> None:
        self.failed |= "error" in message
        self.built = (message.get("aux") or {}).get("ID") or self.built
        self.loaded += re.findall(r"^Loaded image(?: ID)?: (\S+)", message.get("stream", ""))
        if match := re.match(r"(?:(\S+): d|D)igest: (sha256:\w+)", message.get("status", "")):
            self.digests[match[1] or ""] = match[2]


async def _with_progress(
    gateway: Gateway,
    node: str,
    request: Request,
    finish: Callable[[Progress], Awaitable[None]],
    warnings: Iterable[str] = (),
) -> Response:
    """`finish` is called if all went well, with what the engine has said."""
    known = set(gateway.core.catalog.images.by_id)
    response = await (await gateway.nodes.relay(node, request)).checked()

    async def body() -> AsyncIterator[bytes]:
        progress = Progress()
        for warning in warnings:
            yield json_line({"stream": f"Warning: {warning}\n"})
        try:
            async for message in json_lines(response.body):
                progress.read(message)
                yield json_line(message)[:-1] + b"\r\n"
            await gateway.nodes.refresh(node)
            if not progress.failed:
                if progress.built and progress.built not in known:
                    await _note_maker(gateway, progress.built)
                await finish(progress)
        except (StowerError, ConnectionError) as error:
            yield json_line({"error": str(error), "errorDetail": {"message": str(error)}})

    return Response(200, body(), {"content-type": "application/json"})


async def _note_maker(gateway: Gateway, image_id: str) -> None:
    """So that they can remove it when it has no name."""
    if gateway.user is not None:
        await gateway.ask(TagImage(image_id, (image_id,), gateway.user))


def _remember_credentials(gateway: Gateway, request: Request, name: str) -> None:
    """They worked, so a node may pull with them for this user's containers. Only in memory."""
    known, key = gateway.hub.credentials, (gateway.caller.name, split_name(name)[0])
    known.pop(key, None)
    known[key] = Payload(request.headers.get("x-registry-auth", "").encode("latin-1"))
    if len(known) > MOST_CREDENTIALS:
        del known[next(iter(known))]


async def create(gateway: Gateway, request: Request) -> Response:
    return await (_pull if request.text("fromImage") else _import)(gateway, request)


async def _pull(gateway: Gateway, request: Request) -> Response:
    """On one node. The others pull when a container needs it, or find theirs is out of date."""
    name = full_name(request.text("fromImage"), request.text("tag"))
    if name == full_name(HOST):
        raise StowerError("the image 'host' stands for a plain process, and cannot be pulled")
    catalog = gateway.core.catalog
    every_tag = not (request.text("tag") or split_name(request.text("fromImage"))[1])
    image_names.check_pull(gateway, name, every_tag)
    before = catalog.images.giver(name) if name in catalog.images.named else None
    # By its name, so that simultaneous pulls meet on one node and are done once.
    nodes = (
        images.nodes_with(gateway, name) or gateway.nodes.engines() or [gateway.nodes.any_engine()]
    )
    node = nodes[zlib.crc32(name.encode()) % len(nodes)]

    async def finish(progress: Progress) -> None:
        _remember_credentials(gateway, request, name)
        ids = images.ids_on(gateway, name, [node])
        await gateway.ask(image_names.after_pull(gateway, name, before, ids))
        if not every_tag and (digest := progress.digests.get("")):
            await gateway.ask(NoteDigest(name, digest))
        images.publish(gateway, "pull", name, split_name(name)[0])

    return await _with_progress(gateway, node, request, finish)


async def _import(gateway: Gateway, request: Request) -> Response:
    name = request.text("repo") and full_name(request.text("repo"), request.text("tag"))
    if gateway.user is not None and request.text("fromSrc") != "-":
        policy.require("host-namespaces", "having a node fetch a URL", gateway.allowed)
    if name:
        image_names.claim(gateway, request, name)
    node = [*images.nodes_with(gateway, name), gateway.nodes.any_engine()][0]

    async def finish(_: Progress) -> None:
        for image_id in await images.note_name(gateway, name, [node]) if name else ():
            images.publish(gateway, "import", image_id, image_id)

    return await _with_progress(gateway, node, request, finish)


async def load(gateway: Gateway, request: Request) -> Response:
    """On every node that answers: this is how to spread an image without a registry."""
    first = gateway.nodes.any_engine()
    if gateway.user is not None:
        for name in await uploads.names_to_load(gateway.reactor, request):
            image_names.claim(gateway, request, full_name(name))

    async def finish(progress: Progress) -> None:
        loaded = progress.loaded
        others = [node for node in gateway.nodes.engines() if node != first]
        for name in loaded:
            if not is_image_id(name):
                await images.note_name(gateway, full_name(name), [first])
            for image_id in gateway.core.catalog.images.ids(name):
                images.publish(gateway, "load", image_id, image_id)
        await gateway.nodes.for_each(
            others, lambda node: copy_images(gateway.reactor, gateway.nodes, loaded, first, node)
        )

    return await _with_progress(gateway, first, request, finish)


async def push(gateway: Gateway, request: Request, reference: str) -> Response:
    catalog, tag = gateway.core.catalog, request.text("tag")
    repository, version = split_name(reference)
    every_tag = [n for n in catalog.images.named if "@" not in n and split_name(n)[0] == repository]
    names = [full_name(reference, tag)] if tag or version else every_tag
    if not any(name in catalog.images.named for name in names):
        return await images.to_any_engine(gateway, request)  # It says so in its own words.
    node = await images.gather(gateway, names)

    async def finish(progress: Progress) -> None:
        _remember_credentials(gateway, request, reference)
        for tag, digest in progress.digests.items():
            await gateway.ask(NoteDigest(full_name(repository, tag), digest))
        for name in names:
            images.publish(gateway, "push", name, repository)

    return await _with_progress(gateway, node, request, finish)


async def commit(gateway: Gateway, request: Request) -> Response:
    container = gateway.find(request.text("container"))
    refuse_host(container, "commit")
    if name := request.text("repo") and full_name(request.text("repo"), request.text("tag")):
        image_names.claim(gateway, request, name)
    await require_files(gateway, container)
    node, request.query["container"] = container.status.node, [container.definition.key]
    created = await gateway.nodes.call(node, request.again(await request.json()), 3600)
    await gateway.nodes.refresh(node, container)  # It was paused meanwhile.
    await gateway.nodes.refresh(node)
    if name:
        await images.note_name(gateway, name, [node])
    await _note_maker(gateway, created["Id"])
    gateway.hub.publish(container, "commit", imageID=created["Id"], comment=request.text("comment"))
    return Response.of(created, 201)


async def build(gateway: Gateway, request: Request) -> Response:
    if request.text("version") == "2":
        raise HttpError(501, policy.NO_BUILDKIT)
    network = request.text("networkmode")
    if network not in ("", "default", "bridge", "none", "host"):
        raise HttpError(501, "Stower does not support building on a user's or container's network")
    if network == "host" or request.text("cgroupparent"):
        policy.require(
            "host-namespaces", "build --network host or --cgroup-parent", gateway.allowed
        )
    request.query |= {"rm": ["1"], "forcerm": ["1"]}  # Nobody would see what a step leaves behind.
    names = [full_name(name) for name in request.query.get("t", ()) if name]
    if gateway.user is not None:
        _check_confined_build(gateway, request)
    for name in names:
        image_names.claim(gateway, request, name)
    bases = await uploads.bases_of_build(gateway.reactor, request)
    for base in bases if request.flag("pull") else ():
        image_names.check_pull(gateway, full_name(base))
    catalog = gateway.core.catalog
    # Where its base images are, or else where its cache is.
    earlier = [node for name in names for node in images.nodes_with(gateway, name)]
    preferred = [*earlier, gateway.nodes.any_engine()][0]
    node = await images.gather(
        gateway, [base for base in bases if catalog.images.ids(base)], preferred
    )

    async def finish(_: Progress) -> None:
        for name in names:
            for image_id in await images.note_name(gateway, name, [node]):
                images.publish(gateway, "tag", image_id, name)

    warnings = [each for base in bases for each in image_names.warnings(gateway, base)]
    return await _with_progress(gateway, node, request, finish, warnings)


def _check_confined_build(gateway: Gateway, request: Request) -> None:
    unset = ([""], ["null"], ["[]"], ["default"])
    given = {name: values for name, values in request.query.items() if values not in unset}
    ownership.check_known(given, ownership.BUILD)
    if request.text("remote"):
        policy.require("host-namespaces", "having a node fetch a URL", gateway.allowed)


async def prune_build_cache(gateway: Gateway, request: Request) -> Response:
    """The cache is BuildKit's, so none of it is a user's."""
    nodes = gateway.nodes.engines() if gateway.user is None else []
    answers = await gateway.nodes.call_each(nodes, request, seconds=600, all_must=True)
    deleted = [each for answer in answers for each in answer["CachesDeleted"] or ()]
    reclaimed = sum(answer["SpaceReclaimed"] for answer in answers)
    return Response.of({"CachesDeleted": deleted or None, "SpaceReclaimed": reclaimed})
