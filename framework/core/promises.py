"""Answers that wait for something to happen, but never for long."""

from enum import Enum

from stower.common.runtime.step import Context
from stower.framework.core.container import Container
from stower.framework.core.model.events import Answer, Effect, Outcome


class Until(Enum):
    STARTED = "started"
    ENDED = "ended"
    REMOVED = "removed"
    INSTALLED = "installed"
    RESERVED = "reserved"


class Promises:
    def __init__(self, context: Context[Effect]) -> None:
        self._context = context
        self._open: dict[tuple[Container, Until], list[int]] = {}

    def make(self, container: Container, until: Until, request: int, seconds: float | None) -> None:
        """If time runs out the answer is success: the order is stored, and will be carried out."""
        self._open.setdefault((container, until), []).append(request)
        if seconds is not None:
            key = (container, until, request)
            self._context.after(seconds, key, lambda: self._answer(*key, Outcome.DONE, ""))

    def pending(self, container: Container, until: Until) -> bool:
        return (container, until) in self._open

    def awaited(self) -> list[Container]:
        return list({container: None for container, _ in self._open})

    def settle(
        self, container: Container, until: Until, outcome: Outcome = Outcome.DONE, message: str = ""
    ) -> None:
        for request in list(self._open.get((container, until), ())):
            self._answer(container, until, request, outcome, message)

    def _answer(
        self, container: Container, until: Until, request: int, outcome: Outcome, message: str
    ) -> None:
        requests = self._open[container, until]
        requests.remove(request)
        if not requests:
            del self._open[container, until]
        self._context.timers.cancel((container, until, request))
        self._context.emit(Answer(request, outcome, message))
