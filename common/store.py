"""A core's records in SQLite: JSON values by table and key, with the format's version."""

import os
import sqlite3
from pathlib import Path

import msgspec

from stower.common.errors import StowerError
from stower.common.loop import WriteError
from stower.common.step import Record, Writes
from stower.common.values import payload_from_json, payload_to_json
from stower.common.waiting import Reactor, in_thread

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"Stow")
_encode = msgspec.json.Encoder(enc_hook=payload_to_json).encode


class Store:
    def __init__(self, reactor: Reactor, path: Path) -> None:
        self._reactor = reactor
        self.path = path
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._check_format()
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
        except (OSError, sqlite3.Error) as error:
            raise self._unreadable(error) from error

    def _check_format(self) -> None:
        """Look before writing anything: a file that is not ours stays as it is."""
        (application,) = self._db.execute("PRAGMA application_id").fetchone()
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if not application and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
            self._db.executescript(
                f"""BEGIN;
                PRAGMA application_id = {_APPLICATION_ID};
                PRAGMA user_version = {FORMAT};
                CREATE TABLE records (
                    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)
                );
                COMMIT;"""
            )
        elif application != _APPLICATION_ID:
            raise self._unreadable("it is not a Stower database")
        elif version > FORMAT:
            raise self._unreadable(f"it has format {version} and this Stower reads up to {FORMAT}")

    def _unreadable(self, cause: object) -> StowerError:
        return StowerError(f"cannot use {self.path}: {cause}. It was left as it is.")

    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        decode = msgspec.json.Decoder(kind, dec_hook=payload_from_json).decode
        query = "SELECT key, value FROM records WHERE kind = ? ORDER BY rowid"
        try:
            return {key: decode(value) for key, value in self._db.execute(query, (table,))}
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise self._unreadable(f"its {table} are damaged ({error})") from error

    async def write(self, writes: Writes) -> None:
        """Make all of the writes durable, or raise WriteError and make none. One call at a time."""
        puts = [(*place, _encode(value)) for place, value in writes.items() if value is not None]
        deletes = [place for place, value in writes.items() if value is None]
        try:
            self._db.execute("BEGIN")
            self._db.executemany(
                "INSERT INTO records VALUES (?, ?, ?)"
                " ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
                puts,
            )
            self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deletes)
            # Only the wait for the disk goes to a thread. Were the statements run there too, each
            # row would queue for the interpreter's lock behind a busy reactor.
            await in_thread(self._reactor, self._db.commit)
        except sqlite3.OperationalError as error:
            self._db.rollback()
            raise WriteError(f"cannot write {self.path}: {error}") from None

    def close(self) -> None:
        self._db.close()
