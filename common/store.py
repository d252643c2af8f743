"""A core's records: JSON values by table and key."""

import contextlib
import os
import sqlite3
from pathlib import Path

import msgspec

from stower.common.database import Tally, open_database, unusable
from stower.common.loop import WriteError
from stower.common.step import Record, Writes
from stower.common.values import payload_from_json, payload_to_json
from stower.common.waiting import Reactor, Worker

RESERVE_BYTES = 8 << 20
_encode = msgspec.json.Encoder(enc_hook=payload_to_json).encode


class Store:
    """Keeps a file of reserved disk space, and gives it up when the disk is full.

    That lets the work under way go on, and exits be stored, while new work is refused.
    """

    def __init__(self, reactor: Reactor, path: Path) -> None:
        self._worker = Worker(reactor)
        self.path = path
        self._reserve = path.with_suffix(".reserve")
        self._db = open_database(path)
        self._tally = Tally(path, self._db)
        self._reserved = False
        self._failure = ""
        self._take_reserve()

    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        decode = msgspec.json.Decoder(kind, dec_hook=payload_from_json).decode
        query = "SELECT key, value FROM records WHERE kind = ? ORDER BY rowid"
        try:
            return {key: decode(value) for key, value in self._db.execute(query, (table,))}
        except (sqlite3.Error, ValueError) as error:
            raise unusable(self.path, f"its {table} are damaged ({error})") from None

    async def write(self, writes: Writes) -> None:
        """Make all of the writes durable, or raise WriteError and make none. One call at a time."""
        try:
            await self._commit(writes)
        except sqlite3.OperationalError as error:
            self._db.rollback()
            self._failure = f"cannot write {self.path}: {error}"
            self._reserve.unlink(missing_ok=True)
            self._reserved = False
            with contextlib.suppress(sqlite3.Error):  # The log can then be written over.
                self._db.execute("PRAGMA wal_checkpoint(RESTART)")
            raise WriteError(self._failure) from None
        self._failure = ""

    def trouble(self) -> str:
        """Why no new work should be taken now, if there is a reason."""
        if not self._failure and not self._reserved:
            self._take_reserve()
        return self._failure or ("" if self._reserved else f"the disk of {self.path} is full")

    def close(self) -> None:
        """Leave all in the one file, unless a commit is under way."""
        if not self._db.in_transaction:
            self._tally.close()
            self._db.close()

    async def _commit(self, writes: Writes) -> None:
        puts = [(*place, _encode(value)) for place, value in writes.items() if value is not None]
        deletes = [place for place, value in writes.items() if value is None]
        self._db.execute("BEGIN")
        self._db.executemany(
            "INSERT INTO records VALUES (?, ?, ?)"
            " ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
            puts,
        )
        self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deletes)
        self._tally.count()
        # Only the wait for the disk goes to a thread. Were the statements run there too, each
        # row would queue for the interpreter's lock behind a busy reactor.
        await self._worker.run(self._db.commit)
        self._tally.committed()

    def _take_reserve(self) -> None:
        """Only if as much again stays free, or the next write would fail and give it up."""
        disk = os.statvfs(self.path)
        held = self._reserve.stat().st_size if self._reserve.exists() else 0
        if held + disk.f_bavail * disk.f_frsize >= 2 * RESERVE_BYTES:
            with contextlib.suppress(OSError), self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self._reserved = True
