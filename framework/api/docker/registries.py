"""Pull and push. On an engine, a registry's image always has its plain name."""

import contextlib
import zlib
from collections.abc import AsyncIterator

from stower.common.docker.images import full_name, split_name
from stower.common.docker.names import image_owner, private_image
from stower.common.docker.registry_auth import HEADER, has_credentials
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import HOST
from stower.common.runtime.waiting import spawn
from stower.framework.api.docker import credentials, image_names, images
from stower.framework.api.docker.progress import Message, Progress, respond_with
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.model.events import HideImage, NoteDigest, NotePull, TagImage
from stower.framework.core.model.policy import EVERYONE

_REGISTRY_SECONDS = 20


async def pull(context: RequestContext, request: Request) -> AsyncIterator[Message]:
    """Begin to pull on one node. Another node pulls when a container needs the image there."""
    given, catalog = request.text("fromImage"), context.queries.images
    name = full_name(given, request.text("tag"))
    if HEADER not in request.headers and (known := credentials.remembered(context, name).data):
        request.headers[HEADER] = known.decode("latin-1")  # `stower run` sends none of its own.
    has_secret = has_credentials(request.headers)
    if name == full_name(HOST):
        raise StowerError("the image 'host' stands for a plain process, and cannot be pulled")
    if image_owner(name)[0]:
        message = f"{name[:600]} is in no registry: its owner can share it with `stower images`"
        raise HttpError(404, f"No such image to pull: {message}")
    every_tag = not (request.text("tag") or split_name(given)[1])
    if every_tag and has_secret and not context.is_alone:
        raise StowerError("with credentials, pull one tag at a time")
    tags = (each for each in catalog.all_names() if each.startswith(f"{split_name(name)[0]}:"))
    for each in tags if every_tag else [name]:
        await _make_way(context, each)
    async with context.app.name_turn(name):  # A push may have borrowed the name.
        ids_before = catalog.ids(name) if catalog.is_current(name) else []
        public_ids = set(ids_before if catalog.admits(name, EVERYONE) else ())
    # By its name, so that simultaneous pulls meet on one node and are done once.
    holders = context.nodes.with_disk(image_names.nodes_with(context, name))
    nodes = holders or context.nodes.with_disk(context.nodes.engines())
    node = nodes[zlib.crc32(name.encode()) % len(nodes)] if nodes else context.nodes.any_engine()
    if has_secret and not (ids_before or every_tag):
        await _hide_meanwhile(context, request, name, node)
    progress = await Progress.begin(context, node, request)

    async def messages() -> AsyncIterator[Message]:
        async for message in progress.messages():
            yield message
        if progress.failed:
            return
        credentials.remember(context, request, name)
        if ids := image_names.ids_on(context, name, [node]):
            was_public = not public_ids.isdisjoint(ids)
            is_public = not has_secret or was_public or await _is_open_to_all(progress, name)
            digest, user = "" if every_tag else progress.digest, context.caller.name
            await context.ask(NotePull(name, ids, digest, user, is_public, is_new=not ids_before))
            await _drop_own_name(context, name, ids)
        image_names.add_event(context, "pull", name, split_name(name)[0])

    return messages()


async def _make_way(context: RequestContext, name: str) -> None:
    """Anyone may bring a name back to what its registry has, unless that takes an image away."""
    if context.is_alone:
        return
    if context.user is not None and not context.queries.nodes.cluster().complete:
        raise HttpError(503, "the master is unreachable, so the names of images are not known")
    await image_names.move_to_owner(context, name)
    catalog, view = context.queries.images, context.images()
    is_everyones = "@" not in name and catalog.is_current(name) and view.may_use(name)
    is_from_registry = catalog.tag(name).pulled or catalog.digest_of(name)
    if context.user is not None and is_everyones and not is_from_registry:
        raise HttpError(403, f"the image {name} is the operators', and not yours to replace")


async def _hide_meanwhile(context: RequestContext, request: Request, name: str, node: str) -> None:
    """A node reports the name before it is known who may use it, and a client may hang up."""
    pulls = context.app.private_pulls

    async def end() -> None:
        with contextlib.suppress(HttpError, ConnectionError):
            await context.nodes.refresh(node)
        pulls[name] -= 1
        if not pulls[name]:
            del pulls[name]
            await context.ask(HideImage(name, undo=True))

    pulls[name] += 1
    request.scope.callback(lambda: spawn(end()))
    await context.ask(HideImage(name))


async def _is_open_to_all(pulled: Progress, name: str) -> bool:
    """A client that has logged in sends its credentials for public images too."""
    question = Request.of("GET", f"/distribution/{name}/json")
    try:
        found = await pulled.context.nodes.call(pulled.node, question, _REGISTRY_SECONDS)
    except (HttpError, ConnectionError):
        return False
    return bool(found["Descriptor"]["digest"] == pulled.digest)


async def _drop_own_name(context: RequestContext, name: str, pulled: tuple[str, ...]) -> None:
    """As in Docker, a pull takes the name from an image that the caller had given it to."""
    catalog, own = context.queries.images, private_image(context.caller.name, name)
    if catalog.is_current(own) and not any(
        catalog.are_same(each, new) for each in catalog.ids(own) for new in pulled
    ):
        await context.ask(TagImage(own, ()))


async def push(context: RequestContext, request: Request, reference: str) -> Response:
    repository, version = split_name(reference)
    tags = context.images().all_tags()
    if request.text("tag") or version:
        wanted = full_name(reference, request.text("tag"))
        names, complaint = [wanted] if wanted in tags else [], f"tag does not exist: {wanted}"
    else:
        complaint = f"An image does not exist locally with the tag: {repository}"
        names = [name for name in tags if split_name(name)[0] == repository]
    if image_owner(reference)[0]:
        raise StowerError("to push this image, give it a name in a registry with `docker tag`")
    if not names:
        return respond_with(context, _nothing_to_push(repository, complaint))
    node = await images.gather(context, [tags[name] for name in names])

    async def messages() -> AsyncIterator[Message]:
        for name in sorted(names):
            with contextlib.ExitStack() as scope:
                request.scope.push(scope)  # The client may hang up.
                progress = await _begin_push(context, request, scope, node, tags[name], name)
                async for message in progress.messages():
                    yield message
                if progress.failed:
                    return
                pushed = image_names.ids_on(context, name, [node])
                if pushed != image_names.ids_on(context, tags[name], [node]):
                    raise StowerError(f"a pull has changed {name} meanwhile; push it again")
            async with context.app.name_turn(name):  # The name has been given back.
                credentials.remember(context, request, name)
                await context.ask(NoteDigest(tags[name], progress.digest))
            image_names.add_event(context, "push", name, repository)

    return respond_with(context, messages())


async def _begin_push(
    context: RequestContext,
    request: Request,
    scope: contextlib.ExitStack,
    node: str,
    on_engines: str,
    name: str,
) -> Progress:
    """Push one of the tags that a request asks for."""
    if on_engines != name:
        await _borrow(context, scope, node, on_engines, name)
    repository, version = split_name(name)
    query = request.query | {"tag": [version[1:]]}
    headers = {key: value for key, value in request.headers.items() if key != "content-length"}
    path = f"/images/{repository}/push"
    one = Request("POST", path, query, headers, version=request.version, scope=scope)
    return await Progress.begin(context, node, one)


async def _nothing_to_push(repository: str, complaint: str) -> AsyncIterator[Message]:
    yield {"status": f"The push refers to repository [{repository[:300]}]"}
    raise StowerError(complaint[:600])


async def _borrow(
    context: RequestContext, scope: contextlib.ExitStack, node: str, own: str, name: str
) -> None:
    """An engine pushes an image only under the plain name, so give it that until `scope` closes.

    The framework treats that name on that node as outdated, so nobody gets the image by it.
    """
    catalog = context.queries.images
    await _make_way(context, name)
    turn = await context.app.name_turn(name).acquire()
    image_id, lender = catalog.named(own).get(node), catalog.named(name).get(node)
    is_shown = catalog.is_current(name) and image_id in catalog.ids(name)
    if image_id is None or lender == image_id:
        scope.callback(turn.release)
        return
    hide = HideImage(name, () if is_shown else (image_id,))

    async def give_back() -> None:
        try:
            undo = Request.of("DELETE", f"/images/{name}")
            await context.nodes.call(
                node, image_names.tag_request(lender, name) if lender else undo
            )
            await context.nodes.refresh(node)
            if hide.ids and catalog.named(name).get(node) != image_id:
                await context.ask(HideImage(name, hide.ids, undo=True))
        finally:
            turn.release()

    scope.callback(lambda: spawn(give_back()))
    if hide.ids:
        await context.ask(hide)
    await context.nodes.call(node, image_names.tag_request(own, name))
