"""What becomes of the containers for which the provider has refused a machine.

The next container in line loses nothing while machines do other work. A container for which there
is no machine even so uses up attempts, and goes behind the rest. A gang that got only some of its
machines also rests, ever longer, so that those are given back and not bought again at once.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from stower.common.runtime.step import Context, back_off
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.model.events import Effect
from stower.framework.core.state.equivalence_class import EquivalenceClass

MOST_ATTEMPTS, MOST_OF_A_GANG = 10, 3
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 300.0, 3600.0


class _Rest(NamedTuple):
    number: int
    until: float
    why: str


class ScaleUpBackoff:
    def __init__(
        self,
        context: Context[Effect],
        lifecycle: Lifecycle,
        could_run: Callable[[EquivalenceClass], bool],
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._could_run = could_run
        self.attempts: dict[EquivalenceClass, int] = {}
        self._refused: dict[
            EquivalenceClass, None
        ] = {}  # These gangs were refused since the last pass.
        self._rests: dict[EquivalenceClass, _Rest] = {}

    def refused(self, eq_class: EquivalenceClass, message: str, is_hopeless: bool) -> None:
        if eq_class.gang:
            self._refused[eq_class] = None
        if not is_hopeless:
            return
        count = self.attempts[eq_class] = self.attempts.get(eq_class, 0) + 1
        if count >= (MOST_OF_A_GANG if eq_class.gang else MOST_ATTEMPTS) and not self._could_run(
            eq_class
        ):
            for each in list(eq_class):
                cause = f"the provider refused a machine {count} times: {message}"
                self._lifecycle.fail_start(each, cause)

    def rest(self, waits: dict[EquivalenceClass, str], stuck: Collection[EquivalenceClass]) -> bool:
        """Rest `stuck`, and the refused gangs that no other type helps. Return whether any rest."""
        classes, self._refused = [*filter(waits.__contains__, self._refused), *stuck], {}
        for eq_class in dict.fromkeys(classes):
            count = self._rests[eq_class].number + 1 if eq_class in self._rests else 1
            pause = back_off(count, FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            self._rests[eq_class] = _Rest(count, self._context.now + pause, waits[eq_class])
        self.attempts = {eq_class: each for eq_class, each in self.attempts.items() if eq_class}
        self._rests = {eq_class: each for eq_class, each in self._rests.items() if eq_class}
        return bool(classes)

    def resting(self) -> dict[EquivalenceClass, str]:
        return {
            eq_class: f"its gang will be tried again later: {why}"
            for eq_class, (_, until, why) in self._rests.items()
            if until > self._context.now
        }

    def ends(self) -> Iterator[float]:
        return (until for _, until, _ in self._rests.values())
