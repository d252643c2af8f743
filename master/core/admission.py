"""Which public key owns each node's name, and which certificates are revoked.

Every node keeps a signed copy of the revocations, and hands it back when it registers. So a master
that was restored from a backup learns of later revocations, and no node can make one up.
"""

from collections.abc import Mapping
from typing import Protocol

import msgspec

from stower.common.model.protocol import Revoke, SignedRevocations
from stower.common.model.values import Payload, Value, replace
from stower.common.trust.revocations import Revocations
from stower.master.core.cluster import Cluster, NodeEntry

# The signature covers this too, so that nothing else that the key has signed can pass for a list.
_PURPOSE = b"Stower revocations\n"
CLOCK_MARGIN_SECONDS = 300.0


class Enroll(Value, frozen=True):
    """A token's holder asks for a node name. A granted request is stored in "enrolled"."""

    node: str
    key: str  # A digest of the public key.


class KeyReplaced(Value, frozen=True):
    """The authority has a new key, with which the revocations must be signed again."""


class CertificateLife(Value, frozen=True):
    """The longest life that nodes' certificates have ever had. It is stored in "admission"."""

    seconds: float = 0.0


class Signer(Protocol):
    def sign(self, data: bytes) -> bytes: ...

    def has_signed(self, data: bytes, signature: bytes) -> bool: ...


class Admission:
    def __init__(
        self,
        cluster: Cluster,
        enrolled: Mapping[str, Enroll],
        revoked: Mapping[str, Revoke],
        longest_life: float,
        signer: Signer | None,
    ) -> None:
        """A cluster without certificates has no `signer`."""
        self._cluster = cluster
        self._context = cluster.context
        self._longest_life = longest_life
        self._signer = signer
        self.enrolled = dict(enrolled)
        self.revocations = Revocations(self._context, revoked)
        self._signed: SignedRevocations | None = None
        self._last_recovered: SignedRevocations | None = None
        self._has_news = False
        for revoke in revoked.values():
            self._drop_when_expired(revoke)

    def enroll(self, request: Enroll) -> None:
        """Grant a name only if it is free, so that a token cannot take over an existing node."""
        node = self._cluster.nodes.get(request.node)
        given_up = node is None or (
            node.link is None and self.revocations.time_of("node", request.node)
        )
        if request.node not in self.enrolled and given_up:
            self.enrolled[request.node] = request
            self._context.write("enrolled", request.node, request)

    def revoke(self, order: Revoke) -> bool:
        """Return whether the revocation is news."""
        if order.expires:
            last_use = max(order.expires, self._context.now + self._longest_life)
            order = replace(order, expires=last_use + CLOCK_MARGIN_SECONDS)
        if not self.revocations.add(order):
            return False
        if order.kind == "node":
            self.free(order.name)
        self._drop_when_expired(order)
        if not order.expires:
            self.sign_again()
        return True

    def free(self, name: str) -> None:
        self.enrolled.pop(name, None)
        self._context.write("enrolled", name, None)

    def _drop_when_expired(self, revoke: Revoke) -> None:
        if revoke.expires:
            key = ("revocation", revoke.kind, revoke.name)
            self._context.timers.set(key, revoke.expires, lambda: self.revocations.drop(revoke))

    # The copies on the nodes.

    def sign_again(self) -> None:
        self._signed = None
        self._has_news = True

    def send_news(self) -> None:
        """Call this once in each step, so that many revocations cost one signature."""
        if self._has_news:
            self._has_news = False
            for node in self._cluster.nodes.values():
                self.send_copy(node)

    def send_copy(self, node: NodeEntry) -> None:
        if self._signed is None and self._signer and (lasting := self.revocations.lasting()):
            data = msgspec.json.encode(lasting)
            signature = self._signer.sign(_PURPOSE + data)
            self._signed = SignedRevocations(Payload(data), Payload(signature))
        if self._signed is not None:
            self._cluster.send(node, self._signed)

    def recover(self, copy: SignedRevocations) -> None:
        """Take from a node's copy the revocations that this master does not know."""
        if self._signer is None or copy in (self._signed, self._last_recovered):
            return
        if self._signer.has_signed(_PURPOSE + copy.revocations.data, copy.signature.data):
            self._last_recovered = copy  # Most nodes have the same copy.
            for revoke in msgspec.json.decode(copy.revocations.data, type=list[Revoke]):
                if self.revoke(revoke):
                    self._cluster.send_to_followers(revoke)
