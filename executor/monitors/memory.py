"""Claims the memory that containers use beyond their bookings, and evicts before it runs out.

The kernel's OOM killer is the last resort. It judges each process alone, so it would overlook a
container that is far over its booking with many small processes.
"""

import time
from collections.abc import Mapping

import psutil

from stower.common.docker.limits import OVERUSE_PREFIX
from stower.common.model.resources import Claim, Resources
from stower.common.runtime.waiting import Reactor, sleep
from stower.common.text.units import show_bytes
from stower.executor.core.events import OutsideClaimObserved
from stower.executor.monitors import rules
from stower.executor.monitors.workloads import Workload, Workloads
from stower.executor.runtimes import Eviction, Report, Usage

_CHECK_SECONDS = 1.0
_MEASURE_SECONDS, _LONGEST_REST_SECONDS = 2.0, 10.0
_REST_FACTOR = 100  # The monitor rests so many times as long as a measurement has computed.
_FREEING_SECONDS = 3.0  # A large process takes a while to give its memory back.


class MemoryMonitor:
    def __init__(
        self,
        reactor: Reactor,
        node: str,
        workloads: Workloads,
        report: Report,
        *,
        reserve: int | None,
        most_processes: int,
    ) -> None:
        self._reactor = reactor
        self._node = node
        self._workloads = workloads
        self._report = report
        total = psutil.virtual_memory().total
        self._reserve = rules.default_memory_reserve(total) if reserve is None else reserve
        self._most_processes = most_processes
        self.claims: dict[str, int] = {}  # The overuse that is claimed, by its workload's claim id.

    async def run(self) -> None:
        reactor, due = self._reactor, 0.0
        while True:
            await sleep(reactor, _CHECK_SECONDS)
            running = {each.claim_id for each in self._workloads.running()}
            for ended in self.claims.keys() - running:
                self._claim(ended, 0)
            if not running or not (reactor.seconds() >= due or self._is_short()):
                continue
            began = time.process_time()
            usage = await self._workloads.usage()
            rest = min(_REST_FACTOR * (time.process_time() - began), _LONGEST_REST_SECONDS)
            due = reactor.seconds() + max(rest, _MEASURE_SECONDS)
            await self._act_on(usage)

    def _is_short(self) -> bool:
        return psutil.virtual_memory().available < self._reserve

    async def _act_on(self, usage: Mapping[Workload, Usage]) -> None:
        overuse = {each: used.memory - each.booked.memory for each, used in usage.items()}
        by_id = dict.fromkeys(self.claims, 0) | {w.claim_id: over for w, over in overuse.items()}
        for claim_id, amount in by_id.items():
            self._claim(claim_id, rules.overuse_claim(amount, self.claims.get(claim_id, 0)))
        for workload, used in usage.items():
            if used.processes > self._most_processes > 0:
                cause = f"it had more than {self._most_processes} processes and threads"
                await self._workloads.evict(workload, Eviction("processes", cause))
        if self._is_short() and (victim := rules.most_over_booking(overuse)):
            cause = (
                f"{self._node} ran short of memory, and it used {show_bytes(usage[victim].memory)} "
                f"with {show_bytes(victim.booked.memory)} booked; book more with -m"
            )
            await self._workloads.evict(victim, Eviction("memory", cause))
            await sleep(self._reactor, _FREEING_SECONDS)

    def _claim(self, claim_id: str, memory: int) -> None:
        if memory == self.claims.get(claim_id, 0):
            return
        if memory:
            self.claims[claim_id] = memory
        else:
            del self.claims[claim_id]
        claim = Claim(Resources(memory=memory)) if memory else None
        self._report(OutsideClaimObserved(OVERUSE_PREFIX + claim_id, claim))
