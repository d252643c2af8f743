"""Twisted's asyncio reactor on uvloop, with short cuts for what a daemon does most.

A request is a chain of small callbacks, so most of its time goes to scheduling them.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import uvloop
from twisted.internet.asyncioreactor import AsyncioSelectorReactor
from twisted.internet.main import installReactor

from stower.common.runtime.waiting import Reactor

_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def install() -> Reactor:
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    installReactor(reactor := _Reactor(loop))
    return reactor


class _Soon:
    """A call in the next turn. It has the methods of a DelayedCall that Stower uses."""

    __slots__ = ("_call",)

    def __init__(self, call: Callable[[], object]) -> None:
        self._call: Callable[[], object] | None = call

    def active(self) -> bool:
        return self._call is not None

    def cancel(self) -> None:
        self._call = None

    def fire(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call()


class _Reactor(AsyncioSelectorReactor):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._offset = time.time() - time.clock_gettime(_STEADY)
        self._untried: set[Any] = set()
        super().__init__(loop)

    def seconds(self) -> float:
        """Return the time of day at start plus a steady clock's progress, so timers never jump."""
        return self._offset + time.clock_gettime(_STEADY)

    def callLater(self, delay: float, callable: Any, *args: Any, **kwargs: Any) -> Any:
        if delay:
            return super().callLater(delay, callable, *args, **kwargs)
        soon = _Soon(lambda: callable(*args, **kwargs))
        self._loop.call_soon(soon.fire)
        return soon

    def callFromThread(self, f: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self._loop.call_soon_threadsafe(lambda: f(*args, **kwargs))

    def addWriter(self, writer: Any) -> None:
        """Try a write before having the kernel watch the socket, which nearly always has room."""
        if not getattr(writer, "connected", False):
            super().addWriter(writer)
        elif writer not in self._untried and writer not in self._writers:
            self._untried.add(writer)
            self._loop.call_soon(self._try_writing, writer)

    def removeWriter(self, writer: Any) -> None:
        self._untried.discard(writer)
        super().removeWriter(writer)

    def _try_writing(self, writer: Any) -> None:
        if writer in self._untried:
            self._readOrWrite(writer, False)
        if writer in self._untried:
            self._untried.remove(writer)
            super().addWriter(writer)
