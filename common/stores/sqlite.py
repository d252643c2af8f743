"""A store in a SQLite file."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from stower.common.errors import StowerError
from stower.common.loop import WriteError
from stower.common.paths import hold_pid_file
from stower.common.step import Record, Writes
from stower.common.stores import Row, Trouble, decode_all, encode
from stower.common.stores.database import Tally, open_database, read_rows, unusable, write_rows
from stower.common.waiting import Reactor, Worker

RESERVE_BYTES = 8 << 20


class SqliteStore:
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
        query = "SELECT key, value FROM records WHERE kind = ? ORDER BY rowid"
        try:
            return decode_all(kind, self._db.execute(query, (table,)))
        except (sqlite3.Error, ValueError) as error:
            raise unusable(self.path, f"its {table} are damaged ({error})") from None

    async def write(self, writes: Writes) -> None:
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

    def trouble(self) -> Trouble | None:
        if not self._failure and not self._reserved:
            self._take_reserve()
        if self._reserved and not self._failure:
            return None
        cause = self._failure or f"the disk of {self.path} is full"
        return Trouble(507, f"{cause}; no new work is taken until there is room again")

    def fence(self) -> None:
        """The lock on its pid file keeps others out."""

    def close(self) -> None:
        """Leave all in the one file, unless a commit is under way."""
        if not self._db.in_transaction:
            self._tally.close()
            self._db.close()

    async def _commit(self, writes: Writes) -> None:
        puts = [(*place, encode(value)) for place, value in writes.items() if value is not None]
        deletes = [place for place, value in writes.items() if value is None]
        self._db.execute("BEGIN")
        self._db.executemany(
            "INSERT INTO records VALUES (?, ?, ?)"
            " ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
            puts,
        )
        if deletes:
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


class SqliteShelf:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.retired = path.with_suffix(".db.moved")

    def rows(self) -> list[Row]:
        return read_rows(self.path) if self.path.exists() else []

    def fill(self, rows: list[Row]) -> None:
        write_rows(self.path, rows)

    def identity(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = hold_pid_file(self.path.with_suffix(".pid"), f"a {self.path.stem}")
        except StowerError as error:
            raise StowerError(f"{error}; stop it first") from None
        try:
            yield
        finally:
            os.close(lock)

    def retire(self) -> None:
        if self.path.exists():
            write_rows(self.retired, self.rows())
            for suffix in ("", "-wal", "-shm", "-tally"):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
