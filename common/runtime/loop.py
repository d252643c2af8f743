"""The one loop that drives all three cores: decide, commit, and only then act."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol

from twisted.internet.defer import Deferred

from stower.common.runtime.step import Core, Effect, Event, Step, Writes, back_off
from stower.common.runtime.waiting import Reactor, Signal, Timer, sleep

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.05, 1.0
_MOST_UNDECIDED, _MOST_UNCOMMITTED = 250, 20_000  # Events; and writes and effects.

Congestion = Callable[[], Deferred[None] | None]


class WriteError(Exception):
    """Writing may work again later."""

    def __init__(self, message: str, in_doubt: bool = False) -> None:
        super().__init__(message)
        self.in_doubt = in_doubt  # The write got no answer, so it may have been made, or yet be.


class Storage(Protocol):
    async def write(self, writes: Writes) -> None: ...


class Loop(Generic[Event, Effect]):
    """Feeds a core the events of each reactor turn, and carries out its steps in order.

    Deciding never waits for the disk. The steps taken during one commit share the next one.
    """

    def __init__(
        self,
        reactor: Reactor,
        core: Core[Event, Effect],
        store: Storage,
        perform: Callable[[Effect], object],
        observe: Callable[[float, Sequence[Event], Step[Effect]], object] | None = None,
        fence: Callable[[], object] = lambda: None,
    ) -> None:
        """`fence` raises if this process must no longer act."""
        self._reactor = reactor
        self._core = core
        self._store = store
        self._perform = perform
        self._observe = observe
        self._fence = fence
        self._inbox: list[Event] = []
        self._pending: Step[Effect] = Step()
        self._absorbed = 0  # Writes and effects of later steps that a failing commit has taken in.
        self._committing = False
        self._turn: Timer | None = None
        self._alarm: Timer | None = None
        self._alarm_at = 0.0
        self._settled = Signal()
        self._progressed = Signal()
        self._stopped = False
        # Fails if the core raises. Its state is then unknown, so the process must start afresh.
        self.failed: Deferred[Any] = Deferred()
        # Called each time that the store refuses a write again, and so holds up every effect.
        self.on_write_refused: Callable[[], object] = lambda: None

    def submit(self, *events: Event) -> None:
        self._inbox.extend(events)
        if self._turn is None and not self._stopped:
            self._turn = self._reactor.callLater(0, self._take_turn)

    def congestion(self) -> Deferred[None] | None:
        """What to wait for before submitting more, if the core or the disk is behind."""
        behind = len(self._pending.writes) + len(self._pending.effects) + self._absorbed
        if len(self._inbox) < _MOST_UNDECIDED and behind < _MOST_UNCOMMITTED:
            return None
        return self._progressed.next_wake()

    async def settled(self) -> None:
        """Return when all that was submitted so far is decided, durable and carried out."""
        if not self._stopped:
            self.submit()
            await self._settled.wait()
        if self._stopped:
            raise ConnectionError("this process is stopping, and may not have stored that")

    def stop(self) -> None:
        self._stopped = True
        for call in (self._turn, self._alarm):
            if call is not None and call.active():
                call.cancel()

    def _take_turn(self) -> None:
        self._turn = None
        events, self._inbox = self._inbox, []
        now = self._reactor.seconds()
        try:
            step = self._core.handle(now, *events)
            if self._observe is not None:
                self._observe(now, events, step)
        except Exception:
            self._fail()
            return
        self._pending.writes.update(step.writes)
        self._pending.effects.extend(step.effects)
        self._set_alarm(now, step.wake)
        if not self._committing:
            self._committing = True
            Deferred.fromCoroutine(self._drain())
        self._progressed.wake()

    def _set_alarm(self, now: float, wake: float | None) -> None:
        """An alarm that is too early costs one idle step, which is less than moving it often."""
        if self._alarm is not None and self._alarm.active():
            if wake is None or wake >= self._alarm_at:
                return
            self._alarm.cancel()
        if wake is not None:
            self._alarm_at = wake
            self._alarm = self._reactor.callLater(max(wake - now, 0), self.submit)

    async def _drain(self) -> None:
        try:
            while (self._pending.writes or self._pending.effects) and not self._stopped:
                step, self._pending = self._pending, Step()
                if all(map(self._core.is_tentative, step.effects)):  # These need not wait.
                    self._carry_out(step.effects)
                    step.effects = []
                if step.writes:
                    await self._commit(step)
                    self._core.committed(step.writes)
                self._carry_out(step.effects)
                self._progressed.wake()
        except Exception:
            self._fail()
        self._committing = False
        if self._turn is None:
            self._settled.wake()

    def _carry_out(self, effects: list[Effect]) -> None:
        self._fence()
        for effect in effects:
            self._perform(effect)

    async def _commit(self, step: Step[Effect]) -> None:
        """Write until it works. `step` takes in the steps that are decided meanwhile.

        A later step may remove what did not fit, and the two together then need no room.
        """
        in_doubt = False
        for failures in itertools.count(1):
            try:
                await self._store.write(step.writes)
                self._absorbed = 0
                return
            except WriteError as error:
                log.error("%s; trying again", error)
                in_doubt = in_doubt or error.in_doubt
                # After the first failure a store frees its reserve, so the second attempt may work.
                if failures > 1 and not error.in_doubt:
                    self.on_write_refused()
            await sleep(
                self._reactor, back_off(failures, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            )
            if not in_doubt:
                later, self._pending = self._pending, Step()
                step.writes.update(later.writes)
                step.effects.extend(later.effects)
                self._absorbed += len(later.writes) + len(later.effects)

    def _fail(self) -> None:
        self.stop()
        if not self.failed.called:
            self.failed.errback()
        self._settled.wake()
