"""Matches what comes back from the core or a node with the request that waits for it."""

import itertools
from collections.abc import Callable

from twisted.internet.defer import Deferred

from stower.framework.core.model.events import Answer


class Answers:
    def __init__(self, epoch: int) -> None:
        # From the epoch, so that an echo meant for an earlier framework matches nothing.
        self._numbers = itertools.count(epoch << 20)
        self._awaited: dict[int, Deferred[Answer]] = {}

    async def to(self, send: Callable[[int], object]) -> Answer:
        """`send` is given the number that its answer is to bear."""
        number = next(self._numbers)
        answered: Deferred[Answer] = Deferred()
        self._awaited[number] = answered
        try:
            send(number)
            return await answered
        finally:
            del self._awaited[number]

    def fail_all(self, error: Exception) -> None:
        """Raise `error` in every request that waits."""
        for answered in list(self._awaited.values()):
            if not answered.called:
                answered.errback(error)

    def give(self, answer: Answer) -> None:
        if (answered := self._awaited.get(answer.request)) is not None:
            answered.callback(answer)
