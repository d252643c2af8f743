"""The authority's keys as they are stored, and how a rotation changes them.

`stower init` writes ca.pem and key.pem. The first rotation replaces them with keys.json, because a
rotation has to change several things at once.
"""

import secrets
from pathlib import Path

import msgspec

from stower.common.config.paths import AUTHORITY, locked_folder, write_private
from stower.common.errors import StowerError
from stower.common.model.values import Value, replace
from stower.common.trust import certificates
from stower.common.trust.bundle import read_pem

FILE = "keys.json"
LIFE = 20 * 365 * 86400.0
# Daemons notice a rotation within a second or two, and connected nodes then need a moment to renew.
SHORTEST_OVERLAP = 5.0


class KeyPair(Value, frozen=True):
    """A key of the authority and its certificate, both in PEM."""

    certificate: str
    key: str

    def __repr__(self) -> str:
        return "<key pair>"

    @classmethod
    def create(cls, name: str, now: float) -> "KeyPair":
        key = certificates.new_key()
        return cls(certificates.sign_authority(key, name, now, now + LIFE).decode(), key.decode())

    @property
    def name(self) -> str:
        return certificates.subject_of(self.certificate.encode())


class KeyRing(Value, frozen=True):
    current: KeyPair
    first_certificate: str  # This identifies the cluster through all rotations.
    version: int = 0  # Each change raises this, so of two copies the later one is known.
    previous: tuple[KeyPair, ...] = ()  # These count until the overlap ends. The oldest is first.
    rotated_at: float = 0.0
    overlap_until: float = 0.0
    stolen: bool = False  # The previous keys then count only for the nodes that have joined.

    def overlapping(self, now: float) -> tuple[KeyPair, ...]:
        return self.previous if now < self.overlap_until else ()

    def rotated(self, now: float, overlap: float, stolen: bool) -> "KeyRing":
        cluster = certificates.cluster_of(self.first_certificate.encode())
        return replace(
            self,
            current=KeyPair.create(f"{cluster}, key {secrets.token_hex(4)}", now),
            version=self.version + 1,
            previous=(*self.overlapping(now), self.current),
            rotated_at=now,
            overlap_until=now + overlap,
            stolen=stolen,
        )

    def finished(self, now: float) -> "KeyRing":
        until = max(now, self.rotated_at + SHORTEST_OVERLAP)
        return replace(self, version=self.version + 1, overlap_until=until)


def read(folder: Path) -> KeyRing:
    if not (home := folder / AUTHORITY).exists():
        raise StowerError(f"{folder} has no certificate authority; `stower init` makes one")
    if (home / FILE).exists():
        try:
            ring = msgspec.json.decode((home / FILE).read_bytes(), type=KeyRing)
        except (OSError, ValueError) as error:
            raise StowerError(f"cannot use {home / FILE}: {error}") from None
    else:
        certificate = read_pem(home / "ca.pem").decode()
        ring = KeyRing(KeyPair(certificate, read_pem(home / "key.pem").decode()), certificate)
    try:
        for pair in (*ring.previous, ring.current):
            if certificates.public_key_of(pair.key.encode()) != certificates.public_key_of(
                pair.certificate.encode()
            ):
                raise StowerError("its key and its certificate do not belong together")
    except StowerError as error:
        raise StowerError(f"cannot use {home}: {error}") from None
    return ring


def write(folder: Path, ring: KeyRing) -> None:
    """Store a ring, unless the folder has a later one."""
    with locked_folder(folder):
        if ring.version >= read(folder).version:
            write_private(folder / AUTHORITY / FILE, msgspec.json.encode(ring))
            for name in ("key.pem", "ca.pem"):
                (folder / AUTHORITY / name).unlink(missing_ok=True)
