"""Databases: their format, and what happens when they or their disk are not well."""

import contextlib
import shutil
import sqlite3
from types import SimpleNamespace

import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.cli.doctor import store as doctor
from stower.common.errors import StowerError
from stower.common.model.protocol import Shared
from stower.common.model.values import Payload
from stower.common.runtime.step import EpochRecord
from stower.common.stores.database import open_database, read_rows, write_rows
from stower.common.stores.sqlite import SqliteStore
from stower.framework.core import core as framework
from stower.master.core import core as master
from tests.support.releases import unpack


def released(tmp_path, role):
    return unpack("backup", tmp_path) / f"{role}.db"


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


def megabytes(path):
    return sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*")) / 1e6


@pytest.mark.parametrize("maker", ["this Stower", "the release"])
@pytest_twisted.ensureDeferred
async def test_the_database_and_its_log_shrink_when_records_are_removed(tmp_path, maker):
    path = released(tmp_path, "master") if maker == "the release" else tmp_path / "master.db"
    with contextlib.closing(SqliteStore(reactor, path)) as store:
        keys = [("t", f"{number:064x}") for number in range(4000)]
        await store.write(dict.fromkeys(keys, Shared("", "", Payload(b"x" * 6000))))
        assert megabytes(path) > 40
        for start in range(0, len(keys), 100):
            await store.write(dict.fromkeys(keys[start : start + 100]))
        assert megabytes(path) < 7


def test_the_free_space_in_a_database_of_the_release_comes_back_at_the_first_start(tmp_path):
    path = released(tmp_path, "framework")
    before = read_rows(path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("INSERT INTO records VALUES ('t', 'k', zeroblob(10000000))")
        database.execute("DELETE FROM records WHERE kind = 't'")
    assert megabytes(path) > 10
    with contextlib.closing(SqliteStore(reactor, path)):
        assert megabytes(path) < 1
        assert read_rows(path) == before


def test_a_database_that_is_deleted_under_its_daemon_takes_no_new_work(tmp_path):
    with contextlib.closing(SqliteStore(reactor, tmp_path / "a.db")) as store:
        moved = store.path.rename(tmp_path / "moved")
        status, message = store.trouble()
        assert status == 503 and message.startswith(f"{store.path} was deleted, moved or replaced")
        store.path.write_bytes(moved.read_bytes())  # Commits would not go into this copy.
        assert store.trouble() == (status, message)
        moved.replace(store.path)
        assert store.trouble() is None


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Have the table of mounts say that `tmp_path` is on a file system, below an automounter."""

    def pretend(type, options="rw"):
        mounts = [("/", "ext4", "rw"), (tmp_path, "autofs", "rw"), (tmp_path, type, options)]
        mounts.append((f"{tmp_path}-other", "ext4", "rw"))
        table = [SimpleNamespace(mountpoint=str(at), fstype=t, opts=o) for at, t, o in mounts]
        monkeypatch.setattr("psutil.disk_partitions", lambda all: table)

    return pretend


@pytest.mark.parametrize(
    ("type", "options", "has_log"),
    [
        ("xfs", "rw", True),
        ("nfs4", "rw,vers=4.2,local_lock=none", False),
        ("lustre", "rw,flock", False),
        ("fuse.glusterfs", "rw", False),
    ],
)
@pytest_twisted.ensureDeferred
async def test_no_write_ahead_log_is_kept_on_a_shared_file_system(
    tmp_path, mount, type, options, has_log
):
    path = released(tmp_path, "master")  # The release has left it in WAL mode.
    mount(type, options)
    with contextlib.closing(SqliteStore(reactor, path)) as store:
        await store.write({("t", "k"): EpochRecord(1)})
        assert read_rows(path)[-1] == ("t", "k", b'{"epoch":1}')
        assert bool(list(tmp_path.glob("master.db-[ws]*"))) == has_log
        assert len(master.Saved.load(store).nodes) == 4


def test_a_commit_that_a_crash_cut_short_on_a_shared_file_system_is_undone(tmp_path, mount):
    mount("nfs")
    live, crashed = tmp_path / "live", tmp_path / "crashed"
    with contextlib.closing(open_database(released(live, "master"))) as database:
        before = read_rows(live / "master.db")
        database.execute(
            "PRAGMA cache_size = 1"
        )  # So that it writes to the file before the commit.
        database.execute("BEGIN")
        database.execute("UPDATE records SET value = zeroblob(100000)")
        shutil.copytree(live, crashed)
    assert (crashed / "master.db").stat().st_size > 100_000
    SqliteStore(reactor, crashed / "master.db").close()
    assert read_rows(crashed / "master.db") == before


@pytest.mark.parametrize(
    ("type", "options", "cause"),
    [
        ("nfs", "rw,nolock,local_lock=all", "it is on nfs with local_lock=all, where other hosts"),
        ("lustre", "rw,localflock", "it is on lustre with localflock, where other hosts"),
        ("fuse.sshfs", "rw", "it is on fuse.sshfs, where other hosts"),
    ],
)
def test_nothing_is_stored_where_locks_do_not_reach_other_hosts(
    tmp_path, mount, type, options, cause
):
    mount(type, options)
    with pytest.raises(StowerError, match=f"{cause} .* Give --dir a folder on a local disk"):
        SqliteStore(reactor, tmp_path / "a.db")
    assert list(tmp_path.iterdir()) == []
    [finding] = doctor.examine(tmp_path)
    assert finding.state == "problem" and cause in finding.found
