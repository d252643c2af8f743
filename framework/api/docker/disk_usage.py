"""`docker system df`: what the caller's images, containers and volumes take on all nodes."""

from collections import Counter

from stower.common.http.exchange import Request, Response
from stower.common.model.protocol import VOLUME
from stower.framework.api.docker import images, shared, volumes
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import views
from stower.framework.api.translate.views import Json

_SECONDS = 600  # An engine walks through every container's and volume's files.
_KINDS = ("image", "container", "volume", "build-cache")


async def show(context: RequestContext, request: Request) -> Response:
    """An image counts once, however many nodes have a copy. A node that is away is left out."""
    answers = await context.nodes.call_each(
        context.nodes.engines(), request, _SECONDS, all_must=True
    )
    kinds = request.query.get("type") or _KINDS
    usage: Json = {"LayersSize": 0, "Images": [], "Containers": [], "Volumes": [], "BuildCache": []}
    if "image" in kinds:
        usage["Images"] = _images(context, answers)
        usage["LayersSize"] = _size_of_layers(usage["Images"])
    if "container" in kinds:
        usage["Containers"] = _containers(context, answers)
    if "volume" in kinds:
        usage["Volumes"] = _volumes(context, answers)
    if "build-cache" in kinds and context.caller.operator:
        usage["BuildCache"] = list(
            {each["ID"]: each for each in _all(answers, "BuildCache")}.values()
        )
    return Response.of(usage)


def _all(answers: list[Json], field: str) -> list[Json]:
    return [each for answer in answers for each in answer.get(field) or ()]


def _images(context: RequestContext, answers: list[Json]) -> list[Json]:
    users = Counter(each for container in context.containers() for each in container.spec.image_ids)
    listed = images.as_one_list(context, [_all(answers, "Images")], [])
    return [image | {"Containers": users[image["Id"]]} for image in listed]


def _size_of_layers(listed: list[Json]) -> int:
    """An engine says how much of an image is shared, but not with which others. Images that share
    the same amount are taken to share the same layers.
    """
    shared_sizes = [max(image.get("SharedSize") or 0, 0) for image in listed]
    return int(sum(image["Size"] for image in listed) - sum(shared_sizes) + sum(set(shared_sizes)))


def _containers(context: RequestContext, answers: list[Json]) -> list[Json]:
    on_engines = {name[1:]: each for each in _all(answers, "Containers") for name in each["Names"]}
    rows = []
    for container in context.containers():
        row = views.summary(context.queries, container, context.reactor.seconds(), "waiting")
        found = on_engines.get(container.definition.key, {})
        sizes = {field: found.get(field) or 0 for field in ("SizeRw", "SizeRootFs")}
        rows.append(row | sizes | {"Names": context.listed_names(container)})
    return rows


def _volumes(context: RequestContext, answers: list[Json]) -> list[Json]:
    """The size of a plain process's volume is not measured, which -1 stands for."""
    sizes = {each["Name"]: each["UsageData"]["Size"] for each in _all(answers, "Volumes")}
    users = Counter(name for each in context.containers() for name in views.volume_names(each))
    rows = []
    for found in shared.every(context, VOLUME):
        size = sizes.get(found.name, -1 if found.listed else 0)
        usage = {"UsageData": {"Size": size, "RefCount": users[found.name]}}
        rows.append(volumes.view_of(context, found) | usage)
    return rows
