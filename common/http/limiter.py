"""Limits each caller's connections and requests, so that no caller can keep others out."""

from collections import Counter, deque

from twisted.internet.defer import Deferred

from stower.common.http.connection import Connection
from stower.common.runtime.waiting import Reactor

MAX_CONNECTIONS = 4096
MOST_HANDSHAKES, HANDSHAKE_SECONDS = 1024, 10
REQUESTS_IN_A_TURN = 8  # Each principal may begin this many requests in one turn of the reactor.


class ConnectionLimiter:
    """Counts by principal. The principal None is trusted, and has only the server's limit."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self.connections: dict[Connection, str | None] = {}
        self._counts: Counter[str | None] = Counter()
        # Connections that are in their TLS handshake, oldest first.
        self._handshaking: dict[Connection, None] = {}
        # The requests that each principal has begun in this turn.
        self._begun: Counter[str] = Counter()
        self._waiting: dict[str, deque[Deferred[None]]] = {}

    def await_handshake(self, connection: Connection) -> None:
        """Abort a connection unless its TLS handshake completes soon."""

        def give_up() -> None:
            if timer.active():
                timer.cancel()
            if connection in self._handshaking:
                del self._handshaking[connection]
                connection.abort()

        self._handshaking[connection] = None
        timer = self._reactor.callLater(HANDSHAKE_SECONDS, give_up)
        connection.on_hang_up = give_up
        if len(self._handshaking) > MOST_HANDSHAKES:
            next(iter(self._handshaking)).on_hang_up()

    def admit(self, connection: Connection, principal: str | None) -> str:
        """Return why it is refused, or "". A principal may have half of what others leave."""
        self._handshaking.pop(connection, None)
        if (free := MAX_CONNECTIONS - len(self.connections)) <= 0:
            return f"busy: the limit of {MAX_CONNECTIONS} connections is reached"
        if principal is not None and self._counts[principal] >= free:
            count = self._counts[principal]
            return f"busy: {principal} has {count} connections open, and no more are left"
        self.connections[connection] = principal
        self._counts[principal] += 1
        return ""

    def leave(self, connection: Connection) -> None:
        if connection in self.connections:
            self._counts -= Counter([self.connections.pop(connection)])

    async def wait_for_turn(self, principal: str | None) -> None:
        """Return when this principal may begin another request."""
        if principal is None:
            return
        if not self._begun:
            self._reactor.callLater(0, self._next_turn)
        self._begun[principal] += 1
        if self._begun[principal] > REQUESTS_IN_A_TURN or principal in self._waiting:
            waiter: Deferred[None] = Deferred()
            self._waiting.setdefault(principal, deque()).append(waiter)
            await waiter

    def _next_turn(self) -> None:
        self._begun = Counter()
        woken = []
        for principal, waiters in list(self._waiting.items()):
            self._begun[principal] = min(len(waiters), REQUESTS_IN_A_TURN)
            woken += [waiters.popleft() for _ in range(self._begun[principal])]
            if not waiters:
                del self._waiting[principal]
        if woken:
            self._reactor.callLater(0, self._next_turn)
        for waiter in woken:
            if not waiter.called:
                waiter.callback(None)
