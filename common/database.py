"""The SQLite file behind a store: its format, how it is opened, and how it is copied."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from stower.common.errors import StowerError

Migration = Callable[[sqlite3.Connection], object]

_APPLICATION_ID = int.from_bytes(b"Stow")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)
);
"""
# The first takes format 1 to 2, and so on. Any change to a stored value needs one, even if it does
# nothing: the new number is what keeps an older Stower from misreading the file.
MIGRATIONS: Sequence[Migration] = ()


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


def _create(path: Path) -> None:
    """It gets its name only when it is whole, so an empty file under that name is damage."""
    if (journal := path.with_name(f"{path.name}-wal")).exists() and journal.stat().st_size:
        raise unusable(journal, f"{path.name} is missing beside it")
    draft = _fresh(path.with_suffix(".draft"))
    with contextlib.closing(sqlite3.connect(draft)) as database:
        database.executescript(_SCHEMA)
    _publish(draft, path)


def _checked_version(path: Path, newest: int) -> int:
    with contextlib.closing(_read_only(path)) as database:
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise unusable(path, "it is empty, or is not a Stower database")
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 1 <= version <= newest:
            raise unusable(path, f"it has format {version} and this Stower reads up to {newest}")
        if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise unusable(path, f"it is damaged ({' '.join(verdict.split())})")
    return version


def back_up(path: Path, target: Path) -> None:
    """Copy a database as of one moment, while another process may be writing to it."""
    try:
        draft = _fresh(target.with_suffix(".draft"))
        with (
            contextlib.closing(_read_only(path)) as source,
            contextlib.closing(sqlite3.connect(draft)) as copy,
        ):
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        _checked_version(draft, newest=len(MIGRATIONS) + 1)
        _publish(draft, target)
    except (OSError, sqlite3.Error) as error:
        raise StowerError(f"cannot copy {path} to {target}: {error}") from None


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _fresh(path: Path) -> Path:
    os.close(os.open(path, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600))
    return path


def _publish(draft: Path, path: Path) -> None:
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
