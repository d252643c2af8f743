"""Reports how much disk is free, and stops a container that is about to take the last of it."""

import contextlib
import logging
import math
import os
from pathlib import Path

from stower.common.runtime.waiting import Reactor, Signal, sleep
from stower.common.text.units import show_bytes
from stower.executor.core.events import DiskMeasured
from stower.executor.monitors import rules
from stower.executor.monitors.workloads import Workload, Workloads
from stower.executor.runtimes import Eviction, Report

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
# Each report is stored by the master and sent to every framework, so a mere figure waits this long.
_REPORT_SECONDS = 5.0


class DiskMonitor:
    def __init__(
        self,
        reactor: Reactor,
        node: str,
        folder: Path,
        workloads: Workloads,
        report: Report,
        *,
        reserve: int | None,
    ) -> None:
        self._reactor = reactor
        self._node = node
        self._folder = folder
        self._workloads = workloads
        self._report = report
        self._given_reserve = reserve
        self._short: dict[Path, rules.FileSystem] = {}
        self._measured = Signal()
        self._reported_at = -math.inf
        self.reported = DiskMeasured(None, "")

    @property
    def is_nearly_full(self) -> bool:
        return any(rules.is_nearly_full(each, self._reserve(each)) for each in self._short.values())

    def _reserve(self, disk: rules.FileSystem) -> int:
        given = self._given_reserve
        return rules.default_disk_reserve(disk.size) if given is None else given

    async def run(self) -> None:
        while True:
            self.measure()
            await sleep(self._reactor, _CHECK_SECONDS)

    def measure(self) -> None:
        """The figure is of the first runtime, but any file system that is short stops new work."""
        of_runtimes = [each.folders() for each in self._workloads.enforcers.values()]
        disks = {}
        for folder in dict.fromkeys(
            path for each in (*of_runtimes, [self._folder]) for path in each
        ):
            with contextlib.suppress(OSError):  # An engine's folder may be in a virtual machine.
                disks[folder] = _file_system(folder)
        causes = {
            folder: cause
            for folder, disk in disks.items()
            if (cause := rules.disk_pressure(disk, self._reserve(disk), folder in self._short))
        }
        self._short = {folder: disks[folder] for folder in causes}
        pressure = next((f"{cause} in {folder}" for folder, cause in causes.items()), "")
        free = min((disks[each].free for each in of_runtimes[0] if each in disks), default=None)
        self._publish(DiskMeasured(free, pressure))
        self._measured.wake()

    def _publish(self, measured: DiskMeasured) -> None:
        now, last = self._reactor.seconds(), self.reported
        is_due = last.free is None or now >= self._reported_at + _REPORT_SECONDS
        if measured.pressure != last.pressure:
            log.warning("disk pressure: %s", measured.pressure or "it has ended")
        elif not (is_due and rules.is_worth_reporting(measured.free, last.free)):
            return
        self.reported = measured
        self._reported_at = now
        self._report(measured)

    async def evict_when_full(self) -> None:
        """Adding up files is slow, so it is done when a shortage begins, and as it gets worse."""
        before: dict[Workload, int] | None = None
        free_before = 0
        while True:
            await self._measured.wait()
            if not self._short:
                before = None
                continue
            disk = min(self._short.values(), key=lambda each: each.free)
            reserve = self._reserve(disk)
            free_before = max(free_before, disk.free)
            if before is None:
                free_before = disk.free
                before = await self._workloads.file_sizes()
            elif self.is_nearly_full and free_before - disk.free >= reserve // 10:
                free_before = disk.free
                sizes = await self._workloads.file_sizes()
                if victim := rules.filling_the_disk(before, sizes, reserve):
                    await self._evict(victim, sizes[victim])
                    before = sizes

    async def _evict(self, victim: Workload, size: int) -> None:
        cause = (
            f"the disk of {self._node} was nearly full, and its files grew fastest, "
            f"to {show_bytes(size)}"
        )
        await self._workloads.evict(victim, Eviction("disk", cause))


def _file_system(folder: Path) -> rules.FileSystem:
    """The blocks that are kept for root do not count as free."""
    found = os.statvfs(folder)
    block = found.f_frsize
    return rules.FileSystem(
        found.f_blocks * block, found.f_bavail * block, found.f_files, found.f_favail
    )
