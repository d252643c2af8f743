"""Stower's own routes: nodes, offers and the queue."""

from collections import Counter

from stower.common.http.exchange import HttpError, Request, Response
from stower.common.protocol import Node
from stower.common.times import show_time
from stower.common.waiting import sleep, within
from stower.framework.core.container import Phase
from stower.framework.core.events import ForgetNode
from stower.framework.core.ledger import Account
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.views import room


def node_state(node: Node, account: Account) -> tuple[str, str]:
    """One word, and what an operator should know beyond it."""
    if not account.ready:
        return "unreachable", ""
    if excess := account.used.beyond(node.capacity):
        return "overcommitted", f"by {excess}"
    if node.runtimes_down:
        return "degraded", f"its engine is down: {node.trouble}"
    if account.failing:
        return "degraded", f"it is failing launches: {account.failing}"
    return "ready", ""


async def nodes(gateway: Gateway, request: Request) -> Response:
    core = gateway.core
    tasks = Counter(each.status.node for each in core.registry.by_task.values())
    rows = []
    for node, account in sorted(core.ledger.nodes(), key=lambda pair: pair[0].name):
        state, note = node_state(node, account)
        rows.append(
            {
                "name": node.name,
                "state": state,
                "note": note if core.ledger.connected else "the master is unreachable",
                "site": node.site,
                "address": node.address,
                "labels": node.labels,
                "runtimes": node.runtimes,
                "total": room(node.capacity),
                "used": room(account.used),
                "containers": tasks[node.name],
                "others": len(account.others),
            }
        )
    return Response.of(rows)


async def forget(gateway: Gateway, request: Request, name: str) -> Response:
    async def forgotten() -> None:
        while gateway.core.ledger.accounts[name].node is not None:
            await sleep(gateway.reactor, 0.01)

    await gateway.ask(ForgetNode(name))
    try:
        await within(gateway.reactor, 10, forgotten())
    except TimeoutError:
        raise HttpError(409, f"{name} has come back, or the master has gone") from None
    return Response(204)


async def offers(gateway: Gateway, request: Request) -> Response:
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
            for record in gateway.core.offers.history
        ]
    )


async def queue(gateway: Gateway, request: Request) -> Response:
    core = gateway.core
    waiting = (each for each in core.registry if each.status.phase is Phase.QUEUED)
    return Response.of(
        [
            {
                "position": position,
                "id": container.id,
                "name": container.name,
                "priority": container.spec.priority,
                "needs": room(container.spec.resources),
                "waited": round(gateway.reactor.seconds() - container.status.queued_at, 3),
                "reason": core.reason(container),
            }
            for position, container in enumerate(sorted(waiting, key=lambda each: each.rank), 1)
        ]
    )
