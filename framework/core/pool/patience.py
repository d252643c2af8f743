"""What becomes of those for whom the provider has refused a machine.

The next in line loses nothing while machines do other work. One for whom there is no machine even
so uses up attempts, and goes behind the rest. A gang that got only some of its machines also rests,
ever longer, so that those are given back and not bought again at once.
"""

from collections.abc import Callable, Collection, Iterator

from stower.common.runtime.step import Context, back_off
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.queue import Line

MOST_ATTEMPTS, MOST_OF_A_GANG = 10, 3
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 300.0, 3600.0


class Patience:
    def __init__(
        self, context: Context[Effect], lifecycle: Lifecycle, could_run: Callable[[Line], bool]
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._could_run = could_run
        self.attempts: dict[Line, int] = {}
        self._refused: dict[Line, None] = {}  # Gangs, since the last pass.
        self._rests: dict[Line, tuple[int, float, str]] = {}  # How many, until when, and why.

    def refused(self, line: Line, message: str, is_hopeless: bool) -> None:
        if line.gang:
            self._refused[line] = None
        if not is_hopeless:
            return
        count = self.attempts[line] = self.attempts.get(line, 0) + 1
        if count >= (MOST_OF_A_GANG if line.gang else MOST_ATTEMPTS) and not self._could_run(line):
            for each in list(line.containers):
                cause = f"the provider refused a machine {count} times: {message}"
                self._lifecycle.fail_start(each, cause)

    def rest(self, waits: dict[Line, str], stuck: Collection[Line]) -> bool:
        """After a pass: those that another type has not helped, and `stuck`. Return if any do."""
        lines, self._refused = [*filter(waits.__contains__, self._refused), *stuck], {}
        for line in dict.fromkeys(lines):
            count = self._rests.get(line, (0,))[0] + 1
            pause = back_off(count, FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            self._rests[line] = (count, self._context.now + pause, waits[line])
        self.attempts = {line: each for line, each in self.attempts.items() if line.containers}
        self._rests = {line: each for line, each in self._rests.items() if line.containers}
        return bool(lines)

    def resting(self) -> dict[Line, str]:
        return {
            line: f"its gang will be tried again later: {why}"
            for line, (_, until, why) in self._rests.items()
            if until > self._context.now
        }

    def ends(self) -> Iterator[float]:
        return (until for _, until, _ in self._rests.values())
