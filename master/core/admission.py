"""Which public key owns each node's name, and which certificates are revoked."""

from collections.abc import Mapping

from stower.common.model.protocol import Revoke
from stower.common.model.values import Value
from stower.common.trust.revocations import Revocations
from stower.master.core.cluster import Cluster


class Enroll(Value, frozen=True):
    """A token's holder asks for a node name. A granted request is stored in "enrolled"."""

    node: str
    key: str  # A digest of the public key.


class Admission:
    def __init__(
        self, cluster: Cluster, enrolled: Mapping[str, Enroll], revoked: Mapping[str, Revoke]
    ) -> None:
        self._cluster = cluster
        self._context = cluster.context
        self.enrolled = dict(enrolled)
        self.revocations = Revocations(self._context, revoked)

    def enroll(self, request: Enroll) -> None:
        """Grant a name only if it is free, so that a token cannot take over an existing node."""
        node = self._cluster.nodes.get(request.node)
        given_up = node is None or (
            node.link is None and self.revocations.time_of("node", request.node)
        )
        if request.node not in self.enrolled and given_up:
            self.enrolled[request.node] = request
            self._context.write("enrolled", request.node, request)

    def revoke(self, order: Revoke) -> None:
        if self.revocations.add(order) and order.kind == "node":
            self.free(order.name)

    def free(self, name: str) -> None:
        self.enrolled.pop(name, None)
        self._context.write("enrolled", name, None)
