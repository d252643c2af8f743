"""Where a core's records are kept: JSON values, by table and key."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import msgspec

from stower.common.model.values import payload_from_json, payload_to_json
from stower.common.runtime.step import Record, Tables, Writes

Row = tuple[str, str, bytes]  # A table, a key and a value.
encode = msgspec.json.Encoder(enc_hook=payload_to_json).encode


class Trouble(NamedTuple):
    status: int  # For HTTP.
    message: str


def no_room(cause: str) -> Trouble:
    return Trouble(507, f"{cause}; no new work is taken until there is room again")


class Store(Tables, Protocol):
    async def write(self, writes: Writes) -> None:
        """Make all of them durable or none, one call at a time.

        After a WriteError the next call must be for the same records, perhaps with later values
        and further records. If the error is `in_doubt`, it must be for exactly the same writes.
        """

    def trouble(self) -> Trouble | None:
        """Why no new work should be taken now, if there is a reason."""

    def fence(self) -> None:
        """Raise if another process may have taken this one's place."""

    def close(self) -> None: ...


class OfflineStore(Protocol):
    """One daemon's records as a whole, for copying them. Methods raise StowerError."""

    def rows(self) -> list[Row]:
        """As of one moment, and in the order in which they were first written."""

    def fill(self, rows: list[Row]) -> None: ...

    def identity(self) -> str:
        """The same however the store is named."""

    def locked(self) -> AbstractContextManager[object]:
        """Keep daemons from starting on them meanwhile. Refused if one has them now."""

    def retire(self) -> None:
        """Keep them, but let no daemon start on them."""


def decode_all(kind: type[Record], rows: Iterable[tuple[str, bytes]]) -> dict[str, Record]:
    decode = msgspec.json.Decoder(kind, dec_hook=payload_from_json).decode
    return {key: decode(value) for key, value in rows}
