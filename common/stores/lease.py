"""The right to lead for a time. The database's clock ends it; the holder stops sooner."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import psycopg

from stower.common.config.paths import AUTHORITY
from stower.common.errors import StowerError
from stower.common.service.daemon import StartAfresh
from stower.common.stores import missing, schema
from stower.common.stores.key_check import check_key
from stower.common.stores.trust_sync import TrustSync

log = logging.getLogger(__name__)

# The holder uses only this part of a lease, since the two clocks may run at different rates.
_TRUSTED_PART = 0.9
_TAKE = f"""
UPDATE stower_leases
SET epoch = epoch + 1, host = %(host)s, holder = %(holder)s,
    expires = clock_timestamp() + %(seconds)s * interval '1 second'
WHERE name = %(name)s AND NOT moved AND (expires < clock_timestamp() OR holder = %(holder)s)
RETURNING epoch, commits, {schema.DURABLY}
"""
_RENEW = f"""
UPDATE stower_leases SET expires = clock_timestamp() + %s * interval '1 second'
WHERE name = %s AND epoch = %s RETURNING true, {schema.DURABLY}
"""


class Lease:
    """Every method except `fence` and `release` blocks, and may raise psycopg's errors."""

    def __init__(
        self, url: str, name: str, seconds: float, folder: Path, clock: Callable[[], float]
    ) -> None:
        self.url = url
        self.name = name
        self.seconds = seconds
        self.folder = folder
        self.key_header = b""  # This names the key that the database is encrypted with.
        self.epoch = self.commits = 0
        self.good_until = 0.0
        self._clock = clock
        self._trust = TrustSync(folder, schema.describe(url))
        self._trust_trouble = ""
        self._id_file = folder / f"{name.partition('/')[0]}.database-id"
        self._connection: schema.Connection | None = None
        self._released = threading.Event()
        # Only one process of a role runs in a folder, so an earlier holder with this id is dead.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        found = folder.stat()
        self._holder = f"{boot}/{found.st_dev}/{found.st_ino}"

    def take(self) -> str | None:
        """Try to take the lease. Return None on success, or else the leader's host."""
        connection = self._connect()
        self._check_database(connection)
        place = schema.describe(self.url)
        self.key_header = check_key(connection, self.folder, place)
        self._sync_trust(connection)
        connection.execute(
            "INSERT INTO stower_leases (name) VALUES (%s) ON CONFLICT DO NOTHING", [self.name]
        )
        began = self._clock()
        values = {"name": self.name, "seconds": self.seconds, "holder": self._holder}
        if taken := connection.execute(_TAKE, values | {"host": socket.gethostname()}).fetchone():
            self.epoch, self.commits, _ = taken
            schema.migrate(connection, self.name, self.folder, place)
            self.good_until = began + _TRUSTED_PART * self.seconds
            return None
        query = "SELECT host FROM stower_leases WHERE name = %s AND NOT moved"
        if (host := schema.scalar(connection, query, self.name)) is None:
            raise StowerError(f"the state in {place} was moved by `stower migrate`")
        return str(host)

    def _check_database(self, connection: schema.Connection) -> None:
        query = "SELECT true FROM stower_records WHERE name = %s LIMIT 1"
        missing.check_postgres(
            self._id_file,
            identity=str(schema.scalar(connection, "SELECT id FROM stower_format")),
            has_records=bool(schema.scalar(connection, query, self.name)),
            place=schema.describe(self.url),
        )

    def _sync_trust(self, connection: schema.Connection) -> None:
        """A full disk, here or at the database, is no reason not to lead."""
        if not (self.folder / AUTHORITY).exists():
            return
        try:
            self._trust.run(connection)
            self._trust_trouble = ""
        except (psycopg.Error, StowerError) as error:
            if (cause := schema.cause(error)) != self._trust_trouble:
                log.error("cannot share the authority and the roster with standbys: %s", cause)
            self._trust_trouble = cause

    def keep(self, alive: Callable[[], bool]) -> None:
        """Renew the lease until it is released or lost. Run this in a thread of its own."""
        failing = False
        while not self._released.wait(self.seconds / 10) and alive():
            began = self._clock()
            try:
                if not schema.scalar(self._connect(), _RENEW, self.seconds, self.name, self.epoch):
                    self.good_until = 0.0
                    return
                self.good_until = began + _TRUSTED_PART * self.seconds
                failing = False
                self._sync_trust(self._connect())
            except (psycopg.Error, StowerError) as error:
                if not failing:
                    log.warning("cannot renew the lease: %s", schema.cause(error))
                failing = True
        if self._released.is_set():
            self._give_back()

    def release(self) -> None:
        """Make `keep` give the lease back, so that a standby need not wait for it to expire."""
        self.good_until = 0.0
        self._released.set()

    def fence(self) -> None:
        if self._clock() >= self.good_until:
            raise StartAfresh("the lease has run out")

    def _give_back(self) -> None:
        with contextlib.suppress(psycopg.Error, StowerError), self._connect() as connection:
            schema.scalar(connection, _RENEW, -1, self.name, self.epoch)

    def _connect(self) -> schema.Connection:
        if self._connection is None or self._connection.closed:
            self._connection = schema.connect(self.url, self.seconds / 2)
        return self._connection
