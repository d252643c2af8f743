"""Reads the output of one attempt of a container, from its node."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable

from twisted.internet.defer import Deferred

from stower.common.docker.frames import STARTED, frame
from stower.common.errors import StowerError
from stower.common.http.exchange import Body, HttpError, Request, chunks
from stower.common.model.protocol import HOST
from stower.common.runtime.waiting import Pipe
from stower.common.text.units import some
from stower.framework.api.docker import kept_logs
from stower.framework.api.docker.client_input import ClientInput
from stower.framework.api.docker.output_notes import has_tty, note_for, rotation_note
from stower.framework.api.docker.relay import to_container
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.server.watchers import next_notice
from stower.framework.api.translate import views
from stower.framework.api.translate.log_positions import (
    BytePlace,
    ByteTracker,
    Cursor,
    HostPlace,
    HostTracker,
    KeptPlace,
    PlaceLostError,
    StampPlace,
    StampTracker,
    Tracker,
)
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import DROPPED, ENDS, STARTING, Notice
from stower.framework.core.model.status import EarlierAttempt, Phase
from stower.framework.drivers.abilities import Feature

_LOG_ARGUMENTS = ("stdout", "stderr", "follow", "timestamps", "since", "until", "tail")
_REATTACHED = "attached again; if a part of the output is missing here, `stower logs` has it"
_INPUT_CUT = "its input was cut, so it may not have read all of that"


def no_such_attempt(container: ContainerView, n: int) -> HttpError:
    latest = container.status.attempt
    return HttpError(404, f"{container.name} has no attempt {n}: its latest is {latest}")


def earlier_attempt(context: RequestContext, container: ContainerView, n: int) -> EarlierAttempt:
    """Raise unless the logs of this attempt, which is not the current one, are kept."""
    status, name = container.status, container.name
    if not 1 <= n <= status.attempt:
        raise no_such_attempt(container, n)
    if found := next((each for each in status.earlier if each.number == n), None):
        return found
    if not context.abilities.has(Feature.LASTING_FILES):
        driver = context.abilities.driver
        raise HttpError(410, f"the {driver} driver keeps no logs of earlier attempts")
    kept = [*(str(each.number) for each in status.earlier), str(status.attempt)]
    raise HttpError(
        410, f"the logs of attempt {n} of {name} are gone; it has those of {some(kept, 10)}"
    )


def check_node_is_kept(container: ContainerView) -> None:
    status, result = container.status, container.status.result
    has_run = result is not None and result.started_at and result.attempt == status.attempt
    if has_run and not (status.node or status.is_starting):
        raise HttpError(409, f"the logs of {container.name} have gone with its node")


class AttemptReader:
    """Reads the attempt that `cursor` names. For a resumable request, it moves the cursor on."""

    def __init__(
        self,
        context: RequestContext,
        container: ContainerView,
        request: Request,
        cursor: Cursor,
        notices: Pipe[Notice],
        client_input: ClientInput | None,
    ) -> None:
        """Only an attach has a `client_input`. Closing `scope` ends the requests to the node."""
        self._context = context
        self._container = container
        self._request = request
        self._cursor = cursor
        self._notices = notices
        self._input = client_input
        self._is_resumable = request.flag("resumable")
        self._is_tty = has_tty(container)
        self._is_native = context.abilities.has(Feature.LASTING_FILES)
        self._is_host = self._is_native and container.spec.image == HOST
        self.scope = request.scope.enter_context(contextlib.ExitStack())
        self.ending: Notice | None = None  # This notice ruled the run out before it began.
        self._came_before_run = self._is_current and container.status.awaits_run
        self._rotation_note = b""
        self.on_start: Callable[[], object] = lambda: None

    @property
    def _is_current(self) -> bool:
        return self._cursor.attempt == self._container.status.attempt

    async def read_logs(self) -> AsyncIterator[bytes]:
        """Yield the attempt's log. To follow it, wait for a run that has yet to begin."""
        if self._request.flag("follow") and self._cursor.place is None:
            await self._until_started()
        if isinstance(self._cursor.place, KeptPlace):
            return
        try:
            if not self._has_output():
                return
            tracker = await self._log_tracker()
            body = await self._open_logs(tracker, self._request.flag("follow"))
        except (HttpError, ConnectionError) as error:
            if self._cursor.place is not None or (kept := await self._kept(error)) is None:
                raise
            yield kept
        else:
            if self._cursor.place is None and self._rotation_note:
                yield self._rotation_note
            async for chunk in self.tracked(body, tracker):
                yield chunk

    async def _kept(self, error: HttpError | ConnectionError) -> bytes | None:
        """Return the kept end of the attempt's log, in place of the log that is away."""
        request, cursor = self._request, self._cursor
        if cursor.is_whole:
            request = dataclasses.replace(request, query=request.query | {"tail": ["all"]})
        kept = await kept_logs.instead_of_node(
            self._context, request, self._container, cursor.attempt, error
        )
        if kept is None:
            return None
        cursor.place, cursor.gap = KeptPlace(), cursor.gap or kept.gap
        if self._is_resumable:
            return kept.framed() + cursor.as_frame()
        return kept.raw() if self._is_tty else kept.framed()

    async def read_attached(self, may_replay: bool, task_at_arrival: str) -> AsyncIterator[bytes]:
        """Yield a run's output from its start. With `may_replay`, a late client reads the log."""
        status = self._container.status
        # A launch that was under way when the client came does not wait for it. Any later one does.
        is_launching = status.phase is Phase.LAUNCHING and not len(self._notices)
        has_missed_launch = is_launching and status.task == task_at_arrival
        is_before_run = status.awaits_run or (status.result is None and not status.is_active)
        can_attach_first = is_before_run and not has_missed_launch and self._cursor.place is None
        # Docker's clients attach to a container that has ended too, in order to see its next run.
        if self._is_current and (can_attach_first or not may_replay):
            try:
                body = await self._attach_before_start(from_start=not has_missed_launch)
            except HttpError as error:
                if not (may_replay and error.status in (404, 409)):
                    raise
            else:
                if body is not None:
                    tracker = self._byte_tracker(is_replay=False, preface=self._warnings())
                    async for chunk in self.tracked(body, tracker):
                        yield chunk
                if body is not None or self.ending or status.has_files:
                    return
        if self._cursor.place is None:
            await self._until_started()
        if not self._has_output():
            return
        async for chunk in self._rejoin():
            yield chunk

    def _has_output(self) -> bool:
        status = self._container.status
        if self._is_current:
            check_node_is_kept(self._container)
            return status.has_files
        is_kept = any(each.number == self._cursor.attempt for each in status.earlier)
        has_failed_to_launch = self._came_before_run and self._is_native and not is_kept
        return not has_failed_to_launch

    async def tracked(self, body: Body, tracker: Tracker) -> AsyncIterator[bytes]:
        if self._is_resumable:
            yield frame(STARTED, b"") + self._with_cursor(b"", tracker)
        async for chunk in chunks(body):
            before = tracker.place
            if (data := tracker.feed(chunk)) or tracker.place != before:
                yield self._with_cursor(data, tracker)
        yield self._with_cursor(tracker.finish(), tracker)

    def _with_cursor(self, data: bytes, tracker: Tracker) -> bytes:
        if not self._is_resumable:
            return data
        self._cursor.place = tracker.place
        self._cursor.gap = self._cursor.gap or tracker.gap
        return data + self._cursor.as_frame()

    async def _until_started(self) -> None:
        while self._is_current and self._container.status.awaits_run and not self.ending:
            if not self._container.status.has_files:
                self._cursor.is_whole = True
            await self._next(STARTING, "start", DROPPED)

    async def _next(self, *actions: str) -> Notice:
        """Return this attempt's next notice that has one of these actions, or that ends it."""
        while True:
            notice = await next_notice(self._notices, *actions, *ENDS)
            if notice.status.attempt >= self._cursor.attempt:
                if notice.action in ENDS:
                    self.ending = notice
                return notice

    async def _attach_before_start(self, from_start: bool) -> Body | None:
        """Attach to the next run before it starts. Return None if there is to be none.

        The node holds the start back until we are attached. If that launch is dropped, we attach
        to the next one instead, so no input is passed on until the container has really started.
        """
        assert self._input is not None
        notice = await self._next(STARTING, "start", DROPPED)
        while self._is_current and not self.ending:
            if notice.action == DROPPED:
                notice = await self._next(STARTING, "start", DROPPED)
                continue
            scope, started = self.scope.enter_context(contextlib.ExitStack()), Pipe[None]()
            query = self._byte_tracker(is_replay=False).query() | {
                "from_start": str(int(from_start))
            }
            source = self._input.once(started)
            attaching = Deferred.fromCoroutine(self._attach(scope, query, source))
            scope.callback(_discard, attaching)
            if notice.action == STARTING:
                notice = await self._next("start", DROPPED)
            if notice.action == "start":
                self.on_start()
                started.end()
                return await attaching
            scope.close()
        return None

    async def _rejoin(self) -> AsyncIterator[bytes]:
        """Go on with a run that has begun: from the cursor's place, or else from its start."""
        assert self._input is not None
        self.on_start()
        if self._input.is_piped:
            self._cursor.gap = self._cursor.gap or _INPUT_CUT
        source = chunks(b"") if self._input.is_piped else self._input.rest()
        tracker = self._byte_tracker(is_replay=True)
        body = None
        if self._is_host:
            query = tracker.query() | {"logs": "1", "has_started": "1"}
            body = await self._attach_if_running(query, source)
        elif self._input.is_terminal and self._is_running:
            # A log has whole lines only, so neither a prompt nor typing would show in it.
            with contextlib.suppress(PlaceLostError):
                async for chunk in self.tracked(await self._open_logs(tracker, False), tracker):
                    yield chunk
            if (body := await self._attach_if_running({}, source)) is not None:
                tracker = self._byte_tracker(is_replay=False)
                yield note_for(self._request, self._is_tty, _REATTACHED)
            else:
                tracker = self._byte_tracker(is_replay=True)
        elif self._input.is_piped:  # The process must not wait for input for ever.
            await self._attach_if_running({"stdout": "0", "stderr": "0"}, source)
        if body is None:
            body = await self._open_logs(tracker, follow=True)
        async for chunk in self.tracked(body, tracker):
            yield chunk

    @property
    def _is_running(self) -> bool:
        return self._is_current and self._container.phase is Phase.RUNNING

    async def _attach_if_running(
        self, query: dict[str, str], source: AsyncIterator[bytes]
    ) -> Body | None:
        try:
            return await self._attach(self.scope, query, source) if self._is_running else None
        except HttpError as error:
            if error.status != 409:  # With 409, the run has just ended.
                raise
            return None

    async def _attach(
        self, scope: contextlib.ExitStack, query: dict[str, str], source: AsyncIterator[bytes]
    ) -> Body:
        own = {name: values for name, values in self._request.query.items() if name != "cursor"}
        inner = dataclasses.replace(
            self._request,
            query=own | {name: [value] for name, value in query.items()},
            scope=scope,
            upgraded=None if self._request.upgraded is None else source,
        )
        return (await to_container(self._context, self._container, inner, "attach")).body

    async def _open_logs(self, tracker: Tracker, follow: bool, **more: str) -> Body:
        query = {name: self._request.text(name) for name in _LOG_ARGUMENTS}
        if self._cursor.is_whole or self._cursor.place is not None:
            del query["tail"]
        query |= {"follow": str(int(follow))} | tracker.query() | more
        given = {name: [value] for name, value in query.items() if value}
        inner = Request("GET", "", given, version=self._request.version, scope=self.scope)
        earlier = None
        if not self._is_current:
            earlier = earlier_attempt(self._context, self._container, self._cursor.attempt)
        log = await to_container(self._context, self._container, inner, "logs", earlier)
        self._rotation_note = rotation_note(self._request, self._container, log)
        return log.body

    def _byte_tracker(self, is_replay: bool, preface: bytes = b"") -> Tracker:
        place = self._cursor.place
        if not self._is_resumable:
            return Tracker(self._is_tty)
        if self._is_host:
            return HostTracker(place if isinstance(place, HostPlace) else None)
        shown = place if isinstance(place, BytePlace) else None
        tracker = ByteTracker(self._is_tty, shown, is_replay, preface)
        tracker.may_be_altered = is_replay and self._is_native
        return tracker

    async def _log_tracker(self) -> Tracker:
        place = self._cursor.place
        tail = "" if self._cursor.is_whole else self._request.text("tail")
        if not self._is_resumable or self._is_host:
            return self._byte_tracker(is_replay=True)
        if not self._is_native:
            if place is not None and tail:
                driver = self._context.abilities.driver
                raise StowerError(f"the {driver} driver cannot go on with a tail after a cut")
            return self._byte_tracker(is_replay=True)
        shows_stamps = self._request.flag("timestamps")
        tracker = StampTracker(
            self._is_tty, place if isinstance(place, StampPlace) else None, shows_stamps
        )
        if place is None and tail:
            # Until a line is shown, a cut would leave no place, and the tail would move on.
            probe = StampTracker(self._is_tty, None, shows_stamps)
            async for chunk in chunks(await self._open_logs(probe, follow=False, tail="1")):
                probe.feed(chunk)
            probe.finish()
            if probe.place is None or tail == "0":
                tracker.place = probe.place or StampPlace()
        return tracker

    def _warnings(self) -> bytes:
        """Return what the node puts before the output of a container's first run."""
        warnings = views.details_of(self._container).get("Warnings") or ()
        newline = "\r\n" if self._is_tty else "\n"
        return "".join(f"WARNING: {warning}{newline}" for warning in warnings).encode()


def _discard(attaching: Deferred[Body]) -> None:
    """How the attach to a dropped launch went is of no interest."""
    attaching.addErrback(lambda _: None).cancel()
