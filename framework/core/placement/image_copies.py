"""Brings an image that no registry has to the nodes that were chosen for its containers.

An image is copied once to each node, however many containers wait for it there. Nothing here is
stored: a framework that starts again places the containers again, and copies what is missing.
"""

from collections import Counter

from stower.common.model.resources import NOTHING
from stower.common.runtime.step import Context, back_off
from stower.framework.core.model.events import CopyImage, Effect, ImageCopied
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.filters import held_image, unsuited
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.image_inventory import ImageCopy
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import CopyBlocker, Requirements

MOST_COPIES = 4  # So many run at a time. Their bytes all pass through the master and the framework.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 600.0


def copy_blocker(state: ClusterState, need: Requirements) -> CopyBlocker | None:
    """Return what keeps a container's image from being copied to one more node just now."""
    has_source = state.inventory.is_reachable(need.image_ids, need.image_fingerprint)
    if not (state.ledger.complete and has_source):
        return CopyBlocker.NO_SOURCE
    return CopyBlocker.BUSY if len(state.inventory.copies) >= MOST_COPIES else None


class ImageCopier:
    def __init__(self, context: Context[Effect], state: ClusterState) -> None:
        self._context = context
        self._ledger = state.ledger
        self._changes = state.changes
        self._images = state.images
        self._inventory = state.inventory
        self._copies = state.inventory.copies
        self._failures: Counter[tuple[NodeState, str]] = Counter()  # These count failures in a row.

    def request(self, target: NodeState, need: Requirements, spec: Spec) -> None:
        if (target, need.image_key) not in self._copies:
            target.incoming_images.add(need.image_key)
            self._copies[target, need.image_key] = ImageCopy(need, spec)
            self._changes.image_copies.add(target)

    def replicate(self, name: str) -> None:
        """Copy an image from a pool's machine to a node that stays, if there is one to take it."""
        spec = self._images.pinned(Spec(name, NOTHING))
        need = Requirements.of(Container.draft(spec))
        nodes = [each for each in self._ledger.nodes.values() if not each.is_bought]
        if any(need.image_key in each.incoming_images for each in nodes):
            return
        if target := next((each for each in nodes if not unsuited(need, each)), None):
            self.request(target, need, spec)

    def start_due(self) -> list[ImageCopied]:
        """Start as many copies as may run. Return failures for those that have lost their source.

        Only a gang asks for more copies than may run, since its members are placed together.
        """
        sources = Counter(copy.source for copy in self._copies.values() if copy.source)
        failures = []
        for (target, key), copy in self._copies.items():
            if copy.source is not None or sources.total() >= MOST_COPIES:
                continue
            holders = self._inventory.holders(copy.need.image_ids, copy.need.image_fingerprint)
            reachable = [each for each in holders if each.name in self._ledger.engines]
            if not reachable:
                failures.append(ImageCopied(key, target.name, "no node that has it answers"))
                continue
            # Each failure moves on to another source, in case the fault was the last one's.
            reachable.sort(key=lambda each: sources[each])
            copy.source = reachable[self._failures[target, key] % len(reachable)]
            sources[copy.source] += 1
            image_id = held_image(copy.need, copy.source) or ""
            self._context.emit(CopyImage(key, copy.source.name, target.name, image_id, copy.spec))
        return failures

    def finish(self, event: ImageCopied) -> NodeState | None:
        """Return the target. After a failure, that node is spared the image for a while."""
        found = (
            each for each, key in self._copies if (each.name, key) == (event.target, event.key)
        )
        if (target := next(found, None)) is None:
            return None
        copy = self._copies.pop((target, event.key))
        target.incoming_images.discard(event.key)
        if held_image(copy.need, target):
            del self._failures[target, event.key]
        else:
            self._avoid(target, event.key, event.error or "its engine does not list the image")
        self._ledger.inventory_changed(target)
        self._changes.image_copies.add(target)
        return target

    def _avoid(self, target: NodeState, key: str, cause: str) -> None:
        def try_again() -> None:
            del target.failed_images[key]
            self._ledger.inventory_changed(target)

        def forget() -> None:
            del self._failures[target, key]

        self._failures[target, key] += 1
        target.failed_images[key] = cause
        pause = back_off(self._failures[target, key], FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._context.after(pause, ("copy", target, key), try_again)
        self._context.after(pause + 2 * LONGEST_RETRY_SECONDS, ("forget", target, key), forget)
