"""Environments and registry credentials are in no store unencrypted."""

import contextlib
import shutil
import sqlite3

import psycopg
import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.cli.doctor import store as doctor
from stower.common.config.settings import ClusterSettings
from stower.common.errors import StowerError
from stower.common.model.protocol import Shared
from stower.common.model.values import Payload
from stower.common.service.home import Home
from stower.common.stores import formats
from stower.common.stores.lease import Lease
from stower.common.stores.opening import offline_store
from stower.common.stores.sqlite import SqliteStore
from stower.framework.core.model.saved import Saved
from tests.shells.test_stores import opened
from tests.support.releases import restore_postgres, unpack

FRAMEWORK = "framework/stower"
SECRET = b"planted-secret"
RECORD = Shared("", "", Payload(SECRET))
RELEASED_ENVIRONMENT = b'Env\\":[\\"A='


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def home(request, tmp_path):
    on_disk = request.param == "sqlite"
    store = "sqlite" if on_disk else request.getfixturevalue("postgres").new_database()
    return Home(tmp_path, ClusterSettings(store=store))


def files_of(folder, name="framework.db"):
    return b"".join(path.read_bytes() for path in sorted(folder.glob(f"{name}*")))


def stored_bytes(home):
    if not home.has_standbys:
        return files_of(home.folder)
    with psycopg.connect(home.settings.store) as connection:
        rows = connection.execute("SELECT value FROM stower_records ORDER BY serial")
        return b"".join(value for (value,) in rows)


async def store_secrets(home):
    async with opened(home, FRAMEWORK) as store:
        await store.write({("containers", "a"): RECORD, ("shared", "b"): RECORD})
        assert SECRET not in stored_bytes(home)


@pytest_twisted.ensureDeferred
async def test_secrets_are_stored_encrypted_and_migrations_see_them_plain(home, monkeypatch):
    await store_secrets(home)
    key = home.folder / "store.key"
    assert key.stat().st_mode & 0o777 == 0o600
    assert bytes.fromhex(key.read_text()) not in stored_bytes(home)

    def shout(rows):
        return [(table, key, value.replace(SECRET, SECRET.upper())) for table, key, value in rows]

    monkeypatch.setattr(formats, "MIGRATIONS", [*formats.MIGRATIONS, shout])
    async with opened(home, FRAMEWORK) as store:
        assert store.load("containers", Shared)["a"].config.data == SECRET.upper()
        assert SECRET.upper() not in stored_bytes(home)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "is missing"), ("00" * 32, "is another key"), ("my notes", "is damaged")],
)
@pytest_twisted.ensureDeferred
async def test_without_its_key_a_store_is_refused_and_nothing_is_changed(home, content, complaint):
    await store_secrets(home)
    key = home.folder / "store.key"
    kept, before = key.rename(home.folder / "kept"), offline_copy(home)
    if content:
        key.write_text(content)
    with pytest.raises(StowerError, match=f"{key} {complaint}; copy store.key from a backup"):
        async with opened(home, FRAMEWORK):
            pass
    with pytest.raises(StowerError, match=complaint):
        offline_store(home.settings.store, home.folder, FRAMEWORK).rows()
    assert (key.read_text() if key.exists() else None, offline_copy(home)) == (content, before)
    if not home.has_standbys:
        assert [complaint in each.found for each in doctor.examine(home.folder)] == [True]
    kept.replace(key)
    async with opened(home, FRAMEWORK) as store:
        assert store.load("containers", Shared) == {"a": RECORD}


def offline_copy(home):
    return stored_bytes(home) if home.has_standbys else (home.folder / "framework.db").read_bytes()


@pytest_twisted.ensureDeferred
async def test_a_value_that_was_moved_to_another_record_counts_as_damage(tmp_path):
    await store_secrets(home := Home(tmp_path, ClusterSettings()))
    with contextlib.closing(sqlite3.connect(tmp_path / "framework.db")) as database, database:
        database.execute("UPDATE records SET key = 'other' WHERE key = 'a'")
    async with opened(home, FRAMEWORK) as store:
        with pytest.raises(StowerError, match=r"its containers are damaged \(other does not"):
            store.load("containers", Shared)


@pytest_twisted.ensureDeferred
async def test_no_secret_of_the_release_stays_in_free_pages_the_log_or_a_moved_copy(tmp_path):
    live = unpack("backup", tmp_path / "live")
    shutil.copy(live / "framework.db", live / "framework.db.moved")
    with contextlib.closing(sqlite3.connect(live / "framework.db", isolation_level=None)) as old:
        old.execute("PRAGMA secure_delete = OFF")
        for key in ("in free pages", "in the log"):
            old.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            old.execute("INSERT INTO records VALUES ('containers', ?, ?)", (key, SECRET * 2000))
            old.execute("DELETE FROM records WHERE key = ?", (key,))
        crashed = shutil.copytree(live, tmp_path / "crashed")
    assert SECRET in files_of(crashed) and RELEASED_ENVIRONMENT in files_of(crashed)
    async with opened(Home(crashed, ClusterSettings()), FRAMEWORK) as store:
        assert len(Saved.load(store).containers) == 14
        assert SECRET not in files_of(crashed) and RELEASED_ENVIRONMENT not in files_of(crashed)


def test_an_executor_needs_no_key(tmp_path):
    SqliteStore(reactor, tmp_path / "executor.db").close()
    assert not (tmp_path / "store.key").exists()


@pytest.mark.real
def test_the_standbys_of_the_release_agree_on_a_key_and_a_stranger_is_refused(postgres, tmp_path):
    url = restore_postgres(postgres.new_database())

    def take(folder):
        return Lease(url, FRAMEWORK, 600, folder, reactor.seconds).take()

    def table_file():
        postgres.execute("postgres", "CHECKPOINT")
        with psycopg.connect(url) as connection:
            [path] = connection.execute("SELECT pg_relation_filepath('stower_records')").fetchone()
        return (postgres.folder / "data" / path).read_bytes()

    assert RELEASED_ENVIRONMENT in table_file()
    leader, standby = (unpack("backup", tmp_path / name) for name in ("leader", "standby"))
    assert take(leader) is None and take(standby) is not None
    assert (leader / "store.key").read_text() == (standby / "store.key").read_text()
    assert RELEASED_ENVIRONMENT not in table_file()
    (stranger := tmp_path / "stranger").mkdir()
    with pytest.raises(StowerError, match=r"store\.key is missing"):
        take(stranger)
