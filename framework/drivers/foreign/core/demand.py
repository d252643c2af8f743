"""What a demand asks of particular nodes."""

from stower.common.model.protocol import Demand, Shape


def by_node(demand: Demand) -> dict[str, set[Shape]]:
    """Group shapes by node. The framework plans first, so a shape that can start names one node."""
    wanted: dict[str, set[Shape]] = {}
    for shape in demand.shapes:
        if len(shape.nodes) == 1:
            wanted.setdefault(shape.nodes[0], set()).add(shape)
    return wanted
