"""Where a core's records are kept: JSON values, by table and key."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from stower.common.model.values import payload_from_json, payload_to_json
from stower.common.runtime.step import Record, Tables, Writes
from stower.common.stores.history_queries import HistoryReader
from stower.common.stores.history_table import HistoryRow
from stower.common.stores.log_tail_table import Entry, LogTailReader, LogTailRow

T = TypeVar("T")
Row = tuple[str, str, bytes]  # A table, a key and a value.
encode = msgspec.json.Encoder(enc_hook=payload_to_json).encode


class Trouble(NamedTuple):
    status: int  # The HTTP status with which new work is refused.
    message: str


def no_room(cause: str) -> Trouble:
    return Trouble(507, f"{cause}; no new work is taken until there is room again")


class Store(Tables, Protocol):
    async def write(self, writes: Writes) -> None:
        """Make all of the writes durable, or none of them. Calls must not overlap.

        After a WriteError the next call must be for the same records, perhaps with later values and
        further records. If the error is `in_doubt`, it must be for exactly the same writes.
        """

    async def read_history(self, query: Callable[[HistoryReader], T]) -> T:
        """Run a query on a thread and a connection that no write uses. Raise ConnectionError."""

    async def delete_history(self, rows: Sequence[HistoryRow]) -> None:
        """Delete a few runs. This may overlap with a write. Raise ConnectionError."""

    async def read_log_tails(self, query: Callable[[LogTailReader], T]) -> T:
        """This is like `read_history`. A tail that does not decrypt raises StowerError."""

    async def delete_log_tails(self, entries: Sequence[Entry]) -> None:
        """This is like `delete_history`."""

    def trouble(self) -> Trouble | None:
        """Return the reason why no new work should be taken now, if there is one."""

    def has_room_for(self, size: int) -> bool:
        """Return whether so many more bytes would fit, as far as this process can tell."""

    def fence(self) -> None:
        """Raise if another process may have taken this one's place."""

    def close(self) -> None: ...


class OfflineStore(Protocol):
    """One daemon's records as a whole, for backup and migration. Methods raise StowerError."""

    def rows(self) -> list[Row]:
        """Return a consistent snapshot, decrypted, in the order of the rows' first writing."""

    def history(self) -> Iterator[HistoryRow]:
        """Yield the records of ended runs, the oldest first, reading a few at a time."""

    def log_tails(self) -> Iterator[LogTailRow]:
        """Yield the kept ends of runs' logs, decrypted, reading a few at a time."""

    def fill(
        self,
        rows: list[Row],
        history: Iterable[HistoryRow] = (),
        log_tails: Iterable[LogTailRow] = (),
    ) -> None:
        """Replace all that the store holds, atomically. Of two rows for a run, the later wins."""

    def identity(self) -> str:
        """Return a string that identifies the database, whatever URL or path names it."""

    def locked(self) -> AbstractContextManager[object]:
        """Keep daemons from starting on these records meanwhile. Raise if a daemon has them now."""

    def retire(self) -> None:
        """Keep the records, but never let a daemon start on them again."""


def decode_all(kind: type[Record], rows: Iterable[Row]) -> dict[str, Record]:
    decode = msgspec.json.Decoder(kind, dec_hook=payload_from_json).decode
    return {key: decode(value) for _, key, value in rows}
