"""What a release has stored, as `tests/data/capture.py` kept it."""

import contextlib
import shutil
import sqlite3

import psycopg

from tests.support.tools import ROOT

RELEASE = ROOT / "tests/data/release-4b8123d"


def unpack(part, folder):
    """Make `folder` the release's "live" folder, copied while it ran, or its "backup"."""
    shutil.copytree(RELEASE / part, folder, dirs_exist_ok=True)
    folder.chmod(0o700)
    for dump in folder.rglob("*.db.sql"):
        with contextlib.closing(sqlite3.connect(dump.with_suffix(""))) as database:
            database.executescript(f"BEGIN; {dump.read_text(encoding='utf-8')} COMMIT;")
            database.execute("PRAGMA journal_mode = WAL")
        dump.unlink()
    return folder


def restore_postgres(url):
    """Fill an empty database with the release's tables, which hold the same state."""
    with psycopg.connect(url) as connection:
        connection.execute((RELEASE / "postgresql.sql").read_bytes())
    return url
