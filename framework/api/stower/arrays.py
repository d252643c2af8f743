"""Arrays: many containers from one request, and the routes that act on them as a group."""

import functools
import secrets
from collections import defaultdict
from collections.abc import Callable

from twisted.internet.defer import Deferred, DeferredSemaphore

from stower.common.api.sweeps import LARGEST_ARRAY
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import SIGKILL
from stower.common.model.values import replace
from stower.common.runtime.waiting import all_of, each_of, in_slices, paced, sleep
from stower.framework.api.docker import predecessors
from stower.framework.api.docker.containers import read_spec
from stower.framework.api.server.job_names import Kind, find_job
from stower.framework.api.server.past_names import split_owner
from stower.framework.api.server.request_context import RequestContext, http_error
from stower.framework.api.stower.cluster import explanation_json
from stower.framework.api.translate import create, job_options, sweeps
from stower.framework.api.translate.features import signal_of
from stower.framework.api.translate.names import random_name
from stower.framework.core.model import events
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.jobs import ArrayRest
from stower.framework.core.model.spec import Spec

MOST_BYTES = 256 << 20  # This limits a request's body times the count.
# How many members are being stopped or removed at once. The first bounds the length of a step of
# the core. The second keeps a node's disk and engine free for the launches of others.
_AT_A_TIME, _AT_A_TIME_ON_A_NODE = 100, 8
_PART_SIZE = 128  # Creating so many members takes the core under 10 ms.
_DISK_FOR_EACH_WEIGHT = 16 << 10  # This is generous, since the disk may be filling meanwhile.
LABEL = "stower.array"


async def _submission(
    context: RequestContext, request: Request, dry: bool
) -> tuple[events.SubmitArray, list[str]]:
    """A dry run without a count is about one container, which is of no array."""
    sweep = await sweeps.take_from(request)
    count = len(sweep.rows) if sweep else request.integer("count")
    if not (count is None and dry) and not 1 <= (count or 0) <= LARGEST_ARRAY:
        raise StowerError(f"count: give a number from 1 to {LARGEST_ARRAY}")
    name = request.text("name") and create.container_name(request.text("name"))
    spec, volumes, warnings = await read_spec(context, request, "", dry)
    is_taken = functools.partial(context.queries.containers.is_name_taken, spec.user)
    name = name or random_name(is_taken, secrets.token_hex(32))
    if count is None:
        single = events.CreateContainer(secrets.token_hex(32), name, spec, volumes)
        return events.SubmitArray((single,)), warnings
    if job_options.asks_to_wait_for_start(spec.labels):
        raise StowerError("label stower.wait-for-start: it cannot go with an array")
    if count * len(spec.config.data) > MOST_BYTES:
        raise StowerError(f"count: the request's size times the count exceeds {MOST_BYTES} bytes")
    if spec.gang and count > spec.gang.size and count % spec.gang.size:
        raise StowerError(f"count: {count} is not a multiple of the gang's size, {spec.gang.size}")
    context.app.container_limit.check(spec, count, context.user)  # The members take no memory yet.
    spec = replace(spec, array=name, count=count, labels=spec.labels | {LABEL: name})
    rest, largest = ArrayRest(_PART_SIZE), spec
    if sweep:
        rest = ArrayRest(_PART_SIZE, *await sweeps.configs_of(context.reactor, spec, sweep))
        sizes = [len(each.data) for each in rest.config_ends]
        largest = rest.member_spec(spec, sizes.index(max(sizes)))
        context.app.container_limit.check(largest, count, context.user)

    def member(index: int) -> events.CreateContainer:
        own = rest.member_spec(spec, index)
        return events.CreateContainer(secrets.token_hex(32), f"{name}-{index}", own, volumes)

    in_parts = not dry and _is_made_in_parts(context, largest)
    pages = paced(context.reactor, range(_PART_SIZE if in_parts else count), member)
    members = tuple([each async for page in pages for each in page])
    return events.SubmitArray(members, rest if in_parts else None), warnings


def _is_made_in_parts(context: RequestContext, spec: Spec) -> bool:
    """Otherwise one step creates the whole array, and one write stores it or is refused."""
    if spec.count <= _PART_SIZE or not spec.has_independent_members:
        return False
    return context.app.store.has_room_for(spec.count * spec.weight * _DISK_FOR_EACH_WEIGHT)


async def submit(context: RequestContext, request: Request) -> Response:
    command, warnings = await _submission(context, request, dry=False)
    members = command.members
    await predecessors.ask(context, command)
    name = context.viewer.shown(members[0].spec.user, members[0].spec.array)
    # A member that was skipped at once may be gone already, by `--rm`.
    first = context.queries.containers.by_id(members[0].id)
    job = first.job if first else (await context.app.history.last_runs(members[0].id))[0].job
    return Response.of({"name": name, "job": job, "warnings": warnings}, 201)


async def preview(context: RequestContext, request: Request) -> Response:
    command, warnings = await _submission(context, request, dry=True)
    members = command.members
    context.app.require_working_store()  # A real run would be refused too.
    members = (await predecessors.with_removed_jobs(context, members[0]), *members[1:])
    run_times = await context.app.forecasts.run_times(members[0].spec.user)
    try:
        found = await in_slices(
            context.reactor, context.queries.preview(members, context.reactor.seconds(), run_times)
        )
        notes = (*found.notes, *(f"Warning: {warning}" for warning in warnings))
        return Response.of(explanation_json(replace(found, notes=notes)))
    except events.Refusal as refusal:
        raise http_error(refusal) from None


async def find(context: RequestContext, name: str) -> list[ContainerView]:
    """Return the members of an array or a gang."""
    job = await find_job(context, name)
    if job.kind is Kind.CONTAINER or not job.containers:
        raise HttpError(404, f"No such container or array: {name[:300]}")
    return job.containers


async def stop(context: RequestContext, request: Request, name: str) -> Response:
    signal = signal_of(context.abilities, request, default=0)
    timeout = request.integer("t")
    return await _ask_each(
        context, await find(context, name), lambda id: events.StopContainer(id, signal, timeout)
    )


async def kill(context: RequestContext, request: Request, name: str) -> Response:
    signal = signal_of(context.abilities, request, default=SIGKILL)
    return await _ask_each(
        context, await find(context, name), lambda id: events.KillContainer(id, signal)
    )


async def remove(context: RequestContext, request: Request, name: str) -> Response:
    members, force, volumes = await find(context, name), request.flag("force"), request.flag("v")
    if not force and (active := sum(each.active for each in members)):
        raise HttpError(
            409, f"{active} of {split_owner(name)[1]} have not ended: stop it first, or use -f"
        )
    return await _ask_each(context, members, lambda id: events.RemoveContainer(id, force, volumes))


async def _ask_each(
    context: RequestContext, members: list[ContainerView], command: Callable[[str], events.Command]
) -> Response:
    """Give a command for each member, a few at a time, so that other requests get their turns.

    Queued members go first, so that none starts in room that another has just left.
    """
    places, stopping = DeferredSemaphore(_AT_A_TIME), list[Deferred[None]]()

    async def ask(member: ContainerView) -> None:
        try:
            await context.ask(command(member.id))
        except HttpError as error:
            if error.status not in (404, 409):  # The member has gone, or has ended already.
                raise

    async def ask_in_turn(member: ContainerView) -> None:
        async with places:
            if not member.status.task:
                await ask(member)
                return
            # A running member may take its whole grace period, which the next must not wait out.
            stopping.append(Deferred.fromCoroutine(ask(member)))
            await sleep(context.reactor, 0)

    async def ask_on_node(group: list[ContainerView]) -> None:
        await each_of(ask_in_turn, group, min(len(group), _AT_A_TIME_ON_A_NODE))

    queued, nowhere = list[ContainerView](), list[ContainerView]()
    by_node = defaultdict[str, list[ContainerView]](list)

    def sort(member: ContainerView) -> None:
        if member.status.is_waiting:
            queued.append(member)
        elif member.status.node:
            by_node[member.status.node].append(member)
        else:
            nowhere.append(member)

    async for _ in paced(context.reactor, members, sort):
        pass
    try:
        await each_of(ask_in_turn, queued + nowhere, _AT_A_TIME)
        await each_of(ask_on_node, by_node.values(), _AT_A_TIME)
        await all_of(stopping)
    finally:  # After a failure or a hang-up, nobody is left to hear how the others ended.
        for each in stopping:
            each.addErrback(lambda _: None)
    return Response(204)
