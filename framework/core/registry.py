"""Every container, by each thing that it is looked up by. All changes to one go through here."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace
from sortedcontainers import SortedList

from stower.common.model.protocol import VOLUME, Kill
from stower.common.model.resources import NO_CLAIM
from stower.common.model.values import EMPTY
from stower.common.runtime.step import Context
from stower.framework.core.container import Container, Definition, Phase, Removal, Status
from stower.framework.core.model.events import Effect, Notice, Outcome, Refusal
from stower.framework.core.model.spec import Spec
from stower.framework.core.residents import Residents

Groups = dict[str, dict[Container, None]]  # Members, by the group's name.

_NOWHERE = Status(removal=Removal.UNCONFIRMED)  # In no index, and counted in no phase.


class Registry:
    def __init__(
        self,
        context: Context[Effect],
        definitions: Mapping[str, Definition],
        statuses: Mapping[str, Status],
    ) -> None:
        self._context = context
        self.by_id: dict[str, Container] = {}  # Those that users see, oldest first.
        self.by_name: dict[str, Container] = {}
        self.by_key: dict[str, Container] = {}  # With those whose removal is unconfirmed.
        self.by_task: dict[str, Container] = {}
        self.phases: Counter[tuple[Phase, bool]] = Counter()  # Of those seen, and whether paused.
        self.weights: Counter[str | None] = Counter()  # By user, and under None of all.
        self._users: Groups = {}
        self.arrays: Groups = {}
        self.gangs: Groups = {}
        self._by_node: defaultdict[str, Residents] = defaultdict(Residents)
        self._leaving: dict[Container, None] = {}
        self._ids: SortedList[str] = SortedList()
        self.listeners: list[Callable[[Container], object]] = []  # Told of every change.
        for definition in definitions.values():
            self._index(Container(definition, statuses.get(definition.id, Status())))

    def __iter__(self) -> Iterator[Container]:
        return iter(self.by_id.values())

    def on_node(self, node: str) -> list[Container]:
        return list(self._by_node.get(node, ()))

    def residents(self, node: str) -> Residents:
        """It stays up to date."""
        return self._by_node[node]

    def leaving(self) -> list[Container]:
        """Those whose removal was asked for, and that users still see."""
        return list(self._leaving)

    def nodes(self) -> list[str]:
        return [name for name, containers in self._by_node.items() if containers]

    def of_user(self, user: str | None) -> Collection[Container]:
        """Oldest first. None stands for everyone."""
        return self.by_id.values() if user is None else self._users.get(user, {})

    def get(self, reference: str) -> Container:
        """For a command. A whole id never stands for a name, which anyone might have taken."""
        if len(reference) == 64 and reference not in self.by_id:
            raise Refusal(Outcome.NOT_FOUND, f"No such container: {reference}")
        return self.find(reference)

    def find(self, reference: str, user: str | None = None) -> Container:
        """By id, name or the unique beginning of an id, in Docker's order, among a user's."""

        def is_seen(each: Container) -> bool:
            return user is None or each.spec.user == user

        for found in (self.by_id.get(reference), self.by_name.get(reference.removeprefix("/"))):
            if found is not None and is_seen(found):
                return found
        ids = self._ids.irange(reference, reference + "\uffff") if reference else ()
        matches = list(itertools.islice(filter(is_seen, map(self.by_id.__getitem__, ids)), 2))
        if len(matches) > 1:
            raise Refusal(Outcome.INVALID, f"multiple IDs found with provided prefix: {reference}")
        if not matches:
            raise Refusal(Outcome.NOT_FOUND, f"No such container: {reference}")
        return matches[0]

    def has_id_like(self, other: str) -> bool:
        """Tasks and names on nodes are made from the start of an id, so that must be unique."""
        return any(
            each[:12] == other[:12] for each in self._ids.irange(other[:12], other[:12] + "\uffff")
        )

    def has_name(self, name: str) -> bool:
        return name in self.by_name or name in self.arrays

    def check_name(self, name: str, spec: Spec) -> None:
        """For a container with this spec."""
        if name in self.arrays:
            raise Refusal(Outcome.CONFLICT, f'Conflict. The name "{name}" is that of an array.')
        if (holder := self.by_name.get(name)) and not spec.knows(holder.spec):
            raise Refusal(
                Outcome.CONFLICT, f'Conflict. The name "{name}" is in use by another user.'
            )
        if holder and holder.removal_due and holder.status.readers:
            raise Refusal(
                Outcome.CONFLICT,
                f'Conflict. The container name "/{name}" is still in use: that container has '
                "ended, and is removed once a `logs -f` or an attached client has read its output.",
            )
        if holder:
            raise Refusal(
                Outcome.CONFLICT,
                f'Conflict. The container name "/{name}" is already in use by container '
                f'"{holder.id}". You have to remove (or rename) that container to be able to '
                "reuse that name.",
            )

    def add(self, definition: Definition) -> Container:
        container = Container(definition, Status())
        self._index(container)
        self._context.write("containers", definition.id, definition)
        self._changed(container)
        return container

    def redefine(self, container: Container, **changes: object) -> None:
        old_name = container.name
        self._weigh(container, -1)
        container.definition = replace(container.definition, **changes)
        self._weigh(container, 1)
        if container.name != old_name:
            self.by_name[container.name] = self.by_name.pop(old_name)
        if container.status.node:
            self._by_node[container.status.node].one_was_redefined()
        self._context.write("containers", container.id, container.definition)
        self._changed(container)

    def change(self, container: Container, **changes: object) -> None:
        status = replace(before := container.status, **changes)
        if status != before:
            container.status = status
            self._relink(container, before, status)
            self._context.write("statuses", container.id, status)
            self._changed(container)

    def move_off(self, container: Container, **changes: object) -> None:
        """Stop it, so that it can join the queue again once it has ended."""
        kill = Kill(container.status.node, container.status.task, 0, container.spec.grace())
        self.change(container, moving=True, kill=kill, **changes)
        self._context.emit(kill)

    def leave_behind(self, container: Container) -> Container:
        """Split off what it has on its node, task and all, as a container that awaits removal."""
        definition, status = container.definition, container.status
        number = status.attempts
        key = f"{definition.name[:100]}.{definition.id[:12]}-{number}"
        remnant = Spec(  # It may still be writing to its volumes.
            definition.spec.image,
            definition.spec.resources,
            uses=tuple(each for each in container.uses if each[0] == VOLUME),
            writes=container.writes,
        )
        self.redefine(container, key=key)
        self.by_key[key] = container
        self.change(
            container,
            node="",
            instance="",
            on_node=False,
            task="",
            claim=NO_CLAIM,
            kill=None,
            signals=(),
            moving=False,
            deadline=0.0,
            pid=0,
            paused=False,
            health="",
            details=EMPTY,
        )
        remains = Container(
            replace(
                definition,
                id=f"{definition.id}.{number}",
                spec=remnant,
            ),
            replace(
                status,
                phase=status.phase if status.task else Phase.EXITED,
                removal=Removal.UNCONFIRMED,
                stopped=True,
                start_again=False,
                moving=False,
                slot=None,
                claimed=(),
            ),
        )
        self._index(remains)
        self._context.write("containers", remains.id, remains.definition)
        self._context.write("statuses", remains.id, remains.status)
        self._changed(remains)
        return remains

    def hide(self, container: Container) -> None:
        """It is gone as far as users are concerned."""
        if self.by_id.pop(container.id, None) is not None:
            del self.by_name[container.name]
            self._ids.remove(container.id)
            for groups, name in self._groups_of(container):
                del groups[name][container]
                if not groups[name]:
                    del groups[name]
            self.change(container, removal=Removal.UNCONFIRMED)
            self.notify(container, "destroy")

    def forget(self, container: Container) -> None:
        self.hide(container)
        self._relink(container, container.status, _NOWHERE)
        del self.by_key[container.definition.key]
        self._weigh(container, -1)
        self._context.write("containers", container.id, None)
        self._context.write("statuses", container.id, None)
        self._changed(container)

    def has(self, container: Container) -> bool:
        """Whether or not users still see it."""
        return self.by_key.get(container.definition.key) is container

    def notify(self, container: Container, action: str, **attributes: str) -> None:
        if container.status.removal is Removal.UNCONFIRMED and action != "destroy":
            return  # Its user has heard the last of it.
        now = self._context.now
        self._context.emit(Notice(action, now, container.definition, container.status, attributes))

    def _changed(self, container: Container) -> None:
        for listener in self.listeners:
            listener(container)

    def _index(self, container: Container) -> None:
        self.by_key[container.definition.key] = container
        self._weigh(container, 1)
        self._relink(container, _NOWHERE, container.status)
        if container.status.removal is not Removal.UNCONFIRMED:
            self.by_id[container.id] = self.by_name[container.name] = container
            self._ids.add(container.id)
            for groups, name in self._groups_of(container):
                groups.setdefault(name, {})[container] = None

    def _weigh(self, container: Container, sign: int) -> None:
        weight = sign * container.spec.weight
        self.weights[None] += weight
        self.weights[container.spec.user] += weight

    def _groups_of(self, container: Container) -> Iterator[tuple[Groups, str]]:
        yield self._users, container.spec.user
        if container.spec.array:
            yield self.arrays, container.spec.array
        if container.spec.gang:
            yield self.gangs, container.spec.gang.name

    def _relink(self, container: Container, old: Status, new: Status) -> None:
        if old.phase is not new.phase or old.paused != new.paused or old.removal is not new.removal:
            self.phases[old.phase, old.paused] -= old.removal is not Removal.UNCONFIRMED
            self.phases[new.phase, new.paused] += new.removal is not Removal.UNCONFIRMED
            self._leaving.pop(container, None)
            if new.removal is Removal.ASKED:
                self._leaving[container] = None
        if old.task != new.task:
            self.by_task.pop(old.task, None)
            if new.task:
                self.by_task[new.task] = container
        if old.node != new.node:
            if old.node:
                self._by_node[old.node].remove(container)
            if new.node:
                self._by_node[new.node].add(container)
