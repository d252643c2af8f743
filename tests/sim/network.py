"""Control streams: in order until they break, and each end learns of a break in its own time."""

import itertools

from stower.common.model.protocol import Refused
from stower.common.runtime.step import Connected, Disconnected, Received

SILENCE = 10.0  # How long keep-alives take to find a half-open stream.


class End:
    def __init__(self, network, process):
        self._network = network
        self.process, self.reactor = process, process.reactor
        self.link = next(network.numbers)
        self.peer = None
        self.open = True
        self.cut = False  # What is on its way to this end is lost.
        self._arrival = 0.0
        self._batch = (None, [])

    def send(self, message):
        if not self.open:
            return
        self._network.sent[type(message).__name__] += 1
        now, peer = self._network.clock.now, self.peer
        if self._batch[0] != now:  # What is sent in one instant travels as one batch.
            self._batch = (now, batch := [])
            peer.carry(lambda: [peer.tell(Received(peer.link, each)) for each in batch])
        self._batch[1].append(message)
        if isinstance(message, Refused):
            self.close()

    def close(self):
        if self.open:
            self.tell(Disconnected(self.link))
            self.peer.carry(lambda: self.peer.tell(Disconnected(self.peer.link)))

    def carry(self, action):
        network, clock = self._network, self._network.clock
        delay = network.latency * network.random.uniform(0.5, 1.5)
        self._arrival = max(self._arrival + 1e-9, clock.now + delay)
        clock.later(self._arrival - clock.now, lambda: self.cut or action())

    def tell(self, event):
        if self.open:
            self.open = not isinstance(event, Disconnected)
            self.reactor.deliver(lambda: self.process.on_link(self, event))

    def lose(self, noticed_after):
        self.cut = True
        self._network.clock.later(noticed_after, lambda: self.tell(Disconnected(self.link)))


class Network:
    def __init__(self, clock, random, sent):
        self.clock, self.random, self.sent = clock, random, sent
        self.latency = 0.001
        self.numbers = itertools.count(1)
        self.isolated = set()  # Names of processes that cannot reach the master.

    def connect(self, client, master):
        """Return whether the master could be reached."""
        if client.name in self.isolated or not master.up or master.reactor.paused:
            return False
        ours, theirs = End(self, client), End(self, master)
        ours.peer, theirs.peer = theirs, ours
        theirs.tell(Connected(theirs.link))
        ours.tell(Connected(ours.link))
        return True

    def cut(self, ends, silently):
        """Break streams, and lose whatever is in flight on them."""
        for end in ends:
            for side in (end, end.peer):
                side.lose(self.random.uniform(1, SILENCE) if silently else self.latency)
