"""The routes of the pool."""

from stower.common.http.exchange import Request, Response
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.views import Json, room
from stower.framework.core.model.answers import MachineStatus
from stower.framework.core.model.events import HoldMachine


async def show(context: RequestContext, request: Request) -> Response:
    now = context.reactor.seconds()
    pool = context.queries.pool.status(now)
    types = [
        {
            "name": each.name,
            "size": room(each.size),
            "price": each.price / 1e6,
            "spot": each.spot,
            "trouble": each.trouble,
        }
        for each in pool.types
    ]
    troubles = list(dict.fromkeys(pool.troubles))
    if pool.machines and not types:
        troubles.append("no [pool] is configured, so nothing releases these machines")
    return Response.of(
        {
            "provider": pool.settings.provider,
            "min": pool.settings.min_machines,
            "max": pool.settings.max_machines,
            "quota": pool.totals.quota or None,
            "budget": pool.settings.budget / 1e6 or None,
            "hourly": sum(each.price for each in pool.machines) / 1e6,
            "cost": round(pool.spent(now) / 1e6, 6),
            "bought": pool.totals.bought,
            "troubles": troubles,
            "types": types,
            "machines": [_machine(context.queries.pool.machine(m), now) for m in pool.machines],
        }
    )


def _machine(machine: MachineStatus, now: float) -> Json:
    record = machine.record
    return {
        "name": record.name,
        "id": record.id,
        "type": record.type,
        "zone": record.zone,
        "state": machine.state,
        "note": machine.note,
        "used": room(machine.used),
        "containers": machine.containers,
        "age": round(now - record.since, 3),
        "cost": round(record.cost(now) / 1e6, 6),
    }


async def hold(context: RequestContext, request: Request, name: str) -> Response:
    return await context.ask(HoldMachine(name, undo=request.method == "DELETE"))
