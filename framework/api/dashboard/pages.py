"""What the dashboard shows. An answer is a sum or one page, however large the cluster is."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from stower.common.http.exchange import Request, Response
from stower.common.runtime.waiting import paced
from stower.framework.api.server.node_summary import Entry
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.stower import cluster
from stower.framework.api.translate import views
from stower.framework.api.translate.views import Json, room
from stower.framework.core.container import Container, Phase
from stower.framework.core.explain import Reasons
from stower.framework.core.ledger import Account

T = TypeVar("T")

NODES_ON_A_PAGE, ROWS_ON_A_PAGE = 48, 50
MOST_DRAWN = 40  # Containers on one node. The smaller ones are drawn as one.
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
    core, count = context.core, await context.app.census.take()
    return Response.of(
        {
            "name": context.settings.name,
            "driver": context.abilities.driver,
            "user": context.caller.name,
            "operator": context.caller.operator,
            "trouble": context.app.health.why_not_ready(),
            "has_pool": bool(core.pool.types.by_name or len(core.pool.machines)),
            "nodes": count.states,
            "total": room(core.ledger.capacity),
            "used": room(count.used),
            "containers": {
                phase.value: number for phase, number in (await _phases(context)).items()
            },
        }
    )


async def _phases(context: RequestContext) -> Counter[Phase]:
    phases: Counter[Phase] = Counter()
    if context.user is None:
        for (phase, _), number in context.core.registry.phases.items():
            phases[phase] += number
    else:
        async for page in paced(context.reactor, context.containers(), lambda c: c.status.phase):
            phases.update(page)
    return phases


async def nodes(context: RequestContext, request: Request) -> Response:
    """With a map of all that match: a digit for how full each is, or `!` if it is not ready."""
    entries, wanted = (await context.app.census.take()).entries, _terms(request)

    def matches(entry: Entry) -> bool:
        node = entry.node
        labels = map("=".join, node.labels.items())
        return _has_all(wanted, node.name, entry.state, node.site, *labels)

    def digit(entry: Entry) -> str:
        share = entry.used.dominant_share(entry.node.capacity)
        return "!" if entry.state != "ready" else str(min(int(share * 8 + 0.999), 8))

    def row(entry: Entry) -> Json | None:
        account = context.core.ledger.accounts.get(entry.node.name)
        if account is None or account.node is None:
            return None
        return cluster.node_row(context, account.node, account) | _packing(context, account)

    entries = await _chosen(context, entries, matches) if wanted else entries
    digits = "".join(["".join(page) async for page in paced(context.reactor, entries, digit)])
    return Response.of(
        await _page(context, request, entries, row, NODES_ON_A_PAGE) | {"map": digits}
    )


def _packing(context: RequestContext, account: Account) -> Json:
    """The caller's largest containers. What is used beyond them is the page's to work out."""
    own = (c for c in account.residents if c.status.task and _is_seen(context, c))
    capacity = account.book.capacity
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
    waiting: list[tuple[int, Container]] = []
    async for page in cluster.queue_pages(context, lambda *numbered: numbered):
        waiting += page
        if len(waiting) >= end:
            break
    reasons = Reasons()

    def row(numbered: tuple[int, Container]) -> Json | None:
        waits = numbered[1].status.phase is Phase.QUEUED and _is_seen(context, numbered[1])
        return cluster.queue_row(context, reasons, *numbered) if waits else None

    return Response.of(await _page(context, request, waiting[:end], row) | {"total": total})


async def containers(context: RequestContext, request: Request) -> Response:
    wanted, reasons = _terms(request), Reasons()
    if node := request.text("node"):
        there = context.core.registry.on_node(node)[::-1]
        found = [each for each in there if each.status.task and _is_seen(context, each)]
    else:
        found = context.containers()[::-1]

    def matches(each: Container) -> bool:
        return _has_all(wanted, each.name, each.spec.user, each.status.node, _phase(each))

    chosen = await _chosen(context, found, matches) if wanted else found
    return Response.of(await _page(context, request, chosen, lambda c: _row(context, c, reasons)))


def _is_seen(context: RequestContext, container: Container) -> bool:
    return container.id in context.core.registry.by_id and context.sees(container.spec.user)


def _phase(container: Container) -> str:
    status = container.status
    return "failed" if status.phase is Phase.EXITED and status.exit_code else status.phase.value


def _row(context: RequestContext, container: Container, reasons: Reasons) -> Json:
    spec, status = container.spec, container.status
    return {
        "id": container.id,
        "name": container.name,
        "user": spec.user,
        "image": spec.image,
        "node": status.node,
        "phase": _phase(container),
        "status": views.status_text(context.core, container, context.reactor.seconds(), reasons),
        "needs": room(spec.resources),
    }


async def story(context: RequestContext, request: Request, reference: str) -> Response:
    """Never its environment."""
    container, core = context.find(reference), context.core
    status, reasons = container.status, Reasons()
    listed = views.summary(core, container, context.reactor.seconds(), reasons)
    return Response.of(
        _row(context, container, reasons)
        | {
            "command": listed["Command"][:LONGEST_COMMAND],
            "labels": listed["Labels"],
            "priority": container.spec.priority,
            "restarts": status.restarts,
            "tty": bool(views.config_of(container).get("Tty")),
            "started_at": status.started_at,
            "why": core.explainer.why(container),
            "events": _events(context, container),
        }
    )


def _events(context: RequestContext, container: Container) -> list[Json]:
    """Its record has the latest of each kind. The cluster's recent events may have more."""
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
    row: Callable[[T], Json | None],
    size: int = ROWS_ON_A_PAGE,
) -> Json:
    number = _page_number(request, len(items), size)
    pages = paced(context.reactor, items[number * size : (number + 1) * size], row)
    rows = [each async for page in pages for each in page]
    return {"rows": rows, "total": len(items), "page": number + 1, "size": size}


def _page_number(request: Request, total: int, size: int) -> int:
    """From 0. One past the end stands for the last, since lists shrink while they are read."""
    return max(min((request.integer("page") or 1) - 1, (total - 1) // size), 0)
