"""Repeats each deletion until the container is gone, and drops acknowledged records."""

from stower.common.model.protocol import Acknowledge, Remove, Removed
from stower.executor.core.events import Delete
from stower.executor.core.state import REPEAT_SECONDS, State


class Removals:
    def __init__(self, state: State) -> None:
        self._state = state
        self._context = state.context
        # The frameworks of these containers wait to hear that they are gone.
        self.asked: dict[str, Remove] = {}

    def resume(self, runtime: str) -> None:
        """After a relist, resume the deletions that the previous executor left undone."""
        unacknowledged = {update.container for update in self._state.updates.values()}
        for name, record in list(self._state.containers.items()):
            unwanted = not record.kept or (record.ephemeral and name not in unacknowledged)
            if unwanted and record.runtime == runtime and name not in self._state.attempts:
                self.delete(name, volumes=True)

    def forget_all(self) -> None:
        """Drop all unacknowledged reports, which are about an instance that was forgotten."""
        for task in list(self._state.updates):
            self.acknowledge(Acknowledge(self._state.node, task=task))
        for container in list(self._state.removals):
            self.acknowledge(Acknowledge(self._state.node, container=container))

    def acknowledge(self, ack: Acknowledge) -> None:
        state = self._state
        if (update := state.updates.get(ack.task)) and update.state.final:
            del state.updates[ack.task]
            self._context.write("tasks", ack.task, None)
            if (record := state.containers.get(update.container)) and record.ephemeral:
                self.delete(record.name, volumes=True)
        if state.removals.pop(ack.container, None):
            self._context.write("removals", ack.container, None)

    def delete(self, name: str, volumes: bool) -> None:
        self._context.emit(Delete(self._state.containers[name].runtime, name, volumes))
        self._context.after(REPEAT_SECONDS, ("delete", name), lambda: self.delete(name, volumes))

    def report(self, name: str, framework: str) -> None:
        self.asked.pop(name, None)
        removed = self._state.removals[name] = Removed(self._state.node, name, framework)
        self._context.write("removals", name, removed)
        self._state.report(removed)
