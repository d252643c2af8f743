"""Answers to commands that wait for something to happen, but never for long."""

from enum import Enum

from stower.common.runtime.step import Context
from stower.framework.core.model.events import Answer, Code, Effect
from stower.framework.core.state.collections import add_member, remove_member
from stower.framework.core.state.container import Container


class Until(Enum):
    STARTED = "started"
    ENDED = "ended"
    REMOVED = "removed"
    INSTALLED = "installed"
    RESERVED = "reserved"

    __hash__ = object.__hash__


class PendingReplies:
    def __init__(self, context: Context[Effect]) -> None:
        self._context = context
        self._requests: dict[tuple[Container, Until], dict[int, None]] = {}

    def add(self, container: Container, until: Until, request: int, seconds: float | None) -> None:
        """If time runs out the answer is success: the order is stored, and will be carried out."""
        add_member(self._requests, (container, until), request)
        if seconds is not None:
            key = (container, until, request)
            self._context.after(seconds, key, lambda: self._answer(*key, Code.DONE, ""))

    def is_pending(self, container: Container, until: Until) -> bool:
        return (container, until) in self._requests

    def containers(self) -> list[Container]:
        return list({container: None for container, _ in self._requests})

    def settle(
        self, container: Container, until: Until, code: Code = Code.DONE, message: str = ""
    ) -> None:
        for request in list(self._requests.get((container, until), ())):
            self._answer(container, until, request, code, message)

    def _answer(
        self, container: Container, until: Until, request: int, code: Code, message: str
    ) -> None:
        remove_member(self._requests, (container, until), request)
        self._context.timers.cancel((container, until, request))
        self._context.emit(Answer(request, code, message))
