"""A store in PostgreSQL, for the holder of a lease."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import psycopg

from stower.common.errors import StowerError
from stower.common.runtime.loop import WriteError
from stower.common.runtime.step import Record, Writes
from stower.common.runtime.waiting import Reactor, Worker
from stower.common.service.daemon import StartAfresh
from stower.common.stores import (
    Row,
    T,
    Trouble,
    decode_all,
    encode,
    formats,
    no_room,
    postgres_history,
    postgres_log_tails,
    schema,
)
from stower.common.stores.encryption import Encryption
from stower.common.stores.history_queries import HistoryReader
from stower.common.stores.history_table import HistoryRow, split_history
from stower.common.stores.key_check import check_key
from stower.common.stores.lease import Lease
from stower.common.stores.log_tail_table import Entry, LogTailReader, LogTailRow, split_log_tails
from stower.common.stores.trust_sync import TrustSync

_WRITE = f"SELECT stower_write(%s, %s, %s, %b::text[], %b::bytea[], %b::bytea[]), {schema.DURABLY}"
# Counting the runs has them inserted first, so that `stower_write` still locks the lease last.
_WRITE_WITH_RUNS = (
    f"WITH runs AS ({postgres_history.INSERT} RETURNING 1)"
    f" {_WRITE} FROM (SELECT count(*) FROM runs) AS inserted WHERE inserted.count > 0"
)
_WRITE_WITH_TAILS = (
    f"WITH runs AS ({postgres_history.INSERT} RETURNING 1),"
    f" tails AS ({postgres_log_tails.INSERT} RETURNING 1)"
    f" {_WRITE} FROM (SELECT count(*) FROM (TABLE runs UNION ALL TABLE tails) AS rows) AS inserted"
    " WHERE inserted.count > 0"
)
_TIMEOUT_SECONDS = 10


class PostgresStore:
    def __init__(self, reactor: Reactor, lease: Lease) -> None:
        self._lease = lease
        self._reactor = reactor
        self._worker = Worker(reactor)
        self._history_connection: schema.Connection | None = None
        self._connection: schema.Connection | None = None
        self._commits = lease.commits
        self._encryption = Encryption(lease.folder, lease.name, schema.describe(lease.url))
        self._encryption.check(lease.key_header)
        self._trouble: Trouble | None = None
        self.fence = lease.fence

    def load(self, table: str, kind: type[Record]) -> dict[str, Record]:
        query = (
            "SELECT key, value FROM stower_records WHERE name = %s AND kind = %s ORDER BY serial"
        )
        try:
            rows = self._connect().execute(query, [self._lease.name, table], binary=True)
            found = ((table, key.decode(), value) for key, value in rows.fetchall())
            return decode_all(kind, self._encryption.decrypt_rows(found))
        except psycopg.Error as error:
            raise StartAfresh(f"cannot read the store: {schema.cause(error)}") from None
        except ValueError as error:
            place = schema.describe(self._lease.url)
            raise StowerError(f"cannot use {place}: its {table} are damaged ({error})") from None

    async def write(self, writes: Writes) -> None:
        lease, encrypt = self._lease, self._encryption.encrypt
        writes, runs = split_history(writes)
        writes, tails = split_log_tails(writes, encrypt)
        columns = (
            [table for table, _ in writes],
            [key.encode() for _, key in writes],
            [
                None if value is None else encrypt(table, key, encode(value))
                for (table, key), value in writes.items()
            ],
        )
        statement, values = _WRITE, [lease.name, lease.epoch, self._commits + 1, *columns]
        if tails:
            values = [*postgres_log_tails.as_parameters(lease.name, tails), *values]
        if runs or tails:
            statement = _WRITE_WITH_TAILS if tails else _WRITE_WITH_RUNS
            values = [lease.name, postgres_history.as_json(runs), *values]
        try:
            await self._worker.run(lambda: self._connect().execute(statement, values))
        except psycopg.Error as error:
            if error.sqlstate == schema.FENCED:
                raise StartAfresh("another has taken the lease") from None
            cause = f"cannot write to {schema.describe(lease.url)}: {schema.cause(error)}"
            if schema.is_out_of_room(error):
                self._trouble = no_room(cause)
            else:
                self._trouble = Trouble(503, f"{cause}; try again shortly")
            raise WriteError(cause, in_doubt=not schema.is_refusal(error)) from None
        self._commits += 1
        self._trouble = None

    async def read_history(self, query: Callable[[HistoryReader], T]) -> T:
        name = self._lease.name
        return await self._on_history(
            lambda connection: query(postgres_history.PostgresHistoryReader(connection, name))
        )

    async def delete_history(self, rows: Sequence[HistoryRow]) -> None:
        name = self._lease.name
        await self._on_history(lambda connection: postgres_history.delete(connection, name, rows))

    async def read_log_tails(self, query: Callable[[LogTailReader], T]) -> T:
        name, decrypt = self._lease.name, self._encryption.decrypt
        return await self._on_history(
            lambda connection: query(postgres_log_tails.reader(connection, name, decrypt))
        )

    async def delete_log_tails(self, entries: Sequence[Entry]) -> None:
        name = self._lease.name
        await self._on_history(lambda each: postgres_log_tails.delete(each, name, entries))

    async def _on_history(self, work: Callable[[schema.Connection], T]) -> T:
        def run() -> T:
            if self._history_connection is not None:
                # The server may have closed the connection since its last use.
                with contextlib.suppress(psycopg.OperationalError):
                    return work(self._history_connection)
                self._history_connection.close()
            self._history_connection = schema.connect(self._lease.url, self._lease.seconds)
            return work(self._history_connection)

        try:
            return await self._history_worker.run(run)
        except psycopg.Error as error:
            place = schema.describe(self._lease.url)
            raise ConnectionError(
                f"cannot use the history in {place}: {schema.cause(error)}"
            ) from None

    @functools.cached_property
    def _history_worker(self) -> Worker:
        return Worker(self._reactor)

    def trouble(self) -> Trouble | None:
        return self._trouble

    def has_room_for(self, size: int) -> bool:
        return True  # PostgreSQL does not tell its clients how much disk is free.

    def close(self) -> None:
        self._lease.release()
        if self._connection is not None:
            self._worker.run(self._connection.close)
        if self._history_connection is not None:
            self._history_worker.run(self._history_connection.close)

    def _connect(self) -> schema.Connection:
        if self._connection is None or self._connection.closed:
            self._connection = schema.connect(self._lease.url, self._lease.seconds)
        return self._connection


class OfflinePostgresStore:
    def __init__(self, url: str, folder: Path, name: str) -> None:
        self._url = url
        self._folder = folder
        self._place = schema.describe(url)
        self._encryption = Encryption(folder, name, self._place)
        self._name = name

    def rows(self) -> list[Row]:
        with self._connected() as connection, connection.transaction():
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            # A migration empties the table even for an earlier snapshot, so it has to wait.
            connection.execute("LOCK TABLE stower_records IN ACCESS SHARE MODE")
            query = "SELECT NOT moved FROM stower_leases WHERE name = %s"
            if not schema.scalar(connection, query, self._name):
                return []
            version = schema.scalar(connection, "SELECT version FROM stower_format")
            rows = self._encryption.decrypt_rows(schema.read_rows(connection, self._name))
            return formats.migrated(list(rows), version)

    def history(self) -> Iterator[HistoryRow]:
        with self._connected() as connection:
            version = schema.scalar(connection, "SELECT version FROM stower_format")
            if version >= formats.FIRST_WITH_HISTORY:
                yield from postgres_history.PostgresHistoryReader(
                    connection, self._name
                ).everything()
            else:
                rows = self._encryption.decrypt_rows(schema.read_rows(connection, self._name))
                yield from formats.first_history(list(rows), version)

    def log_tails(self) -> Iterator[LogTailRow]:
        with self._connected() as connection:
            decrypt = self._encryption.decrypt
            yield from postgres_log_tails.reader(connection, self._name, decrypt).everything()

    def fill(
        self,
        rows: list[Row],
        history: Iterable[HistoryRow] = (),
        log_tails: Iterable[LogTailRow] = (),
    ) -> None:
        with self._connected() as connection, schema.durable_transaction(connection):
            check_key(connection, self._folder, self._place)
            schema.migrate(connection, self._name, self._folder, self._place)
            self._set_moved(connection, False)
            schema.replace_rows(connection, self._name, self._encryption.encrypt_rows(rows))
            postgres_history.replace_all(connection, self._name, history)
            encrypted = (each.with_data_through(self._encryption.encrypt) for each in log_tails)
            postgres_log_tails.replace_all(connection, self._name, encrypted)

    def sync_trust(self) -> None:
        with self._connected() as connection:
            check_key(connection, self._folder, self._place)
            TrustSync(self._folder, self._place).run(connection)

    def identity(self) -> str:
        with self._connected() as connection:
            return str(schema.scalar(connection, "SELECT id FROM stower_format"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        take = """
            INSERT INTO stower_leases AS held (name, holder, host, expires)
            VALUES (%s, 'migrate', '`stower migrate`', 'infinity') ON CONFLICT (name) DO UPDATE
            SET epoch = held.epoch + 1, holder = excluded.holder, host = excluded.host,
                expires = excluded.expires
            WHERE held.expires < clock_timestamp() OR held.holder = 'migrate' RETURNING true
        """
        with self._connected() as connection:
            if not schema.scalar(connection, take, self._name):
                role = self._name.partition("/")[0]
                raise StowerError(f"a {role} has the lease; stop every one first")
        try:
            yield
        finally:
            with self._connected() as connection:
                release = "UPDATE stower_leases SET expires = '-infinity' WHERE name = %s"
                connection.execute(release, [self._name])

    def retire(self) -> None:
        with self._connected() as connection, schema.durable_transaction(connection):
            self._set_moved(connection, True)

    def _set_moved(self, connection: schema.Connection, moved: bool) -> None:
        statement = """
            INSERT INTO stower_leases (name, moved) VALUES (%s, %s)
            ON CONFLICT (name) DO UPDATE SET moved = excluded.moved
        """
        connection.execute(statement, [self._name, moved])

    @contextlib.contextmanager
    def _connected(self) -> Iterator[schema.Connection]:
        try:
            with schema.connect(self._url, _TIMEOUT_SECONDS) as connection:
                yield connection
        except psycopg.Error as error:
            raise StowerError(f"cannot use {self._place}: {schema.cause(error)}") from None
