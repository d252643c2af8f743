"""Sums over all nodes. They are taken a few at a time, and are shared for a second."""

import math
from collections import Counter
from typing import NamedTuple

from twisted.internet.defer import DeferredLock

from stower.common.model.protocol import Node
from stower.common.model.resources import NOTHING, Resources
from stower.common.runtime.waiting import Reactor, paced
from stower.framework.core.ledger import Account, Ledger

NODE_STATES = ("ready", "degraded", "overcommitted", "closed", "draining", "drained", "unreachable")
FRESH_SECONDS = 1.0


def node_state(node: Node, account: Account) -> tuple[str, str]:
    """One word, and what an operator should know beyond it."""
    if not account.ready:
        return "unreachable", "it is drained" if account.draining else ""
    if account.draining or account.leaving:
        return ("draining" if account.book.claims else "drained"), ""
    if excess := account.used.beyond(node.capacity):
        return "overcommitted", f"by {excess}"
    if account.closed:
        return "closed", account.closed
    if node.runtimes_down:
        return "degraded", f"its engine is down: {node.trouble}"
    if account.failures:
        return "degraded", f"it is failing launches: {account.last_failure}"
    return "ready", ""


class Entry(NamedTuple):
    node: Node
    state: str
    used: Resources


class Count(NamedTuple):
    entries: list[Entry]  # By name.
    states: Counter[str]
    used: Resources


class Census:
    def __init__(self, reactor: Reactor, ledger: Ledger) -> None:
        self._reactor = reactor
        self._ledger = ledger
        self._turn = DeferredLock()
        self._last = Count([], Counter(), NOTHING)
        self._taken_at, self._revision = -math.inf, -1

    async def take(self) -> Count:
        async with self._turn:
            now, ledger = self._reactor.seconds(), self._ledger
            if self._revision != ledger.revision and now > self._taken_at + FRESH_SECONDS:
                revision, entries, used = ledger.revision, [], NOTHING
                async for page in paced(self._reactor, sorted(ledger.accounts), self._entry):
                    entries += page
                    used = sum((each.used for each in page), used)
                self._last = Count(entries, Counter(each.state for each in entries), used)
                self._taken_at, self._revision = now, revision
        return self._last

    def _entry(self, name: str) -> Entry | None:
        account = self._ledger.accounts.get(name)
        if account is None or account.node is None:
            return None
        return Entry(account.node, node_state(account.node, account)[0], account.used)
