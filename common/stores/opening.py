"""Chooses between SQLite and PostgreSQL, by the setting `store`."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from stower.common.config.parsers import SQLITE
from stower.common.errors import StowerError
from stower.common.service.daemon import Daemon
from stower.common.service.home import Home
from stower.common.stores import OfflineStore, Store, missing
from stower.common.stores.blobs import BlobTable, SqliteBlobTable
from stower.common.stores.sqlite import OfflineSqliteStore, SqliteStore


def file_of(folder: Path, name: str) -> Path:
    """Return the SQLite file for `name`, which is "master" or "framework/NAME"."""
    return folder / f"{name.partition('/')[0]}.db"


@contextlib.asynccontextmanager
async def leading(
    daemon: Daemon, home: Home, name: str, waiting: Callable[[str], object] = lambda _: None
) -> AsyncIterator[Store]:
    """Enter once this process owns the store. Until then, `waiting` is called with the reason."""
    local = OfflineSqliteStore(file_of(home.folder, name))
    if not home.has_standbys:
        missing.check_sqlite(local.path)
        with contextlib.closing(SqliteStore(daemon.reactor, local.path)) as sqlite:
            local.encrypt_retired()
            yield sqlite
        return
    if local.path.exists():
        raise StowerError(f"the state is still in {local.path}; move it with `stower migrate`")
    _require_driver()
    from stower.common.stores.election import elected

    async with elected(daemon, home, name, waiting) as store:
        local.encrypt_retired()
        yield store


def offline_store(store: str, folder: Path, name: str) -> OfflineStore:
    if store == SQLITE:
        return OfflineSqliteStore(file_of(folder, name))
    _require_driver()
    from stower.common.stores.postgres import OfflinePostgresStore

    return OfflinePostgresStore(store, folder, name)


def blob_table(store: str, folder: Path, name: str) -> BlobTable:
    """Return the table of the uploads of the framework `name`. It connects at its first use."""
    if store == SQLITE:
        return SqliteBlobTable(folder)
    _require_driver()
    from stower.common.stores.postgres_blobs import PostgresBlobTable

    return PostgresBlobTable(store, folder, name)


def copy_uploads(name: str, source: tuple[str, Path], target: tuple[str, Path]) -> None:
    """Add a framework's uploads to another store. Each is given by its setting and its folder."""
    with (
        contextlib.closing(blob_table(*source, name)) as source_table,
        contextlib.closing(blob_table(*target, name)) as target_table,
    ):
        source_table.copy_to(target_table)


def sync_trust(store: str, folder: Path) -> None:
    """Exchange the authority's keys and the roster with the standbys, if there can be any."""
    if store != SQLITE:
        _require_driver()
        from stower.common.stores.postgres import OfflinePostgresStore

        OfflinePostgresStore(store, folder, "master").sync_trust()


def _require_driver() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise StowerError("a store in PostgreSQL needs the extra: pip install 'stower[postgresql]'")
