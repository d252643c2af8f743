"""Sticky volumes. A claim belongs to a slot of a group, so it outlives whoever fills that slot.

A container takes a slot at its first start. If the slot has volumes, they are the container's.
If not, it may go anywhere, and at its launch claims a spare volume of that node or makes one.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stower.common.model.protocol import VOLUME
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect, Outcome, Refusal
from stower.framework.core.model.shared import Key, SharedRecord, Slot
from stower.framework.core.placement.filters import spare_for
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties

MOST_COMPARED = 32  # Of a group's vacant slots.


@dataclass(slots=True)
class _Group:
    slots: set[Slot] = field(default_factory=set)
    vacant: dict[Slot, None] = field(default_factory=dict)
    last_held: dict[str, Slot] = field(default_factory=dict)  # By a container's name.


class Claims:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        catalog: Catalog,
        ties: Ties,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._catalog = catalog
        self._ties = ties
        self._volumes: dict[Slot, dict[str, str]] = {}  # Their own names, by their sticky ones.
        self._claims: dict[Key, SharedRecord] = {}
        self._groups: dict[tuple[str, str], _Group] = {}  # By user and name.
        self._members: dict[Slot, dict[Container, None]] = {}
        self._spares: dict[Key, tuple[Account, SharedRecord]] = {}
        self._spare_nodes: dict[tuple[str, str], dict[Account, None]] = {}  # By family.
        self._picks: dict[Container, tuple[Account, dict[str, Key | None]]] = {}  # Of plans.
        self._picked: set[Key] = set()
        self._changed: dict[Slot, None] = {}
        registry.listeners.append(self._index_member)
        ledger.plan_listeners.append(self._plan)
        ties.listeners.append(self._index_volume)
        for key in catalog.shared:
            self._index_volume(key)
        for container in registry:
            self._index_member(container)

    # Slots.

    def check(self, container: Container) -> None:
        """Refuse to start a second container in one slot."""
        slot = container.spec.sticky and self._fixed_slot(container)
        if slot and (other := self._filler(slot, but=container)):
            raise Refusal(
                Outcome.CONFLICT,
                f"{other.name} has the sticky volumes of {slot.group}/{slot.number}; stop it first",
            )

    def join(self, container: Container) -> None:
        """It is about to be queued."""
        if container.spec.sticky:
            slot = self.slot_for(container)
            self._registry.change(container, slot=slot, claimed=self.claimed(container, slot))
            for _, name in container.status.claimed:
                record = self._catalog.shared[VOLUME, name]
                if record.holder != container.name:
                    self._catalog.add(replace(record, holder=container.name))

    def slot_for(self, container: Container) -> Slot:
        """One that has volumes and no container goes before a new one; its namesake's, first."""
        if slot := self._fixed_slot(container):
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

    def _fixed_slot(self, container: Container) -> Slot | None:
        spec = container.spec
        own = Slot(spec.user, container.group, spec.index) if spec.array else None
        return container.status.slot or own

    def _filler(self, slot: Slot, but: Container | None = None) -> Container | None:
        members = (each for each in self._members.get(slot, ()) if each is not but)
        return next((each for each in members if each.wanted or each.status.start_again), None)

    def _remoteness(self, slot: Slot, container: Container) -> tuple[bool, bool, bool, int]:
        records = [self._catalog.shared[VOLUME, n] for _, n in self.claimed(container, slot)]
        accounts = [self._ledger.account(each.node) for each in records if each.node]
        return (
            not records,
            not all(each.ready and not each.draining for each in accounts),
            not all(each.book.fits(container.spec.resources) for each in accounts),
            slot.number,
        )

    def _index_member(self, container: Container) -> None:
        if (slot := container.status.slot) is not None:
            members = self._members.setdefault(slot, {})
            members[container] = None
            if container.status.removal is Removal.UNCONFIRMED:
                del members[container]
            self._index_slot(slot)

    def _index_slot(self, slot: Slot) -> _Group:
        key = (slot.user, slot.group)
        group = self._groups.get(key) or self._groups.setdefault(key, _Group())
        group.slots.add(slot)
        group.vacant.pop(slot, None)
        if not (self._members.get(slot) or self._volumes.get(slot)):
            self._members.pop(slot, None)
            self._volumes.pop(slot, None)
            group.slots.remove(slot)
            if not group.slots:
                del self._groups[key]
        elif not self._filler(slot):
            group.vacant[slot] = None
        return group

    def follow(self, reconsider: Callable[[Container], object]) -> None:
        """Tell those in a slot of the volumes that it has gained or lost in this step."""
        changed, self._changed = self._changed, {}
        for slot in changed:
            for member in list(self._members.get(slot, ())):
                claimed = self.claimed(member, slot)
                if claimed != member.status.claimed and not member.status.node:
                    self._registry.change(member, claimed=claimed)
                    reconsider(member)

    # Volumes.

    def nodes_with_spares(self, templates: Iterable[SharedRecord]) -> Iterable[Account]:
        return (node for each in templates for node in self._spare_nodes.get(each.family, ()))

    def _index_volume(self, key: Key) -> None:
        if key[0] != VOLUME:
            return
        record = self._catalog.shared.get(key)
        claim = record if record and record.claim else None
        if claim is not self._claims.get(key):
            self._index_claim(self._claims.pop(key, None), claim)
        self._drop_spare(key)
        if record and record.node and not (claim or key in self._picked or self._ties.writers(key)):
            account = self._ledger.account(record.node)
            self._spares[key] = (account, record)
            account.spares.setdefault(record.family, {})[record.name] = record
            self._spare_nodes.setdefault(record.family, {})[account] = None

    def _index_claim(self, old: SharedRecord | None, new: SharedRecord | None) -> None:
        if old and old.claim:
            del self._volumes[old.claim][old.family[1]]
            self._index_slot(old.claim).last_held.pop(old.holder, None)
            self._changed[old.claim] = None
        if new and new.claim:
            self._claims[new.key] = new
            self._volumes.setdefault(new.claim, {})[new.family[1]] = new.name
            self._index_slot(new.claim).last_held[new.holder] = new.claim
            self._changed[new.claim] = None

    def _drop_spare(self, key: Key) -> None:
        if key in self._spares:
            account, record = self._spares.pop(key)
            del account.spares[record.family][record.name]
            if not account.spares[record.family]:
                del account.spares[record.family], self._spare_nodes[record.family][account]
                if not self._spare_nodes[record.family]:
                    del self._spare_nodes[record.family]

    def _plan(self, container: Container, account: Account | None) -> None:
        """Keep a spare volume for it, or else room on the disk, so that later plans see that."""
        if account is None and container in self._picks:
            planned, picks = self._picks.pop(container)
            for name, key in picks.items():
                self._ledger.set_volume(planned, (container, name), 0)
                if key is not None:
                    self._picked.remove(key)
                    self._index_volume(key)
        elif account is not None and (templates := container.unclaimed):
            picks = {}
            for template in templates:
                spare = spare_for(template, account)
                picks[template.name] = spare.key if spare else None
                if spare is None:
                    self._ledger.set_volume(
                        account, (container, template.name), template.terms.size
                    )
                else:
                    self._picked.add(spare.key)
                    self._drop_spare(spare.key)
            self._picks[container] = (account, picks)

    def take(self, container: Container) -> None:
        """It is being launched where it was planned: claim what was kept for it."""
        if container not in self._picks or (slot := container.status.slot) is None:
            return
        account, picks = self._picks[container]
        for template in container.unclaimed:
            key = picks[template.name]
            spare = self._catalog.shared.get(key) if key else None
            if spare is None or spare.node != account.name:
                spare = self._new(template, slot, container, account)
            self._catalog.add(replace(spare, claim=slot, holder=container.name))
        self._registry.change(container, claimed=self.claimed(container, slot))

    def _new(
        self, template: SharedRecord, slot: Slot, container: Container, account: Account
    ) -> SharedRecord:
        stem = f"{template.name[:100]}.{slot.group[:100]}.{slot.number}"
        names = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
        name = next(each for each in names if not self._catalog.exists((VOLUME, each)))
        return replace(
            template,
            name=name,
            id=hashlib.sha256(f"{container.status.task}/{name}".encode()).hexdigest(),
            created_at=self._context.now,
            node=account.name,
            tentative=True,
        )
