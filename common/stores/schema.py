"""Stower's tables in PostgreSQL, and connections to them."""

import contextlib
import math
import re
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from stower.common.errors import StowerError
from stower.common.stores.database import FORMAT

Connection = psycopg.Connection[tuple[Any, ...]]
FENCED = "ST001"  # The SQLSTATE of a write by a process that no longer leads.

# A write is one statement, so that a leader that is paused holds no lock. Writes are numbered, so
# that one whose answer was lost can be made again, and one that was held up overtakes no later one.
_SCHEMA = f"""
CREATE TABLE stower_format (version integer NOT NULL, id uuid NOT NULL DEFAULT gen_random_uuid());
INSERT INTO stower_format VALUES ({FORMAT});
CREATE TABLE stower_leases (
    name text PRIMARY KEY,
    epoch bigint NOT NULL DEFAULT 0,
    commits bigint NOT NULL DEFAULT 0,
    host text NOT NULL DEFAULT '',
    holder text NOT NULL DEFAULT '',
    expires timestamptz NOT NULL DEFAULT '-infinity',
    moved boolean NOT NULL DEFAULT false
);
CREATE TABLE stower_records (
    name text NOT NULL, kind text NOT NULL, key bytea NOT NULL, value bytea NOT NULL,
    serial bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (name, kind, key)
);
CREATE FUNCTION stower_write(
    _name text, _epoch bigint, _number bigint, _kinds text[], _keys bytea[], _values bytea[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    given record;
BEGIN
    FOR given IN SELECT * FROM unnest(_kinds, _keys, _values) AS each (kind, key, value) LOOP
        IF given.value IS NULL THEN
            DELETE FROM stower_records WHERE name = _name AND kind = given.kind AND key = given.key;
        ELSE
            INSERT INTO stower_records VALUES (_name, given.kind, given.key, given.value)
            ON CONFLICT (name, kind, key) DO UPDATE SET value = excluded.value;
        END IF;
    END LOOP;
    -- Last, so that a long write does not keep its own lease from being renewed.
    UPDATE stower_leases SET commits = _number
    WHERE name = _name AND epoch = _epoch AND commits IN (_number - 1, _number);
    IF NOT FOUND THEN
        RAISE 'the writer no longer leads' USING ERRCODE = '{FENCED}';
    END IF;
END $$;
"""
_HOPELESS = re.compile(
    "authentication failed|does not exist|pg_hba|no password|permission denied|invalid .* value"
)


def describe(url: str) -> str:
    """For messages, and so without the password."""
    given = _parameters(url)
    return f"PostgreSQL's {given.get('dbname', 'database')} at {given.get('host', 'localhost')}"


def cause(error: Exception) -> str:
    """One line. The others may quote values."""
    line = str(error).partition("\n")[0]
    return " ".join(line.rpartition(" failed: ")[2].removeprefix("FATAL:").split())


def is_hopeless(error: psycopg.Error) -> bool:
    return bool(_HOPELESS.search(cause(error)))


def connect(url: str, patience: float) -> Connection:
    """Make the tables if they are missing. A server silent for `patience` seconds is given up."""
    seconds = math.ceil(patience)
    defaults: dict[str, Any] = {
        "application_name": "stower",
        "connect_timeout": max(seconds, 2),
        "tcp_user_timeout": 1000 * seconds,
        "keepalives_idle": seconds,
        "keepalives_interval": 1,
        "target_session_attrs": "read-write",
    }
    connection = psycopg.connect(autocommit=True, **(defaults | _parameters(url)))
    try:
        _prepare(connection, url)
    except BaseException:
        connection.close()
        raise
    return connection


def _prepare(connection: Connection, url: str) -> None:
    if one(connection, "SHOW synchronous_commit") == "off":
        connection.execute("SET synchronous_commit = on")
    if one(connection, "SELECT to_regclass('stower_format')") is None:
        # Another process may be making them too. Statements sent together are one transaction.
        with contextlib.suppress(
            errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject
        ):
            connection.execute(_SCHEMA.encode())
    if (version := one(connection, "SELECT version FROM stower_format")) != FORMAT:
        raise StowerError(f"{describe(url)} has format {version} and this Stower reads {FORMAT}")


def one(connection: Connection, query: str, *values: object) -> Any:
    """The first column of the first row, if there is one."""
    return (connection.execute(query, values or None).fetchone() or (None,))[0]


def _parameters(url: str) -> dict[str, Any]:
    try:
        return conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # Its message would quote the password.
        raise StowerError("store: it is not a valid postgresql:// URL") from None
