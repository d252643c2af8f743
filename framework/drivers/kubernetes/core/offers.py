"""Offers, made of the free room of the nodes that the framework asks for by name.

Nothing is set aside: another scheduler may take the room, and the kubelet has the last word.
"""

from stower.common.model.protocol import Accept, Decline, Demand, Offer, Rescind, Shape
from stower.common.model.values import Value
from stower.common.runtime.step import Context
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.demand import by_node


class Offers:
    def __init__(self, context: Context[Value], cache: ClusterCache) -> None:
        self._context = context
        self._cache = cache
        self._wanted: dict[str, set[Shape]] = {}  # The demanded shapes, by node.
        # Each node's open offer, with the shapes that it was made for.
        self._open: dict[str, tuple[Offer, set[Shape]]] = {}
        self._nodes: dict[str, str] = {}  # The node of each open offer.
        # The declined shapes by node, until the node changes or the filter expires.
        self._declined: dict[str, set[Shape]] = {}
        self._due: set[str] = set()
        self._made = 0

    def demand(self, demand: Demand) -> None:
        before, self._wanted = self._wanted, by_node(demand)
        self._due |= {node for node, shapes in self._wanted.items() if shapes != before.get(node)}

    def answered(self, answer: Accept | Decline) -> bool:
        """Close the answered offers, and return whether all of them were still open."""
        nodes = [self._nodes.pop(each) for each in answer.offers if each in self._nodes]
        for node in nodes:
            _, shapes = self._open.pop(node)
            self._due.add(node)
            if isinstance(answer, Decline):
                self._filter(node, shapes, answer.refuse_seconds or 0)
        return len(nodes) == len(answer.offers)

    def end_all(self) -> None:
        self._wanted = {}
        self._open = {}
        self._nodes = {}

    def make(self) -> None:
        cache = self._cache
        changed, cache.changed = cache.changed, set()
        due, self._due = self._due, set()
        for node in sorted(changed | due):
            free = cache.resources[node].free
            if node in changed:
                self._declined.pop(node, None)
            if node in self._open and not cache.is_open(node):
                offer, _ = self._open.pop(node)
                del self._nodes[offer.id]
                self._context.emit(Rescind(offer.id, f"{node} takes no pods"))
            shapes = self._wanted.get(node, set()) - self._declined.get(node, set())
            shapes = {each for each in shapes if free.covers(each.resources)}
            if shapes and node not in self._open and cache.is_open(node):
                self._made += 1
                offer = Offer(str(self._made), node, free)
                self._open[node] = (offer, shapes)
                self._nodes[offer.id] = node
                self._context.emit(offer)

    def _filter(self, node: str, shapes: set[Shape], seconds: float) -> None:
        def lift() -> None:
            self._declined.pop(node, None)
            self._due.add(node)

        self._declined.setdefault(node, set()).update(shapes)
        self._context.after(seconds, ("filter", node), lift)
