"""A peer that sends faster than we can commit is made to wait."""

import pytest_twisted
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from stower.common import rpc, wire
from stower.common.loop import Loop
from stower.common.protocol import Resync
from stower.common.step import Core, EpochRecord, Received
from stower.common.waiting import Signal, sleep, spawn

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

    links = rpc.Links(reactor, loop.submit, congestion)
    link = spawn(links.run(rpc.Stream(Flood()), wire.FRAMEWORK.up, wire.FRAMEWORK.down))
    await blocked.wait()
    for _ in range(2 * BATCHES):  # Turns enough to have read it all.
        await sleep(reactor, 0)
    assert len(core.heard) < 21_000
    Disk.stuck.callback(None)
    await link
    await loop.settled()
    assert core.heard == list(range(BATCHES * EACH))
