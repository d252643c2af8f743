"""The containers that have a task or files on one node, and what an affinity may call them."""

from collections.abc import Iterator, Sequence

from stower.framework.core.container import Container
from stower.framework.core.model.rules import Rule

_MOST_KEYS = 16


def values_of(container: Container, affinity: Rule) -> Sequence[str]:
    """What the affinity's pattern is matched against."""
    if affinity.key == "container":
        definition = container.definition
        return (definition.name, definition.id, definition.id[:12])
    return () if affinity.key == "image" else affinity.in_labels(container.spec.labels)


class Residents:
    __slots__ = ("_containers", "_values")

    def __init__(self) -> None:
        self._containers: dict[Container, None] = {}
        self._values: dict[str, tuple[str, ...]] = {}  # Of them all, by an affinity's key. A cache.

    def __iter__(self) -> Iterator[Container]:
        return iter(self._containers)

    def __len__(self) -> int:
        return len(self._containers)

    def add(self, container: Container) -> None:
        self._containers[container] = None
        self._values.clear()

    def remove(self, container: Container) -> None:
        self._containers.pop(container, None)
        self._values.clear()

    def one_was_redefined(self) -> None:
        self._values.clear()

    def may_answer_to(self, affinity: Rule) -> bool:
        """If not, none of them need be looked at."""
        if (values := self._values.get(affinity.key)) is None:
            if len(self._values) >= _MOST_KEYS:
                self._values.clear()
            found = {value for each in self._containers for value in values_of(each, affinity)}
            values = self._values[affinity.key] = tuple(found)
        return affinity.finds(values)
