"""`stower reserve` and `stower reservations`."""

import itertools
from collections.abc import Callable

from stower.common.config.parsers import parse_name
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.http.exchange import Request, Response
from stower.common.runtime.waiting import in_slices
from stower.common.text.dates import show_date
from stower.common.text.units import parse_int
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.flag_values import FlagValues
from stower.framework.api.translate.views import Json, room
from stower.framework.core.model.events import CreateReservation, RemoveReservation
from stower.framework.core.model.option_values import (
    StartTime,
    parse_start_time,
    parse_time_limit,
    parse_user,
)
from stower.framework.core.model.reservations import Reservation
from stower.framework.core.model.rules import parse_rules

_FLAGS = "start end duration user maintenance node constraint all nodes gpus".split()
_LONGEST_SECONDS = 3650 * 86400
_LATE_SECONDS = 120  # A start that is given to the minute may have just passed.
_MOST_NAMES = 100


async def list_reservations(context: RequestContext, request: Request) -> Response:
    return Response.of([await _row(context, each) for each in context.queries.reservations.all()])


async def create(context: RequestContext, request: Request, name: str) -> Response:
    flags = FlagValues(await request.json(), _FLAGS)
    await context.ask(_command(parse_name(name), flags, context.reactor.seconds()))
    made = [each for each in context.queries.reservations.all() if each.name == name]
    return Response.of([await _row(context, each) for each in made], 201)


async def remove(context: RequestContext, request: Request, name: str) -> Response:
    return await context.ask(RemoveReservation(name))


def _command(name: str, flags: FlagValues, now: float) -> CreateReservation:
    flags.require_one("user", "maintenance")
    flags.require_one("end", "duration")
    if not any(map(flags.has, ("node", "constraint", "all", "nodes", "gpus"))):
        raise StowerError("say what to keep: --node, --nodes, --gpus, --constraint or --all")
    flags.refuse_together("nodes", "gpus")
    for other in ("node", "constraint", "nodes", "gpus"):
        flags.refuse_together("all", other)

    def moment(given: StartTime | None) -> float:
        return now if given is None else given.seconds + (now if given.is_delay else 0)

    start = moment(flags.read("start", parse_start_time))
    if start < now - _LATE_SECONDS:
        raise StowerError(f"--start: {show_date(start)} has passed; leave it out to start now")
    duration = flags.read("duration", parse_time_limit)
    end = max(start, now) + duration if duration else moment(flags.read("end", parse_start_time))
    if end - now > _LONGEST_SECONDS:
        raise StowerError("a reservation must end within ten years")
    return CreateReservation(
        name,
        start,
        end,
        users=flags.read("user", lambda text: _each(parse_user, text)) or (),
        nodes=flags.read("node", lambda text: _each(parse_name, text)) or (),
        constraints=flags.read("constraint", parse_rules) or (),
        count=flags.read("nodes", lambda text: parse_int(text, 1)) or 0,
        gpus=flags.read("gpus", lambda text: parse_int(text, 1)) or 0,
    )


def _each(parse: Callable[[str], str], text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parse(each.strip()) for each in text.split(",")))


async def _row(context: RequestContext, reservation: Reservation) -> Json:
    """Everyone is told of a reservation, but only its users and operators are told whose it is."""
    now = context.reactor.seconds()
    status = await in_slices(context.reactor, context.queries.reservations.status(reservation, now))
    is_insider = context.user is None or context.user in reservation.users
    seen = (each for each in status.overlapping if context.sees(each.spec.user))
    return {
        "name": reservation.name,
        "state": "active" if reservation.start <= now else "upcoming",
        "start": show_time(reservation.start),
        "end": show_time(reservation.end),
        "maintenance": not reservation.users,
        "users": reservation.users if is_insider else (),
        "nodes": reservation.node_names,
        "gpus_of": dict(reservation.parts),
        "kept": room(status.kept),
        "unusable": status.unusable,
        "overlapping": len(status.overlapping),
        "overlapping_names": list(map(context.name_of, itertools.islice(seen, _MOST_NAMES))),
    }
