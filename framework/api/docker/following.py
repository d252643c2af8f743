"""Follows a container's output from attempt to attempt, until the container has come to rest."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from stower.common.docker.frames import END, frame
from stower.common.docker.times import read_timestamp
from stower.common.errors import StowerError, Unsupported
from stower.common.http.exchange import Body, HttpError, OutputGapError, Request
from stower.common.model.protocol import HOST
from stower.common.model.values import replace
from stower.common.runtime.waiting import sleep
from stower.framework.api.docker.attempts import AttemptReader
from stower.framework.api.docker.client_input import ClientInput
from stower.framework.api.docker.output_notes import has_tty, note_for
from stower.framework.api.docker.wait import ending_of
from stower.framework.api.server.delivery import may_pass
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import views
from stower.framework.api.translate.log_positions import Cursor, Tracker
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import ENDS, ChangeContainer, ClientsChanged, Notice
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.status import OnNode, Phase, Status
from stower.framework.drivers.abilities import Feature

_KILLED_FOR_ITS_USE = (Outcome.OUT_OF_MEMORY, Outcome.OUT_OF_GPU_MEMORY, Outcome.IDLE)
_POLL_SECONDS = 0.5
_NOTICE_SECONDS = 3.0  # A stream's cut may be known so long before its node's absence.
_MOVE_SECONDS = 60.0  # A move from a node that is away is awaited so long after it is due.


def _is_undecided(status: Status) -> bool:
    """Whether it is yet to be seen if the current attempt is the last."""
    return (isinstance(status.run, OnNode) or status.awaits_gang) and not status.hidden


class Follower:
    """One client's logs or attach. It begins to watch the container when it is made."""

    def __init__(
        self, context: RequestContext, container: ContainerView, request: Request, is_attach: bool
    ) -> None:
        self._context = context
        self._container = container
        self._request = request
        self._is_resumable = request.flag("resumable")
        self._is_tty = has_tty(container)
        self._notices = context.app.watchers.watch(container, request.scope)
        self._ending: Notice | None = None
        self.has_ended = False  # What `output` yields after this is set is its last.
        only = request.integer("attempt")
        self._goes_on = is_attach or (request.flag("follow") and only is None)
        if text := request.text("cursor"):
            self.cursor = Cursor.parse(text)
        elif is_attach and self._is_resumable:  # This client has created the container.
            self.cursor = Cursor(1)
        elif only is not None:
            self.cursor = Cursor(only)
        elif is_attach or (self._goes_on and container.active):
            self.cursor = Cursor(container.status.attempt)
        else:
            self.cursor = Cursor(container.status.last_attempt_with_logs)
            self._goes_on = self._goes_on and self.cursor.attempt == container.status.attempt
        self._input = None
        self._awaits_logs = not is_attach and container.status.awaits_run
        self._task_at_arrival = container.status.task
        # Each launch waits for the attached clients that the core has been told of.
        self._expected = request.scope.enter_context(contextlib.ExitStack())
        if is_attach:
            has_stdin = bool(views.config_of(container).get("OpenStdin"))
            self._input = ClientInput(request, self._is_tty, has_stdin)
            if container.spec.may_run_again or container.phase is not Phase.RUNNING:
                context.app.submit(ClientsChanged(container.id, 1))
                self._expected.callback(context.app.submit, ClientsChanged(container.id, -1))

    def input(self) -> AsyncIterator[bytes]:
        assert self._input is not None
        return self._input.rest()

    async def output(self, opened: Body | None = None) -> AsyncIterator[bytes]:
        """Yield the output. `opened` is that of the first attempt, if the caller has opened it."""
        name, may_replay = self._container.name, self._is_resumable
        if self._is_resumable:
            yield self.cursor.as_frame()
        while True:
            cursor = self.cursor
            try:
                async for chunk in self._read_attempt(opened, may_replay):
                    yield chunk
            except OutputGapError as error:
                cursor.gap = cursor.gap or str(error)
            except Unsupported as error:
                raise HttpError(501, self._context.abilities.refusal(error)) from None
            except (ConnectionError, StowerError) as error:
                if not (self._goes_on and await self._has_moved_despite(error)):
                    raise
                yield self._note(
                    f"the output of attempt {cursor.attempt} of {name} may be incomplete: {error}"
                )
            is_detached = await self._is_detached()
            if is_detached or not await self._has_next_attempt():
                break
            if self._input and self._input.is_piped:
                raise StowerError("it is to run again, and its input cannot be given again")
            opened, may_replay = None, True
            self.cursor = Cursor(cursor.attempt + 1, is_whole=True, gap=cursor.gap)
            note = self._note(f"{name} runs again, as attempt {self.cursor.attempt}")
            yield note + self.cursor.as_frame() if self._is_resumable else note
        if cursor.gap:
            raise OutputGapError(cursor.gap)
        self.has_ended = True
        yield self._last_words(is_detached)

    async def _read_attempt(self, opened: Body | None, may_replay: bool) -> AsyncIterator[bytes]:
        reader = AttemptReader(
            self._context, self._container, self._request, self.cursor, self._notices, self._input
        )
        if not self._container.spec.may_run_again:
            reader.on_start = self._expected.close
        if opened is not None:
            output = reader.tracked(opened, Tracker(self._is_tty))
        elif self._input:
            output = reader.read_attached(may_replay, self._task_at_arrival)
        else:
            output = reader.read_logs()
        with reader.scope:
            async for chunk in output:
                yield chunk
        self._ending = reader.ending

    @property
    def _has_moved(self) -> bool:
        return self._container.status.attempt > self.cursor.attempt

    @property
    def _has_left_node(self) -> bool:
        """A member of a gang gets its next attempt only when the other members have ended."""
        status = self._container.status
        return self._has_moved or (status.awaits_gang and not status.node)

    async def _has_moved_despite(self, error: Exception) -> bool:
        """Whether the attempt whose output has failed is one that the container has left behind."""
        context, delay = self._context, self._container.spec.reschedule_after
        if self._is_resumable:  # This client asks again, which may be worth it.
            is_complete = context.queries.nodes.cluster().complete
            return self._has_left_node and (is_complete or not may_pass(error))
        if delay is not None and may_pass(error):
            waited, node = 0.0, self._container.status.node
            while self._container.active and waited < delay + _MOVE_SECONDS:
                is_back = waited >= _NOTICE_SECONDS and context.queries.nodes.is_ready(node)
                if is_back or self._has_left_node:
                    break
                await sleep(context.reactor, _POLL_SECONDS)
                waited += _POLL_SECONDS
        return self._has_left_node

    async def _is_detached(self) -> bool:
        """Whether an engine has ended the attach because of its input, while the run goes on."""
        context, container, client = self._context, self._container, self._input
        is_on_engine = container.spec.image != HOST and context.abilities.has(Feature.LASTING_FILES)
        if not (client and client.is_connected and is_on_engine):
            return False
        if not (
            client.has_detach_keys or (container.spec.may_run_again and not self._is_resumable)
        ):
            return False
        task = container.status.task
        if container.phase is Phase.RUNNING and not self._has_moved:
            await context.nodes.refresh(container.status.node, container)
        if self._has_moved or container.phase is not Phase.RUNNING or container.status.task != task:
            return False
        if client.has_detach_keys and container.spec.detach_timeout:  # Its user means it to go on.
            spec = replace(container.spec, detach_timeout=None)
            context.app.submit(ChangeContainer(container.id, spec))
        return True

    async def _has_next_attempt(self) -> bool:
        """The attempt's output has ended. Wait, if need be, until the core has heard of its end."""
        until = read_timestamp("until", self._request.text("until"))
        if not self._goes_on or 0 < until <= self._context.reactor.seconds():
            return False
        if self._is_resumable or self._container.spec.may_run_again:
            while not (self._ending or self._has_moved) and _is_undecided(self._container.status):
                notice = await anext(self._notices, None)
                if notice is None:
                    break
                if notice.action in ENDS and notice.status.attempt >= self.cursor.attempt:
                    self._ending = notice
        return self._has_moved

    def _last_words(self, is_detached: bool) -> bytes:
        status = self._ending.status if self._ending else self._container.status
        spec, result = self._container.spec, status.result
        has_run = result is None or bool(result.started_at)
        if self._is_resumable:
            may_be_cut_short = spec.time_limit or spec.gang or spec.detach_timeout
            was_killed = result is not None and result.outcome in _KILLED_FOR_ITS_USE
            explains = not has_run or may_be_cut_short or status.broken_link or was_killed
            ending = ending_of(status) | {"cause": status.error if explains else ""}
            end = frame(END, msgspec.json.encode(ending | {"detached": is_detached}))
            if self._request.flag("explain") and status.launch_error:
                cause = views.without_keys(status.launch_error)
                return self._note(f"{self._container.name} did not start: {cause}") + end
            return end
        has_died_unrun = self._ending and self._ending.action == "die" and not has_run
        if has_died_unrun or (self._awaits_logs and status.launch_error):
            # Its user was told that the start had succeeded, and has no other way to learn why not.
            return self._note(views.without_keys(status.error))
        return b""

    def _note(self, message: str) -> bytes:
        return note_for(self._request, self._is_tty, message)
