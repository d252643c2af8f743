"""Shares a server among those who call it, so that no party can keep the others out."""

from collections import Counter, deque

from twisted.internet.defer import Deferred

from stower.common.http.connection import Connection
from stower.common.runtime.waiting import Reactor

MAX_CONNECTIONS = 4096
MOST_HANDSHAKES, HANDSHAKE_SECONDS = 1024, 10
REQUESTS_IN_A_TURN = 8  # Of the reactor, for each party.


class ConnectionLimiter:
    """The party None is trusted, and has only the server's own limit."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self.connections: dict[Connection, str | None] = {}
        self._counts: Counter[str | None] = Counter()
        self._handshaking: dict[Connection, None] = {}  # In their TLS handshakes, oldest first.
        self._begun: Counter[str] = Counter()  # Requests, in this turn.
        self._waiting: dict[str, deque[Deferred[None]]] = {}

    def await_handshake(self, connection: Connection) -> None:
        """A stranger has a short time to show who it is."""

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
        """Return why not, if not. A party may have half of what the others leave."""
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
        """Return when a request of this party's may begin."""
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
        self._begun, woken = Counter(), []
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
