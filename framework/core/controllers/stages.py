"""Runs the stages of a step until none of them has anything left to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stower.framework.core.state.changes import ChangeLog, Topic


class StepStage(NamedTuple):
    run: Callable[[], None]
    reads: tuple[Topic[Any], ...] = ()  # The stage is due after a change to one of these topics.
    has_work: Callable[[], object] | None = None  # An event or a timer may have left it work too.


class Stages:
    """The first stage that is due runs next, so a stage runs only once earlier ones are done."""

    def __init__(self, changes: ChangeLog, *stages: StepStage) -> None:
        self._changes = changes
        self._runs = {1 << number: stage.run for number, stage in enumerate(stages)}
        self._checks = [
            (1 << n, stage.has_work) for n, stage in enumerate(stages) if stage.has_work
        ]
        for number, stage in enumerate(stages):
            for topic in stage.reads:
                topic.stages |= 1 << number
        changes.due_stages = sum(self._runs)  # All that was stored is news to the first step.

    def run(self) -> None:
        changes = self._changes
        for bit, has_work in self._checks:
            if has_work():
                changes.due_stages |= bit
        while due := changes.due_stages:
            first = due & -due  # This is the lowest bit that is set.
            changes.due_stages = due ^ first
            self._runs[first]()
