"""The format of the stored values, and how records of an earlier format are brought up to it."""

from collections.abc import Callable

from stower.common.stores import Row

Migration = Callable[[list[Row]], list[Row]]  # Takes and returns all the records of one daemon.


def _only_new_fields(rows: list[Row]) -> list[Row]:
    """A field that a record lacks has its default, so no record needs to change."""
    return rows


# The first takes format 1 to 2, and so on. A release that changes any stored value needs one, even
# if it does nothing: the new number is what keeps an older Stower from misreading the records.
MIGRATIONS: list[Migration] = [_only_new_fields]


def newest() -> int:
    return len(MIGRATIONS) + 1


def migrated(rows: list[Row], version: int) -> list[Row]:
    """Return records of format `version` as they are in the newest format."""
    for migration in MIGRATIONS[version - 1 :]:
        rows = migration(rows)
    return rows
