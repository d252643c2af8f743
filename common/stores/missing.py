"""Tells a database that has been lost from one that was never made, by the traces that it left.

A master or framework that started empty would forget every container, drain and revocation.
"""

from pathlib import Path

from stower.common.config.paths import write_private
from stower.common.errors import StowerError

# SQLite and the commit counter add these suffixes to a database's name.
SIDE_FILES = ("-wal", "-shm", "-journal", "-tally")
_LOSSES = {
    "framework": "its containers, volumes and revocations",
    "master": "its record of drained, forgotten and joined nodes",
}


def reserve_of(database: Path) -> Path:
    """Return the file of reserved disk space, which exists from a store's first start on."""
    return database.with_suffix(".reserve")


def check_sqlite(database: Path) -> None:
    """Raise if `master.db` or `framework.db` once was at this path, and no longer is."""
    if database.exists():
        return
    if database.with_suffix(".db.moved").exists():
        raise StowerError(f"{database} was moved by `stower migrate`; set `store` to match")
    beside = [reserve_of(database), *(Path(f"{database}{suffix}") for suffix in SIDE_FILES)]
    if traces := [path.name for path in beside if path.exists()]:
        role = database.stem
        raise StowerError(
            f"{database} is missing, though a {role} has run here. Put it back, or run "
            f"`stower restore`; or delete {', '.join(traces)} beside it, to start without "
            f"{_LOSSES[role]}"
        )


def check_postgres(id_file: Path, identity: str, has_records: bool, place: str) -> None:
    """Raise if an empty database has replaced the one whose identity is in `id_file`."""
    known = id_file.read_text(errors="replace").strip() if id_file.exists() else ""
    if known == identity:
        return
    if known and not has_records:
        role = id_file.stem
        raise StowerError(
            f"{place} is empty, and is not the database that this {role} had. Mend `store`, or "
            f"run `stower restore`; to start without {_LOSSES[role]}, delete {id_file}"
        )
    write_private(id_file, f"{identity}\n".encode())
