"""Which images a node that is short of disk can give up, since they can be fetched again."""

from collections.abc import Iterable

from stower.common.model.protocol import IMAGE, Holding
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.node import NodeState


def spare_images(state: ClusterState, node: NodeState, candidates: Iterable[str]) -> list[str]:
    """Return the ids of the candidates that may be removed from the node, the oldest first."""
    if not state.ledger.complete:  # A container or an image's name may not be known yet.
        return []
    held = {
        each: node.inventory[IMAGE, each] for each in candidates if (IMAGE, each) in node.inventory
    }
    spare = [each for each in held if _can_be_fetched_again(state, node, each, held[each])]
    needed = _needed_images(state, node) if spare else set()
    unneeded = (each for each in spare if needed.isdisjoint((each, held[each].fingerprint)))
    return sorted(unneeded, key=lambda each: held[each].created)


def _can_be_fetched_again(
    state: ClusterState, node: NodeState, image_id: str, holding: Holding
) -> bool:
    """The image must outlive its removal, and so must each name that the node has for it."""
    inventory, images = state.inventory, state.images
    copies = [
        other.inventory[IMAGE, other_id]
        for other in inventory.holders([image_id], holding.fingerprint)
        if other is not node and _keeps_images(state, other)
        if (other_id := other.held_image([image_id], holding.fingerprint))
    ]
    tags = [name for name in holding.names if "@" not in name]
    in_registry = {tag for tag in tags if image_id in images.ids(tag) and images.digest_of(tag)}
    elsewhere = {name for copy in copies for name in copy.names}
    has_source = bool(copies or in_registry or holding.in_registry)
    return has_source and all(tag in in_registry or tag in elsewhere for tag in tags)


def _keeps_images(state: ClusterState, node: NodeState) -> bool:
    """A node that is short of disk itself may be removing the same image."""
    may_go = node.disk_pressure or node.draining or node.leaving or node.is_bought
    return node.name in state.ledger.engines and not may_go


def _needed_images(state: ClusterState, node: NodeState) -> set[str]:
    """Return the ids and fingerprints of the images of containers that are, or may come, here."""
    needed: set[str] = set()
    for container in state.containers:
        spec, status = container.spec, container.status
        if status.node == node.name or not status.has_files:
            needed.update(spec.image_ids, [spec.image_fingerprint])
    return needed - {""}
