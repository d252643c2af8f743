"""Volumes that were made for launches, and with which nothing has run yet.

These alone are ever removed unasked: when the last of their launches has certainly failed.
"""

from collections.abc import Iterable


class UnusedVolumes:
    def __init__(self) -> None:
        self._mounts: dict[str, tuple[str, ...]] = {}  # Of the launches under way, by container.
        self._new: set[str] = set()

    def add_new(self, volume: str) -> None:
        self._new.add(volume)

    def add_mounts(self, volumes: Iterable[str], container: str) -> None:
        self._mounts[container] = tuple(volumes)

    def has_new(self, container: str) -> bool:
        return not self._new.isdisjoint(self._mounts.get(container, ()))

    def mark_used(self, container: str) -> None:
        """It may have run, or has been given files."""
        self._new.difference_update(self._mounts.pop(container, ()))

    def release(self, container: str) -> list[str]:
        """Return the volumes that are to be removed."""
        new = [each for each in self._mounts.pop(container, ()) if each in self._new]
        last = [
            each for each in new if not any(each in mounted for mounted in self._mounts.values())
        ]
        self._new.difference_update(last)
        return last
