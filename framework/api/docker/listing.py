"""`docker ps` and its filters."""

import re
from collections.abc import AsyncIterator, Iterator

from stower.common.errors import StowerError
from stower.common.http.exchange import Request, Response, json_list
from stower.common.model.protocol import VOLUME
from stower.common.runtime.waiting import pages_of
from stower.framework.api.docker.containers import on_engine
from stower.framework.api.docker.ownership import may_be_chosen
from stower.framework.api.docker.shared import find_network
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import views
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.status import Phase

_FILTERS = (
    "ancestor before exited expose health id is-task isolation label name network node publish "
    "since status user volume"
).split()
_STATES = "created restarting running removing paused exited dead queued".split()


class Selection:
    """The containers that a request for a list has asked for, with `all` and its filters."""

    def __init__(self, context: RequestContext, request: Request, with_ended: bool = False) -> None:
        self._context = context
        self._filters = filters = Filters(request, _FILTERS)
        _check(filters)
        self.filter_names = filters.names
        self.with_ended = request.flag("all") or with_ended or bool(filters["status"])
        self._between: set[ContainerView] | None = None
        if filters["before"] or filters["since"]:
            self._between = set(_between(context, filters))

    def has(self, container: ContainerView) -> bool:
        if not (self.with_ended or container.active):
            return False
        if self._between is not None and container not in self._between:
            return False
        return not self.filter_names or _matches(self._context, container, self._filters)


def row_of(context: RequestContext, container: ContainerView, reason: str) -> views.Json:
    row = views.summary(context.queries, container, context.reactor.seconds(), reason)
    row["Names"] = context.listed_names(container)
    return row


async def list_containers(context: RequestContext, request: Request) -> Response:
    limit = max(request.integer("limit") or 0, 0)
    selection, reasons = Selection(context, request, with_ended=bool(limit)), context.reasons()
    candidates = context.containers()

    def rows() -> Iterator[views.Json | None]:
        for container in reversed(candidates):
            if selection.has(container):
                yield row_of(context, container, (yield from reasons.of(container)))
            else:
                yield None

    async def pages() -> AsyncIterator[list[views.Json]]:
        left = limit or len(candidates)
        async for page in pages_of(context.reactor, rows()):
            if request.flag("size"):
                await _add_sizes(context, page[:left])
            yield page[:left]
            if (left := left - len(page)) <= 0:
                return

    return Response(200, json_list(pages()), {"content-type": "application/json"})


async def _add_sizes(context: RequestContext, rows: list[views.Json]) -> None:
    for row in rows:
        if container := context.queries.containers.by_id(row["Id"]):
            found = await on_engine(context, container, size=True) or {}
            row.update((name, found[name]) for name in ("SizeRw", "SizeRootFs") if found.get(name))


def _check(filters: Filters) -> None:
    filters.check("status", _STATES)
    filters.check("health", ("starting", "healthy", "unhealthy", "none"))
    filters.flag("is-task")
    for code in filters["exited"]:
        if not re.fullmatch(r"-?[0-9]{1,9}", code):
            raise StowerError(f"invalid filter 'exited={code[:40]}'")
    for ports in filters["publish"] + filters["expose"]:
        _port_range(ports)


def _between(context: RequestContext, filters: Filters) -> list[ContainerView]:
    """Return the containers between those that `before` and `since` name, newest first."""
    found = context.containers()[::-1]
    first = [found.index(context.find(each)) + 1 for each in filters["before"]]
    last = [found.index(context.find(each)) for each in filters["since"]]
    return found[max(first, default=0) : min(last, default=len(found))]


def _matches(context: RequestContext, container: ContainerView, filters: Filters) -> bool:
    status, details = container.status, views.details_of(container)
    queued = status.public_phase in (Phase.QUEUED, Phase.LAUNCHING)
    ports = views.listed_ports(context.queries, container, details)

    def has_port(name: str, field: str) -> bool:
        return any(
            port["Type"] == protocol and port.get(field) in numbers
            for numbers, protocol in map(_port_range, filters[name])
            for port in ports
        )

    return (
        filters.matches("name", f"/{container.name}", container.name, context.name_of(container))
        and may_be_chosen(context, filters, container.spec)
        and filters.allows("id", container.id.startswith)
        and filters.has_labels(views.labels_of(container, details))
        and filters.among("status", (views.state_word(container), "queued" if queued else ""))
        and filters.among("health", (status.observed.health or "none",))
        and filters.among("user", (container.spec.user,))
        and filters.among("node", (status.node,))
        and filters.allows(
            "exited",
            lambda code: status.public_phase is Phase.EXITED and status.exit_code == int(code),
        )
        and filters.allows("ancestor", lambda image: _is_from(context, container, details, image))
        and filters.allows("volume", lambda name: name in _volumes(context, container, details))
        and filters.allows("network", lambda name: _is_on(context, container, name))
        and not filters.flag("is-task")
        and (
            not (filters["publish"] or filters["expose"])
            or has_port("publish", "PublicPort")
            or has_port("expose", "PrivatePort")
        )
    )


def _is_from(
    context: RequestContext, container: ContainerView, details: views.Json, image: str
) -> bool:
    used = {details.get("ImageID"), *container.spec.image_ids}
    if container.spec.image == image:
        return True
    reference = context.images().resolve(image)
    return reference is not None and not used.isdisjoint(context.queries.images.ids(reference))


def _is_on(context: RequestContext, container: ContainerView, network: str) -> bool:
    found = find_network(context, network)
    return found is not None and found.name in views.networks_of(container)


def _volumes(
    context: RequestContext, container: ContainerView, details: views.Json
) -> Iterator[str]:
    for name in views.volume_names(container):
        record = context.queries.shared.record((VOLUME, name))
        yield record.given_name if record else name
        if record:
            yield f"{record.owner}/{record.given_name}"
    for mount in views.mounts_of(container, views.config_of(container), details):
        yield from (mount["Source"], mount["Destination"])


def _port_range(text: str) -> tuple[range, str]:
    if not (match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(\w+))?", text)):
        raise StowerError(f"invalid filter: {text[:40]!r} is not a port such as 80 or 80-90/udp")
    return range(int(match[1]), int(match[2] or match[1]) + 1), match[3] or "tcp"
