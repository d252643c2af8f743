"""The routes of the pool."""

from stower.common.http.exchange import Request, Response
from stower.common.model.resources import NOTHING
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.views import Json, room
from stower.framework.core.model.events import HoldMachine
from stower.framework.core.pool.machines import Machine, Stage


async def show(context: RequestContext, request: Request) -> Response:
    pool, now = context.core.pool, context.reactor.seconds()
    settings, machines = pool.settings, pool.machines
    types = [
        {
            "name": each.name,
            "size": room(each.promised.book.capacity),
            "price": each.price / 1e6,
            "spot": each.promised.spot,
            "trouble": each.trouble if pool.types.is_out(each) else each.shortfall,
        }
        for each in pool.types.by_name.values()
    ]
    troubles = list(dict.fromkeys(pool.desk.troubles.values()))
    if len(machines) and not types:
        troubles.append("no [pool] is configured, so nothing releases these machines")
    return Response.of(
        {
            "provider": settings.provider,
            "min": settings.min_machines,
            "max": settings.max_machines,
            "quota": pool.limits.quota or None,
            "budget": settings.budget / 1e6 or None,
            "hourly": machines.hourly / 1e6,
            "cost": round(machines.spent(now) / 1e6, 6),
            "bought": machines.books.bought,
            "troubles": troubles,
            "types": types,
            "machines": [_machine(context, each, now) for each in machines],
        }
    )


def _machine(context: RequestContext, machine: Machine, now: float) -> Json:
    pool, record = context.core.pool, machine.record
    account, volumes = pool.fleet.account(machine), pool.fleet.volumes(machine)
    data = [f"the volume {name}" for name in volumes]
    data += (f"the only copy of the image {name}" for name in pool.fleet.images(machine))
    state = record.stage.value
    if record.held:
        state = "held"
    elif record.stage is Stage.RUNNING and not account.ready:
        state = "silent"
    elif record.stage is Stage.RUNNING:
        state = "leaving" if account.leaving else "busy" if account.book.claims else "idle"
    return {
        "name": record.name,
        "id": record.id,
        "type": record.type,
        "zone": record.zone,
        "state": state,
        "note": f"it has {data[0]}" if data else record.cause,
        "used": room(account.used if account.node else NOTHING),
        "containers": len(record.meant) or len(account.book.claims),
        "age": round(now - record.since, 3),
        "cost": round(pool.machines.cost(machine, now) / 1e6, 6),
    }


async def hold(context: RequestContext, request: Request, name: str) -> Response:
    return await context.ask(HoldMachine(name, undo=request.method == "DELETE"))
