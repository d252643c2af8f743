"""The base of a foreign driver: it runs the driver's core in a loop, and reconnects."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred

from stower.common.errors import StowerError
from stower.common.model.protocol import Update
from stower.common.model.values import Message, Value
from stower.common.runtime.loop import Loop
from stower.common.runtime.step import Core, Writes, back_off
from stower.common.runtime.waiting import Signal, first_of, sleep
from stower.common.text.units import printable
from stower.framework.core.model.events import ClusterLost, DriverCall
from stower.framework.drivers import DriverContext
from stower.framework.drivers.foreign.core.runs import Run

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 15.0
_STABLE_SECONDS = 30.0


class RefusedForGood(StowerError):
    """The cluster has refused us in a way that reconnecting cannot mend."""


class _NoStore:
    async def write(self, writes: Writes) -> None:
        raise AssertionError("a driver stores by Remember")


class ForeignDriver(ABC):
    """A core's effect that is a Message goes to the framework. Others go to `_carry_out`."""

    def __init__(self, context: DriverContext, core: Core[Any, Value]) -> None:
        self._reactor = context.reactor
        self._deliver = context.deliver
        self._congestion = context.congestion
        self._loop = Loop(context.reactor, core, _NoStore(), self._perform)
        self._updated = Signal()
        self.submit: Callable[..., None] = self._loop.submit

    @property
    @abstractmethod
    def peer(self) -> str:
        """The server that the driver connects to, for use in messages."""

    @abstractmethod
    async def _follow(self) -> None:
        """Connect, and feed the core until the connection breaks, which raises."""

    @abstractmethod
    def _carry_out(self, order: Any) -> None: ...

    def send(self, call: DriverCall) -> None:
        self.submit(call)

    async def run(self) -> None:
        async def failure() -> None:
            await self._loop.failed

        await first_of(failure(), self._stay_connected())

    async def wait_until_ready(self) -> None:
        """Wait until neither the driver's core nor the framework's is congested."""
        waiter: Deferred[None] | None
        while waiter := self._loop.congestion() or self._congestion():
            await waiter

    async def until_started(self, run: Run) -> None:
        while not (run.started_at or run.ended):
            await self._updated.wait()

    async def _stay_connected(self) -> None:
        failures = 0
        self.submit(ClusterLost(f"{self.peer} has not answered yet"))
        while True:
            began = self._reactor.seconds()
            try:
                await self._follow()
            except RefusedForGood:
                raise
            except (ConnectionError, TimeoutError, StowerError) as error:
                failures = 1 if self._reactor.seconds() > began + _STABLE_SECONDS else failures + 1
                pause = back_off(failures, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
                reason = printable(f"cannot use {self.peer}: {str(error)[:500]}")
                log.warning("%s; trying again in %g s", reason, pause)
                self.submit(ClusterLost(reason))
                await sleep(self._reactor, pause)

    def _perform(self, effect: Value) -> None:
        if isinstance(effect, Message):
            self._deliver(effect)
            if isinstance(effect, Update):
                self._updated.wake()
        else:
            self._carry_out(effect)
