"""Simulated time, and the reactor that each simulated process sees."""

import heapq
import itertools

EPOCH = 1_700_000_000.0


class Call:
    __slots__ = ("action", "live")

    def __init__(self, action):
        self.action, self.live = action, True

    def active(self):
        return self.live

    def cancel(self):
        self.live = False

    def fire(self):
        if self.live:
            self.live = False
            self.action()


class Clock:
    def __init__(self):
        self.now = 0.0
        self._calls = []
        self._order = itertools.count()

    def later(self, seconds, action):
        call = Call(action)
        heapq.heappush(self._calls, (self.now + seconds, next(self._order), call))
        return call

    def run(self, seconds, until=None):
        """Let time pass. Return whether `until` came true, which stops it early."""
        end, same_instant = self.now + seconds, 0
        while not (until and until()):
            if not self._calls or self._calls[0][0] > end:
                self.now = end
                return False
            due, _, call = heapq.heappop(self._calls)
            same_instant = same_instant + 1 if due == self.now else 0
            assert same_instant < 100_000, "livelock: time does not pass"
            self.now = due
            call.fire()
        return True


class Reactor:
    """One life of one process. Its calls wait while it is paused, and die with it."""

    def __init__(self, clock, skew=0.0):
        self._clock = clock
        self._offset = EPOCH + skew
        self._held = None
        self.alive = True

    def seconds(self):
        return self._clock.now + self._offset

    def callLater(self, seconds, action, *arguments):
        call = Call(lambda: action(*arguments))
        # A hair late, as real timers are: the sum with a large offset is rounded.
        self._clock.later(seconds and seconds + 1e-6, lambda: self.deliver(call.fire))
        return call

    def deliver(self, action):
        if self._held is not None:
            self._held.append(action)
        elif self.alive:
            action()

    @property
    def paused(self):
        return self._held is not None

    def pause(self):
        self._held = self._held or []

    def resume(self):
        held, self._held = self._held or [], None
        for action in held:
            self.deliver(action)
