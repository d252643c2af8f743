"""The route that lists ended runs, and what a name means once its containers are gone."""

import math
from collections.abc import AsyncIterator

import msgspec

from stower.common.docker.times import read_timestamp, show_time
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import Level, RunUsage
from stower.common.model.resources import WHOLE
from stower.common.runtime.waiting import paced
from stower.common.stores.history_queries import Selection
from stower.framework.api.server.past_names import latest_named, split_owner
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.views import Json, without_keys
from stower.framework.core.model.history import RunRecord
from stower.framework.core.model.option_values import parse_choice
from stower.framework.core.model.outcomes import Outcome

_Pages = AsyncIterator[list[RunRecord]]
_FILTERS = ("outcome", "node", "image", "project", "since", "until")


async def list_runs(context: RequestContext, request: Request) -> Response:
    """List runs, the latest first. With `last`, list a submission's final results instead."""
    limit = request.integer("limit")
    if limit is not None and limit < 1:
        raise StowerError("limit: give a number from 1 up, or leave it out for all runs")
    owner, name = split_owner(request.text("name"))
    user = request.text("user") or None
    if user is not None and not context.sees(user):
        raise HttpError(403, "only an operator may list the runs of another user")
    if owner and user and owner != user:
        raise StowerError(f"the name is of user {owner[:80]}, and the filter of user {user[:80]}")

    if request.flag("last"):
        if not name or user or any(map(request.text, _FILTERS)):
            raise StowerError("last: it goes with a name, and with no filter but limit")
        records = await _last_submission(context, request.text("name"))
        pages = paced(context.reactor, records, lambda record: record)
    elif owner and not context.sees(owner):
        return Response.of([])
    else:
        selection = _selection(request, name, owner or user or context.user)
        pages = context.app.history.pages(selection)
    # The first page is read now, so that a store that is down gives an error and not a cut body.
    body = _json_list(context, _joined(await anext(pages), pages), limit)
    return Response(200, body, {"content-type": "application/json"})


async def _last_submission(context: RequestContext, reference: str) -> list[RunRecord]:
    history, name = context.app.history, split_owner(reference)[1]
    record = await latest_named(context, reference)
    if record is None:
        return []
    if name == record.array or (name == record.gang and record.array):
        return await history.last_runs(record.job)
    if name == record.gang and name != record.name:
        return await history.last_of_gang(record.user, name, record.gang_size)
    return await history.last_runs(record.id)


def _selection(request: Request, name: str, user: str | None) -> Selection:
    words = ",".join(request.query.get("outcome", ())).split(",")
    outcomes = {parse_choice("outcome", Outcome, word).value for word in words if word.strip()}
    until = request.text("until")
    return Selection(
        name=name,
        user=user,
        outcomes=tuple(sorted(outcomes)),
        node=request.text("node"),
        image=request.text("image"),
        project=request.text("project"),
        since=read_timestamp("since", request.text("since")),
        until=read_timestamp("until", until) if until else math.inf,
    )


async def _joined(first: list[RunRecord], later: _Pages) -> _Pages:
    yield first
    async for page in later:
        yield page


async def _json_list(
    context: RequestContext, pages: _Pages, limit: int | None
) -> AsyncIterator[bytes]:
    """Stream a JSON list with one run on each line, so that a client can read it line by line."""
    yield b"["
    separator, sent = b"\n", 0
    async for page in pages:
        wanted = page if limit is None else page[: limit - sent]
        async for lines in paced(context.reactor, wanted, _encoded):
            if lines:
                yield separator + b",\n".join(lines)
                separator = b",\n"
        sent += len(wanted)
        if sent == limit:
            break
    yield b"\n]\n"


def _encoded(record: RunRecord) -> bytes:
    return msgspec.json.encode(_view(record))


def _view(record: RunRecord) -> Json:
    size, started_at = record.resources, record.started_at
    return {
        "id": record.id,
        "name": record.name,
        "user": record.user,
        "project": record.project,
        "array": record.array,
        "index": record.index if record.array else None,
        "gang": record.gang,
        "gang_size": record.gang_size or None,
        "job": record.job,
        "run": record.number,
        "attempt": record.attempt,
        "image": record.image,
        "cpus": size.milli_cpus / WHOLE,
        "memory": size.memory,
        "gpus": size.milli_gpus / WHOLE,
        "node": record.node,
        "created_at": _time(record.created_at),
        "queued_at": _time(record.queued_at),
        "started_at": _time(started_at),
        "finished_at": _time(record.finished_at),
        "seconds": round(max(record.finished_at - started_at, 0), 3) if started_at else 0.0,
        "exit_code": record.exit_code,
        "outcome": record.outcome.value,
        "error": without_keys(record.error),
        "suspended_seconds": round(record.suspended_seconds, 3),
        **_usage_view(record.usage or RunUsage()),
    }


def _usage_view(usage: RunUsage) -> Json:
    view: Json = {"gpu_memory": usage.gpu_memory_booked or None}
    for name, digits in (("cpus", 3), ("memory", None), ("gpus", 3), ("gpu_memory", None)):
        level: Level | None = getattr(usage, name)
        view[f"{name}_mean"] = round(level.mean, digits) if level else None
        view[f"{name}_peak"] = round(level.peak, digits) if level else None
    return view | {"gpu_joules": None if usage.joules is None else round(usage.joules)}


def _time(seconds: float) -> str | None:
    return show_time(seconds) if seconds else None
