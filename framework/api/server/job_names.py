"""What a name means to the commands that take a container, an array or a gang.

What still exists goes before the history, and any name goes before the start of an id.
"""

import contextlib
from enum import Enum
from typing import NamedTuple

from stower.common.http.exchange import HttpError
from stower.framework.api.server.past_names import latest_named, split_owner
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.model.container import ContainerView, member_index
from stower.framework.core.model.history import RunRecord
from stower.framework.core.model.status import Phase


class Kind(Enum):
    CONTAINER = "container"
    ARRAY = "array"  # A gang that was submitted as an array is found as that array.
    GANG = "gang"


class NamedJob(NamedTuple):
    kind: Kind
    names: dict[str, str]  # By job key. A gang has one entry for each member.
    containers: list[ContainerView]  # These have not been removed.
    lacking: int = 0  # So many members of a gang have yet to be created.


async def find_job(context: RequestContext, reference: str) -> NamedJob:
    """Raise a 404 if the reference means nothing."""
    if members := await whole_array(context, reference):
        return _array(context, members[0].job, members[0].spec.user, members[0].spec.array)
    await _await_member(context, reference)
    if container := context.named(reference):
        return _container(context, container)
    if namesakes := context.gang(reference):
        spec = namesakes[-1].spec
        assert spec.gang is not None
        if spec.gang_indexes:
            return _array(context, namesakes[-1].job, spec.user, spec.array)
        return await _latest_gang(context, spec.user, spec.gang.name, spec.gang.size, namesakes)
    if record := await latest_named(context, reference):
        return await _recorded(context, record, split_owner(reference)[1])
    return _container(context, context.find(reference))


async def whole_array(context: RequestContext, reference: str) -> list[ContainerView]:
    """Return the members of the array that the caller means, once all have been created."""
    is_partial = context.queries.containers.is_partial
    while (members := context.array(reference)) and is_partial(job := members[0].job):
        with contextlib.ExitStack() as scope:
            async for _ in context.app.watchers.watch_array(members[0].spec, scope):
                if not is_partial(job):
                    break
    return members


async def _await_member(context: RequestContext, reference: str) -> None:
    """If the reference may name a member that has yet to be made or started, wait for its array.

    Otherwise the name would mean nothing, or a member of an earlier array in the history.
    """
    owner, name = split_owner(reference)
    array = name.rpartition("-")[0]
    if not array or member_index(name, array) is None:
        return
    member = context.named(reference)
    if member is None or member.status.phase is Phase.CREATED:
        with contextlib.suppress(HttpError):  # Several users may have an array of that name.
            await whole_array(context, f"{owner}/{array}" if owner else array)


async def existing_containers(context: RequestContext, reference: str) -> list[ContainerView]:
    """Raise a 404 unless some of what the reference means has not been removed."""
    if not (containers := (await find_job(context, reference)).containers):
        name = split_owner(reference)[1]
        raise HttpError(404, f"No such container: {name} has been removed; see `stower history`")
    return containers


def _array(context: RequestContext, key: str, user: str, name: str) -> NamedJob:
    return NamedJob(Kind.ARRAY, {key: context.viewer.shown(user, name)}, context.array(key))


def _container(context: RequestContext, container: ContainerView) -> NamedJob:
    return NamedJob(Kind.CONTAINER, {container.id: context.name_of(container)}, [container])


async def _recorded(context: RequestContext, record: RunRecord, name: str) -> NamedJob:
    is_gang = name == record.gang and name != record.name
    if name == record.array or (is_gang and record.array and record.count % record.gang_size == 0):
        return _array(context, record.job, record.user, record.array)
    if is_gang:
        return await _latest_gang(context, record.user, name, record.gang_size, [])
    if container := context.queries.containers.by_id(record.id):
        return _container(context, container)
    return NamedJob(Kind.CONTAINER, {record.id: context.viewer.shown(record.user, record.name)}, [])


def _has_been_used(member: ContainerView) -> bool:
    """A gang's members are told to start together, but their nodes report the starts one by one."""
    status = member.status
    return bool(status.started_at or status.gang_has_started or status.result)


async def _latest_gang(
    context: RequestContext, user: str, gang: str, size: int, namesakes: list[ContainerView]
) -> NamedJob:
    """A gang of single containers is the latest `size` that were created with its name."""
    records = await context.app.history.last_of_gang(user, gang, size)
    created = {each.id: (each.created_at, each.name) for each in records}
    unused = [each for each in namesakes if not (_has_been_used(each) or each.id in created)]
    created |= {each.id: (each.definition.created_at, each.name) for each in namesakes}
    # If the containers that have never run make no whole gang, they are the start of a new one.
    count = len(unused) % size or size
    latest = sorted(created, key=created.__getitem__)[-count:]
    names = {each: context.viewer.shown(user, created[each][1]) for each in latest}
    existing = [each for each in namesakes if each.id in names]
    return NamedJob(Kind.GANG, names, existing, lacking=size - len(latest))
