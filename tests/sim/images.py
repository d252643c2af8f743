"""Images that no registry has: their copies on the engines, and the copying between them."""

from stower.common.model.protocol import Holding
from stower.framework.core.model.events import ImageCopied


def image_id(engine, content):
    """Nodes with an odd number have another image store, which gives an image another id."""
    store = "classic" if engine.name[-1] in "13579" else "containerd"
    return f"sha256:{store}-{content}"


def put_image(node, content, *names, **facts):
    """As a build or a load does, directly on the node's engine."""
    node.engine.images[image_id(node.engine, content)] = Holding(
        names, fingerprint=content, **facts
    )
    if node.up:
        node.reactor.deliver(node.runtime.report_stock)


def local_image(node, content):
    """The fields of a spec whose image was found on this node."""
    ids = (image_id(node.engine, content),)
    return {"image": content, "image_ids": ids, "image_fingerprint": content}


class Copier:
    """What the framework's shell does for CopyImage."""

    def __init__(self, world):
        self._world = world
        self.seconds = 1.0
        self.ordered = []  # Every CopyImage.
        self.under_way = self.most_at_once = 0

    def copy(self, order, answer):
        self.ordered.append(order)
        self.under_way += 1
        self.most_at_once = max(self.most_at_once, self.under_way)
        self._world.clock.later(self.seconds, lambda: self._finish(order, answer))

    def _finish(self, order, answer):
        self.under_way -= 1
        source, target = self._world.nodes[order.source], self._world.nodes[order.target]
        if error := self._trouble(source) or self._trouble(target):
            answer(ImageCopied(order.key, order.target, error))
            return
        put_image(target, source.engine.images[order.image_id].fingerprint)
        self._world.clock.later(0.1, lambda: answer(ImageCopied(order.key, order.target)))

    def _trouble(self, node):
        if not (node.up and node.engine.up) or node.name in self._world.network.isolated:
            return f"node {node.name} is unreachable"
        return "no space left on device" if node.engine.broken else ""
