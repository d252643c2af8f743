"""Tracks the volumes that were created for launches, and with which nothing has run yet.

Only these volumes are ever removed unasked: when the last launch that mounts one has failed.
"""

from collections.abc import Iterable


class UnusedVolumes:
    def __init__(self) -> None:
        # The volumes of each launch that is under way, by container.
        self._mounts: dict[str, tuple[str, ...]] = {}
        self._new: set[str] = set()

    def add_new(self, volume: str) -> None:
        self._new.add(volume)

    def add_mounts(self, volumes: Iterable[str], container: str) -> None:
        self._mounts[container] = tuple(volumes)

    def has_new(self, container: str) -> bool:
        return not self._new.isdisjoint(self._mounts.get(container, ()))

    def mark_used(self, container: str) -> None:
        """Keep a container's volumes for good, since it may have run or been given files."""
        self._new.difference_update(self._mounts.pop(container, ()))

    def release(self, container: str) -> list[str]:
        """Forget a failed launch, and return its new volumes that no other launch mounts."""
        new = [each for each in self._mounts.pop(container, ()) if each in self._new]
        last = [
            each for each in new if not any(each in mounted for mounted in self._mounts.values())
        ]
        self._new.difference_update(last)
        return last
