"""The cluster's certificate authority. Each master and framework has a copy in its folder.

After a rotation there is an overlap. Servers then still show a certificate of the old key, which is
all that some clients trust, and accept certificates of both keys. Whoever renews gets a certificate
of the new key and is told to trust both. When the overlap ends, servers drop the old key.
"""

import functools
import math
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from stower.common.config.paths import AUTHORITY, private_dir, write_private
from stower.common.errors import StowerError
from stower.common.trust import certificates, key_ring
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Identity, Role
from stower.common.trust.key_ring import KeyPair, KeyRing

YEAR = 365 * 86400.0


class Authority:
    """The authority as it was when this object was made. `Home` follows the changes."""

    def __init__(self, source: Path | KeyRing, now: float | None = None) -> None:
        """`source` is the cluster's folder, or what was read from it."""
        self.ring = ring = key_ring.read(source) if isinstance(source, Path) else source
        self._previous = ring.overlapping(time.time() if now is None else now)
        self._pairs = {pair.name: pair for pair in (*self._previous, ring.current)}
        self._current_name = ring.current.name
        self.certificate = ring.current.certificate.encode()
        self.trusted = "".join(pair.certificate for pair in self._pairs.values()).encode()
        self.good_until = ring.overlap_until if self._previous else math.inf
        self.identify = functools.lru_cache(1024)(self._identify)

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        draft = private_dir(folder / f"{AUTHORITY}.draft")
        pair = KeyPair.create(f"Stower cluster {secrets.token_hex(4)}", time.time())
        write_private(draft / "key.pem", pair.key.encode())
        write_private(draft / "ca.pem", pair.certificate.encode())
        draft.rename(folder / AUTHORITY)
        return cls(folder)

    # Judging certificates.

    def _identify(self, certificate: bytes) -> Identity:
        """Read a certificate. Its `issuer` is left empty unless that key has really signed it."""
        identity = certificates.identity_in(certificate)
        pair = self._pairs.get(identity.issuer)
        if pair and certificates.is_issued_by(certificate, pair.certificate.encode()):
            return identity
        return identity._replace(issuer="")

    def is_current(self, identity: Identity) -> bool:
        return identity.issuer == self._current_name

    def is_overlapping(self, identity: Identity) -> bool:
        return identity.issuer in self._pairs and not self.is_current(identity)

    def accepts(self, identity: Identity) -> bool:
        return self.is_current(identity) or (
            identity.issuer in self._pairs and not self.ring.stolen
        )

    def trusted_by(self, role: Role) -> bytes:
        """Return what the holder of a certificate should have in ca.pem."""
        is_person = role in (Role.USER, Role.OPERATOR)
        return self.certificate if is_person and self.ring.stolen else self.trusted

    # Issuing certificates.

    def certify(self, identity: Identity, public_key: bytes, hosts: Sequence[str] = ()) -> bytes:
        pair = self.ring.current
        # After a theft, only nodes may still come with the old key, and they call only the master.
        if hosts and self._previous and (identity.role is Role.MASTER or not self.ring.stolen):
            pair = self._previous[0]
        return certificates.sign(
            pair.certificate.encode(), pair.key.encode(), identity, public_key, hosts
        )

    def renew(self, certificate: bytes, now: float, life: float | None = None) -> bytes:
        """Reissue a certificate, by default for as long again. Its key is never sent.

        A certificate with a fixed end is only moved to a new key of the authority.
        """
        identity = certificates.identity_in(certificate)
        if identity.renewable:
            life = life or identity.expires - identity.issued
            identity = identity._replace(issued=now, expires=now + life)
        elif self.ring.version:
            identity = identity._replace(issued=now)
        else:
            raise StowerError(f"the certificate of {identity} was given a fixed end")
        return self.certify(identity, certificates.public_key_of(certificate))

    def grant(
        self, role: Role, name: str, life: float, renewable: bool = True, hosts: Sequence[str] = ()
    ) -> Bundle:
        key = certificates.new_key()
        now = time.time()
        identity = Identity(role, name, now, now, now + life, renewable)
        certificate = self.certify(identity, certificates.public_key_of(key), hosts)
        return Bundle(self.trusted_by(role), key, certificate)

    # Other uses of the key.

    def sign(self, data: bytes) -> bytes:
        return certificates.sign_data(self.ring.current.key.encode(), data)

    def has_signed(self, data: bytes, signature: bytes) -> bool:
        pairs = [self.ring.current] if self.ring.stolen else self._pairs.values()
        return any(
            certificates.is_signed_by(pair.certificate.encode(), data, signature) for pair in pairs
        )

    def derive_secret(self, purpose: bytes) -> bytes:
        return certificates.derive_secret(self.ring.current.key.encode(), purpose)
