"""What a name of an image means to the caller, and where a name that the caller gives is kept."""

import contextlib
from collections.abc import Collection

from stower.common.docker.images import full_name, is_image_id, split_name
from stower.common.docker.names import image_owner, private_image
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request
from stower.common.model.protocol import IMAGE
from stower.common.text.units import some
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.model.events import SetImageUsers, TagImage


def resolve(context: RequestContext, reference: str) -> str:
    """Return the name on engines, or the id, that the caller means. The others take that form."""
    if (found := context.images().resolve(reference)) is None:
        known = reference if is_image_id(reference) else full_name(reference)
        raise HttpError(404, f"No such image: {known[:600]}")
    return found


def holders(context: RequestContext, reference: str) -> list[str]:
    """Return the reachable nodes that have the image which `reference` means in the cluster."""
    catalog, shown = context.queries.images, image_owner(reference)[1]
    if not (ids := catalog.ids(reference)):
        raise HttpError(404, f"No such image: {shown}")
    named = catalog.named(reference)
    having = [node for node in named if named[node] in ids] if named else catalog.holders(ids)
    if not (nodes := sorted(filter(context.queries.nodes.has_engine, having))):
        raise HttpError(503, f"the image {shown} is only on {having[0]}, which does not answer")
    return nodes


def nodes_with(context: RequestContext, name: str) -> list[str]:
    """Return the reachable nodes that have any image by this name, outdated or not."""
    named = context.queries.images.named(name)
    return [node for node in context.nodes.engines() if node in named]


def ids_on(context: RequestContext, name: str, nodes: Collection[str]) -> tuple[str, ...]:
    named = context.queries.images.named(name)
    return tuple(sorted({image_id for node, image_id in named.items() if node in nodes}))


def add_event(context: RequestContext, action: str, actor: str, name: str) -> None:
    """Only the caller and operators get the event. It has the names as their owner gave them."""
    actor, attributes = image_owner(actor)[1], {"name": image_owner(name)[1]}
    now = context.reactor.seconds()
    context.app.events.add(context.caller.name, IMAGE, action, actor, attributes, now)


async def destination(context: RequestContext, name: str, for_all: bool = False) -> str:
    """Return what engines will call an image to which the caller gives this full name.

    Where there is only one person, and for an image that an operator adds for all, that is the
    plain name.
    """
    if context.is_alone:
        return name
    repository = split_name(name)[0]
    path = repository.partition("/")[2] or repository  # Only a registry's name may have capitals.
    if "@" in name or path != path.lower():
        raise StowerError(f"invalid reference format: {name[:300]} cannot name a new image")
    if for_all or context.queries.images.tag(name).owner == context.caller.name:
        await move_to_owner(context, name)
    if for_all:
        return name
    own = private_image(context.caller.name, name)
    if context.queries.images.tag(own).users != context.queries.images.shared_with(own):
        await context.ask(SetImageUsers(own))  # The new image must not inherit a lapsed share.
    return own


async def move_to_owner(context: RequestContext, name: str) -> None:
    """Free a plain name that somebody gave before there were other users, or their own names."""
    catalog = context.queries.images
    tag, private = catalog.tag(name), private_image(catalog.tag(name).owner, name)
    if not tag.owner or tag.pulled or not catalog.is_current(name):
        return
    if not catalog.is_current(private):
        await give_name(context, name, private, tag.owner)
    await context.ask(TagImage(name, ()))
    for node in nodes_with(context, name):
        with contextlib.suppress(HttpError):  # The name stays there, and is known to be outdated.
            await context.nodes.call(node, Request.of("DELETE", f"/images/{name}"))
        await context.nodes.refresh(node)


def tag_request(source: str, name: str) -> Request:
    repository, version = split_name(name)
    return Request.of("POST", f"/images/{source}/tag", repo=repository, tag=version[1:])


async def give_name(context: RequestContext, source: str, name: str, owner: str) -> tuple[str, ...]:
    """Give an image one more name on every node that has it. Return its ids."""
    nodes = holders(context, source)
    await context.nodes.call_each(nodes, tag_request(source, name), all_must=True)
    await context.nodes.refresh_each(nodes)
    return await note_name(context, name, nodes, owner)


async def note_name(
    context: RequestContext, name: str, nodes: Collection[str], owner: str
) -> tuple[str, ...]:
    """From now on `name` stands for what it does on these nodes, not for older ones elsewhere."""
    ids = ids_on(context, name, nodes)
    await context.ask(TagImage(name, ids, owner, made=True))
    return ids


async def note_maker(context: RequestContext, image_id: str) -> None:
    """Record who made a new image, so that the user can see and remove it when it has no name."""
    if not context.is_alone:
        await context.ask(TagImage(image_id, (image_id,), context.caller.name))


def warnings(context: RequestContext, reference: str) -> list[str]:
    images, name = context.queries.images, full_name(reference)
    if not (rivals := images.rival_nodes(name)):
        return []
    return [
        f"{image_owner(name)[1]} means another image on {some(rivals)}; "
        f"this uses the one that was built last, {images.ids(name)[0][7:19]}, on every node"
    ]
