"""A peer that sends too fast is made to wait."""

import pytest
import pytest_twisted
from twisted.internet import reactor
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from stower.common.http.exchange import Response
from stower.common.http.limiter import REQUESTS_IN_A_TURN
from stower.common.http.server import Server
from stower.common.model.protocol import Resync
from stower.common.rpc import wire
from stower.common.rpc.links import Links
from stower.common.rpc.stream import Stream
from stower.common.runtime.loop import Loop
from stower.common.runtime.step import Core, EpochRecord, Received
from stower.common.runtime.waiting import Signal, sleep, spawn
from stower.common.service.daemon import StartAfresh

BATCHES, EACH = 400, 250


class Hoarder(Core):
    def __init__(self):
        super().__init__()
        self.heard = []

    def _apply(self, event):
        if isinstance(event, Received):
            self.heard.append(int(event.message.node))
            self.context.write("heard", event.message.node, EpochRecord())

    def _decide(self):
        pass


class Flood:
    def __init__(self):
        self._batches = wire.FRAMEWORK.up.encode([Resync(str(n)) for n in range(BATCHES * EACH)])

    async def read(self):
        return next(self._batches, None)


@pytest_twisted.ensureDeferred
async def test_reading_stops_while_the_disk_is_stuck_and_nothing_is_lost():
    class Disk:
        stuck = Deferred()

        async def write(self, writes):
            await self.stuck

    core, blocked = Hoarder(), Signal()
    loop = Loop(reactor, core, Disk(), print)

    def congestion():
        if (wait := loop.congestion()) is not None and len(core.heard) > 20_000:
            reactor.callLater(0, blocked.wake)
        return wait

    links = Links(reactor, loop.submit, congestion)
    link = spawn(links.run(Stream(Flood()), wire.FRAMEWORK.up, wire.FRAMEWORK.down))
    await blocked.wait()
    for _ in range(2 * BATCHES):  # Turns enough to have read it all.
        await sleep(reactor, 0)
    assert len(core.heard) < 21_000
    Disk.stuck.callback(None)
    await link
    await loop.settled()
    assert core.heard == list(range(BATCHES * EACH))


def test_requests_that_one_party_sends_at_once_take_turns_with_anothers():
    served, clock = [], Clock()

    async def note(request):
        served.append(request.path)
        return Response(204)

    parties = iter(["bob", "ann"])
    server = Server(clock, note, {}, lambda _: next(parties))
    for path, count in ((b"/flood", 500), (b"/one", 1)):
        connection = server.connection()
        connection.makeConnection(StringTransport())
        connection.dataReceived(b"GET %b HTTP/1.1\r\n\r\n" % path * count)
    clock.advance(0)
    assert len(served) == 501 and served.index("/one") == REQUESTS_IN_A_TURN


@pytest_twisted.ensureDeferred
async def test_nothing_counts_as_settled_after_a_commit_has_failed():
    class Writing(Core):
        def _apply(self, event):
            self.context.write("t", "k", None)

        def _decide(self):
            pass

    class Lost:
        async def write(self, writes):
            raise StartAfresh("another has taken the lease")

    loop = Loop(reactor, Writing(), Lost(), print)
    loop.failed.addErrback(lambda _: None)
    loop.submit("anything")
    for _ in range(2):
        with pytest.raises(ConnectionError, match="may not have stored"):
            await loop.settled()
