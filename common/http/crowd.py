"""Shares a server among those who call it, so that no party can keep the others out."""

from collections import Counter, deque

from twisted.internet.defer import Deferred

from stower.common.http.connection import Connection
from stower.common.runtime.waiting import Reactor

MAX_CONNECTIONS = 4096
MOST_STRANGERS, HANDSHAKE_SECONDS = 1024, 10
REQUESTS_IN_A_TURN = 8  # Of the reactor, for each party.


class Crowd:
    """The party None is trusted, and has only the server's own limit."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self.connections: dict[Connection, str | None] = {}
        self._counts: Counter[str | None] = Counter()
        self._strangers: dict[Connection, None] = {}  # In their TLS handshakes, oldest first.
        self._begun: Counter[str] = Counter()  # Requests, in this turn.
        self._waiting: dict[str, deque[Deferred[None]]] = {}

    def expect(self, connection: Connection) -> None:
        """A stranger has a short time to show who it is."""

        def give_up() -> None:
            if timer.active():
                timer.cancel()
            if connection in self._strangers:
                del self._strangers[connection]
                connection.abort()

        self._strangers[connection] = None
        timer = self._reactor.callLater(HANDSHAKE_SECONDS, give_up)
        connection.on_hang_up = give_up
        if len(self._strangers) > MOST_STRANGERS:
            next(iter(self._strangers)).on_hang_up()

    def admit(self, connection: Connection, party: str | None) -> str:
        """Return why not, if not. A party may have half of what the others leave."""
        self._strangers.pop(connection, None)
        if (free := MAX_CONNECTIONS - len(self.connections)) <= 0:
            return f"busy: the limit of {MAX_CONNECTIONS} connections is reached"
        if party is not None and self._counts[party] >= free:
            return f"busy: {party} has {self._counts[party]} connections open, and no more are left"
        self.connections[connection] = party
        self._counts[party] += 1
        return ""

    def leave(self, connection: Connection) -> None:
        if connection in self.connections:
            self._counts -= Counter([self.connections.pop(connection)])

    async def turn(self, party: str | None) -> None:
        """Return when a request of this party's may begin."""
        if party is None:
            return
        if not self._begun:
            self._reactor.callLater(0, self._next_turn)
        self._begun[party] += 1
        if self._begun[party] > REQUESTS_IN_A_TURN or party in self._waiting:
            waiter: Deferred[None] = Deferred()
            self._waiting.setdefault(party, deque()).append(waiter)
            await waiter

    def _next_turn(self) -> None:
        self._begun, woken = Counter(), []
        for party, line in list(self._waiting.items()):
            self._begun[party] = min(len(line), REQUESTS_IN_A_TURN)
            woken += [line.popleft() for _ in range(self._begun[party])]
            if not line:
                del self._waiting[party]
        if woken:
            self._reactor.callLater(0, self._next_turn)
        for waiter in woken:
            if not waiter.called:
                waiter.callback(None)
