"""`stower backup` and `stower migrate`. Executors' databases are no part of either."""

import argparse
import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from stower.cli.base import config
from stower.cli.base.connection import chosen_api
from stower.cli.base.parser import Parser, checked
from stower.common.config.parsers import SQLITE, parse_store
from stower.common.config.paths import AUTHORITY, CONFIG_FILE, STORE_KEY, private_dir
from stower.common.config.settings import ClusterSettings, FrameworkSettings
from stower.common.errors import StowerError
from stower.common.stores import OfflineStore, Row, blobs, decode_all, encode
from stower.common.stores.opening import copy_uploads, file_of, offline_store
from stower.common.trust import roster
from stower.framework.core.model.restore import RestoreRecord

_OTHER_FILES = (STORE_KEY, AUTHORITY, CONFIG_FILE, roster.FILE, "nodes.json")
RESTORE_TABLE = "restore"


def _parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, Path, str, list[str]]:
    """Return the arguments, the folder, its `store` setting, and the daemons' names in it."""
    parser.add_argument("--dir", type=Path, help="the folder of the master or framework")
    config.add_options(parser)
    parser.set_defaults(host=None)
    args = parser.parse(argv)
    folder = chosen_api(args).folder
    settings = config.Config(args, folder)
    name = config.build(FrameworkSettings, settings.given("framework")).name
    store = config.build(ClusterSettings, settings.given("cluster")).store
    return args, folder, store, [f"framework/{name}", "master"]


def backup(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "`stower restore` takes the copy back to either store."
    parser.add_argument("target", type=Path, metavar="FOLDER", help="a new or empty folder")
    args, source, store, names = _parse(parser, argv)
    began = time.time()
    states = {name: rows for name in names if (rows := offline_store(store, source, name).rows())}
    if not states:
        raise StowerError(f"{source} holds no master's or framework's state")
    if args.target.is_dir() and any(args.target.iterdir()):
        raise StowerError(f"{args.target} is not empty")
    target = private_dir(args.target)
    others = [name for name in _OTHER_FILES if (source / name).exists()]
    try:
        for name in others:
            copy = shutil.copytree if name == AUTHORITY else shutil.copy
            copy(source / name, target / name)
    except OSError as error:
        raise StowerError(f"cannot copy to {target}: {error}") from None
    for name, rows in states.items():
        marked = rows if name == "master" else with_restore_record(rows, began)
        original = offline_store(store, source, name)
        offline_store(SQLITE, target, name).fill(marked, original.history(), original.log_tails())
    # An upload is stored before its container, so the copy has all that its containers need.
    copy_uploads(names[0], (store, source), (SQLITE, target))
    if store != SQLITE:
        config.set_in_file(target / CONFIG_FILE, {"store": SQLITE})
    uploads = [blobs.FILE] if (target / blobs.FILE).exists() else []
    copied = [*(file_of(target, name).name for name in states), *uploads, *others]
    print(f"Copied {', '.join(copied)} to {target}.")


def with_restore_record(rows: list[Row], backup_at: float) -> list[Row]:
    """Mark a framework's records as a copy, so that whoever starts on them asks the nodes."""
    earlier = decode_all(RestoreRecord, (row for row in rows if row[0] == RESTORE_TABLE))
    # The records may themselves be from a restore that has not yet heard from every node.
    record = RestoreRecord(min([backup_at, *(each.backup_at for each in earlier.values())]))
    others = [row for row in rows if row[0] != RESTORE_TABLE]
    return [*others, (RESTORE_TABLE, "restore", encode(record))]


def migrate(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        f"Stop every master and framework first. It sets `store` in DIR's {CONFIG_FILE}, and keeps "
        "the old state, on which no daemon will start. If it is cut short, run it again."
    )
    parser.add_argument(
        "--to", type=checked(parse_store), required=True, metavar="STORE", help="sqlite, or a URL"
    )
    args, folder, store, names = _parse(parser, argv)
    if store == args.to:  # The user may have changed the setting before migrating.
        if store == SQLITE or not any(file_of(folder, name).exists() for name in names):
            raise StowerError("the state is there already")
        store = SQLITE
    pairs = [
        (offline_store(store, folder, name), offline_store(args.to, folder, name)) for name in names
    ]
    if pairs[0][0].identity() == pairs[0][1].identity():
        config.set_in_file(folder / CONFIG_FILE, {"store": args.to})
        print(f"It is the same database, so only `store` in {folder / CONFIG_FILE} was changed.")
        return
    with contextlib.ExitStack() as locks:
        for each in itertools.chain(*pairs):
            locks.enter_context(each.locked())
        _move(pairs, lambda: copy_uploads(names[0], (store, folder), (args.to, folder)))
    config.set_in_file(folder / CONFIG_FILE, {"store": args.to})
    print(f"Moved the state, and set `store` in {folder / CONFIG_FILE}.")
    if args.config or os.environ.keys() & {"STOWER_CONFIG", "STOWER_CLUSTER_STORE"}:
        print("Your own file or variable ranks higher: change `store` there too.")


def _move(pairs: list[tuple[OfflineStore, OfflineStore]], copy_rest: Callable[[], None]) -> None:
    """Copy every source to its target, and only then retire the sources."""
    found = [(source.rows(), target.rows()) for source, target in pairs]
    if any(rows and there and rows != there for rows, there in found):
        raise StowerError("the new store holds another cluster's state")
    if not any(map(any, found)):
        raise StowerError(f"there is no state to move; set `store` in {CONFIG_FILE}")
    for (source, target), (rows, there) in zip(pairs, found, strict=True):
        if rows and not there:
            target.fill(rows, source.history(), source.log_tails())
    copy_rest()
    for source, _ in pairs:
        source.retire()
