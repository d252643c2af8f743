"""Containers, by each thing that they are looked up by."""

import itertools
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

from stower.framework.core.model.container import ContainerView, Definition
from stower.framework.core.model.events import Code, Refusal
from stower.framework.core.model.status import Status
from stower.framework.core.state.collections import add_member, remove_member

C = TypeVar("C", bound=ContainerView)
K = TypeVar("K")
ID_LENGTH, SHORT_ID_LENGTH = 64, 12


class ContainerIndex(Generic[C]):
    """The core keeps one index of what it has decided, and the queries one of what is stored."""

    def __init__(self) -> None:
        self.by_key: dict[str, C] = {}  # Only this index and the next have the hidden containers.
        self.by_task: dict[str, C] = {}
        self.by_id: dict[str, C] = {}  # The oldest comes first.
        self.by_name: dict[str, C] = {}
        self.by_user: dict[str, dict[C, None]] = {}
        self.arrays: dict[str, dict[C, None]] = {}
        self._ids: SortedList[str] = SortedList()

    def __iter__(self) -> Iterator[C]:
        return iter(self.by_id.values())

    def __contains__(self, container: ContainerView) -> bool:
        return self.by_key.get(container.definition.key) is container

    def of_user(self, user: str | None) -> Collection[C]:
        """Return a live view, oldest first. None stands for every user."""
        return self.by_id.values() if user is None else self.by_user.get(user, {})

    def has_name(self, name: str) -> bool:
        return name in self.by_name or name in self.arrays

    def with_id_prefix(self, prefix: str) -> Iterator[C]:
        return map(self.by_id.__getitem__, self._ids.irange(prefix, prefix + "\uffff"))

    def find(self, reference: str, user: str | None = None) -> C:
        """Look among a user's containers by id, name or the start of an id, in Docker's order."""

        def is_visible(container: C) -> bool:
            return user is None or container.spec.user == user

        for found in (self.by_id.get(reference), self.by_name.get(reference.removeprefix("/"))):
            if found is not None and is_visible(found):
                return found
        candidates = self.with_id_prefix(reference) if reference else ()
        matches = list(itertools.islice(filter(is_visible, candidates), 2))
        if len(matches) > 1:
            raise Refusal(Code.INVALID, f"multiple IDs found with provided prefix: {reference}")
        if not matches:
            raise Refusal(Code.NOT_FOUND, f"No such container: {reference}")
        return matches[0]

    def get(self, reference: str) -> C:
        """Like `find`, except that a whole id never stands for a name, which anyone can take."""
        if len(reference) == ID_LENGTH and reference not in self.by_id:
            raise Refusal(Code.NOT_FOUND, f"No such container: {reference}")
        return self.find(reference)

    def add(self, container: C) -> None:
        self.by_key[container.definition.key] = container
        if task := container.status.task:
            self.by_task[task] = container
        if not container.status.hidden:
            self.by_id[container.id] = container
            self.by_name[container.name] = container
            self._ids.add(container.id)
            add_member(self.by_user, container.spec.user, container)
            if container.spec.array:
                add_member(self.arrays, container.spec.array, container)

    def remove(self, container: C) -> None:
        self._hide(container)
        _remove_entry(self.by_key, container.definition.key, container)
        _remove_entry(self.by_task, container.status.task, container)

    def set_definition(self, container: C, definition: Definition) -> None:
        before, container.definition = container.definition, definition
        if definition.key != before.key:
            _remove_entry(self.by_key, before.key, container)
            self.by_key[definition.key] = container
        if definition.name != before.name and not container.status.hidden:
            _remove_entry(self.by_name, before.name, container)
            self.by_name[definition.name] = container

    def set_status(self, container: C, status: Status) -> None:
        old_task, task = container.status.task, status.task
        container.status = status
        if task != old_task:
            _remove_entry(self.by_task, old_task, container)
            if task:
                self.by_task[task] = container
        if status.hidden:
            self._hide(container)

    def _hide(self, container: C) -> None:
        if self.by_id.pop(container.id, None) is not None:
            _remove_entry(self.by_name, container.name, container)
            self._ids.remove(container.id)
            remove_member(self.by_user, container.spec.user, container)
            remove_member(self.arrays, container.spec.array, container)


def _remove_entry(index: dict[str, C], key: str, container: C) -> None:
    """One commit may pass a name or a task from one container to another, in either order."""
    if index.get(key) is container:
        del index[key]
