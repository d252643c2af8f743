"""Asks nodes to look again when work finds no room: they may not have told of an end yet."""

import itertools

from stower.common.model.protocol import Resync
from stower.common.runtime.step import Context
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.demand import MOST_CLASSES
from stower.framework.core.placement.filters import unsuited
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.requirements import Requirements

RESYNC_SECONDS = 10.0  # No node is asked more often.


class Resyncs:
    def __init__(self, context: Context[Effect], state: ClusterState) -> None:
        self._context = context
        self._state = state

    def found_no_room(self, container: Container) -> None:
        """Any node may have missed an event, so all are asked when a container comes to wait."""
        if "resync" not in self._context.timers:
            self._context.emit(Resync(Requirements.of(container).node))
            self._rest()

    def ask_late_nodes(self) -> None:
        """A node that follows no events is asked for as long as work waits that it would suit."""
        state = self._state
        if not (state.ledger.late and state.queue) or "resync" in self._context.timers:
            return
        classes = itertools.islice(state.queue, MOST_CLASSES)
        needs = [need for each in classes for need in each.need.sizes()]
        for node in state.ledger.late:
            if node.resources.claims and not all(unsuited(need, node) for need in needs):
                self._context.emit(Resync(node.name))
        self._rest()

    def _rest(self) -> None:
        self._context.after(RESYNC_SECONDS, "resync", lambda: None)
