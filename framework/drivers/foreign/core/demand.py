"""What a demand asks of particular nodes."""

from stower.common.model.protocol import Demand, Shape


def by_node(demand: Demand) -> dict[str, set[Shape]]:
    """The framework plans before it asks, so the shapes that could start now name one node."""
    wanted: dict[str, set[Shape]] = {}
    for shape in demand.shapes:
        if len(shape.nodes) == 1:
            wanted.setdefault(shape.nodes[0], set()).add(shape)
    return wanted
