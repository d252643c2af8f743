"""Helpers for indexes that must not keep empty entries. A dict serves as an ordered set."""

from collections import Counter
from typing import TypeVar

K = TypeVar("K")
M = TypeVar("M")


def add_member(groups: dict[K, dict[M, None]], key: K, member: M) -> None:
    groups.setdefault(key, {})[member] = None


def remove_member(groups: dict[K, dict[M, None]], key: K, member: M) -> None:
    if (members := groups.get(key)) is not None:
        members.pop(member, None)
        if not members:
            del groups[key]


def add_count(counts: Counter[K], key: K, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
