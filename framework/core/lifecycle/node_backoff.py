"""Keeps launches off a node that fails them, for longer each time."""

from stower.common.runtime.step import Context, back_off
from stower.framework.core.model.events import Effect
from stower.framework.core.state.ledger import Ledger

FIRST_AVOID_SECONDS, LONGEST_AVOID_SECONDS = 1.0, 300.0
PARDON_SECONDS = 600.0  # After this a node is no longer the last resort, even if it is untried.


def avoid_node(context: Context[Effect], ledger: Ledger, name: str, message: str) -> None:
    node = ledger.node(name)

    def set_failing(failing: bool) -> None:
        node.failing = failing
        ledger.standing_changed(node)

    def pardon() -> None:
        node.failures = 0

    if not node.failing:  # Launches that were under way together count as one failure.
        node.failures += 1
        node.last_failure = message
        set_failing(True)
        pause = back_off(node.failures, FIRST_AVOID_SECONDS, LONGEST_AVOID_SECONDS)
        context.after(pause + PARDON_SECONDS, ("pardon", node), pardon)
        context.after(pause, ("avoid", node), lambda: set_failing(False))
