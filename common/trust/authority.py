"""The cluster's certificate authority. Each master and framework has a copy in its folder."""

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stower.common.config.paths import AUTHORITY, private_dir, write_private
from stower.common.errors import StowerError
from stower.common.trust import certificates
from stower.common.trust.bundle import Bundle, read_pem
from stower.common.trust.identity import Identity, Role

YEAR = 365 * 86400.0
LIFE = 20 * YEAR


class Authority:
    def __init__(self, folder: Path) -> None:
        if not (home := folder / AUTHORITY).exists():
            raise StowerError(f"{folder} has no certificate authority; `stower init` makes one")
        self.certificate = read_pem(home / "ca.pem")
        self._key = read_pem(home / "key.pem")
        try:
            if certificates.public_key_of(self._key) != certificates.public_key_of(
                self.certificate
            ):
                raise StowerError("its key and its certificate do not belong together")
        except StowerError as error:
            raise StowerError(f"cannot use {home}: {error}") from None

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        draft = private_dir(folder / f"{AUTHORITY}.draft")
        key = certificates.new_key()
        now = time.time()
        name = f"Stower cluster {secrets.token_hex(4)}"
        write_private(draft / "key.pem", key)
        write_private(draft / "ca.pem", certificates.sign_authority(key, name, now, now + LIFE))
        draft.rename(folder / AUTHORITY)
        return cls(folder)

    def derive_secret(self, purpose: bytes) -> bytes:
        return certificates.derive_secret(self._key, purpose)

    def certify(self, identity: Identity, public_key: bytes, hosts: Sequence[str] = ()) -> bytes:
        return certificates.sign(self.certificate, self._key, identity, public_key, hosts)

    def renew(self, certificate: bytes, now: float, life: float | None = None) -> bytes:
        """Reissue a certificate, by default for as long again. Its key is never sent."""
        old = certificates.identity_in(certificate)
        if not old.renewable:
            raise StowerError(f"the certificate of {old} was given a fixed end")
        new = old._replace(issued=now, expires=now + (life or old.expires - old.issued))
        return self.certify(new, certificates.public_key_of(certificate))

    def grant(
        self, role: Role, name: str, life: float, renewable: bool = True, hosts: Sequence[str] = ()
    ) -> Bundle:
        key = certificates.new_key()
        now = time.time()
        identity = Identity(role, name, now, now, now + life, renewable)
        return Bundle(
            self.certificate, key, self.certify(identity, certificates.public_key_of(key), hosts)
        )

    def self_renewing(
        self, role: Role, name: str, life: float, hosts: Sequence[str] = ()
    ) -> Callable[[], Bundle]:
        """Return a function that gives this process a current certificate, kept only in memory."""
        latest = self.grant(role, name, life, hosts=hosts)

        def current() -> Bundle:
            nonlocal latest
            if time.time() >= certificates.identity_in(latest.certificate).renewal_due:
                latest = self.grant(role, name, life, hosts=hosts)
            return latest

        return current
