"""The records as the store has them. The core's own state is ahead of them by the steps that are
being committed, and a crash would take those steps back. So what users are shown comes from here.
"""

from collections import Counter

from sortedcontainers import SortedDict

from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import Value, replace
from stower.common.runtime.step import Writes
from stower.framework.core.model.container import ContainerView, Definition
from stower.framework.core.model.images import Tag
from stower.framework.core.model.machines import MachineRecord, PoolRecord
from stower.framework.core.model.saved import Saved
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.model.status import Desired, Phase, Status
from stower.framework.core.state.collections import add_member, remove_member
from stower.framework.core.state.container_index import ContainerIndex

_WaitingKey = tuple[int, int, str]  # This is `ContainerView.rank`, and then the id.


class StoredRecords:
    def __init__(self, saved: Saved) -> None:
        self.commits = 0
        self.containers: ContainerIndex[ContainerView] = ContainerIndex()
        self.phases: Counter[tuple[Phase, bool]] = Counter()  # The flag says whether it is paused.
        self.waiting: dict[str, SortedDict[_WaitingKey, ContainerView]] = {}  # By user.
        self.on_node: dict[str, dict[ContainerView, None]] = {}
        self.claimed_on: dict[str, Resources] = {}  # By node.
        self.claimed_by: dict[str, Resources] = {}  # By user.
        self.shared = {record.key: record for record in saved.shared.values()}
        self.tags = dict(saved.tags)
        self.machines = dict(saved.machines)
        self.pool = saved.pool
        self._by_id: dict[str, ContainerView] = {}  # This has the hidden containers too.
        for definition in saved.containers.values():
            self._add(ContainerView(definition, saved.statuses.get(definition.id, Status())))

    def apply(self, writes: Writes) -> None:
        """The loop calls this after a commit, and before it carries out the commit's effects."""
        self.commits += 1
        for (table, key), value in writes.items():
            match value:
                case Status():
                    self._set_status(key, value)
                case Definition():
                    self._set_definition(value, writes.get(("statuses", key)))
                case SharedRecord():
                    self.shared[value.key] = value
                case Tag():
                    self.tags[key] = value
                case MachineRecord():
                    self.machines[key] = value
                case PoolRecord():
                    self.pool = value
                case None:
                    self._delete(table, key)

    def _delete(self, table: str, key: str) -> None:
        if table == "containers" and (container := self._by_id.pop(key, None)):
            self._count(container, -1)
            self.containers.remove(container)
            container.status = replace(container.status, desired=Desired.REMOVE, hidden=True)
        elif table == "shared":
            kind, _, name = key.partition("/")
            self.shared.pop((kind, name), None)
        elif table == "tags":
            self.tags.pop(key, None)
        elif table == "machines":
            self.machines.pop(key, None)

    def _add(self, container: ContainerView) -> None:
        self._by_id[container.id] = container
        self.containers.add(container)
        self._count(container, 1)

    def _set_definition(self, definition: Definition, status: Value | None) -> None:
        if (container := self._by_id.get(definition.id)) is None:
            self._add(ContainerView(definition, status if isinstance(status, Status) else Status()))
        else:
            self._count(container, -1)
            self.containers.set_definition(container, definition)
            self._count(container, 1)

    def _set_status(self, container_id: str, status: Status) -> None:
        container = self._by_id.get(container_id)
        if container is not None and container.status is not status:
            self._count(container, -1)
            self.containers.set_status(container, status)
            self._count(container, 1)

    def _count(self, container: ContainerView, sign: int) -> None:
        status, user = container.status, container.spec.user
        if not status.hidden:
            self.phases[status.public_phase, status.paused] += sign
        if status.is_waiting:
            self._count_waiting(container, sign)
        if node := status.node:
            if sign > 0:
                add_member(self.on_node, node, container)
            else:
                remove_member(self.on_node, node, container)
        if claimed := status.claim.resources:
            _add_resources(self.claimed_on, node, claimed, sign)
            if not container.is_remnant:
                _add_resources(self.claimed_by, user, claimed, sign)

    def _count_waiting(self, container: ContainerView, sign: int) -> None:
        user, key = container.spec.user, (*container.rank, container.id)
        if sign < 0:
            del self.waiting[user][key]
            if not self.waiting[user]:
                del self.waiting[user]
        elif user in self.waiting:
            self.waiting[user][key] = container
        else:
            self.waiting[user] = SortedDict({key: container})


def _add_resources(sums: dict[str, Resources], key: str, amount: Resources, sign: int) -> None:
    before = sums.pop(key, NOTHING)
    if after := before + amount if sign > 0 else before - amount:
        sums[key] = after
