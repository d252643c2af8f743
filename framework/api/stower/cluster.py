"""Stower's own routes: nodes, offers, the queue and who waits for what."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from stower.common.docker.times import show_time
from stower.common.http.exchange import HttpError, Request, Response, json_list
from stower.common.model.protocol import Node
from stower.common.model.resources import Resources
from stower.common.runtime.waiting import paced, sleep
from stower.framework.api.server.node_summary import node_state
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.stower import arrays
from stower.framework.api.translate.views import Json, room
from stower.framework.core.container import Container, Phase
from stower.framework.core.explain import Reasons
from stower.framework.core.ledger import Account
from stower.framework.core.model.events import DrainNode, ForgetNode
from stower.framework.core.model.policy import UNLIMITED

T = TypeVar("T")

_MOST_CLOCKS, _CLOCK_SECONDS = 64, 2


def node_row(context: RequestContext, node: Node, account: Account) -> Json:
    ledger, (state, note) = context.core.ledger, node_state(node, account)
    if context.user is not None:  # The cause of a failure may be about another's container.
        note = note.partition(":")[0]
    return {
        "name": node.name,
        "state": state,
        "note": note if ledger.connected else ledger.trouble,
        "site": node.site,
        "address": node.address,
        "labels": node.labels,
        "runtimes": node.runtimes,
        "total": room(node.capacity),
        "used": room(account.used),
        "disk": {"total": node.disk, "used": account.disk_used},
        "containers": sum(bool(each.status.task) for each in account.residents),
        "others": len(account.others),
        "warnings": node.warnings,
    }


async def nodes(context: RequestContext, request: Request) -> Response:
    found = sorted(context.core.ledger.nodes(), key=lambda pair: pair[0].name)
    pages = paced(context.reactor, found, lambda pair: node_row(context, *pair))
    return Response(200, json_list(pages), {"content-type": "application/json"})


async def clocks(context: RequestContext, request: Request) -> Response:
    """By how many seconds each of some nodes is certainly ahead of us. None if it did not say."""
    ahead: dict[str, float | None] = {}

    async def ask(node: str) -> None:
        ahead[node], began = None, time.time()
        theirs = float(
            await context.nodes.call(node, Request("GET", "/stower/clock"), _CLOCK_SECONDS)
        )
        ahead[node] = round(theirs - min(max(theirs, began), time.time()), 3)

    ready = sorted(node.name for node, account in context.core.ledger.nodes() if account.ready)
    with contextlib.suppress(HttpError, ConnectionError):
        await context.nodes.for_each(ready[:: len(ready) // _MOST_CLOCKS + 1], ask)
    return Response.of(ahead)


async def forget(context: RequestContext, request: Request, name: str) -> Response:
    await context.ask(ForgetNode(name))
    account, registry = context.core.ledger.account(name), context.core.registry
    return await once(context, lambda: account.node is None and not registry.on_node(name))


async def drain(context: RequestContext, request: Request, name: str) -> Response:
    draining = request.method == "PUT"
    await context.ask(DrainNode(name, undo=not draining))
    return await once(context, lambda: context.core.ledger.accounts[name].draining == draining)


async def once(
    context: RequestContext, confirmed: Callable[[], bool], seconds: int = 10
) -> Response:
    """The master stores such a change before it announces it, so that is when it is done."""
    for _ in range(100 * seconds):
        if confirmed():
            return Response(204)
        await sleep(context.reactor, 0.01)
    raise HttpError(503, "the master has not confirmed it; see `stower nodes`, and try again")


async def offers(context: RequestContext, request: Request) -> Response:
    return Response.of(
        [
            {
                "time": show_time(record.at),
                "ids": record.ids,
                "node": record.node,
                "offered": room(record.offered),
                "packed": [{"name": name, **room(used)} for name, used in record.packed],
                "declined": room(record.declined),
            }
            for record in context.core.offers.history
        ]
    )


def queue_pages(
    context: RequestContext, make: Callable[[int, Container], T | None]
) -> AsyncIterator[list[T]]:
    """What is made of the caller's containers that wait, in order, each with its place."""
    planner = context.core.planner
    lines = [
        *(list(line.containers) for line in planner.queue),
        *([c] for c in (*planner.plans.seats, *planner.plans.awaiting_image)),
    ]

    def entry(numbered: tuple[int, Container]) -> T | None:
        position, container = numbered
        seen = container.status.phase is Phase.QUEUED and context.sees(container.spec.user)
        return make(position, container) if seen else None

    return paced(context.reactor, enumerate(planner.shares.forecast(lines), 1), entry)


def queue_row(
    context: RequestContext, reasons: Reasons, position: int, container: Container
) -> Json:
    return {
        "position": position,
        "id": container.id,
        "name": container.name,
        "user": container.spec.user,
        "priority": container.spec.priority,
        "needs": room(context.core.planner.shares.least(container)),
        "waited": round(context.reactor.seconds() - container.status.queued_at, 3),
        "reason": context.core.explainer.reason(container, reasons),
    }


async def queue(context: RequestContext, request: Request) -> Response:
    pages = queue_pages(context, functools.partial(queue_row, context, Reasons()))
    return Response(200, json_list(pages), {"content-type": "application/json"})


async def shares(context: RequestContext, request: Request) -> Response:
    planner, waiting = context.core.planner, Counter[str]()
    for line in planner.queue:
        waiting[line.user] += len(line.containers)
    rows = []
    for user in sorted(filter(context.sees, {*waiting, *planner.shares.users()})):
        quota, used = (
            planner.policy.quota(user) or Resources(*[UNLIMITED] * 3),
            planner.shares.used(user),
        )
        limits = zip(room(quota).items(), quota.amounts(), strict=True)
        rows.append(
            {
                "user": user,
                "weight": planner.policy.weight(user),
                "share": round(used.dominant_share(context.core.ledger.capacity), 4),
                "used": room(used),
                "quota": {name: shown for (name, shown), amount in limits if amount < UNLIMITED},
                "waiting": waiting[user],
            }
        )
    return Response.of(rows)


async def why(context: RequestContext, request: Request, reference: str) -> Response:
    """Of an array: about its first member that waits, or else that most needs looking at."""

    def concern(member: Container) -> tuple[bool, bool, bool, bool]:
        status = member.status
        is_away = bool(status.task) and not context.core.ledger.account(status.node).ready
        return (status.phase is Phase.QUEUED, is_away, member.active, status.exit_code != 0)

    if members := arrays.members_of(context, reference):
        container = max(members, key=concern)
    else:
        container = context.find(reference)
    return Response.of(context.core.explainer.why(container))
