"""Feeds a recording to the production core."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stower.framework import recording
from stower.framework.core.core import FrameworkCore
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.saved import Saved
from stower.framework.core.model.slices import complete
from stower.framework.recording import Decision, Header


@dataclass(frozen=True, slots=True)
class Replayed:
    line: int
    at: float  # This counts seconds since the recording began.
    decisions: list[tuple[Decision, str]]  # Each has its explanation.
    recorded: tuple[Decision, ...] | None

    @property
    def differs(self) -> bool:
        return self.recorded is not None and Counter(self.recorded) != Counter(
            d for d, _ in self.decisions
        )


class Replay:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.core = FrameworkCore(0.0, Saved(), Policy())

    def still_queued(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each container that waits at the end, with the reason."""
        queries = self.core.queries
        reasons = queries.reasons(self.core.context.now)
        for container in queries.containers.of_user(None):
            if container.status.is_waiting:
                yield container.name, complete(reasons.of(container))

    def __iter__(self) -> Iterator[Replayed]:
        began = None
        for number, line in recording.read(self._path):
            began = line.at if began is None else began
            if isinstance(line, Header):
                self.core = FrameworkCore(line.at, line.saved, line.policy)
                continue
            step = self.core.handle(line.at, *line.events)
            self.core.committed(step.writes)
            decisions = list(recording.decisions_in(step.effects))
            yield Replayed(number, line.at - began, decisions, line.decisions)
