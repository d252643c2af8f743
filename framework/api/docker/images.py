"""Images, as one list across the nodes, of which each user sees a part."""

import contextlib
import dataclasses
import fnmatch
from typing import Any

from stower.common.docker.images import full_name, split_name
from stower.common.docker.names import image_owner
from stower.common.http.exchange import HttpError, Request, Response, json_line
from stower.framework.api.docker import image_names
from stower.framework.api.docker.archives import Archive
from stower.framework.api.docker.image_names import add_event, holders, resolve
from stower.framework.api.server.image_transfer import copy_images
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.filters import Filters

Json = dict[str, Any]
_FILTERS = ("before", "dangling", "label", "label!", "reference", "since", "until")
_NO_NAME = "<none>:<none>"


async def to_any_engine(context: RequestContext, request: Request, *_: str) -> Response:
    return await context.nodes.relay(context.nodes.any_engine(), request)


def _about(request: Request, reference: str, action: str) -> Request:
    return dataclasses.replace(request.again(), path=f"/images/{reference}/{action}")


async def inspect(context: RequestContext, request: Request, given: str) -> Response:
    reference, catalog = resolve(context, given), context.queries.images
    nodes = holders(context, reference)
    listed = set(catalog.holders(catalog.ids(reference)[:1]))  # `docker images` shows this id.
    node = max(nodes, key=listed.__contains__)
    found = await context.nodes.call(node, _about(request, reference, "json"))
    names = context.images().names_of([found["Id"]])
    ours = {
        "RepoTags": [name for name in names if "@" not in name],
        "RepoDigests": [name for name in names if "@" in name],
        "Nodes": nodes,
    }
    return Response.of(_without_engines_names(context, found) | ours)


def _without_engines_names(context: RequestContext, image: Json) -> Json:
    """These fields of newer engines tell under which names anybody has pulled or made an image."""
    if not context.is_alone:
        image.pop("Identity", None)
        (image.get("Descriptor") or {}).pop("annotations", None)
    return image


async def history(context: RequestContext, request: Request, given: str) -> Response:
    reference, view = resolve(context, given), context.images()
    node = holders(context, reference)[0]
    steps = await context.nodes.call(node, _about(request, reference, "history"))
    for step in steps:
        if step.get("Tags"):
            step["Tags"] = [n for n in map(view.shown, map(full_name, step["Tags"])) if n] or None
    return Response.of(steps)


async def list_images(context: RequestContext, request: Request) -> Response:
    """The engines filter by all but names. Only so many are asked that every image is seen."""
    filters = Filters(request, _FILTERS)
    patterns = [*filters["reference"], *filter(None, [request.text("filter")])]
    passed_on = {name: filters[name] for name in _FILTERS if filters[name] and name != "reference"}
    for name in {"before", "since"} & passed_on.keys():
        passed_on[name] = [resolve(context, each) for each in passed_on[name]]
    question = request.again()
    question.query = request.query | {"filters": [json_line(passed_on).decode()], "filter": []}
    answers = await context.nodes.call_each(covering_nodes(context), question)
    listed = as_one_list(context, answers, patterns)
    if filters.flag("dangling"):  # An engine does not know of the names on other nodes.
        listed = [each for each in listed if set(each["RepoTags"] or ()) <= {_NO_NAME}]
    if filters.names_project:  # Compose may remove what it finds, so an operator's finds no user's.
        listed = [each for each in listed if not _is_anothers(each)]
    return Response.of(listed)


def _is_anothers(image: Json) -> bool:
    return any(image_owner(name)[0] for name in image["RepoTags"] or ())


def as_one_list(
    context: RequestContext, answers: list[list[Json]], patterns: list[str]
) -> list[Json]:
    """Join engines' lists of images into the caller's, with only the names that match a pattern."""
    merged = {image["Id"]: image for answer in reversed(answers) for image in answer}
    view, images, listed = context.images(), [], set[str]()
    for image in sorted(merged.values(), key=lambda each: (-each["Created"], each["Id"])):
        if not view.is_listed(image["Id"]):
            continue
        names = [name for name in view.names_of([image["Id"]]) if _matches(name, patterns)]
        tags = [name for name in names if "@" not in name]
        # One image has several ids where the engines differ, and each name is listed once.
        unlisted = [tag for tag in tags if tag not in listed]
        has_tags = any(tag != _NO_NAME for tag in image["RepoTags"] or ())
        by_digest = not has_tags or any("@" in pattern for pattern in patterns)
        if (tags and not unlisted) or (patterns and not (names if by_digest else tags)):
            continue
        listed.update(unlisted)
        # Engines differ in how they say that an image has no name, and their way is kept.
        image["RepoTags"] = unlisted or ([_NO_NAME] if has_tags else image["RepoTags"])
        if any("<none>" not in digest for digest in image["RepoDigests"] or ()):
            image["RepoDigests"] = [name for name in names if "@" in name]
        images.append(_without_engines_names(context, image))
    return images


def _matches(name: str, patterns: list[str]) -> bool:
    """As in Docker, a pattern is for the name with or without its tag, and `*` stops at a slash."""
    repository = split_name(name)[0]
    whole = repository if "." in repository.partition("/")[0] else f"docker.io/{repository}"
    spellings = {repository, whole, f"docker.io/library/{repository}"}
    texts = spellings | {each + name.removeprefix(repository) for each in spellings}
    return not patterns or any(
        text.count("/") == pattern.count("/") and fnmatch.fnmatchcase(text, pattern)
        for pattern in patterns
        for text in (texts if pattern.startswith("docker.io/") else (name, repository))
    )


def covering_nodes(context: RequestContext) -> list[str]:
    seen: set[str] = set()
    nodes: list[str] = []
    for node in context.nodes.engines():
        held = context.queries.images.on_node(node)
        if not nodes or not held <= seen:
            nodes.append(node)
            seen |= held
    return nodes


async def tag(context: RequestContext, request: Request, given: str) -> Response:
    resolve(context, given)  # Nothing is moved for a request that will fail.
    wanted = full_name(request.text("repo"), request.text("tag"))
    if "@" in wanted or not request.text("repo"):
        raise HttpError(400, "invalid reference format: a tag needs a name, and no digest")
    name = await image_names.destination(context, wanted)
    ids = await image_names.give_name(context, resolve(context, given), name, context.caller.name)
    for image_id in ids[:1]:
        add_event(context, "tag", image_id, name)
    return Response(201)


async def gather(
    context: RequestContext, references: list[str], otherwise: str | None = None
) -> str:
    """Return a node that has all of these images, having copied to it those that it lacked."""
    places = {reference: holders(context, reference) for reference in references}
    nodes = sorted(context.nodes.engines(), key=lambda node: node != otherwise)
    if otherwise is not None:  # This is for a build, which a node that is short of disk refuses.
        nodes = context.nodes.with_disk(nodes) or nodes
    target = max(nodes, key=lambda node: sum(node in each for each in places.values()))
    await bring(context, list(places), target)
    return target


async def bring(context: RequestContext, references: list[str], target: str) -> None:
    for reference in references:
        if target not in (sources := holders(context, reference)):
            await copy_images(context.reactor, context.nodes, [reference], sources[0], target)


async def save(context: RequestContext, request: Request, reference: str = "") -> Response:
    tags, references = context.images().all_tags(), []
    for given in [reference] if reference else request.query.get("names", []):
        # A repository's name alone means all of its tags.
        whole = [tags[name] for name in tags if split_name(name) == (given, name[len(given) :])]
        references += whole or [resolve(context, given)]
    if not references:
        raise HttpError(400, "no image was named")
    node = await gather(context, references)
    request.path, request.query["names"] = "/images/get", references
    response = await (await context.nodes.relay(node, request)).checked()
    if any(image_owner(each)[0] for each in references):
        archive = await Archive.receive(context.reactor, request, response.body)
        names = {name: _name_to_save(context, name) for name in await archive.image_names()}
        response = Response(
            200, archive.with_image_names(names), {"content-type": "application/x-tar"}
        )
    for each in references:
        with contextlib.suppress(IndexError):
            add_event(context, "save", image_id := context.queries.images.ids(each)[0], image_id)
    return response


def _name_to_save(context: RequestContext, name: str) -> str:
    owner, given = image_owner(name)
    return given if owner == context.caller.name else name
