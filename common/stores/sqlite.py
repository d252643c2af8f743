"""A store in a SQLite file."""

import contextlib
import functools
import logging
import os
import resource
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from twisted.internet.defer import DeferredLock

from stower.common.config.paths import hold_pid_file
from stower.common.errors import StowerError
from stower.common.runtime.loop import WriteError
from stower.common.runtime.step import Record, Writes
from stower.common.runtime.waiting import Reactor, Worker
from stower.common.stores import (
    Row,
    T,
    Trouble,
    decode_all,
    encode,
    no_room,
    sqlite_history,
    sqlite_log_tails,
)
from stower.common.stores.database import (
    CommitCounter,
    encryption_of,
    open_database,
    open_to_read,
    read_history,
    read_log_tails,
    read_rows,
    unusable,
    write_rows,
)
from stower.common.stores.history_queries import HistoryReader
from stower.common.stores.history_table import HistoryRow, split_history
from stower.common.stores.log_tail_table import Entry, LogTailReader, LogTailRow, split_log_tails
from stower.common.stores.missing import SIDE_FILES, check_sqlite, reserve_of
from stower.common.text.units import show_bytes

log = logging.getLogger(__name__)

RESERVE_BYTES = 8 << 20
_MANY_WRITES = 1000
_MOST_UNUSED_BYTES = 1 << 20


class SqliteStore:
    """Keeps a file of reserved disk space, and gives it up when the disk is full.

    That lets the work under way go on, and exits be stored, while new work is refused.
    """

    def __init__(self, reactor: Reactor, path: Path) -> None:
        self._reactor = reactor
        self._worker = Worker(reactor)
        self._writing = DeferredLock()  # Steps and the pruning of the history take turns.
        self.path = path
        # An executor has a table called "history" too, of ordinary records.
        self._is_frameworks = path.stem == "framework"
        self._reserve = reserve_of(path)
        self._encryption = encryption_of(path)
        self._db = open_database(path, self._encryption)
        self._opened = path.stat()
        self._counter = CommitCounter(path, self._db)
        self._reserved = False
        self._failure = ""
        self._take_reserve()

    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        query = "SELECT kind, key, value FROM records WHERE kind = ? ORDER BY rowid"
        try:
            return decode_all(
                kind, self._encryption.decrypt_rows(self._db.execute(query, (table,)))
            )
        except (sqlite3.Error, ValueError) as error:
            raise unusable(self.path, f"its {table} are damaged ({error})") from None

    async def write(self, writes: Writes) -> None:
        async with self._writing:
            await self._write(writes)

    async def _write(self, writes: Writes) -> None:
        try:
            await self._commit(writes)
        except sqlite3.OperationalError as error:
            self._db.rollback()
            self._failure = f"cannot write {self.path}: {error}"
            self._give_up_reserve()
            # A write that was too large for the disk has filled it with a useless log, so truncate
            # the log. After an ordinary write the log keeps its length, so that its room can be
            # reused.
            mode = "TRUNCATE" if len(writes) > _MANY_WRITES else "RESTART"
            with contextlib.suppress(sqlite3.Error):
                self._db.execute(f"PRAGMA wal_checkpoint({mode})")
            raise WriteError(self._failure) from None
        self._failure = ""

    async def read_history(self, query: Callable[[HistoryReader], T]) -> T:
        return await self._read(lambda each: query(sqlite_history.SqliteHistoryReader(each)))

    async def read_log_tails(self, query: Callable[[LogTailReader], T]) -> T:
        decrypt = self._encryption.decrypt
        return await self._read(lambda each: query(sqlite_log_tails.reader(each, decrypt)))

    async def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        def read() -> T:
            with contextlib.closing(open_to_read(self.path)) as database:
                return query(database)

        try:
            return await self._history_worker.run(read)
        except (OSError, ValueError, sqlite3.Error) as error:
            raise ConnectionError(f"cannot read the history in {self.path}: {error}") from None

    @functools.cached_property
    def _history_worker(self) -> Worker:
        return Worker(self._reactor)

    async def delete_history(self, rows: Sequence[HistoryRow]) -> None:
        await self._delete(lambda: sqlite_history.delete(self._db, rows))

    async def delete_log_tails(self, entries: Sequence[Entry]) -> None:
        await self._delete(lambda: sqlite_log_tails.delete(self._db, entries))

    async def _delete(self, delete: Callable[[], None]) -> None:
        async with self._writing:
            try:
                self._db.execute("BEGIN")
                delete()
                await self._worker.run(self._db.commit)
            except sqlite3.Error as error:
                self._db.rollback()
                raise ConnectionError(f"cannot write {self.path}: {error}") from None

    def trouble(self) -> Trouble | None:
        # Commits still succeed in a file that has lost its name, and no restart would find them.
        if not (self.path.exists() and os.path.samestat(self.path.stat(), self._opened)):
            return Trouble(
                503,
                f"{self.path} was deleted, moved or replaced, so no new work is taken; "
                "move that very file back, or stop the daemon and restore a backup",
            )
        if cause := self._failure or self._lack_of_room():
            return no_room(cause)
        return None

    def has_room_for(self, size: int) -> bool:
        return not self._limit_passed_by(size) and shutil.disk_usage(self.path).free > size

    def _limit_passed_by(self, size: int) -> int:
        """Return this process's limit on file size if so many more bytes would pass it, or 0."""
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        is_passed = limit != resource.RLIM_INFINITY and self.path.stat().st_size + size > limit
        return limit if is_passed else 0

    def _lack_of_room(self) -> str:
        if limit := self._limit_passed_by(RESERVE_BYTES):
            return f"{self.path} is close to this process's limit on file size, {show_bytes(limit)}"
        if not self._reserved:
            self._take_reserve()
        return "" if self._reserved else f"the disk of {self.path} is full"

    def fence(self) -> None:
        """Do nothing: the lock on the pid file keeps other processes out."""

    def close(self) -> None:
        """Checkpoint and close the database, unless a commit is under way."""
        if not self._db.in_transaction:
            self._counter.close()
            self._db.close()

    async def _commit(self, writes: Writes) -> None:
        encrypt = self._encryption.encrypt
        runs: list[HistoryRow] = []
        tails: list[LogTailRow] = []
        if self._is_frameworks:
            writes, runs = split_history(writes)
            writes, tails = split_log_tails(writes, encrypt)
        puts = [
            (table, key, encrypt(table, key, encode(value)))
            for (table, key), value in writes.items()
            if value is not None
        ]
        deletes = [place for place, value in writes.items() if value is None]
        self._db.execute("BEGIN")
        self._db.executemany(
            "INSERT INTO records VALUES (?, ?, ?)"
            " ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
            puts,
        )
        if deletes:
            self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deletes)
        if runs:
            sqlite_history.insert(self._db, runs)
        if tails:
            sqlite_log_tails.insert(self._db, tails)
        self._counter.count()
        # Only the wait for the disk goes to a thread. Were the statements run there too, each
        # row would queue for the interpreter's lock behind a busy reactor.
        await self._worker.run(self._db.commit)
        self._counter.committed()
        if deletes and self._unused_bytes() > _MOST_UNUSED_BYTES:
            await self._worker.run(self._shrink)

    def _unused_bytes(self) -> int:
        """Return the size of the free pages, which stay in the file until the next checkpoint."""
        try:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return int(self.path.stat().st_size - self._db.execute(query).fetchone()[0])
        except OSError:
            return 0

    def _shrink(self) -> None:
        # The commit stands, and a later commit tries the checkpoint again.
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _take_reserve(self) -> None:
        """Reserve the space only if as much again stays free, or a write would soon free it."""
        try:
            with self._reserve.open("ab") as file:
                disk = os.fstatvfs(file.fileno())
                held = file.tell()
                if held + disk.f_bavail * disk.f_frsize >= 2 * RESERVE_BYTES:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                    self._reserved = True
        except OSError:  # A quota does not show as a lack of free space.
            self._give_up_reserve()

    def _give_up_reserve(self) -> None:
        """Free the reserved space. The empty file stays, as a sign that a database was here."""
        self._reserved = False
        with contextlib.suppress(OSError):
            os.truncate(self._reserve, 0)


class OfflineSqliteStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.retired = path.with_suffix(".db.moved")

    def rows(self) -> list[Row]:
        if self.path.exists():
            return read_rows(self.path)
        if not self.retired.exists():
            check_sqlite(self.path)
        return []

    def history(self) -> Iterator[HistoryRow]:
        if self.path.exists():
            yield from read_history(self.path)

    def log_tails(self) -> Iterator[LogTailRow]:
        if self.path.exists():
            yield from read_log_tails(self.path)

    def fill(
        self,
        rows: list[Row],
        history: Iterable[HistoryRow] = (),
        log_tails: Iterable[LogTailRow] = (),
    ) -> None:
        write_rows(self.path, rows, history, log_tails)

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

    def encrypt_retired(self) -> None:
        """Migrate the copy that an earlier `stower migrate` has left, which may be plain."""
        if self.retired.exists():
            try:
                open_database(self.retired).close()
            except StowerError as error:
                log.warning("%s", error)

    def retire(self) -> None:
        if self.path.exists():
            write_rows(self.retired, self.rows(), self.history(), self.log_tails())
            for suffix in ("", *SIDE_FILES):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
