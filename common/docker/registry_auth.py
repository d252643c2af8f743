"""The headers in which Docker's clients send their credentials for registries."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from stower.common.errors import StowerError

HEADER, BUILD_HEADER = "x-registry-auth", "x-registry-config"


def decoded(headers: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        text = base64.urlsafe_b64decode(headers.get(name, "") + "==")
        return msgspec.json.decode(text or b"{}", type=dict[str, Any] | None) or {}
    except ValueError:
        raise StowerError(f"the header {name} is not a JSON object in base64") from None


def has_credentials(headers: Mapping[str, str]) -> bool:
    """A client that has not logged in sends the header all the same, with no secret in it."""
    fields = decoded(headers, HEADER)
    return any(value and name.lower() != "serveraddress" for name, value in fields.items())
