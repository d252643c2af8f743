"""Makes sure that all the daemons on one PostgreSQL database have the same store key.

The database names its key from the first start on. So a standby with another key is refused when
it is started, and not when it is needed.
"""

from pathlib import Path

from stower.common.config.paths import AUTHORITY, STORE_KEY
from stower.common.stores import schema
from stower.common.stores.encryption import StoreKey

_READ = "SELECT value FROM stower_records WHERE name = %s AND kind = 'store' AND key = 'key'"
_CLAIM = "INSERT INTO stower_records VALUES (%s, 'store', 'key', %s) ON CONFLICT DO NOTHING"


def check_key(connection: schema.Connection, folder: Path, place: str) -> bytes:
    """Return the header that names the database's key. Raise unless the folder has that key."""
    header = schema.scalar(connection, _READ, schema.CLUSTER)
    if not (folder / STORE_KEY).exists():
        secret = _derived_secret(folder)
        if header is None or (secret and StoreKey(secret).header == header):
            StoreKey.ensure(folder, secret)
    if header is None:
        connection.execute(_CLAIM, [schema.CLUSTER, StoreKey.ensure(folder).header])
        header = schema.scalar(connection, _READ, schema.CLUSTER)
    return StoreKey.matching(folder, header, place).header


def _derived_secret(folder: Path) -> bytes | None:
    """Return the key for a cluster whose `stower init` made none.

    Its hosts share only the authority. Each derives the same key from that, so an upgrade needs no
    copying between them.
    """
    if not (folder / AUTHORITY).exists():
        return None
    from stower.common.trust.authority import Authority

    return Authority(folder).derive_secret(b"Stower store key")
