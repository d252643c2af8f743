"""Networks and volumes: the records that users made through us, and the copies that nodes have."""

from collections import Counter

from stower.common.model.protocol import VOLUME, Holding
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.shared import Key, SharedRecord, VolumeState
from stower.framework.core.state.collections import add_count, add_member, remove_member
from stower.framework.core.state.ledger import Ledger
from stower.framework.core.state.node import NodeState


class Catalog:
    """Changes go through `ClusterState`, which keeps the other indexes in step."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.shared: dict[Key, SharedRecord] = {}
        self.owned: Counter[str] = Counter()  # How many records each user has.
        self.holders: dict[Key, dict[NodeState, Holding]] = {}
        self.abandoned: dict[str, dict[str, None]] = {}  # The names of volumes, by node.
        self._bound: dict[str, dict[Key, None]] = {}  # The records that name each node.

    def bound_to(self, node: str) -> list[SharedRecord]:
        return [self.shared[key] for key in self._bound.get(node, ())]

    def has_records_on(self, node: str) -> bool:
        return node in self._bound

    def used_by(self, container: ContainerView) -> list[SharedRecord]:
        return [self.shared[key] for key in container.uses if key in self.shared]

    def copies(self, key: Key) -> dict[NodeState, Holding]:
        """Return the copies of a network or volume on all nodes, save the abandoned ones."""
        return {
            node: holding
            for node, holding in self.holders.get(key, {}).items()
            if key[0] != VOLUME or key[1] not in self.abandoned.get(node.name, ())
        }

    def exists(self, key: Key) -> bool:
        return key in self.shared or bool(self.copies(key))

    def volume_state(self, record: SharedRecord) -> VolumeState:
        if not record.node:
            return VolumeState.UNPLACED
        node = self._ledger.node(record.node)
        if node.gone:
            return VolumeState.LOST
        if not (node.ready and node.info) or record.runtime in node.info.runtimes_down:
            return VolumeState.UNREACHABLE
        if record.key in node.inventory:
            return VolumeState.READY
        return VolumeState.LOST if record.made else VolumeState.PENDING

    def set_record(self, key: Key, record: SharedRecord | None) -> None:
        if (old := self.shared.get(key)) is not None:
            remove_member(self._bound, old.node, key)
            add_count(self.owned, old.owner, -1)
        if record is None:
            self.shared.pop(key, None)
        else:
            self.shared[key] = record
            add_member(self._bound, record.node, key)
            add_count(self.owned, record.owner, 1)

    def set_copy(self, node: NodeState, key: Key, holding: Holding | None) -> None:
        if node.inventory.pop(key, None) is not None:
            del self.holders[key][node]
            if not self.holders[key]:
                del self.holders[key]
        if holding is not None:
            node.inventory[key] = holding
            self.holders.setdefault(key, {})[node] = holding
