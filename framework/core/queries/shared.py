"""Networks and volumes: the stored records, and the copies that nodes have."""

from stower.common.model.protocol import Holding
from stower.framework.core.model.shared import Key, SharedRecord, VolumeState
from stower.framework.core.placement.admission import check_unused
from stower.framework.core.queries.stored import StoredRecords
from stower.framework.core.state.cluster import ClusterState


class SharedQueries:
    def __init__(self, state: ClusterState, stored: StoredRecords) -> None:
        self._state = state
        self._catalog = state.catalog
        self._records = stored.shared

    def record(self, key: Key) -> SharedRecord | None:
        return self._records.get(key)

    def copies(self, key: Key) -> dict[str, Holding]:
        """Return what each node that has the network or volume says of it."""
        return {node.name: holding for node, holding in self._catalog.copies(key).items()}

    def exists(self, key: Key) -> bool:
        return key in self._records or bool(self._catalog.copies(key))

    def names(self, kind: str) -> list[str]:
        keys = (*self._records, *self._catalog.holders)
        return sorted({name for each, name in keys if each == kind})

    def owners(self) -> list[str]:
        return list(self._catalog.owned)

    def volume_state(self, record: SharedRecord) -> VolumeState:
        return self._catalog.volume_state(record)

    # The answers below count what is still being stored too. They are for checks, not for showing.

    def count_owned(self, user: str) -> int:
        return self._catalog.owned[user]

    def check_unused(self, key: Key, abandon: bool) -> None:
        """Raise the Refusal that a removal would get."""
        check_unused(self._state, key, abandon)
