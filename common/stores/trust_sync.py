"""Keeps the authority's keys and the roster the same in the folders of leaders and standbys.

They meet in PostgreSQL. Each daemon copies to its folder what is later in the database, and to the
database what is later in its folder. The authority's keys go there only after a rotation, and are
encrypted with the store key.
"""

from pathlib import Path

import msgspec

from stower.common.config.paths import AUTHORITY, file_version
from stower.common.errors import StowerError
from stower.common.stores import schema
from stower.common.stores.encryption import Encryption
from stower.common.trust import key_ring, roster

_DIGESTS = "SELECT kind, sha256(value) FROM stower_records WHERE name = %s ORDER BY kind"
_READ = "SELECT value FROM stower_records WHERE name = %s AND kind = %s"
# A row is replaced only if it is still as it was read. Otherwise the next round tries again.
_REPLACE = f"""
INSERT INTO stower_records AS stored VALUES (%s, %s, '', %s) ON CONFLICT (name, kind, key)
DO UPDATE SET value = excluded.value WHERE stored.value = %s RETURNING {schema.DURABLY}
"""


class TrustSync:
    def __init__(self, folder: Path, place: str) -> None:
        self._folder = folder
        self._place = place
        self._encryption = Encryption(folder, schema.CLUSTER, place)
        self._seen: object = None

    def run(self, connection: schema.Connection) -> None:
        """Do one round. It costs one small query if nothing has changed."""
        found = (
            connection.execute(_DIGESTS, [schema.CLUSTER]).fetchall(),
            file_version(self._folder / AUTHORITY / key_ring.FILE),
            file_version(self._folder / roster.FILE),
        )
        if found == self._seen:
            return
        try:
            self._sync_keys(connection)
            self._sync_roster(connection)
        except ValueError as error:
            raise StowerError(f"cannot use {self._place}: a record is damaged ({error})") from None
        self._seen = found

    def _sync_keys(self, connection: schema.Connection) -> None:
        ours = key_ring.read(self._folder)
        stored = schema.scalar(connection, _READ, schema.CLUSTER, "authority")
        if stored is not None:
            [(_, _, plain)] = self._encryption.decrypt_rows([("authority", "", stored)])
            theirs = msgspec.json.decode(plain, type=key_ring.KeyRing)
            if theirs.first_certificate != ours.first_certificate:
                raise StowerError(f"{self._place} is another cluster's than {self._folder}")
            if theirs.version >= ours.version:
                if theirs != ours:
                    key_ring.write(self._folder, theirs)
                return
        if ours.version:
            value = self._encryption.encrypt("authority", "", msgspec.json.encode(ours))
            connection.execute(_REPLACE, [schema.CLUSTER, "authority", value, stored])

    def _sync_roster(self, connection: schema.Connection) -> None:
        stored = schema.scalar(connection, _READ, schema.CLUSTER, "roster")
        theirs = msgspec.json.decode(stored or b"{}", type=roster.Roster)
        if (merged := roster.add(self._folder, theirs)) != theirs:
            value = msgspec.json.encode(merged)
            connection.execute(_REPLACE, [schema.CLUSTER, "roster", value, stored])
