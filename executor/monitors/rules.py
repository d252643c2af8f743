"""When a node is short of memory or disk, what it reports of that, and whom it evicts."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from stower.common.text.units import GIB, MIB, show_bytes

Key = TypeVar("Key")

_OVERUSE_STEP = 16 * MIB
# With less overuse than this in all, containers are not why the machine is short of memory.
_LEAST_TO_EVICT = 64 * MIB
_SMALL_DISK = 100 * GIB
_MOST_SPARE_INODES = 100_000
_RECOVERY_FACTOR = 1.25  # A node that is short takes work again at so many times its reserve.


# Memory.


def default_memory_reserve(total: int) -> int:
    return min(total // 20, GIB)


def overuse_claim(overuse: int, claimed: int) -> int:
    """Return the memory to claim for what a container uses beyond its booking.

    The claim is never much less than the overuse. It has some slack, and changes only when the
    overuse leaves a band, so that a container at a steady size causes no messages.
    """
    if overuse <= (0 if claimed else _OVERUSE_STEP // 2):
        return 0
    if claimed * 7 // 8 - 2 * _OVERUSE_STEP <= overuse <= claimed:
        return claimed
    return (overuse * 33 // 32 // _OVERUSE_STEP + 1) * _OVERUSE_STEP


def most_over_booking(overuse: Mapping[Key, int]) -> Key | None:
    """Choose whom to kill when the machine is about to run out of memory."""
    over = {key: amount for key, amount in overuse.items() if amount > 0}
    return max(over, key=over.__getitem__) if sum(over.values()) >= _LEAST_TO_EVICT else None


# Disk.


class FileSystem(NamedTuple):
    size: int
    free: int
    inodes: int  # This is zero for a file system that makes inodes as it needs them.
    free_inodes: int


def default_disk_reserve(size: int) -> int:
    """Keep 5% of the first 100 GiB free, and 0.5% of the rest: 3 of 60 GB, and 55 GB of 10 TB."""
    return min(size, _SMALL_DISK) // 20 + max(size - _SMALL_DISK, 0) // 200


def disk_pressure(disk: FileSystem, reserve: int, was_short: bool) -> str:
    """Say what a file system is short of, or return "". A reserve of zero turns this off."""
    factor = _RECOVERY_FACTOR if was_short else 1
    if disk.free < reserve * factor:
        return f"it needs {show_bytes(int(reserve * _RECOVERY_FACTOR))} free"
    if reserve and disk.free_inodes < min(disk.inodes // 50, _MOST_SPARE_INODES) * factor:
        return "it needs more free inodes"
    return ""


def is_nearly_full(disk: FileSystem, reserve: int) -> bool:
    return disk.free < reserve // 2


def is_worth_reporting(free: int | None, reported: int | None) -> bool:
    if free is None or reported is None:
        return free != reported
    return abs(free - reported) > max(reported // 200, MIB)


def filling_the_disk(before: Mapping[Key, int], now: Mapping[Key, int], reserve: int) -> Key | None:
    """Choose whom to kill when the disk is nearly full, from two measurements of files' sizes.

    Killing frees nothing, so only a container that is large and still growing is worth it.
    """
    growth = {key: size - before.get(key, 0) for key, size in now.items() if size >= reserve // 2}
    fastest = max(growth, key=growth.__getitem__, default=None)
    return fastest if fastest is not None and growth[fastest] >= reserve // 10 else None
