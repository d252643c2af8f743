"""Finds the engine that the `docker` command would use, from its variables and its contexts."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from stower.common.errors import StowerError


class DockerEndpoint(NamedTuple):
    address: str = ""
    has_tls: bool = False
    certificates: Path | None = None  # This is set if a Docker context holds the certificates.


def docker_endpoint() -> DockerEndpoint:
    """As in Docker, the order is DOCKER_HOST, DOCKER_CONTEXT, then `docker context use`."""
    if address := os.environ.get("DOCKER_HOST"):
        return DockerEndpoint(address, bool(os.environ.get("DOCKER_TLS_VERIFY")))
    folder = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
    name = os.environ.get("DOCKER_CONTEXT") or _read(folder / "config.json").get("currentContext")
    if not name or name == "default":
        return DockerEndpoint()
    import hashlib  # This module is slow to import, and is seldom needed.

    key = hashlib.sha256(os.fsencode(str(name))).hexdigest()
    meta = _read(folder / "contexts/meta" / key / "meta.json")
    try:
        address = str(meta["Endpoints"]["docker"]["Host"])
    except (KeyError, TypeError):
        raise StowerError(
            f"there is no Docker context {name!r}; see `docker context ls`, or give -H"
        ) from None
    certificates = folder / "contexts/tls" / key / "docker"
    if not (certificates / "cert.pem").exists():
        return DockerEndpoint(address)
    return DockerEndpoint(address, True, certificates)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes().strip() or b"{}"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise StowerError(f"cannot read Docker's {path}: {error}") from None
