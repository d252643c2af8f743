"""How one user's names are kept apart from another's on an engine, which has only one set.

The network or volume `data` of the user ann is `data.` and twelve digits that stand for ann. Her
image `app:1` is `stower.internal/ann/app:1`. Both can be read back without any stored record.
"""

import functools
import hashlib
import re

from stower.common.docker.images import split_name

# The domain `internal` is reserved for private use, so no public registry can have this name.
PRIVATE_IMAGES = "stower.internal/"
SUFFIX_LENGTH = 13
_HEX = "x--"  # A part of an image's name that an engine would refuse is written in hex after this.
_PLAIN_PART = re.compile(r"[a-z0-9]+([._-][a-z0-9]+)*")
_ENCODED_PART = re.compile(rf"{_HEX}((?:[0-9a-f]{{2}})+)")


@functools.lru_cache(1024)
def _suffix(owner: str) -> str:
    return "." + hashlib.sha256(owner.encode()).hexdigest()[: SUFFIX_LENGTH - 1]


def engine_name(owner: str, name: str) -> str:
    """Return what an engine calls a user's network or volume."""
    return name + _suffix(owner)


def given_name(owner: str, name: str) -> str:
    """Undo `engine_name`. Any other name is returned as it is."""
    return name.removesuffix(_suffix(owner))


def private_image(owner: str, name: str) -> str:
    """Return what an engine calls a user's image. `name` is spelled as `full_name` spells it."""
    repository, version = split_name(name)
    first, slash, rest = repository.partition("/")
    return f"{PRIVATE_IMAGES}{_encoded(owner)}/{_encoded(first)}{slash}{rest}{version}"


def image_owner(name: str) -> tuple[str, str]:
    """Undo `private_image`: return the owner and the name. Any other name has the owner ""."""
    if not name.startswith(PRIVATE_IMAGES):
        return "", name
    repository, version = split_name(name)
    owner, _, given = repository.removeprefix(PRIVATE_IMAGES).partition("/")
    first, slash, rest = given.partition("/")
    return _decoded(owner), f"{_decoded(first)}{slash}{rest}{version}"


def with_given_images(owner: str, text: str) -> str:
    """Return an engine's message with a user's images under the names that the user gave them."""
    prefix = re.escape(f"{PRIVATE_IMAGES}{_encoded(owner)}/")
    return re.sub(rf"{prefix}([a-z0-9._-]+)", lambda match: _decoded(match[1]), text)


def _encoded(part: str) -> str:
    return part if _PLAIN_PART.fullmatch(part) else _HEX + part.encode().hex()


def _decoded(part: str) -> str:
    match = _ENCODED_PART.fullmatch(part)
    return bytes.fromhex(match[1]).decode(errors="replace") if match else part
