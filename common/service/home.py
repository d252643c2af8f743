"""The folder in which a master or framework runs, and what follows from its settings."""

import functools
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stower.common.config.addresses import Endpoint
from stower.common.config.paths import AUTHORITY
from stower.common.config.settings import SQLITE, ClusterSettings
from stower.common.errors import StowerError
from stower.common.rpc.channels import PATIENCE_SECONDS
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Identity, Role

if TYPE_CHECKING:  # A cluster without TCP saves memory by not importing `cryptography`.
    from stower.common.trust.authority import Authority


class Home:
    def __init__(self, folder: Path, settings: ClusterSettings) -> None:
        self.folder = folder
        self.settings = settings
        self._framework_credentials: dict[str, Callable[[], Bundle]] = {}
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

    @functools.cached_property
    def authority(self) -> "Authority":
        from stower.common.trust.authority import Authority

        return Authority(self.folder)

    def identify(self, certificate: bytes) -> Identity:
        from stower.common.trust.certificates import identity_in

        return identity_in(certificate)

    def credentials(self, role: Role, name: str, *hosts: str) -> Callable[[], Bundle]:
        return self.authority.self_renewing(role, name, self.settings.certificate_life, hosts)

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
