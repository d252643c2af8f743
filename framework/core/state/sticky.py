"""The index of sticky volumes. A claim belongs to a slot, so it outlives whoever fills the slot.

A container takes a slot of its group at its first start. If the slot has volumes, they are the
container's. If not, the container may go anywhere, and at its launch it claims a spare volume of
that node or has one made.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stower.common.model.protocol import VOLUME
from stower.framework.core.model.shared import Family, Key, SharedRecord, Slot
from stower.framework.core.state.catalog import Catalog
from stower.framework.core.state.changes import ChangeLog
from stower.framework.core.state.collections import add_member, remove_member
from stower.framework.core.state.colocation import ColocationIndex
from stower.framework.core.state.container import Container
from stower.framework.core.state.groups import GroupKey
from stower.framework.core.state.ledger import Ledger
from stower.framework.core.state.node import NodeState

MOST_COMPARED = 32  # So many of a group's vacant slots are compared.
Picks = dict[str, Key | None]  # For each sticky mount, the spare volume, or None for a new one.


@dataclass(slots=True)
class _Group:
    slots: set[Slot] = field(default_factory=set)
    vacant: dict[Slot, None] = field(default_factory=dict)
    last_held: dict[str, Slot] = field(default_factory=dict)  # The key is a container's name.


class StickyIndex:
    def __init__(
        self, changes: ChangeLog, ledger: Ledger, catalog: Catalog, colocation: ColocationIndex
    ) -> None:
        self._changes = changes
        self._ledger = ledger
        self._catalog = catalog
        self._colocation = colocation
        self.members: dict[Slot, dict[Container, None]] = {}
        self.picks: dict[Container, Picks] = {}  # These are kept for the containers with a plan.
        self._volumes: dict[Slot, dict[str, str]] = {}  # Their own names, by their sticky names.
        self._claimed: dict[Key, SharedRecord] = {}
        self._groups: dict[GroupKey, _Group] = {}
        self._spares: dict[Key, tuple[NodeState, SharedRecord]] = {}
        self._spare_nodes: dict[Family, dict[NodeState, None]] = {}
        self._picked: set[Key] = set()

    # Look-ups.

    def fixed_slot(self, container: Container) -> Slot | None:
        """Return the slot that a container has had before, or that its index in an array names."""
        spec = container.spec
        if container.status.slot is None and spec.array:
            return Slot(spec.user, container.group, spec.index)
        return container.status.slot

    def filler(self, slot: Slot, but: Container | None = None) -> Container | None:
        members = (each for each in self.members.get(slot, ()) if each is not but)
        return next((each for each in members if each.wanted or each.starts_again), None)

    def slot_for(self, container: Container) -> Slot:
        """Prefer the slot of the container's namesake, then any vacant slot, then a new one."""
        if slot := self.fixed_slot(container):
            return slot
        key = (container.spec.user, container.group)
        group = self._groups.get(key) or _Group()
        if (slot := group.last_held.get(container.name)) and slot in group.vacant:
            return slot
        if group.vacant:
            vacant = itertools.islice(group.vacant, MOST_COMPARED)
            return min(vacant, key=lambda each: self._remoteness(each, container))
        slots = (Slot(*key, number) for number in itertools.count(len(group.slots)))
        return next(each for each in slots if each not in group.slots)

    def claimed(self, container: Container, slot: Slot) -> tuple[tuple[str, str], ...]:
        volumes = self._volumes.get(slot, {})
        return tuple((t.name, volumes[t.name]) for t in container.spec.sticky if t.name in volumes)

    def nodes_with_spares(self, templates: Iterable[SharedRecord]) -> Iterator[NodeState]:
        return (node for each in templates for node in self._spare_nodes.get(each.family, ()))

    def _remoteness(self, slot: Slot, container: Container) -> tuple[bool, bool, bool, int]:
        records = [self._catalog.shared[VOLUME, n] for _, n in self.claimed(container, slot)]
        nodes = [self._ledger.node(each.node) for each in records if each.node]
        return (
            not records,
            any(not node.ready or node.draining or node.disk_pressure for node in nodes),
            not all(node.resources.fits(container.spec.resources) for node in nodes),
            slot.number,
        )

    # Updates.

    def update_member(self, container: Container, slot: Slot) -> None:
        if container.status.hidden:
            remove_member(self.members, slot, container)
        else:
            add_member(self.members, slot, container)
        self._update_slot(slot)

    def update_volume(self, key: Key) -> None:
        record = self._catalog.shared.get(key)
        claimed = record if record and record.claim else None
        if claimed is not self._claimed.get(key):
            self._update_claim(self._claimed.pop(key, None), claimed)
        self._drop_spare(key)
        is_taken = claimed or key in self._picked or self._colocation.writers(key)
        if record and record.node and not is_taken:
            node = self._ledger.ensure(record.node)
            self._spares[key] = (node, record)
            node.spares.setdefault(record.family, {})[record.name] = record
            add_member(self._spare_nodes, record.family, node)

    def reserve(self, container: Container, node: NodeState) -> None:
        """Keep a spare volume, or else room on the disk, for each sticky mount of a plan."""
        picks = self.picks[container] = {}
        for template in container.unclaimed:
            if (spare := node.spare_for(template)) is None:
                picks[template.name] = None
                self._ledger.set_volume(node, (container, template.name), template.terms.size)
            else:
                picks[template.name] = spare.key
                self._picked.add(spare.key)
                self._drop_spare(spare.key)

    def release(self, container: Container, node: NodeState) -> None:
        for name, key in self.picks.pop(container).items():
            self._ledger.set_volume(node, (container, name), 0)
            if key is not None:
                self._picked.remove(key)
                self.update_volume(key)

    def _update_slot(self, slot: Slot) -> _Group:
        key = (slot.user, slot.group)
        if key not in self._groups:
            self._groups[key] = _Group()
        group = self._groups[key]
        group.slots.add(slot)
        group.vacant.pop(slot, None)
        if not (self.members.get(slot) or self._volumes.get(slot)):
            self._volumes.pop(slot, None)
            group.slots.remove(slot)
            if not group.slots:
                del self._groups[key]
        elif not self.filler(slot):
            group.vacant[slot] = None
        return group

    def _update_claim(self, old: SharedRecord | None, new: SharedRecord | None) -> None:
        if old and old.claim:
            del self._volumes[old.claim][old.family[1]]
            self._update_slot(old.claim).last_held.pop(old.holder, None)
            self._changes.slots.add(old.claim)
        if new and new.claim:
            self._claimed[new.key] = new
            self._volumes.setdefault(new.claim, {})[new.family[1]] = new.name
            self._update_slot(new.claim).last_held[new.holder] = new.claim
            self._changes.slots.add(new.claim)

    def _drop_spare(self, key: Key) -> None:
        if key in self._spares:
            node, record = self._spares.pop(key)
            del node.spares[record.family][record.name]
            if not node.spares[record.family]:
                del node.spares[record.family]
                remove_member(self._spare_nodes, record.family, node)
