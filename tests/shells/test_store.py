"""Databases: their format, and what happens when they or their disk are not well."""

import contextlib
import shutil

import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.common.errors import StowerError
from stower.common.step import EpochRecord
from stower.common.stores.database import open_database, read_rows, write_rows
from stower.common.stores.sqlite import SqliteStore
from stower.framework.core import core as framework
from stower.master.core import core as master
from tests.support.releases import unpack


def released(tmp_path, role):
    return unpack("backup", tmp_path) / f"{role}.db"


def rename_tables(database):
    database.execute("UPDATE records SET kind = 'machines' WHERE kind = 'nodes'")


def test_migrations_run_once_in_order_and_an_older_stower_refuses_the_result(tmp_path):
    path, calls = released(tmp_path, "master"), []
    for _ in range(2):
        with contextlib.closing(open_database(path, [rename_tables, calls.append])) as database:
            assert database.execute(
                "SELECT count(*) FROM records WHERE kind = 'machines'"
            ).fetchall() == [(4,)]
    assert len(calls) == 1
    with pytest.raises(StowerError, match="it has format 3 and this Stower reads up to 1"):
        open_database(path)


def test_a_migration_that_fails_changes_nothing(tmp_path):
    def fail(database):
        rename_tables(database)
        database.execute("SELECT nonsense")

    path = released(tmp_path, "master")
    with pytest.raises(StowerError, match="no such column"):
        open_database(path, [fail])
    assert len(master.Saved.load(SqliteStore(reactor, path)).nodes) == 4


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"my notes\n" * 99, "not a database"),
        (lambda data: data[:5000], "malformed"),
        (lambda data: data[:4096] + b"\xff" * 4096 + data[8192:], "malformed|damaged"),
        (
            lambda data: data.replace(b'"phase":"running"', b'"phase":"runnin_"'),
            "its statuses are damaged",
        ),
    ],
    ids=["emptied", "another file", "cut short", "a page overwritten", "a record garbled"],
)
def test_a_damaged_database_is_named_and_never_overwritten(tmp_path, damage, complaint):
    path = released(tmp_path, "framework")
    open_database(path).close()
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(StowerError, match=f"cannot use {path}: .*({complaint})"):
        framework.Saved.load(SqliteStore(reactor, path))
    assert path.read_bytes() == damaged


@pytest_twisted.ensureDeferred
async def test_a_backup_has_all_that_was_committed(tmp_path):
    store = SqliteStore(reactor, tmp_path / "live.db")
    await store.write({("t", str(number)): EpochRecord(number) for number in range(100)})
    await store.write({("t", "0"): None})
    write_rows(tmp_path / "copy.db", read_rows(store.path))
    assert list(SqliteStore(reactor, tmp_path / "copy.db").load("t", EpochRecord)) == list(
        map(str, range(1, 100))
    )
    assert (tmp_path / "copy.db").stat().st_mode & 0o777 == 0o600


@pytest_twisted.ensureDeferred
async def test_a_damaged_log_is_noticed_and_a_clean_stop_leaves_none(tmp_path):
    (live := tmp_path / "live").mkdir()
    store = SqliteStore(reactor, live / "a.db")
    for number in range(5):
        await store.write({("t", str(number)): EpochRecord(number)})
    crashed = shutil.copytree(live, tmp_path / "crashed")
    log = bytearray((crashed / "a.db-wal").read_bytes())
    log[5000] ^= 1
    (crashed / "a.db-wal").write_bytes(log)
    with pytest.raises(StowerError, match="its last changes are missing"):
        SqliteStore(reactor, crashed / "a.db")
    assert (crashed / "a.db-wal").read_bytes() == log

    store.close()
    assert [path.name for path in live.glob("a.db*")] == ["a.db"]
    assert len(SqliteStore(reactor, live / "a.db").load("t", EpochRecord)) == 5
