"""Encrypts the environments of host processes, with a key in the node's own folder."""

import base64
from pathlib import Path

import msgspec

from stower.common.stores.encryption import Encryption

_TABLE = "environments"


def encrypt(node_folder: Path, container: str, env: dict[str, str]) -> str:
    """Raise StowerError if the node's key is damaged, or cannot be made."""
    encrypted = _encryption(node_folder).encrypt(_TABLE, container, msgspec.json.encode(env))
    return base64.b64encode(encrypted).decode()


def decrypt(node_folder: Path, container: str, text: str) -> dict[str, str]:
    """Raise StowerError without the right key."""
    row = (_TABLE, container, base64.b64decode(text))
    [(_, _, plain)] = _encryption(node_folder).decrypt_rows([row])
    return msgspec.json.decode(plain, type=dict[str, str])


def _encryption(node_folder: Path) -> Encryption:
    return Encryption(node_folder, "host", "the environment of a host process")
