"""`docker rmi` and `docker image prune`. An ordinary user removes only their own names."""

import contextlib
from collections import Counter
from typing import Any

from stower.common.docker.images import is_image_id
from stower.common.docker.names import image_owner
from stower.common.http.exchange import HttpError, Request, Response
from stower.framework.api.docker import credentials
from stower.framework.api.docker.image_names import add_event, holders, nodes_with, resolve
from stower.framework.api.docker.images import covering_nodes
from stower.framework.api.docker.progress import as_given
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.events import SetImageUsers, TagImage

Entry = tuple[str, str]  # This is "Untagged" or "Deleted", and a name or an id.
_PRUNE_FILTERS = ("dangling", "label", "label!", "until")


async def remove(context: RequestContext, request: Request, given: str) -> Response:
    reference = resolve(context, given)
    if context.user is None:
        entries = await _remove(context, request, reference)
    else:
        entries = await _remove_own(context, request, reference, context.user)
    return Response.of(_shown(context, entries))


def _shown(context: RequestContext, entries: list[Entry]) -> list[dict[str, str]]:
    return [{what: as_given(context, subject)} for what, subject in entries]


async def _remove_own(
    context: RequestContext, request: Request, reference: str, user: str
) -> list[Entry]:
    catalog = context.queries.images
    ids, shown = catalog.ids(reference), as_given(context, reference)
    own = context.images().own_tags(ids)
    if not is_image_id(reference):
        going = [reference] if reference in own else []
    elif catalog.tag(reference).owner == user and not catalog.current_names(ids):
        going = [reference]
    else:
        going = own
    if not going:
        raise HttpError(403, f"the image {shown} is not yours to remove")
    if len(going) > 1 and not request.flag("force"):
        raise HttpError(
            409,
            f"conflict: unable to delete {reference[7:19]} (must be forced) - "
            "image is referenced in multiple repositories",
        )
    entries = []
    for each in going:
        tag = catalog.tag(each)
        if tag.pulled and tag.users and not tag.is_public:  # Others have pulled it too.
            await context.ask(SetImageUsers(each, remove=(user,)))
            entries.append(("Untagged", each))
        else:
            _check_unshared(context, each)
            entries += await _remove(context, request, each)
        credentials.forget(context, each)
    return entries


def _going_ids(context: RequestContext, reference: str) -> set[str]:
    """Return every id of the image, unless it only loses one of its names."""
    catalog = context.queries.images
    ids = catalog.ids(reference)
    tags = {name for name in catalog.names(ids) if "@" not in name}
    if not is_image_id(reference) and tags - {reference}:
        return set()
    return {*ids, *(other for each in ids for other in catalog.ids_by_node(each).values())}


def _check_unshared(context: RequestContext, reference: str) -> None:
    going = _going_ids(context, reference)
    for container in context.queries.containers.all_accepted() if going else ():
        if container.spec.user != context.user and not going.isdisjoint(container.spec.image_ids):
            raise HttpError(
                403,
                f"another user's container relies on the image {as_given(context, reference)}; "
                "ask an operator",
            )


def _check_unused(context: RequestContext, reference: str) -> None:
    """An engine does not know of the containers that have yet to come to it."""
    going = _going_ids(context, reference)
    shown = reference[7:19] if is_image_id(reference) else as_given(context, reference)
    for container in context.queries.containers.all_accepted() if going else ():
        if used := going.intersection(container.spec.image_ids):
            raise HttpError(
                409,
                f"conflict: unable to delete {shown} (must be forced) - "
                f"container {container.id[:12]} is using its referenced image {min(used)[7:19]}",
            )


async def _remove(context: RequestContext, request: Request, reference: str) -> list[Entry]:
    catalog, nodes = context.queries.images, holders(context, reference)
    if not request.flag("force"):
        _check_unused(context, reference)
    # Nodes on which the name stands for an older image lose it too.
    references = dict.fromkeys([*nodes, *nodes_with(context, reference)], reference)
    if is_image_id(reference):  # Ids differ among image stores.
        ids, engines = catalog.ids_by_node(reference), context.nodes.engines()
        references = {node: ids[node] for node in ids.keys() & engines} | references
    nodes = sorted(references)

    async def remove_from(node: str) -> Any:
        removal = request.again()
        removal.path = f"/images/{references[node]}"
        return await context.nodes.call(node, removal, seconds=20)

    try:
        answers = await context.nodes.for_each(nodes, remove_from)
    except HttpError as error:
        raise HttpError(error.status, as_given(context, str(error))) from None
    finally:
        await context.nodes.refresh_each(nodes)
    await context.ask(TagImage(reference, ()))
    entries = await _forget(context, answers)
    for what, subject in entries:
        add_event(context, "untag" if what == "Untagged" else "delete", subject, subject)
    # An image may take along the digests under which others have pulled it.
    hidden = (context.user, "")
    return [each for each in entries if context.user is None or image_owner(each[1])[0] in hidden]


async def _forget(context: RequestContext, answers: list[list[dict[str, str]]]) -> list[Entry]:
    """Drop the records of the names and images that engines say are gone, and return those."""
    catalog = context.queries.images
    entries = dict.fromkeys(item for answer in answers for each in answer for item in each.items())
    for _, subject in entries:
        if catalog.has_tag(subject) and not catalog.ids(subject):
            await context.ask(TagImage(subject, ()))
    return list(entries)


async def _prune_own(context: RequestContext, filters: Filters, user: str) -> Response:
    catalog, view = context.queries.images, context.images()
    question = Request("GET", "/images/json", {"all": ["1"], "shared-size": ["1"]})
    answers = await context.nodes.call_each(covering_nodes(context), question)
    until = filters.until(context.reactor.seconds())
    chosen = {
        image["Id"]: image
        for answer in answers
        for image in answer
        if image["Created"] <= until and filters.has_labels(image["Labels"] or {})
    }
    parents = {image["Id"]: image.get("ParentId") for answer in answers for image in answer}
    children, entries = Counter(parents.values()), list[Entry]()

    async def take(reference: str) -> None:
        with contextlib.suppress(HttpError):  # The image is in use, or has gone with its name.
            removed = await _remove_own(context, Request.of("DELETE", ""), reference, user)
            entries.extend(removed)
            children.subtract(parents.pop(each) for _, each in removed if each in parents)

    if filters.flag("dangling") is False:
        for name in [name for each in chosen for name in view.own_tags([each])]:
            await take(name)
    # An image that has children is the cache of their build, and may go only after them.
    left = {each for each in chosen if catalog.tag(each).owner == user}
    while leaves := sorted(each for each in left if not children[each]):
        left.difference_update(leaves)
        for image_id in leaves:
            if not catalog.current_names([image_id]):
                await take(image_id)
    gone = (chosen[subject] for what, subject in entries if what == "Deleted" and subject in chosen)
    # An engine before API 1.42 does not say how much of an image is shared.
    reclaimed = sum(each["Size"] - each["SharedSize"] for each in gone if each["SharedSize"] >= 0)
    return Response.of(
        {"ImagesDeleted": _shown(context, entries) or None, "SpaceReclaimed": reclaimed}
    )


async def prune(context: RequestContext, request: Request) -> Response:
    filters = Filters(request, _PRUNE_FILTERS)
    if context.user is not None:
        return await _prune_own(context, filters, context.user)
    catalog = context.queries.images
    _check_nothing_waits(context, filters.flag("dangling") is False)
    for name, node in catalog.outdated_names():
        with contextlib.suppress(HttpError):  # The image is in use, or its node is away.
            await context.nodes.call(node, Request.of("DELETE", f"/images/{name}"))
    nodes = context.nodes.engines()
    answers = await context.nodes.call_each(nodes, request, seconds=600, all_must=True)
    await context.nodes.refresh_each(nodes)
    entries = await _forget(context, [answer["ImagesDeleted"] or [] for answer in answers])
    reclaimed = sum(answer["SpaceReclaimed"] for answer in answers)
    return Response.of(
        {"ImagesDeleted": _shown(context, entries) or None, "SpaceReclaimed": reclaimed}
    )


def _check_nothing_waits(context: RequestContext, all_unused: bool) -> None:
    """An engine spares only the images of the containers that it has."""
    catalog = context.queries.images
    for container in context.queries.containers.all_accepted():
        spec = container.spec
        if not spec.image_is_local or container.status.has_files:
            continue
        is_held = catalog.holders(spec.image_ids, spec.image_fingerprint)
        if is_held and (all_unused or not catalog.current_names(spec.image_ids)):
            raise HttpError(
                409,
                f"cannot prune images while {context.name_of(container)} has yet to start from "
                f"{spec.image}, which no registry has",
            )
