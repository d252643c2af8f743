"""The logs of all members of an array or a gang, on one connection.

A `MEMBER` frame says whose frames follow. Each member's frames are those of a resumable request
for its own logs. An `END` frame after an empty `MEMBER` frame ends the whole.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from stower.common.docker.frames import END, MEMBER, SYSTEM_ERROR, frame
from stower.common.errors import StowerError
from stower.common.http.exchange import Request, Response, read_all
from stower.common.runtime.waiting import Pipe, first_of, paced, sleep, spawn
from stower.common.text.units import printable
from stower.framework.api.docker import kept_logs
from stower.framework.api.docker.following import Follower
from stower.framework.api.docker.output import check_log_request
from stower.framework.api.server.delivery import RemovalHold, may_pass
from stower.framework.api.server.job_names import Kind, NamedJob, find_job
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.log_positions import Cursor
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import Notice
from stower.framework.core.model.history import RunRecord
from stower.framework.core.model.outcomes import Outcome

STREAMS_AT_A_TIME = 64  # If more members than this run, they take turns.
_TURN_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_LARGEST_BODY = 32 << 20
_KEY_LENGTH = 12  # A member is known to the client by so much of its id.


class _Progress(msgspec.Struct):
    """What a client has had before a cut, by the members' keys."""

    done: set[str] = set()
    cursors: dict[str, str] = {}


@dataclass(slots=True, eq=False)
class _Member:
    container: ContainerView
    cursor: Cursor | None
    hold: RemovalHold
    failing_since: float = 0.0


async def logs(context: RequestContext, request: Request, name: str) -> Response:
    """Take the query of a container's logs, and `failed`, `patience` and `resumed`."""
    check_log_request(request)
    try:
        body = await read_all(request.body, _LARGEST_BODY)
        progress = msgspec.json.decode(body or b"{}", type=_Progress)
    except ValueError as error:
        raise StowerError(f"the request's body is not a client's progress: {error}") from None
    job = await find_job(context, name)
    output = _MemberLogs(context, request).output(job, progress)
    return Response(200, output, {"content-type": "application/vnd.docker.multiplexed-stream"})


class _MemberLogs:
    def __init__(self, context: RequestContext, request: Request) -> None:
        self._context = context
        self._request = request
        self._follows = request.flag("follow")
        self._only_failed = request.flag("failed")
        self._attempt = request.integer("attempt")
        self._patience = request.integer("patience") or 0  # Seconds to wait for a node.
        self._unfinished: set[_Member] = set()
        self._parked: dict[str, _Member] = {}  # These have nothing to read yet. The key is an id.
        self._ready: Pipe[_Member] = Pipe()
        self._output: Pipe[bytes] = Pipe()

    async def output(self, job: NamedJob, progress: _Progress) -> AsyncIterator[bytes]:
        scope, containers = self._request.scope, job.containers
        scope.callback(self._release_all)
        if self._follows:
            self._watch(containers)
        async for _ in paced(self._context.reactor, containers, lambda c: self._add(c, progress)):
            pass
        for key in progress.cursors:  # Those that are left are of members that have gone.
            yield _heading(key, key) + frame(SYSTEM_ERROR, b"it was removed during the cut")
        async for output in self._removed_members(job, {*progress.done, *progress.cursors}):
            yield output
        for _ in range(STREAMS_AT_A_TIME if self._follows else 1):
            scope.callback(spawn(self._work()).cancel)
        while self._unfinished or len(self._output):
            pieces = [await anext(self._output)]
            pieces += [await anext(self._output) for _ in range(len(self._output))]
            yield b"".join(pieces)
        yield frame(MEMBER, b"") + frame(END, b"{}")

    async def _removed_members(self, job: NamedJob, left_out: set[str]) -> AsyncIterator[bytes]:
        """Yield the kept output of the members that had been removed before this request."""
        context, request = self._context, self._request.again()
        request.query = request.query | {"resumable": ["1"]}
        left_out |= {each.id[:_KEY_LENGTH] for each in job.containers}
        for job_key in _keys_with_removed(job):
            for last in await self._last_runs(job_key, may_skip=bool(job.containers)):
                key = last.id[:_KEY_LENGTH]
                if key in left_out or (self._only_failed and last.outcome is Outcome.SUCCEEDED):
                    continue
                heading = _heading(key, context.viewer.shown(last.user, last.name))
                try:
                    kept = await kept_logs.of_removed(context, request, last)
                except (ConnectionError, StowerError) as error:
                    yield heading + frame(SYSTEM_ERROR, printable(str(error)).encode())
                    continue
                is_asked_for = last.started_at and (self._attempt or 0) <= last.attempt
                if kept:
                    yield heading + kept_logs.frames_of_removed(request, last, kept, "")
                elif is_asked_for and not job.containers:
                    yield heading + frame(SYSTEM_ERROR, f"it {kept_logs.NOTHING_KEPT}".encode())

    async def _last_runs(self, job_key: str, may_skip: bool) -> list[RunRecord]:
        """The members that exist can be read even while the store is away."""
        try:
            return await self._context.app.history.last_runs(job_key)
        except ConnectionError:
            if not may_skip:
                raise
            return []

    def _watch(self, containers: list[ContainerView]) -> None:
        watchers, scope = self._context.app.watchers, self._request.scope
        arrays = {each.spec.array: each.spec for each in containers if each.spec.array}
        pipes = [watchers.watch_array(spec, scope) for spec in arrays.values()]
        pipes += [watchers.watch(each, scope) for each in containers if not each.spec.array]
        for notices in pipes:
            scope.callback(spawn(self._wake_parked(notices)).cancel)

    async def _wake_parked(self, notices: Pipe[Notice]) -> None:
        async for notice in notices:
            if member := self._parked.pop(notice.definition.id, None):
                self._schedule(member)

    def _add(self, container: ContainerView, progress: _Progress) -> None:
        key = container.id[:_KEY_LENGTH]
        if key in progress.done:
            return
        cursor, status = None, container.status
        if text := progress.cursors.pop(key, ""):
            cursor = Cursor.parse(text)
        elif self._follows and not self._only_failed and self._attempt is None:
            cursor = Cursor(status.attempt, is_whole=not status.has_files)
        hold = RemovalHold(self._context.app.submit, container, self._request.flag("resumed"))
        member = _Member(container, cursor, hold)
        self._unfinished.add(member)
        self._schedule(member)

    def _schedule(self, member: _Member) -> None:
        container, status = member.container, member.container.status
        has_older_output = member.cursor and member.cursor.attempt < status.attempt
        is_early = (self._attempt or 0) > status.attempt
        if self._only_failed or is_early:
            must_wait = container.active
        else:
            must_wait = status.awaits_run and not has_older_output
        is_unwanted = self._only_failed and status.outcome in (None, Outcome.SUCCEEDED)
        has_never_run = not (status.has_files or status.started_at)
        if must_wait and self._follows and not status.hidden:
            self._parked[container.id] = member
        elif is_early or is_unwanted or has_never_run:
            self._finish(member, frame(END, b"{}"))
        else:
            self._ready.put(member)

    async def _work(self) -> None:
        async for member in self._ready:
            try:
                with contextlib.ExitStack() as scope:
                    await first_of(self._read(member, scope), self._until_turn_is_over(member))
            except (ConnectionError, StowerError) as error:
                self._fail(member, error)
            else:
                if member in self._unfinished:
                    self._schedule(member)
            await sleep(self._context.reactor, 0)

    async def _until_turn_is_over(self, member: _Member) -> None:
        await sleep(self._context.reactor, _TURN_SECONDS)
        member.failing_since = 0.0
        while not (self._follows and len(self._ready) and member.container.active):
            await sleep(self._context.reactor, _TURN_SECONDS)

    async def _read(self, member: _Member, scope: contextlib.ExitStack) -> None:
        query = self._request.query | {"resumable": ["1"], "cursor": [""]}
        request = Request("GET", "", query, scope=scope)
        follower = Follower(self._context, member.container, request, is_attach=False)
        follower.cursor = member.cursor or follower.cursor
        heading = self._heading_of(member)
        async for chunk in follower.output():
            member.cursor = follower.cursor
            if follower.has_ended:
                self._finish(member, chunk)
            else:
                self._output.put(heading + chunk)
            await self._output.drained()

    def _fail(self, member: _Member, error: Exception) -> None:
        reactor = self._context.reactor
        member.failing_since = member.failing_since or reactor.seconds()
        if may_pass(error) and reactor.seconds() - member.failing_since < self._patience:
            reactor.callLater(_RETRY_SECONDS, self._ready.put, member)
        else:
            failure = frame(SYSTEM_ERROR, printable(str(error)).encode())
            self._finish(member, failure, cut=self._follows and may_pass(error))

    def _finish(self, member: _Member, last_frame: bytes, cut: bool = False) -> None:
        self._unfinished.discard(member)
        member.hold.release(cut)
        self._output.put(self._heading_of(member) + last_frame)

    def _release_all(self) -> None:
        for member in self._unfinished:
            member.hold.release()

    def _heading_of(self, member: _Member) -> bytes:
        return _heading(member.container.id[:_KEY_LENGTH], self._context.name_of(member.container))


def _keys_with_removed(job: NamedJob) -> list[str]:
    """Return those of a job's keys whose containers do not all exist."""
    existing = Counter(each.job if job.kind is Kind.ARRAY else each.id for each in job.containers)
    size = job.containers[0].spec.count if job.kind is Kind.ARRAY and job.containers else 1
    return [key for key in job.names if existing[key] < size]


def _heading(key: str, name: str) -> bytes:
    return frame(MEMBER, f"{key} {name}".encode())
