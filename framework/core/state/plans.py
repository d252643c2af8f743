"""Containers that have been assigned a node, and wait for its offer.

A plan is a claim in the ledger, so each choice sees the earlier ones. A plan is not stored. It is
given up, at no cost to the container, if the room goes to someone else first.
"""

from typing import NamedTuple

from stower.common.model.resources import Claim
from stower.framework.core.model.status import Choice
from stower.framework.core.state.container import Container
from stower.framework.core.state.node import NodeState


class Assignment(NamedTuple):
    container: Container
    node: NodeState
    claim: Claim
    choice: Choice


class Plans:
    def __init__(self) -> None:
        self.awaiting_offer: dict[Container, Assignment] = {}  # The oldest comes first.
        # The offer is asked for only when the container's image has been copied to the node.
        self.awaiting_image: dict[Container, Assignment] = {}

    def __contains__(self, container: Container) -> bool:
        return container in self.awaiting_offer or container in self.awaiting_image

    def get(self, container: Container) -> Assignment | None:
        return self.awaiting_offer.get(container) or self.awaiting_image.get(container)

    def pop(self, container: Container) -> Assignment:
        return self.awaiting_offer.pop(container, None) or self.awaiting_image.pop(container)

    def ready_on(self, node: NodeState) -> list[Container]:
        """Return the containers that an offer of this node would launch."""
        return [each for each in node.plans if each in self.awaiting_offer]
