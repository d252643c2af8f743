"""Images, as one list across the nodes. The routes that make or move them are in `new_images`."""

import contextlib
from collections.abc import Collection
from typing import Any

from stower.common.docker.images import full_name, is_image_id, split_name
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import IMAGE
from stower.framework.api.docker import image_names
from stower.framework.api.server.image_transfer import copy_images
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.events import TagImage

Json = dict[str, Any]
_PRUNE_FILTERS = ("dangling", "label", "label!", "until")


def holders(context: RequestContext, reference: str) -> list[str]:
    """Return the reachable nodes that have the image which `reference` means in the cluster."""
    catalog = context.queries.images
    if not (ids := catalog.ids(reference)):
        known = reference if is_image_id(reference) else full_name(reference)
        raise HttpError(404, f"No such image: {known[:600]}")
    named = catalog.named(full_name(reference))
    having = [node for node in named if named[node] in ids] if named else catalog.holders(ids)
    if not (nodes := sorted(filter(context.queries.nodes.has_engine, having))):
        raise HttpError(503, f"the image {reference} is only on {having[0]}, which does not answer")
    return nodes


def nodes_with(context: RequestContext, name: str) -> list[str]:
    """Return the reachable nodes that have any image by this full name, outdated or not."""
    named = context.queries.images.named(name)
    return [node for node in context.nodes.engines() if node in named]


def publish(context: RequestContext, action: str, actor: str, name: str) -> None:
    context.app.events.add(
        context.caller.name, IMAGE, action, actor, {"name": name}, context.reactor.seconds()
    )


def ids_on(context: RequestContext, name: str, nodes: Collection[str]) -> list[str]:
    named = context.queries.images.named(name)
    return sorted({image_id for node, image_id in named.items() if node in nodes})


async def note_name(context: RequestContext, name: str, nodes: Collection[str]) -> list[str]:
    """From now on `name` stands for what it does on these nodes, not for older ones elsewhere."""
    ids = ids_on(context, name, nodes)
    await context.ask(TagImage(name, tuple(ids), context.user or "", made=True))
    return ids


async def to_holder(context: RequestContext, request: Request, reference: str) -> Response:
    return await context.nodes.relay(holders(context, reference)[0], request)


async def to_any_engine(context: RequestContext, request: Request, *_: str) -> Response:
    return await context.nodes.relay(context.nodes.any_engine(), request)


async def inspect(context: RequestContext, request: Request, reference: str) -> Response:
    nodes, images = holders(context, reference), context.queries.images
    listed = set(images.holders(images.ids(reference)[:1]))  # `docker images` shows this id.
    found = await context.nodes.call(max(nodes, key=listed.__contains__), request.again())
    return Response.of(_with_all_names(context, found) | {"Nodes": nodes})


async def list_images(context: RequestContext, request: Request) -> Response:
    """The engines do the filtering. Only so many are asked that every image and name is seen."""
    merged: dict[str, Json] = {}
    for answer in await context.nodes.call_each(_covering_nodes(context), request):
        for image in answer:
            known = merged.setdefault(image["Id"], image)
            for field in ("RepoTags", "RepoDigests"):
                known[field] = (
                    sorted({*(known[field] or ()), *(image[field] or ())}) or known[field]
                )
    catalog, images, listed = context.queries.images, [], set[str]()
    by_name = bool(request.text("filter")) or '"reference"' in request.text("filters")
    for image in sorted(merged.values(), key=lambda each: (-each["Created"], each["Id"])):
        tags = [tag for tag in image["RepoTags"] or () if not tag.startswith("<none>")]
        current = [tag for tag in tags if image["Id"] in catalog.ids(tag)]
        # One image has several ids where the engines differ, and each name is listed once.
        if unlisted := [tag for tag in current if tag not in listed]:
            listed.update(unlisted)
            images.append(image | {"RepoTags": unlisted})
        elif not tags:
            images.append(image)
        elif not current and not by_name:  # In the cluster, this image's names mean others.
            images.append(image | {"RepoTags": ["<none>:<none>"]})
    return Response.of(images)


def _covering_nodes(context: RequestContext) -> list[str]:
    seen: set[tuple[str, tuple[str, ...]]] = set()
    nodes: list[str] = []
    for node in context.nodes.engines():
        held = context.queries.images.on_node(node)
        if not nodes or not held <= seen:
            nodes.append(node)
            seen |= held
    return nodes


def _with_all_names(context: RequestContext, image: Json) -> Json:
    names = sorted(context.queries.images.names([image["Id"]]))
    tags = [n for n in names if "@" not in n and image["Id"] in context.queries.images.ids(n)]
    return image | {"RepoTags": tags, "RepoDigests": [name for name in names if "@" in name]}


async def tag(context: RequestContext, request: Request, reference: str) -> Response:
    nodes, name = holders(context, reference), full_name(request.text("repo"), request.text("tag"))
    image_names.claim(context, request, name)
    await context.nodes.call_each(nodes, request, all_must=True)
    await context.nodes.refresh_each(nodes)
    for image_id in (await note_name(context, name, nodes))[:1]:
        publish(context, "tag", image_id, name)
    return Response(201)


async def remove(context: RequestContext, request: Request, reference: str) -> Response:
    return Response.of(await _remove(context, request, reference))


async def _remove(context: RequestContext, request: Request, reference: str) -> list[Json]:
    name, nodes = full_name(reference), holders(context, reference)
    image_names.check_removal(context, reference)
    if not request.flag("force"):
        _check_unused(context, reference)
    # Nodes on which the name stands for an older image lose it too.
    references = dict.fromkeys([*nodes, *nodes_with(context, name)], reference)
    images, engines = context.queries.images, context.nodes.engines()
    if not images.has_name(name):  # The reference is an id, and ids differ among image stores.
        ids = images.ids_by_node(images.ids(reference)[0])
        references = {node: ids[node] for node in ids.keys() & engines} | references
    nodes = sorted(references)

    async def remove_from(node: str) -> Any:
        removal = request.again()
        removal.path = f"/images/{references[node]}"
        return await context.nodes.call(node, removal, seconds=20)

    try:
        answers = await context.nodes.for_each(nodes, remove_from)
    finally:
        await context.nodes.refresh_each(nodes)
    await context.ask(TagImage(name, ()))
    entries = list(
        dict.fromkeys(item for answer in answers for each in answer for item in each.items())
    )
    await _forget_makers(context, entries)
    for what, subject in entries:
        publish(context, "untag" if what == "Untagged" else "delete", subject, subject)
    return [{what: subject} for what, subject in entries]


def _check_unused(context: RequestContext, reference: str) -> None:
    """An engine does not know of the containers that have yet to come to it."""
    catalog = context.queries.images
    ids = set(catalog.ids(reference))
    tags = {name for name in catalog.names(ids) if "@" not in name}
    if full_name(reference) in tags and len(tags) > 1:
        return  # The image only loses a name.
    every_id = ids.union(*(catalog.ids_by_node(each).values() for each in ids))
    shown = full_name(reference) if full_name(reference) in tags else reference
    for container in context.queries.containers.all_accepted():
        if used := every_id.intersection(container.spec.image_ids):
            raise HttpError(
                409,
                f"conflict: unable to delete {shown} (must be forced) - "
                f"container {container.id[:12]} is using its referenced image {min(used)[7:19]}",
            )


async def _forget_makers(context: RequestContext, entries: list[tuple[str, str]]) -> None:
    for what, subject in entries:
        if what == "Deleted" and context.queries.images.giver(subject).owner:
            await context.ask(TagImage(subject, ()))


async def _prune_own(context: RequestContext, request: Request) -> Response:
    everything, deleted = Filters(request, ("dangling",)).flag("dangling") is False, []
    for reference in image_names.unnamed(context, and_named=everything):
        with contextlib.suppress(HttpError):  # The image is in use.
            deleted += await _remove(
                context, Request.of("DELETE", f"/images/{reference}"), reference
            )
    return Response.of({"ImagesDeleted": deleted or None, "SpaceReclaimed": 0})


async def prune(context: RequestContext, request: Request) -> Response:
    if context.user is not None:
        return await _prune_own(context, request)
    catalog = context.queries.images
    all_unused = Filters(request, _PRUNE_FILTERS).flag("dangling") is False
    # An engine spares only the images of the containers that it has.
    for container in context.queries.containers.all_accepted():
        spec = container.spec
        if not spec.image_is_local or container.status.has_files:
            continue
        names = catalog.names(spec.image_ids)
        named = any(set(spec.image_ids) & {*catalog.ids(name)} for name in names)
        is_held = catalog.holders(spec.image_ids, spec.image_fingerprint)
        if is_held and (all_unused or not named):
            raise HttpError(
                409,
                f"cannot prune images while {container.name} has yet to start from "
                f"{spec.image}, which no registry has",
            )
    for name, node in catalog.outdated_names():
        with contextlib.suppress(HttpError):  # The image is in use, or its node is away.
            await context.nodes.call(node, Request.of("DELETE", f"/images/{name}"))
    nodes = context.nodes.engines()
    answers = await context.nodes.call_each(nodes, request, seconds=600, all_must=True)
    await context.nodes.refresh_each(nodes)
    entries = (
        item
        for answer in answers
        for each in answer["ImagesDeleted"] or ()
        for item in each.items()
    )
    await _forget_makers(context, gone := list(dict.fromkeys(entries)))
    deleted = [{what: subject} for what, subject in gone]
    reclaimed = sum(answer["SpaceReclaimed"] for answer in answers)
    return Response.of({"ImagesDeleted": deleted or None, "SpaceReclaimed": reclaimed})


async def gather(
    context: RequestContext, references: list[str], otherwise: str | None = None
) -> str:
    """Return a node that has all of these images, having copied to it those that it lacked."""
    places = {reference: holders(context, reference) for reference in references}
    nodes = sorted(context.nodes.engines(), key=lambda node: node != otherwise)
    if otherwise is not None:  # This is for a build, which a node that is short of disk refuses.
        short = context.queries.nodes.short_of_disk()
        nodes = [node for node in nodes if node not in short] or nodes
    target = max(nodes, key=lambda node: sum(node in each for each in places.values()))
    for reference, sources in places.items():
        if target not in sources:
            await copy_images(context.reactor, context.nodes, [reference], sources[0], target)
    return target


async def save(context: RequestContext, request: Request, reference: str = "") -> Response:
    catalog, references = context.queries.images, []
    for given in [reference] if reference else request.query.get("names", []):
        whole = [
            name
            for name in catalog.all_names()
            if "@" not in name and split_name(name) == (given, name[len(given) :])
        ]
        references += whole or [given]  # A repository's name alone means all of its tags.
    if not references:
        raise HttpError(400, "no image was named")
    response = await context.nodes.relay(await gather(context, references), request)
    for name in references:
        with contextlib.suppress(IndexError):
            publish(context, "save", image_id := catalog.ids(name)[0], image_id)
    return response
