"""Import, load and commit. What an operator imports or loads is for all; the rest is private."""

from collections.abc import AsyncIterator

from stower.common.docker.images import full_name, is_image_id, split_name
from stower.common.http.exchange import Request, Response
from stower.framework.api.docker import image_names, registries
from stower.framework.api.docker.archives import Archive
from stower.framework.api.docker.progress import Message, Progress, respond_with
from stower.framework.api.docker.relay import refuse_host, require_files
from stower.framework.api.server.image_transfer import copy_images
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import permissions


async def create(context: RequestContext, request: Request) -> Response:
    if request.text("fromImage"):
        return respond_with(context, await registries.pull(context, request))
    return await _import(context, request)


async def _redirect_name(context: RequestContext, request: Request, for_all: bool) -> str:
    """Have the request give its name as engines know it, and return that. It may give none."""
    if not request.text("repo"):
        return ""
    given = full_name(request.text("repo"), request.text("tag"))
    if (name := await image_names.destination(context, given, for_all)) != given:
        repository, version = split_name(name)
        request.query |= {"repo": [repository], "tag": [version[1:]]}
    return name


async def _import(context: RequestContext, request: Request) -> Response:
    if context.user is not None and request.text("fromSrc") != "-":
        permissions.require("host-namespaces", "having a node fetch a URL", context.allowed)
    name = await _redirect_name(context, request, for_all=context.caller.operator)
    earlier = context.nodes.with_disk(image_names.nodes_with(context, name))
    node = [*earlier, context.nodes.any_engine()][0]
    progress = await Progress.begin(context, node, request)

    async def messages() -> AsyncIterator[Message]:
        async for message in progress.messages():
            yield message
        if progress.failed:
            return
        if progress.image_id:
            await image_names.note_maker(context, progress.image_id)
        if name:
            for image_id in await image_names.note_name(context, name, [node], context.user or ""):
                image_names.add_event(context, "import", image_id, image_id)

    return respond_with(context, messages())


async def load(context: RequestContext, request: Request) -> Response:
    """Load an image on every node that answers, which spreads it without a registry."""
    first, catalog = context.nodes.any_engine(), context.queries.images
    if not context.is_alone:
        archive = await Archive.receive(context.reactor, request, request.body)
        names = {
            name: await image_names.destination(context, full_name(name), context.caller.operator)
            for name in await archive.image_names()
        }
        request.body = (
            archive.unchanged() if context.user is None else archive.with_image_names(names)
        )
        request.headers.pop("content-length", None)
    known = set(catalog.all_ids())
    progress = await Progress.begin(context, first, request)

    async def messages() -> AsyncIterator[Message]:
        async for message in progress.messages():
            yield message
        if progress.failed:
            return
        for name in progress.loaded:
            if not is_image_id(name):
                await image_names.note_name(context, full_name(name), [first], context.user or "")
            for image_id in catalog.ids(name):
                if image_id not in known:
                    await image_names.note_maker(context, image_id)
                image_names.add_event(context, "load", image_id, image_id)
        await context.nodes.for_each(
            [node for node in context.nodes.with_disk(context.nodes.engines()) if node != first],
            lambda node: copy_images(context.reactor, context.nodes, progress.loaded, first, node),
        )

    return respond_with(context, messages())


async def commit(context: RequestContext, request: Request) -> Response:
    container = context.find(request.text("container"))
    refuse_host(container, "commit")
    name = await _redirect_name(context, request, for_all=False)
    await require_files(context, container)
    node, request.query["container"] = container.status.node, [container.definition.key]
    created = await context.nodes.call(node, request.again(await request.json()), 3600)
    await context.nodes.refresh(node, container)  # The commit has paused the container.
    await context.nodes.refresh(node)
    if name:
        await image_names.note_name(context, name, [node], context.caller.name)
    await image_names.note_maker(context, created["Id"])
    context.app.publish(container, "commit", imageID=created["Id"], comment=request.text("comment"))
    return Response.of(created, 201)
