"""Stower's own routes: nodes, offers, the queue and who waits for what."""

from collections import Counter
from collections.abc import Callable

from stower.common.http.exchange import HttpError, Request, Response, json_list
from stower.common.protocol import Node
from stower.common.resources import Resources
from stower.common.times import show_time
from stower.common.waiting import paced, sleep
from stower.framework.core.container import Container, Phase
from stower.framework.core.events import DrainNode, ForgetNode
from stower.framework.core.explain import Reasons
from stower.framework.core.ledger import Account
from stower.framework.core.policy import UNLIMITED
from stower.framework.docker_api import arrays
from stower.framework.docker_api.gateway import Gateway
from stower.framework.docker_api.views import Json, room


def node_state(node: Node, account: Account) -> tuple[str, str]:
    """One word, and what an operator should know beyond it."""
    if not account.ready:
        return "unreachable", "it is drained" if account.draining else ""
    if account.draining or account.leaving:
        return ("draining" if account.book.claims else "drained"), ""
    if excess := account.used.beyond(node.capacity):
        return "overcommitted", f"by {excess}"
    if account.closed:
        return "closed", account.closed
    if node.runtimes_down:
        return "degraded", f"its engine is down: {node.trouble}"
    if account.failures:
        return "degraded", f"it is failing launches: {account.last_failure}"
    return "ready", ""


async def nodes(gateway: Gateway, request: Request) -> Response:
    core = gateway.core
    tasks = Counter(each.status.node for each in core.registry.by_task.values())
    rows = []
    for node, account in sorted(core.ledger.nodes(), key=lambda pair: pair[0].name):
        state, note = node_state(node, account)
        if gateway.user is not None:  # The cause of a failure may be about another's container.
            note = note.partition(":")[0]
        rows.append(
            {
                "name": node.name,
                "state": state,
                "note": note if core.ledger.connected else core.ledger.trouble,
                "site": node.site,
                "address": node.address,
                "labels": node.labels,
                "runtimes": node.runtimes,
                "total": room(node.capacity),
                "used": room(account.used),
                "disk": {"total": node.disk, "used": account.disk_used},
                "containers": tasks[node.name],
                "others": len(account.others),
            }
        )
    return Response.of(rows)


async def forget(gateway: Gateway, request: Request, name: str) -> Response:
    await gateway.ask(ForgetNode(name))
    account, registry = gateway.core.ledger.account(name), gateway.core.registry
    return await once(gateway, lambda: account.node is None and not registry.on_node(name))


async def drain(gateway: Gateway, request: Request, name: str) -> Response:
    draining = request.method == "PUT"
    await gateway.ask(DrainNode(name, undo=not draining))
    return await once(gateway, lambda: gateway.core.ledger.accounts[name].draining == draining)


async def once(gateway: Gateway, confirmed: Callable[[], bool], seconds: int = 10) -> Response:
    """The master stores such a change before it announces it, so that is when it is done."""
    for _ in range(100 * seconds):
        if confirmed():
            return Response(204)
        await sleep(gateway.reactor, 0.01)
    raise HttpError(503, "the master has not confirmed it; see `stower nodes`, and try again")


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
    planner, reasons = gateway.core.planner, Reasons()
    lines = [
        *(list(line.containers) for line in planner.queue),
        *([c] for c in planner.plans.seats),
    ]

    def entry(numbered: tuple[int, Container]) -> Json | None:
        position, container = numbered
        if container.status.phase is not Phase.QUEUED or not gateway.sees(container.spec.user):
            return None
        return {
            "position": position,
            "id": container.id,
            "name": container.name,
            "user": container.spec.user,
            "priority": container.spec.priority,
            "needs": room(container.spec.resources),
            "waited": round(gateway.reactor.seconds() - container.status.queued_at, 3),
            "reason": gateway.core.explainer.reason(container, reasons),
        }

    pages = paced(gateway.reactor, enumerate(planner.shares.forecast(lines), 1), entry)
    return Response(200, json_list(pages), {"content-type": "application/json"})


async def shares(gateway: Gateway, request: Request) -> Response:
    planner, waiting = gateway.core.planner, Counter[str]()
    for line in planner.queue:
        waiting[line.user] += len(line.containers)
    rows = []
    for user in sorted(filter(gateway.sees, {*waiting, *planner.shares.users()})):
        quota, used = (
            planner.policy.quota(user) or Resources(*[UNLIMITED] * 3),
            planner.shares.used(user),
        )
        limits = zip(room(quota).items(), quota.amounts(), strict=True)
        rows.append(
            {
                "user": user,
                "weight": planner.policy.weight(user),
                "share": round(used.dominant_share(gateway.core.ledger.capacity), 4),
                "used": room(used),
                "quota": {name: shown for (name, shown), amount in limits if amount < UNLIMITED},
                "waiting": waiting[user],
            }
        )
    return Response.of(rows)


async def why(gateway: Gateway, request: Request, reference: str) -> Response:
    """Of an array: about its first member that waits."""
    if members := arrays.members_of(gateway, reference):
        container = next(
            (each for each in members if each.status.phase is Phase.QUEUED), members[0]
        )
    else:
        container = gateway.find(reference)
    return Response.of(gateway.core.explainer.why(container))
