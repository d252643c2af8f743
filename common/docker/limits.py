"""The room that a container's HostConfig declares, for the framework and the executor."""

import re
from collections.abc import Mapping
from typing import Any

from stower.common.model.resources import WHOLE, Resources

SHARES_PER_CPU = 1024
BUILD_SHARES = SHARES_PER_CPU // 10  # A build books nothing, so its steps have a small weight.
# The memory that a task uses beyond its booking is a claim, whose id is this and the task's id.
OVERUSE_PREFIX = "overuse:"
_DEFAULT_PERIOD = 100_000


def declared_resources(host_config: Mapping[str, Any]) -> Resources:
    """Return CPUs and memory, zero where undeclared. A hard limit overrules a soft setting."""

    def positive(name: str) -> int:
        return max(int(host_config.get(name) or 0), 0)

    milli_cpus = (
        _divide_up(positive("NanoCpus"), 1_000_000)
        or _divide_up(positive("CpuQuota") * WHOLE, positive("CpuPeriod") or _DEFAULT_PERIOD)
        or WHOLE * cpus_in_set(host_config.get("CpusetCpus") or "")
        or _divide_up(positive("CpuShares") * WHOLE, SHARES_PER_CPU)
    )
    return Resources(milli_cpus, positive("Memory") or positive("MemoryReservation"))


def cpus_in_set(text: str) -> int:
    """Count the CPUs in a list such as "0-3,8", whose ranges may overlap."""
    ranges = re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text)
    count = counted_below = 0
    for first, last in sorted((int(first), int(last or first)) for first, last in ranges):
        count += max(last + 1 - max(first, counted_below), 0)
        counted_below = max(counted_below, last + 1)
    return count


def _divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)
