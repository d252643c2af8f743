"""Images: what the nodes have, under the names that are stored."""

from collections.abc import Iterable

from stower.common.model.protocol import IMAGE
from stower.framework.core.model.spec import Spec
from stower.framework.core.model.viewer import Viewer
from stower.framework.core.queries.image_view import ImageView
from stower.framework.core.queries.stored import StoredRecords
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.image_names import ImageNames


class ImageQueries:
    def __init__(self, state: ClusterState, stored: StoredRecords) -> None:
        self._ledger = state.ledger
        self._containers = stored.containers
        self._inventory = state.inventory
        self._names = ImageNames(state.inventory, stored.tags)
        # These take and return plain values already.
        self.ids = self._names.ids
        self.rival_nodes = self._names.rival_nodes
        self.digest_of = self._names.digest_of
        self.tag = self._names.tag
        self.owner = self._names.owner
        self.shared_with = self._names.shared_with
        self.admits = self._names.admits
        self.is_current = self._names.is_current
        self.current_names = self._names.current_names
        self.are_same = state.inventory.are_same
        self.outdated_names = self._names.outdated_names
        self.names = state.inventory.names
        self.ids_by_node = state.inventory.ids_by_node

    def seen_by(self, viewer: Viewer) -> ImageView:
        own = self._containers.of_user(viewer.name)
        return ImageView(self._names, self._inventory, viewer, own)

    def all_names(self) -> list[str]:
        return list(self._inventory.named)

    def all_ids(self) -> list[str]:
        return list(self._inventory.by_id)

    def has_tag(self, name: str) -> bool:
        return name in self._names.tags

    def named(self, name: str) -> dict[str, str]:
        """Return, for each node that has a full name, the id that the name stands for there."""
        return {node.name: each for node, each in self._inventory.named.get(name, {}).items()}

    def holders(self, ids: Iterable[str], fingerprint: str = "") -> list[str]:
        return [node.name for node in self._inventory.holders(ids, fingerprint)]

    def on_node(self, name: str) -> set[str]:
        """Return the ids of a node's images."""
        return {image_id for kind, image_id in self._ledger.node(name).inventory if kind == IMAGE}

    def copy_to_name(self, node_name: str, spec: Spec) -> tuple[str | None, str]:
        """Return the id of a container's image on a node, and the name that it should get there."""
        node = self._ledger.node(node_name)
        image_id = node.held_image(spec.image_ids, spec.image_fingerprint)
        return image_id, self._names.name_to_give(node, spec)
