"""A certificate, its key and its authority: in a folder as Docker has them, or in a token."""

import base64
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from stower.common.config.paths import write_private
from stower.common.errors import StowerError

_TOKEN_PREFIX = "stower-1-"
# The files are written in this order, so a folder that has the last one is complete.
FILES = ("ca.pem", "key.pem", "cert.pem")
_KINDS = ("CERTIFICATE", "PRIVATE KEY", "CERTIFICATE")
_PEM = re.compile(rb"-----BEGIN [A-Z ]+-----([\s\w+/=]+)-----END [A-Z ]+-----")


class Bundle(NamedTuple):
    """The three parts, each in PEM."""

    authority: bytes
    key: bytes
    certificate: bytes

    def __repr__(self) -> str:
        return "<bundle>"

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        return cls(*(read_pem(folder / name) for name in FILES))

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
            parts = []
            for kind in _KINDS:
                end = 2 + int.from_bytes(data[:2])
                parts.append(_as_pem(kind, data[2:end]))
                data = data[end:]
        except (ValueError, zlib.error):
            raise StowerError(
                "the token is cut short, or is not one that `stower token` printed"
            ) from None
        return cls(*parts)

    def as_token(self) -> str:
        parts = (base64.b64decode(_PEM.findall(each)[0]) for each in self)
        data = zlib.compress(b"".join(len(each).to_bytes(2) + each for each in parts), 9)
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")


def _as_pem(kind: str, der: bytes) -> bytes:
    return (
        f"-----BEGIN {kind}-----\n{base64.encodebytes(der).decode()}-----END {kind}-----\n".encode()
    )


def read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            match = _PEM.search(file.read(1 << 16))
    except OSError as error:
        raise StowerError(f"cannot read {path}: {error.strerror}") from None
    if match is None:
        raise StowerError(f"cannot use {path}: it is not a certificate or key in PEM")
    return match[0].replace(b"\r", b"") + b"\n"


def chosen_bundle_dir() -> Path:
    named = os.environ.get("STOWER_CERT_PATH") or os.environ.get("DOCKER_CERT_PATH")
    if not named and not (Path.home() / ".docker/cert.pem").exists():
        raise StowerError(
            "a cluster on TCP needs a certificate: set DOCKER_CERT_PATH to the folder that "
            "`stower user add` wrote"
        )
    return Path(named or "~/.docker").expanduser()
