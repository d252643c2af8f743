"""What a core is: events in, one step out. It owns no disk, network or clock."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from stower.common.model.values import Message, Value

Event = TypeVar("Event")
Effect = TypeVar("Effect")
# The keys are (table, key) pairs. A value of None deletes the record.
Writes = dict[tuple[str, str], Value | None]
# A time-out is waited in consecutive parts, so a pause of any length uses up only one part.
# Otherwise a process that wakes would give up before it had read the answers that wait for it.
TIME_OUT_PARTS = 10


@dataclass(slots=True)
class Step(Generic[Effect]):
    # These are committed together, before any effect happens.
    writes: Writes = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)  # These are carried out in order.
    wake: float | None = None  # The core must be called again by this time, with or without events.


# The second item counts the timers. It breaks ties, and so keeps keys from being compared.
_Timer = tuple[float, int, Hashable, Callable[[], object]]
_MOST_CANCELLED = 64


class Timers:
    """Calls that are due at a time. Each has a key, by which it is replaced or cancelled."""

    def __init__(self) -> None:
        # A cancelled timer stays in the heap until it comes to the top, or the heap is rebuilt.
        self._heap: list[_Timer] = []
        self._by_key: dict[Hashable, _Timer] = {}
        self._count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._by_key

    def set(self, key: Hashable, due: float, call: Callable[[], object]) -> None:
        self._count += 1
        timer = self._by_key[key] = (due, self._count, key, call)
        heapq.heappush(self._heap, timer)

    def cancel(self, key: Hashable) -> None:
        self._by_key.pop(key, None)

    def next_due(self) -> float | None:
        if len(self._heap) > 2 * len(self._by_key) + _MOST_CANCELLED:
            self._heap = sorted(self._by_key.values())
        heap = self._heap
        while heap and self._by_key.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def fire(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            _, _, key, call = timer = heapq.heappop(self._heap)
            if self._by_key.get(key) is timer:
                del self._by_key[key]
                call()


class Context(Generic[Effect]):
    """What the parts of a core share: the time, the timers, and the step that is being built."""

    def __init__(self) -> None:
        self.now = 0.0
        self.timers = Timers()
        self.step: Step[Effect] = Step()

    def emit(self, effect: Effect) -> None:
        self.step.effects.append(effect)

    def write(self, table: str, key: str, value: Value | None) -> None:
        self.step.writes[table, key] = value

    def after(self, seconds: float, key: Hashable, call: Callable[[], object]) -> None:
        self.timers.set(key, self.now + seconds, call)

    def time_out(self, seconds: float, key: Hashable, call: Callable[[], object]) -> None:
        """Like `after`, but a pause of this process does not count. Use it to give up on a peer."""

        def wait(parts_left: int) -> None:
            if parts_left:
                self.after(seconds / TIME_OUT_PARTS, key, lambda: wait(parts_left - 1))
            else:
                call()

        wait(TIME_OUT_PARTS)


class Core(ABC, Generic[Event, Effect]):
    def __init__(self) -> None:
        self.context: Context[Effect] = Context()

    def handle(self, now: float, *events: Event) -> Step[Effect]:
        """Apply all events, then decide once.

        Timers fire after the events: if this process was paused, the answer that a timer waits for
        is probably among the events.
        """
        context = self.context
        context.now = now
        for event in events:
            self._apply(event)
        context.timers.fire(now)
        self._decide()
        step, context.step = context.step, Step()
        step.wake = context.timers.next_due()
        return step

    def committed(self, writes: Writes) -> None:
        """The loop calls this when writes are durable, and before it carries out their effects."""

    def is_tentative(self, effect: Effect) -> bool:
        """Whether an effect is harmless even if the writes of its step are then lost."""
        return False

    @abstractmethod
    def _apply(self, event: Event) -> None: ...

    @abstractmethod
    def _decide(self) -> None: ...


class Received(Value, frozen=True):
    """A message came in on a control stream. A link's number is never used again."""

    link: int
    message: Message


class Connected(Value, frozen=True):
    link: int


class Disconnected(Value, frozen=True):
    link: int


class Send(Value, frozen=True):
    """Send a message, unless the link has closed. Sending a `Refused` closes the link."""

    link: int
    message: Message


LinkEvent = Connected | Received | Disconnected


Record = TypeVar("Record", bound=Value)


class Tables(Protocol):
    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        """Return every record of a table, in the order in which they were first written."""


class EpochRecord(Value, frozen=True):
    epoch: int = 0


def next_epoch(now: float, last: int) -> int:
    """Return a starting process's epoch. Using the time keeps it growing if the disk was lost."""
    return max(last + 1, int(now * 1000))


def back_off(failures: int, first: float, longest: float) -> float:
    """Return how long to wait after this many failures in a row."""
    return min(first * 2.0 ** min(failures - 1, 30), longest)
