"""An index of nodes by their free room."""

from collections.abc import Iterator

from sortedcontainers import SortedList

from stower.common.model.resources import Resources


class RoomIndex:
    """Node names sorted by free room, so that a search skips the nodes that lack CPU."""

    def __init__(self) -> None:
        self._order: SortedList[tuple[int, int, int, str]] = SortedList()
        self._keys: dict[str, tuple[int, int, int, str]] = {}

    def set(self, node: str, free: Resources | None) -> None:
        """Record a node's free room, or (with None) leave it out of searches."""
        if (old := self._keys.pop(node, None)) is not None:
            self._order.remove(old)
        if free is not None:
            key = self._keys[node] = (*free.amounts(), node)
            self._order.add(key)

    def fitting(self, need: Resources) -> Iterator[str]:
        """Yield nodes with room for `need`, fullest first. Do not change the index meanwhile."""
        for _, memory, milli_gpus, node in self._order.irange((need.milli_cpus, 0, 0, "")):
            if memory >= need.memory and milli_gpus >= need.milli_gpus:
                yield node
