"""Checks of the SQLite databases in a cluster's folder."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from stower.cli.base import config
from stower.cli.doctor.finding import NOTE, PROBLEM, Finding
from stower.common.config.parsers import SQLITE
from stower.common.config.settings import ClusterSettings
from stower.common.errors import StowerError
from stower.common.stores import missing
from stower.common.stores.database import check_key_of
from stower.common.stores.filesystems import file_system_of


def examine(folder: Path) -> Iterator[Finding]:
    file_system = file_system_of(folder)
    remedy = "give --dir a folder on a local disk"
    if hazard := file_system.hazard():
        yield Finding(PROBLEM, "store", f"no database is safe in {folder}: {hazard}", remedy)
    elif file_system.is_shared:
        found = f"{folder} is on {file_system.type}, so SQLite uses its slower rollback journal"
        yield Finding(NOTE, "store", found, remedy)
    if _uses_sqlite(folder):
        for role in ("framework", "master"):
            try:
                missing.check_sqlite(folder / f"{role}.db")
                check_key_of(folder / f"{role}.db")
            except StowerError as error:
                yield Finding(PROBLEM, "store", str(error), f"no {role} will start until then")


def _uses_sqlite(folder: Path) -> bool:
    try:
        settings = config.Config(argparse.Namespace(config=None), folder)
        return config.build(ClusterSettings, settings.given("cluster")).store == SQLITE
    except StowerError:  # The check of the settings reports this error.
        return False
