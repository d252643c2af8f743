"""A certificate, its key and its authority: in a folder as Docker has them, or in a token."""

import base64
import hashlib
import itertools
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from stower.common.config.paths import write_private
from stower.common.docker.contexts import docker_endpoint
from stower.common.errors import StowerError

_TOKEN_PREFIX = "stower-1-"
# The files are written in this order, so a folder that has the last one is complete.
FILES = ("ca.pem", "key.pem", "cert.pem")
_KINDS = ("CERTIFICATE", "PRIVATE KEY", "CERTIFICATE")
_PEM = re.compile(rb"-----BEGIN [A-Z ]+-----([\s\w+/=]+)-----END [A-Z ]+-----")


class Bundle(NamedTuple):
    """The three parts, each in PEM. While a rotation overlaps, `authority` has several."""

    authority: bytes
    key: bytes
    certificate: bytes

    def __repr__(self) -> str:
        return "<bundle>"

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        authority = b"".join(_read_all(folder / "ca.pem"))
        return cls(authority, read_pem(folder / "key.pem"), read_pem(folder / "cert.pem"))

    @property
    def authorities(self) -> list[bytes]:
        return _split(self.authority)

    def write(self, folder: Path) -> None:
        for name, content in zip(FILES, self, strict=True):
            write_private(folder / name, content)

    @classmethod
    def from_token(cls, token: str) -> "Bundle":
        text = "".join(token.lstrip("\ufeff").split())  # Mail and terminals break long lines.
        try:
            if not text.startswith(_TOKEN_PREFIX) or len(text) > 8192:
                raise ValueError
            data = zlib.decompress(base64.urlsafe_b64decode(text[9:] + "=="))
            parts: list[bytes] = []
            for kind in itertools.chain(_KINDS, itertools.repeat("CERTIFICATE")):
                if not data and len(parts) >= len(_KINDS):
                    break
                end = 2 + int.from_bytes(data[:2])
                parts.append(_as_pem(kind, data[2:end]))
                data = data[end:]
        except (ValueError, zlib.error):
            raise StowerError(
                "the token is cut short, or is not one that `stower token` printed"
            ) from None
        authority, key, certificate, *further_authorities = parts
        return cls(b"".join([authority, *further_authorities]), key, certificate)

    def as_token(self) -> str:
        first, *further = self.authorities
        pems = (first, self.key, self.certificate, *further)
        parts = (base64.b64decode(_PEM.findall(each)[0]) for each in pems)
        data = zlib.compress(b"".join(len(each).to_bytes(2) + each for each in parts), 9)
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")


def _as_pem(kind: str, der: bytes) -> bytes:
    return (
        f"-----BEGIN {kind}-----\n{base64.encodebytes(der).decode()}-----END {kind}-----\n".encode()
    )


def _split(text: bytes) -> list[bytes]:
    return [match[0].replace(b"\r", b"") + b"\n" for match in _PEM.finditer(text)]


def fingerprint_of(authority: bytes) -> str:
    return hashlib.sha256(authority).hexdigest()


def store_renewal(folder: Path, certificate: bytes, authority: bytes) -> None:
    """The authority is written last, since an outdated one is what prompts another renewal."""
    write_private(folder / "cert.pem", certificate)
    if authority:
        write_private(folder / "ca.pem", authority)


def read_pem(path: Path) -> bytes:
    return _read_all(path)[0]


def _read_all(path: Path) -> list[bytes]:
    try:
        with path.open("rb") as file:
            found = _split(file.read(1 << 16))
    except OSError as error:
        raise StowerError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise StowerError(f"cannot use {path}: it is not a certificate or key in PEM")
    return found


def chosen_bundle_dir() -> Path:
    named = os.environ.get("STOWER_CERT_PATH") or os.environ.get("DOCKER_CERT_PATH")
    if not named and (of_context := docker_endpoint().certificates):
        return of_context
    if not named and not (Path.home() / ".docker/cert.pem").exists():
        raise StowerError(
            "a cluster on TCP needs a certificate: give `stower login` the folder that "
            "`stower user add` wrote, or name it in DOCKER_CERT_PATH"
        )
    return Path(named or "~/.docker").expanduser()
