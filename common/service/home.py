"""The folder in which a master or framework runs, and what follows from its settings."""

import ipaddress
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stower.common.config.addresses import Endpoint
from stower.common.config.parsers import SQLITE
from stower.common.config.paths import AUTHORITY, file_version
from stower.common.config.settings import ClusterSettings
from stower.common.errors import StowerError
from stower.common.rpc.channels import PATIENCE_SECONDS
from stower.common.trust import roster
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Identity, Role

if TYPE_CHECKING:  # A cluster without TCP saves memory by not importing `cryptography`.
    from stower.common.trust.authority import Authority

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.5  # A daemon looks this often for changes to the authority in its folder.


class Home:
    def __init__(self, folder: Path, settings: ClusterSettings) -> None:
        self.folder = folder
        self.settings = settings
        self._framework_credentials: dict[str, Callable[[], Bundle]] = {}
        self._authority: Authority | None = None
        self._authority_version: object = None
        self._noted: set[Identity] = set()
        self.secured = bool(settings.addresses)
        self.has_standbys = settings.store != SQLITE
        self.masters = [Endpoint(host, settings.master_port) for host in settings.addresses]
        # A paused leader closes no connection, so only its silence shows that it is gone.
        self.silence_timeout = (
            min(settings.lease, PATIENCE_SECONDS) if self.has_standbys else PATIENCE_SECONDS
        )
        if self.secured and not (folder / AUTHORITY).exists():
            raise StowerError(
                f"`addresses` needs a certificate authority in {folder}: run `stower init`, "
                f"or copy the folder `{AUTHORITY}` from where that was run"
            )
        if not self.secured:
            _refuse_tcp_settings(settings)

    @property
    def authority(self) -> "Authority":
        return self._authority or self.reload_authority()

    def reload_authority(self) -> "Authority":
        """Return the same object as before, unless there was a rotation or its overlap is over."""
        from stower.common.trust import key_ring
        from stower.common.trust.authority import Authority

        known, version = self._authority, file_version(self.folder / AUTHORITY / key_ring.FILE)
        if known and version == self._authority_version and time.time() < known.good_until:
            return known
        try:
            self._authority = Authority(self.folder)
        except StowerError as error:
            if known is None:
                raise
            log.error("%s; going on with the keys that were read before", error)
            self._authority = Authority(known.ring)
        self._authority_version = version
        return self._authority

    def identify(self, certificate: bytes) -> Identity:
        if self.secured:
            return self.authority.identify(certificate)
        from stower.common.trust.certificates import identity_in

        return identity_in(certificate)

    def note_holder(self, identity: Identity) -> None:
        """Enter a certificate in the roster. It may have been granted on another host."""
        if identity not in self._noted:
            self._noted.add(identity)
            try:
                roster.add(self.folder, roster.Roster.of_grant(identity))
            except StowerError as error:
                log.error("%s", error)

    def credentials(self, role: Role, name: str, *hosts: str) -> Callable[[], Bundle]:
        """Return a function that gives this process a current certificate, kept only in memory."""
        life, issuer = self.settings.certificate_life, self.authority
        latest = issuer.grant(role, name, life, hosts=hosts)

        def current() -> Bundle:
            nonlocal issuer, latest
            authority = self.reload_authority()
            is_due = time.time() >= authority.identify(latest.certificate).renewal_due
            if is_due or authority is not issuer:
                issuer, latest = authority, authority.grant(role, name, life, hosts=hosts)
            return latest

        return current

    def framework_credentials(self, name: str) -> Callable[[], Bundle] | None:
        """Return the one certificate that a framework uses for its API and to call the master."""
        if self.secured and name not in self._framework_credentials:
            hosts = dict.fromkeys((*self.settings.addresses, "localhost", "127.0.0.1"))
            self._framework_credentials[name] = self.credentials(Role.FRAMEWORK, name, *hosts)
        return self._framework_credentials.get(name)

    def interfaces(self) -> list[str]:
        """Return the IP addresses to listen on: only loopback, if all addresses are loopback."""
        if not self.secured:
            return []
        if self.settings.bind:
            return [self.settings.bind]
        hosts = ["127.0.0.1" if each == "localhost" else each for each in self.settings.addresses]
        if all(map(_is_loopback, hosts)):
            return list(dict.fromkeys(hosts))
        return ["::" if socket.has_dualstack_ipv6() else "0.0.0.0"]


def _refuse_tcp_settings(settings: ClusterSettings) -> None:
    for name in ("bind", "port", "master_port", "certificate_life"):
        if getattr(settings, name) != getattr(ClusterSettings(), name):
            raise StowerError(f"`{name}` is for a cluster on TCP, which `stower init` makes")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
