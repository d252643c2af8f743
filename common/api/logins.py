"""The Docker contexts that `stower login` makes.

The context holds the only copy of the certificate, so `docker` gains from each renewal that
`stower` makes. Docker takes one address, so the whole list is in a file beside the context.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stower.common.config.paths import write_private
from stower.common.errors import StowerError

if TYPE_CHECKING:
    from stower.common.trust.bundle import Bundle

ADDRESS_FILE = "stower-address"  # This is also in the folder that `stower user add` writes.


def read_address(folder: Path) -> str:
    """Return the addresses in a folder's ADDRESS_FILE, or "" if there is no such file."""
    try:
        return (folder / ADDRESS_FILE).read_text(encoding="utf-8-sig", errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise StowerError(f"cannot read {folder / ADDRESS_FILE}: {error.strerror}") from None


def address_of_login(certificates: Path, docker_address: str) -> str:
    """Return all the addresses of a context, or "" unless it is as `stower login` left it."""
    key, contexts = certificates.parent.name, certificates.parents[2]
    address = read_address(contexts / "meta" / key)
    return address if address.split(",")[0] == docker_address else ""


class DockerContext:
    def __init__(self, name: str) -> None:
        import hashlib  # This module is slow to import, and is seldom needed.

        self.name = name
        root = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
        key = hashlib.sha256(name.encode()).hexdigest()
        # A link is followed, so that writing the file does not replace the link.
        self._config = (root / "config.json").resolve()
        self._meta = root / "contexts/meta" / key
        self.certificates = root / "contexts/tls" / key / "docker"

    def exists(self) -> bool:
        return (self._meta / "meta.json").exists()

    def save_and_use(self, address: str, bundle: "Bundle", description: str) -> None:
        """Write the context, and make it the current one. Docker's other settings are kept."""
        settings = self._read_config() | {"currentContext": self.name}
        endpoint = {"Host": address.split(",")[0], "SkipTLSVerify": False}
        meta = {
            "Name": self.name,
            "Metadata": {"Description": description},
            "Endpoints": {"docker": endpoint},
        }
        for folder in (self.certificates, self._meta):
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise StowerError(f"cannot make {folder}: {error.strerror}") from None
        bundle.write(self.certificates)
        write_private(self._meta / ADDRESS_FILE, f"{address}\n".encode())
        write_private(self._meta / "meta.json", json.dumps(meta).encode())
        write_private(self._config, f"{json.dumps(settings, indent=4)}\n".encode())

    def _read_config(self) -> dict[str, Any]:
        try:
            settings = json.loads(self._config.read_bytes().strip() or b"{}")
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise StowerError(f"cannot read Docker's {self._config}: {error}") from None
        if not isinstance(settings, dict):
            raise StowerError(f"cannot read Docker's {self._config}: it is not a JSON object")
        return settings
