"""The base types of everything that is sent, stored or recorded."""

import re
from typing import TYPE_CHECKING, dataclass_transform

import msgspec

# mypy checks the names and types of the fields only for the function of `dataclasses`.
if TYPE_CHECKING:
    from dataclasses import replace as replace
else:
    from msgspec.structs import replace as replace


def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Value(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Immutable data. It cannot be part of a cycle, so the garbage collector ignores it.

    Stored JSON leaves defaults out, so a default is part of the format.
    """


class Message(Value, frozen=True, tag=snake_case):
    """A value that travels among values of other types, so its JSON names its type."""


class Payload:
    """Bytes that a core carries without reading them.

    They may hold secrets, such as a container's environment, so they show in no repr, and a
    recording leaves them out.
    """

    __slots__ = ("data",)

    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Payload) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"<{len(self.data)} bytes>"


EMPTY = Payload()


def payload_to_json(value: object) -> str:
    """A msgspec `enc_hook`. Latin-1 keeps every byte, and keeps stored JSON legible."""
    if not isinstance(value, Payload):
        raise NotImplementedError(type(value))
    return value.data.decode("latin-1")


def payload_from_json(kind: type, value: object) -> Payload:
    """A msgspec `dec_hook`, the reverse of `payload_to_json`."""
    if kind is not Payload or not isinstance(value, str):
        raise TypeError("Expected `str`")
    return Payload(value.encode("latin-1"))
