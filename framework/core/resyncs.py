"""Asks nodes to look again when work finds no room: they may not have told of an end yet."""

import itertools

from stower.common.model.protocol import Resync
from stower.common.runtime.step import Context
from stower.framework.core.container import Container
from stower.framework.core.ledger import Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.demand import MOST_LINES
from stower.framework.core.placement.filters import unsuited
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.queue import Queue

RESYNC_SECONDS = 10.0  # No node is asked more often.


class Resyncs:
    def __init__(self, context: Context[Effect], ledger: Ledger, queue: Queue) -> None:
        self._context = context
        self._ledger = ledger
        self._queue = queue

    def waits(self, container: Container) -> None:
        """Any node may have missed an event, so all are asked when a container comes to wait."""
        if "resync" not in self._context.timers:
            self._context.emit(Resync(Need.of(container).node))
            self._rest()

    def ask_late_nodes(self) -> None:
        """Those that follow no events are asked for as long as work waits that they would suit."""
        if not (self._ledger.late and self._queue) or "resync" in self._context.timers:
            return
        lines = (line for line in self._queue if not line.missing)
        needs = [n for line in itertools.islice(lines, MOST_LINES) for n in line.need.sizes()]
        for account in self._ledger.late:
            if account.book.claims and not all(unsuited(need, account) for need in needs):
                self._context.emit(Resync(account.name))
        self._rest()

    def _rest(self) -> None:
        self._context.after(RESYNC_SECONDS, "resync", lambda: None)
