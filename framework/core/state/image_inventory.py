"""Which images the nodes have, and which are being copied between them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stower.common.model.protocol import IMAGE, Holding
from stower.framework.core.model.spec import Spec
from stower.framework.core.state.ledger import Ledger
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import Requirements


@dataclass(slots=True)
class ImageCopy:
    need: Requirements
    spec: Spec
    source: NodeState | None = None  # This is None while the copy waits for its turn.


class ImageInventory:
    """One image may have several ids, since each kind of image store computes its own."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.copies: dict[tuple[NodeState, str], ImageCopy] = {}  # By target and image key.
        self.by_id: dict[str, dict[NodeState, Holding]] = {}
        self.named: dict[str, dict[NodeState, str]] = {}  # Each name's image id on each node.
        self._ids_by_fingerprint: dict[str, Counter[str]] = {}

    def add(self, node: NodeState, image_id: str, holding: Holding) -> None:
        node.inventory[IMAGE, image_id] = holding
        self.by_id.setdefault(image_id, {})[node] = holding
        for name in holding.names:
            self.named.setdefault(name, {})[node] = image_id
        if holding.fingerprint:
            self._ids_by_fingerprint.setdefault(holding.fingerprint, Counter())[image_id] += 1
            node.image_ids.setdefault(holding.fingerprint, set()).add(image_id)

    def remove(self, node: NodeState, image_id: str) -> None:
        if (holding := node.inventory.pop((IMAGE, image_id), None)) is None:
            return
        del self.by_id[image_id][node]
        if not self.by_id[image_id]:
            del self.by_id[image_id]
        for name in holding.names:
            if self.named.get(name, {}).get(node) == image_id:
                del self.named[name][node]
                if not self.named[name]:
                    del self.named[name]
        if fingerprint := holding.fingerprint:
            self._ids_by_fingerprint[fingerprint] -= Counter([image_id])
            if not self._ids_by_fingerprint[fingerprint]:
                del self._ids_by_fingerprint[fingerprint]
            node.image_ids[fingerprint].remove(image_id)
            if not node.image_ids[fingerprint]:
                del node.image_ids[fingerprint]

    def clear(self) -> None:
        for node in self.ledger.nodes.values():
            node.image_ids.clear()
        self.by_id.clear()
        self.named.clear()
        self._ids_by_fingerprint.clear()

    def content(self, image_id: str) -> Holding:
        """Return what a node says of an image, preferring a node that knows its fingerprint."""
        holdings = self.by_id.get(image_id, {}).values()
        return next((each for each in holdings if each.fingerprint), Holding())

    def are_same(self, one: str, other: str) -> bool:
        """One digest can stand for an image on each of several architectures."""
        fingerprint = self.content(one).fingerprint
        if one == other or (fingerprint and fingerprint == self.content(other).fingerprint):
            return True
        return any("@" in name for name in self.names([one]) & self.names([other]))

    def holders(self, ids: Iterable[str], fingerprint: str = "") -> list[NodeState]:
        return list(dict.fromkeys(self.each_holder(ids, fingerprint)))

    def is_reachable(self, ids: Iterable[str], fingerprint: str) -> bool:
        """Return whether an engine that answers has the image."""
        engines = self.ledger.engines
        return any(info.name in engines for info in self.each_holder(ids, fingerprint))

    def each_holder(self, ids: Iterable[str], fingerprint: str) -> Iterator[NodeState]:
        for image_id in dict.fromkeys([*ids, *self._ids_by_fingerprint.get(fingerprint, ())]):
            yield from self.by_id.get(image_id, ())

    def ids_by_node(self, image_id: str) -> dict[str, str]:
        """Return the id that an image has on each node that has it."""
        fingerprint = self.content(image_id).fingerprint
        nodes = self.each_holder([image_id], fingerprint)
        return {info.name: info.held_image([image_id], fingerprint) or "" for info in nodes}

    def names(self, ids: Iterable[str]) -> set[str]:
        holdings = (holding for each in ids for holding in self.by_id.get(each, {}).values())
        return {name for holding in holdings for name in holding.names}
