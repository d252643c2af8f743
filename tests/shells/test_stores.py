"""One contract for both stores, and what PostgreSQL's adds to it."""

import contextlib

import psycopg
import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.common.config.settings import ClusterSettings
from stower.common.errors import StowerError
from stower.common.model.protocol import Shared
from stower.common.model.values import Payload
from stower.common.runtime.loop import WriteError
from stower.common.runtime.step import EpochRecord
from stower.common.service.daemon import Daemon, StartAfresh
from stower.common.service.home import Home
from stower.common.stores import formats
from stower.common.stores.lease import Lease
from stower.common.stores.opening import leading, offline_store
from stower.common.stores.postgres import PostgresStore
from tests.support.postgres import PASSWORD, PgBouncer

ONE, TWO = EpochRecord(1), EpochRecord(2)
REFUSE_LAX_COMMITS = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    ASSERT current_setting('synchronous_commit') = 'on', 'this commit would not be durable';
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER at_commit AFTER UPDATE ON stower_leases
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse();
"""


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.real),
        pytest.param("pgbouncer", marks=pytest.mark.real),
    ]
)
def home(request, tmp_path):
    on_disk = request.param == "sqlite"
    store = "sqlite" if on_disk else request.getfixturevalue(request.param).new_database()
    return Home(tmp_path, ClusterSettings(store=store))


@contextlib.asynccontextmanager
async def opened(home, name="master"):
    daemon = Daemon(reactor)
    daemon.ended.addErrback(lambda _: None)
    async with leading(daemon, home, name) as store:
        yield store


@pytest_twisted.ensureDeferred
async def test_records_come_back_in_the_order_of_their_first_writing(home):
    async with opened(home) as store:
        assert store.load("t", EpochRecord) == {}
        await store.write({("t", "z"): ONE, ("t", "a"): ONE, ("t", "gone"): ONE, ("u", "a"): TWO})
        await store.write(
            {("t", "m"): ONE, ("t", "z"): TWO, ("t", "gone"): None, ("t", "never"): None}
        )
        assert store.trouble() is None
    async with opened(home) as store:
        assert list(store.load("t", EpochRecord).items()) == [("z", TWO), ("a", ONE), ("m", ONE)]
        assert store.load("u", EpochRecord) == {"a": TWO}


@pytest_twisted.ensureDeferred
async def test_any_key_and_any_bytes_are_kept(home):
    records = {
        key: Shared("", key, Payload(bytes(range(256)))) for key in ("'; --", "é\\", "\0", "%s")
    }
    async with opened(home) as store:
        await store.write({("t", key): value for key, value in records.items()})
        assert store.load("t", Shared) == records


@pytest_twisted.ensureDeferred
async def test_master_and_framework_keep_apart(home):
    async with opened(home) as master, opened(home, "framework/a") as framework:
        await master.write({("t", "k"): ONE})
        assert framework.load("t", EpochRecord) == {}


@pytest_twisted.ensureDeferred
async def test_a_record_that_cannot_be_read_is_named(home):
    async with opened(home) as store:
        await store.write({("things", "k"): ONE})
        with pytest.raises(StowerError, match="its things are damaged"):
            store.load("things", Shared)


@pytest_twisted.ensureDeferred
async def test_what_is_put_on_a_shelf_opens_whole_until_it_is_retired(home):
    rows = [("t", str(number), b'{"epoch":%d}' % number) for number in (3, 1, 2)]
    (kept := offline_store(home.settings.store, home.folder, "master")).fill(rows)
    async with opened(home) as store:
        await store.write({("t", "1"): None})
    assert kept.rows() == [rows[0], rows[2]]
    kept.retire()
    with pytest.raises(StowerError, match="was moved by `stower migrate`"):
        async with opened(home):
            pass


def rename_table(rows):
    return [("new" if table == "old" else table, key, value) for table, key, value in rows]


def add_twins(rows):
    return rows + [(table, f"{key}+", value) for table, key, value in rows]


def repeat_keys(rows):
    return rename_table(rows) * 2


@pytest_twisted.ensureDeferred
async def test_migrations_run_once_in_order_and_an_older_stower_refuses_the_result(
    home, monkeypatch
):
    for name in ("master", "framework/a"):
        async with opened(home, name) as store:
            await store.write({("old", "k"): ONE})
    with monkeypatch.context() as later_stower:
        later_stower.setattr(formats, "MIGRATIONS", [*formats.MIGRATIONS, rename_table, add_twins])
        copied = offline_store(home.settings.store, home.folder, "master").rows()
        assert [row[:2] for row in copied] == [("new", "k"), ("new", "k+")]
        for name in ("master", "framework/a", "master"):
            async with opened(home, name) as store:
                assert store.load("new", EpochRecord) == {"k": ONE, "k+": ONE}
    newest = formats.newest()
    with pytest.raises(StowerError, match=f"format {newest + 2} and .* reads up to {newest}"):
        async with opened(home):
            pass


@pytest_twisted.ensureDeferred
async def test_a_migration_that_fails_changes_nothing(home, monkeypatch):
    async with opened(home) as store:
        await store.write({("old", "k"): ONE})
    with monkeypatch.context() as later_stower:
        later_stower.setattr(formats, "MIGRATIONS", [*formats.MIGRATIONS, repeat_keys])
        with pytest.raises(StowerError, match=r"(?i)unique constraint"):
            async with opened(home):
                pass
    async with opened(home) as store:
        assert store.load("old", EpochRecord) == {"k": ONE}


@pytest_twisted.ensureDeferred
async def test_a_lost_database_is_named_and_its_error_says_how_to_start_empty(home):
    async with opened(home) as store:
        await store.write({("t", "k"): ONE})
    if home.has_standbys:
        with psycopg.connect(home.settings.store) as connection:
            connection.execute("DROP TABLE stower_format, stower_leases, stower_records")
            connection.execute("DROP FUNCTION stower_write")
        complaint, trace = "is empty, and is not the database that this master had", "database-id"
    else:
        (home.folder / "master.db").unlink()
        complaint, trace = "master.db is missing, though a master has run here", "reserve"
    for _ in range(2):
        with pytest.raises(StowerError, match=f"{complaint}.* delete .*master.{trace}"):
            async with opened(home):
                pass
    (home.folder / f"master.{trace}").unlink()
    async with opened(home) as store:
        assert store.load("t", EpochRecord) == {}


@pytest_twisted.ensureDeferred
async def test_behind_a_pooler_every_write_is_durable_and_leaves_its_session_as_it_was(
    postgres, pgbouncer, tmp_path
):
    url = pgbouncer.new_database("lax")
    postgres.execute("lax", "ALTER DATABASE lax SET synchronous_commit = off")
    async with opened(home := Home(tmp_path, ClusterSettings(store=url))) as master:
        postgres.execute("lax", REFUSE_LAX_COMMITS)
        async with opened(home, "framework/a") as framework:
            for number in range(10):  # psycopg would prepare a statement at its sixth use.
                await master.write({("t", "k"): EpochRecord(number)})
                await framework.write({("t", "k"): EpochRecord(number)})
    with psycopg.connect(url) as other_client:
        assert other_client.execute("SHOW synchronous_commit").fetchone() == ("off",)
        assert other_client.execute("TABLE pg_prepared_statements").fetchall() == []


@pytest.fixture
def leases(postgres, tmp_path):
    url, made = postgres.new_database(), []
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "store.key").write_text("ab" * 32)
        made.append(Lease(url, "master", 600, tmp_path / name, reactor.seconds))
    assert made[0].take() is None
    return made


def expire(lease):
    with psycopg.connect(lease.url) as connection:
        connection.execute("UPDATE stower_leases SET expires = now()")


@pytest_twisted.ensureDeferred
async def test_a_leader_that_does_not_know_that_it_was_replaced_writes_nothing(leases):
    first, second = leases
    old = PostgresStore(reactor, first)
    await old.write({("t", "k"): ONE})
    assert second.take() is not None
    expire(first)
    assert second.take() is None
    with pytest.raises(StartAfresh):
        await old.write({("t", "k"): TWO, ("t", "new"): TWO})
    assert PostgresStore(reactor, second).load("t", EpochRecord) == {"k": ONE}


@pytest_twisted.ensureDeferred
async def test_a_write_may_be_repeated_but_never_overtakes_a_later_one(leases):
    store, repeat, late = (PostgresStore(reactor, leases[0]) for _ in range(3))
    for each in (store, repeat):
        await each.write({("t", "k"): ONE})
    await store.write({("t", "k"): TWO})
    with pytest.raises(StartAfresh):
        await late.write({("t", "k"): ONE})
    assert store.load("t", EpochRecord) == {"k": TWO}


@pytest_twisted.ensureDeferred
async def test_writing_goes_on_after_the_database_has_restarted(leases, postgres):
    store = PostgresStore(reactor, leases[0])
    await store.write({("t", "a"): ONE})
    postgres.control("restart", "--mode=immediate")
    with pytest.raises(WriteError) as failure:
        await store.write({("t", "b"): TWO})
    assert (store.trouble().status, failure.value.in_doubt) == (503, True)
    await store.write({("t", "b"): TWO})
    assert (store.trouble(), store.load("t", EpochRecord)) == (None, {"a": ONE, "b": TWO})


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (lambda url: url.replace("@/", "@/no"), "does not exist"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}%zz"), "not a valid postgresql:// URL"),
    ],
    ids=["a wrong password", "no such database", "a malformed URL"],
)
@pytest_twisted.ensureDeferred
async def test_a_wrong_store_is_refused_without_showing_its_password(
    postgres, tmp_path, spoil, complaint
):
    with pytest.raises(StowerError, match=complaint) as refusal:
        async with opened(Home(tmp_path, ClusterSettings(store=spoil(postgres.new_database())))):
            pass
    assert PASSWORD not in str(refusal.value)


def test_a_standby_leaves_an_older_format_to_the_older_leader(leases, monkeypatch):
    with monkeypatch.context() as later_stower:
        later_stower.setattr(formats, "MIGRATIONS", [*formats.MIGRATIONS, add_twins])
        assert leases[1].take() is not None
    assert PostgresStore(reactor, leases[0]).load("t", EpochRecord) == {}
