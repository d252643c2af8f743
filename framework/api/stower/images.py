"""Whose each image is, and sharing one with other users."""

from stower.common.config.parsers import parse_name
from stower.common.docker.images import full_name, is_image_id
from stower.common.docker.names import image_owner, private_image
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.framework.api.docker import image_names
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.views import Json
from stower.framework.core.model.events import SetImageUsers
from stower.framework.core.model.policy import EVERYONE

MOST_USERS = 1000


def _row(context: RequestContext, shown: str, name: str) -> Json:
    catalog = context.queries.images
    tag, owner = catalog.tag(name), catalog.owner(name)
    users = [*catalog.shared_with(name)] if owner or tag.pending else [EVERYONE]
    if tag.pulled and not context.caller.operator:  # Who else has pulled it is their business.
        owner, users = ("", [EVERYONE]) if tag.is_public else (context.caller.name, [])
    elif not context.sees(owner):
        users = [each for each in users if each in (EVERYONE, context.caller.name)]
    return {
        "name": shown,
        "id": catalog.ids(name)[0],
        "owner": owner,
        "users": users,
        "source": "registry" if tag.pulled else "made" if tag.made else "node",
        "name_for_others": name,
    }


async def list_images(context: RequestContext, request: Request) -> Response:
    tags = sorted(context.images().all_tags().items())
    return Response.of([_row(context, shown, name) for shown, name in tags])


async def share(context: RequestContext, request: Request, given: str) -> Response:
    """PUT adds users, and DELETE takes them away. With none named, that is everyone."""
    if len(named := request.query.get("user", [])) > MOST_USERS:
        raise StowerError(f"the limit is {MOST_USERS} users; share the image with everyone")
    users = tuple(map(parse_name, named)) or (EVERYONE,)
    name = await _own_name(context, given)
    if request.method == "PUT":
        await context.ask(SetImageUsers(name, add=users))
    elif named and EVERYONE in context.queries.images.shared_with(name):
        raise HttpError(409, f"{given} is shared with everyone; unshare it, and name its users")
    else:
        await context.ask(SetImageUsers(name, remove=users))
    return Response.of(_row(context, context.images().shown(name) or name, name))


async def _own_name(context: RequestContext, given: str) -> str:
    name, catalog = image_names.resolve(context, given), context.queries.images
    owner = catalog.owner(name)
    if is_image_id(name):
        raise StowerError("an image is shared by its name: give it one with `docker tag`")
    if catalog.tag(name).pulled or not owner:
        raise HttpError(409, f"{given} is for whoever can pull it, or is everyone's already")
    if not context.sees(owner):
        raise HttpError(403, f"the image {given} is not yours to share")
    if image_owner(name)[0]:
        return name
    await image_names.move_to_owner(context, name)
    return private_image(owner, name)


async def publish(context: RequestContext, request: Request, given: str) -> Response:
    """Give an image a plain name that is everyone's. A user's own by that name comes first."""
    wanted = full_name(request.text("name") or image_owner(given)[1])
    if is_image_id(wanted) or image_owner(wanted)[0]:
        raise StowerError("name: give the plain name by which everyone is to know the image")
    image_names.resolve(context, given)  # Nothing is moved for a request that will fail.
    name = await image_names.destination(context, wanted, for_all=True)
    await image_names.give_name(context, image_names.resolve(context, given), name, owner="")
    return Response.of(_row(context, name, name))
