"""The executor's database, and a copy of its records from which a deleted one is rebuilt.

A backup would not do, since an old database is wrong about what has run. The copy is updated with
each commit, before any effect of that commit. It has one file for each record, so damage to a file
costs only that record.
"""

import contextlib
import logging
import os
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from stower.common.model.protocol import Update
from stower.common.runtime.step import Record, Writes
from stower.common.runtime.waiting import Reactor, Worker
from stower.common.stores import Row, decode_all, encode, formats
from stower.common.stores.database import read_rows, write_rows
from stower.common.stores.missing import SIDE_FILES
from stower.common.stores.sqlite import SqliteStore

log = logging.getLogger(__name__)

# The keys are (table, key) pairs. A value of None deletes the record.
Changes = dict[tuple[str, str], bytes | None]
# This table serves only after a restore of the framework, and would take very many files.
_NOT_COPIED = "history"


class ExecutorStore:
    def __init__(self, reactor: Reactor, folder: Path) -> None:
        path = folder / "executor.db"
        self._copy = RecordCopy(folder / "records")
        if not path.exists() and (rows := self._copy.whole_rows()):
            for suffix in SIDE_FILES:  # The side files belong to the deleted database.
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            write_rows(path, _without_orphans(rows))
            log.warning("%s was missing, and has been made again from %s", path, self._copy.folder)
        self._database = SqliteStore(reactor, path)
        self._copy.replace([row for row in read_rows(path) if row[0] != _NOT_COPIED])
        self._worker = Worker(reactor)

    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        return self._database.load(table, kind)

    async def write(self, writes: Writes) -> None:
        await self._database.write(writes)
        changes = {
            at: None if value is None else encode(value)
            for at, value in writes.items()
            if at[0] != _NOT_COPIED
        }
        await self._worker.run(lambda: self._copy.change(changes))

    def close(self) -> None:
        self._database.close()


def _without_orphans(rows: list[Row]) -> list[Row]:
    """Leave out tasks whose container's record was lost. The next relist finds them again."""
    containers = {key for table, key, _ in rows if table == "containers"}
    return [
        (table, key, value)
        for table, key, value in rows
        if table != "tasks" or _is_accounted_for(value, containers)
    ]


def _is_accounted_for(task: bytes, containers: set[str]) -> bool:
    update = decode_all(Update, [("tasks", "", task)])[""]
    return update.state.final or update.container in containers


class RecordCopy:
    """A folder with a file `TABLE.KEY` for each record. Its files are not synced.

    The file `format` exists only while the copy lacks no change, and holds the records' format.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._format = folder / "format"
        self._unwritten: Changes = {}
        self._is_whole = False

    def whole_rows(self) -> list[Row]:
        """Return the records, or none if the copy is absent or had fallen behind."""
        try:
            version = int(self._format.read_text())
        except (OSError, ValueError):
            return []
        if not 1 <= version <= formats.newest():
            return []
        rows = [(*at, value) for at, value in self._read().items() if value is not None]
        return formats.migrated(rows, version)

    def replace(self, rows: list[Row]) -> None:
        """Make the copy hold exactly these records."""
        found = self._read()
        changes: Changes = dict.fromkeys(found)
        for table, key, value in rows:
            if found.get((table, key)) == value:
                del changes[table, key]
            else:
                changes[table, key] = value
        self._mark_as_behind()
        self.change(changes)

    def change(self, changes: Changes) -> None:
        """Apply changes. Those that a full disk refuses are retried with the next call."""
        self._unwritten |= changes
        try:
            if not self._is_whole:
                self.folder.mkdir(mode=0o700, exist_ok=True)
            for (table, key), value in list(self._unwritten.items()):
                self._write(self.folder / f"{table}.{quote(key, safe='')}", value)
                del self._unwritten[table, key]
            if not self._is_whole:
                self._format.write_text(f"{formats.newest()}\n")
                self._is_whole = True
        except OSError as error:
            if self._is_whole:
                log.warning("the copy of the records in %s is behind: %s", self.folder, error)
            self._mark_as_behind()

    def _mark_as_behind(self) -> None:
        self._is_whole = False
        with contextlib.suppress(OSError):
            self._format.unlink()

    def _read(self) -> Changes:
        """Return each file's record, or None for a file that is damaged."""
        found: Changes = {}
        for path in self.folder.glob("*.*"):
            table, _, key = path.name.partition(".")
            try:
                value = path.read_bytes().rstrip()
                msgspec.json.decode(value)
                found[table, unquote(key)] = value
            except (OSError, ValueError, msgspec.DecodeError):
                found[table, unquote(key)] = None
        return found

    def _write(self, path: Path, value: bytes | None) -> None:
        if value is None:
            path.unlink(missing_ok=True)
            return
        # Overwriting the old record in one write needs no new disk space, and leaves no partial
        # state.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(value.ljust(os.fstat(file.fileno()).st_size))
