"""The SQLite file behind a store: its format, how it is opened, and how it is copied."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from stower.common.errors import StowerError
from stower.common.paths import publish
from stower.common.stores import Row

Migration = Callable[[sqlite3.Connection], object]

_APPLICATION_ID = int.from_bytes(b"Stow")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)
);
"""
# The first takes format 1 to 2, and so on. Any change to a stored value needs one, even if it does
# nothing: the new number is what keeps an older Stower from misreading the file.
MIGRATIONS: Sequence[Migration] = ()
FORMAT = len(MIGRATIONS) + 1  # Of the values, in PostgreSQL too.


def unusable(path: Path, cause: object) -> StowerError:
    return StowerError(f"cannot use {path}: {cause}. It was left as it is.")


def open_database(path: Path, migrations: Sequence[Migration] = MIGRATIONS) -> sqlite3.Connection:
    """Create, or check and bring up to date. A file that fails the check is not written to."""
    try:
        if not path.exists():
            _create(path)
        version = _checked_version(path, newest=len(migrations) + 1)
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        for number, migrate in enumerate(migrations[version - 1 :], version + 1):
            with database:  # Each is whole or not at all.
                database.execute("BEGIN")
                migrate(database)
                database.execute(f"PRAGMA user_version = {number}")
    except (OSError, sqlite3.Error) as error:
        raise unusable(path, error) from None
    return database


def _create(path: Path, rows: Iterable[Row] = (), version: int = 1) -> None:
    """It gets its name only when it is whole, so an empty file under that name is damage."""
    if (journal := path.with_name(f"{path.name}-wal")).exists() and journal.stat().st_size:
        raise unusable(journal, f"{path.name} is missing beside it")
    _tally_file(path).unlink(missing_ok=True)
    draft = _fresh(path.with_suffix(".draft"))
    with contextlib.closing(sqlite3.connect(draft)) as database:
        database.executescript(f"{_SCHEMA} PRAGMA user_version = {version};")
        database.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
        database.commit()
    publish(draft, path)


def _checked_version(path: Path, newest: int) -> int:
    tally = _read_tally(path)  # First, since it may be growing.
    with contextlib.closing(_read_only(path)) as database:
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise unusable(path, "it is empty, or is not a Stower database")
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 1 <= version <= newest:
            raise unusable(path, f"it has format {version} and this Stower reads up to {newest}")
        if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise unusable(path, f"it is damaged ({' '.join(verdict.split())})")
        if _commits(database) < tally:
            raise unusable(
                path,
                f"its last changes are missing, so {path.name}-wal is damaged or the file was "
                f"replaced; to go on without them, delete {_tally_file(path).name}",
            )
    return version


class Tally:
    """Counts commits, both in the database and in a file beside it.

    SQLite takes a damaged log for one that a crash has cut short, and silently drops the rest.
    The file is written after each commit and is not synced, so it can lag but never lead.
    """

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._database = database
        self._path = _tally_file(path)
        self._commits = _commits(database)
        try:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise unusable(self._path, error.strerror) from None

    def count(self) -> None:
        """Call within a transaction."""
        self._database.execute(
            "INSERT INTO records VALUES ('store', 'commits', ?)"
            " ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
            (self._commits + 1,),
        )

    def committed(self) -> None:
        self._commits += 1
        with contextlib.suppress(OSError):
            os.pwrite(self._file, self._commits.to_bytes(8), 0)

    def close(self) -> None:
        os.close(self._file)
        with contextlib.suppress(sqlite3.Error):
            if not self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                self._path.unlink(missing_ok=True)


def _tally_file(path: Path) -> Path:
    return path.with_name(f"{path.name}-tally")


def _read_tally(path: Path) -> int:
    return int.from_bytes(file.read_bytes()) if (file := _tally_file(path)).exists() else 0


def _commits(database: sqlite3.Connection) -> int:
    query = "SELECT value FROM records WHERE kind = 'store' AND key = 'commits'"
    return int((database.execute(query).fetchone() or (0,))[0])


def read_rows(path: Path) -> list[Row]:
    """As of one moment, while another process may be writing."""
    query = "SELECT kind, key, value FROM records WHERE kind != 'store' ORDER BY rowid"
    try:
        if _checked_version(path, newest=FORMAT) < FORMAT:
            raise unusable(path, "its format is an older one; start its daemon once")
        with contextlib.closing(_read_only(path)) as database:
            return database.execute(query).fetchall()
    except (OSError, sqlite3.Error) as error:
        raise unusable(path, error) from None


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    try:
        _create(path, rows, FORMAT)
    except (OSError, sqlite3.Error) as error:
        raise StowerError(f"cannot write {path}: {error}") from None


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _fresh(path: Path) -> Path:
    os.close(os.open(path, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600))
    return path
