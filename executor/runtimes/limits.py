"""The kernel settings that let a booking win over a neighbour that uses more than it booked."""

import math
from dataclasses import dataclass

from stower.common.docker.limits import SHARES_PER_CPU
from stower.common.model.resources import WHOLE

_LEAST_SHARES, _MOST_SHARES = 2, 262_144  # The kernel takes no CPU weight outside this range.
_MOST_OOM_SCORE_ADJ = 1000
_MOST_NICENESS = 19
_WEIGHT_PER_NICENESS = 1.25


@dataclass(frozen=True, slots=True)
class ContainerLimits:
    """What a node allows each container, whatever it has booked. Zero means no limit."""

    processes: int
    log_bytes: int


def cpu_shares(milli_cpus: int) -> int:
    """Round down, so that `declared_resources` reads the very booking back from the shares."""
    return min(max(milli_cpus * SHARES_PER_CPU // WHOLE, _LEAST_SHARES), _MOST_SHARES)


def niceness(milli_cpus: int) -> int:
    """Return the niceness whose weight is nearest to a booking's. One CPU or more has 0."""
    steps = math.log(WHOLE / max(milli_cpus, 1), _WEIGHT_PER_NICENESS)
    return min(max(round(steps), 0), _MOST_NICENESS)


def oom_score_adj(booked_memory: int, machine_memory: int) -> int:
    """Return the adjustment with which the kernel kills the process most over its booking first.

    The kernel scores a process by its memory plus the adjustment, both in thousandths of the
    machine's memory. So the score comes to a constant plus the memory used beyond the booking.
    """
    booked_part = _MOST_OOM_SCORE_ADJ * booked_memory // max(machine_memory, 1)
    return max(_MOST_OOM_SCORE_ADJ - booked_part, 1)
