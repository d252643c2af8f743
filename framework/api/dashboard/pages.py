"""What the dashboard shows. An answer is a sum or one page, however large the cluster is."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from stower.common.http.exchange import Request, Response
from stower.common.model.protocol import Node
from stower.common.runtime.waiting import paced, pages_of
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.stower import cluster
from stower.framework.api.translate import views
from stower.framework.api.translate.views import Json, room
from stower.framework.core.model.answers import NodeStatus
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.status import Phase

T = TypeVar("T")

NODES_ON_A_PAGE, ROWS_ON_A_PAGE = 48, 50
MOST_DRAWN = 40  # So many containers are drawn on a node. The smaller ones are drawn as one.
MOST_TERMS = 8
LONGEST_COMMAND = 2000
_TOLD = {
    "start": "started on {node}",
    "die": "exited with {code}",
    "kill": "was sent signal {signal}",
    "oom": "ran out of memory",
    "preempt": "was preempted for {preemptor}",
}


async def summary(context: RequestContext, request: Request) -> Response:
    queries, count = context.queries, await context.app.node_summary.take()
    pool = queries.pool.status(context.reactor.seconds())
    return Response.of(
        {
            "name": context.settings.name,
            "driver": context.abilities.driver,
            "user": context.caller.name,
            "operator": context.caller.operator,
            "trouble": context.app.health.why_not_ready(),
            "has_pool": bool(pool.types or pool.machines),
            "nodes": count.states,
            "total": room(queries.nodes.cluster().capacity),
            "used": room(count.used),
            "containers": {
                phase.value: number for phase, number in (await _phases(context)).items()
            },
        }
    )


async def _phases(context: RequestContext) -> Counter[Phase]:
    phases: Counter[Phase] = Counter()
    if context.user is None:
        for (phase, _), number in context.queries.containers.count_by_phase().items():
            phases[phase] += number
    else:
        async for page in paced(context.reactor, context.containers(), lambda c: c.phase):
            phases.update(page)
    return phases


async def nodes(context: RequestContext, request: Request) -> Response:
    """List a page of nodes, and map all that match: a digit for how full each is, or `!`."""
    entries, wanted = (await context.app.node_summary.take()).nodes, _terms(request)

    def matches(entry: NodeStatus) -> bool:
        node = entry.info
        labels = map("=".join, node.labels.items())
        return _has_all(wanted, node.name, entry.state, node.site, *labels)

    def digit(entry: NodeStatus) -> str:
        share = entry.used.dominant_share(entry.info.capacity)
        return "!" if entry.state != "ready" else str(min(int(share * 8 + 0.999), 8))

    def row(entry: NodeStatus) -> Json | None:
        if (status := context.queries.nodes.status(entry.info.name)) is None:
            return None
        return cluster.node_row(context, status) | _packing(context, status.info)

    entries = await _chosen(context, entries, matches) if wanted else entries
    digits = "".join(["".join(page) async for page in paced(context.reactor, entries, digit)])
    return Response.of(
        await _page(context, request, entries, lambda some: map(row, some), NODES_ON_A_PAGE)
        | {"map": digits}
    )


def _packing(context: RequestContext, node: Node) -> Json:
    """Return the caller's largest containers. The page works out what is used beyond them."""
    there = context.queries.containers.on_node(node.name)
    own = (each for each in there if each.status.task and _is_seen(context, each))
    capacity = node.capacity
    drawn = heapq.nlargest(
        MOST_DRAWN, own, key=lambda c: c.status.claim.resources.dominant_share(capacity)
    )
    parts = [
        {
            "id": each.id,
            "name": each.name,
            "user": each.spec.user,
            **room(each.status.claim.resources),
        }
        for each in drawn
    ]
    return {"parts": parts}


async def queue(context: RequestContext, request: Request) -> Response:
    total = (await _phases(context))[Phase.QUEUED]
    end = (_page_number(request, total, ROWS_ON_A_PAGE) + 1) * ROWS_ON_A_PAGE
    waiting: list[tuple[int, ContainerView]] = []
    async for page in pages_of(context.reactor, cluster.waiting_in_order(context)):
        waiting += page
        if len(waiting) >= end:
            break
    rows = functools.partial(cluster.queue_rows, context)
    return Response.of(await _page(context, request, waiting[:end], rows) | {"total": total})


async def containers(context: RequestContext, request: Request) -> Response:
    wanted = _terms(request)
    if node := request.text("node"):
        there = context.queries.containers.on_node(node)[::-1]
        found = [each for each in there if each.status.task and _is_seen(context, each)]
    else:
        found = context.containers()[::-1]

    def matches(each: ContainerView) -> bool:
        return _has_all(wanted, each.name, each.spec.user, each.status.node, _phase(each))

    chosen = await _chosen(context, found, matches) if wanted else found
    return Response.of(await _page(context, request, chosen, functools.partial(_rows, context)))


def _is_seen(context: RequestContext, container: ContainerView) -> bool:
    return not container.status.hidden and context.sees(container.spec.user)


def _phase(container: ContainerView) -> str:
    status = container.status
    if status.public_phase is Phase.EXITED and status.exit_code:
        return "failed"
    return status.public_phase.value


def _rows(context: RequestContext, containers: Sequence[ContainerView]) -> Iterator[Json | None]:
    reasons = context.reasons()
    for container in containers:
        yield _row(context, container, (yield from reasons.of(container)))


def _row(context: RequestContext, container: ContainerView, reason: str) -> Json:
    spec, status = container.spec, container.status
    return {
        "id": container.id,
        "name": container.name,
        "user": spec.user,
        "image": spec.image,
        "node": status.node,
        "phase": _phase(container),
        "status": views.status_text(context.queries, container, context.reactor.seconds(), reason),
        "needs": room(spec.resources),
    }


async def story(context: RequestContext, request: Request, reference: str) -> Response:
    """Describe one container. Its environment is never shown."""
    container, queries = context.find(reference), context.queries
    why = await cluster.explain(context, container)
    status, reason = container.status, why.reason
    listed = views.summary(queries, container, context.reactor.seconds(), reason)
    return Response.of(
        _row(context, container, reason)
        | {
            "command": listed["Command"][:LONGEST_COMMAND],
            "labels": listed["Labels"],
            "priority": container.spec.priority,
            "restarts": status.restarts,
            "tty": bool(views.config_of(container).get("Tty")),
            "started_at": status.started_at,
            "why": why,
            "events": _events(context, container),
        }
    )


def _events(context: RequestContext, container: ContainerView) -> list[Json]:
    """A container's record has its latest event of each kind. The event log may have more."""
    status = container.status
    told = [(container.definition.created_at, "created"), (status.queued_at, "joined the queue")]
    notices = [each for each in context.app.events.about(container.id) if each.action != "create"]
    if not any(each.action == "start" for each in notices):
        told.append((status.started_at, _TOLD["start"].format(node=status.node or "its node")))
    if not any(each.action == "die" for each in notices):
        told.append((status.finished_at, _TOLD["die"].format(code=status.exit_code)))
    for each in notices:
        facts = {"node": each.status.node, "code": each.status.exit_code, **each.attributes}
        told.append(
            (each.at, _TOLD.get(each.action, each.action.partition(":")[0]).format(**facts))
        )
    return [{"at": at, "what": what} for at, what in sorted(told, key=lambda pair: pair[0]) if at]


def _terms(request: Request) -> list[str]:
    return request.text("filter").lower().split()[:MOST_TERMS]


def _has_all(terms: list[str], *words: str) -> bool:
    return all(map(" ".join(words).lower().__contains__, terms))


async def _chosen(
    context: RequestContext, items: Sequence[T], matches: Callable[[T], bool]
) -> list[T]:
    pages = paced(context.reactor, items, lambda each: each if matches(each) else None)
    return list(itertools.chain.from_iterable([page async for page in pages]))


async def _page(
    context: RequestContext,
    request: Request,
    items: Sequence[T],
    make_rows: Callable[[Sequence[T]], Iterable[Json | None]],
    size: int = ROWS_ON_A_PAGE,
) -> Json:
    number = _page_number(request, len(items), size)
    pages = pages_of(context.reactor, make_rows(items[number * size : (number + 1) * size]))
    rows = [each async for page in pages for each in page]
    return {"rows": rows, "total": len(items), "page": number + 1, "size": size}


def _page_number(request: Request, total: int, size: int) -> int:
    """Count from 0. A page past the end means the last, since lists shrink while they are read."""
    return max(min((request.integer("page") or 1) - 1, (total - 1) // size), 0)
