"""`stower backup` and `stower migrate`. Executors' databases are no part of either."""

import argparse
import os
import shutil
from pathlib import Path

from stower.cli import config
from stower.cli.main import Parser
from stower.cli.request import checked
from stower.cli.where import chosen_api
from stower.common.errors import StowerError
from stower.common.paths import AUTHORITY, CONFIG_FILE, private_dir
from stower.common.settings import SQLITE, ClusterSettings, FrameworkSettings, parse_store
from stower.common.stores.opening import file_of, shelf


def _parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, Path, str, list[str]]:
    """The arguments, the folder, its store, and the names under which that has state."""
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
    parser.epilog = "The copy is a folder that a cluster can be started on, with SQLite."
    parser.add_argument("target", type=Path, metavar="FOLDER", help="a new or empty folder")
    args, source, store, names = _parse(parser, argv)
    states = {name: rows for name in names if (rows := shelf(store, source, name).rows())}
    if not states:
        raise StowerError(f"{source} holds no master's or framework's state")
    if args.target.is_dir() and any(args.target.iterdir()):
        raise StowerError(f"{args.target} is not empty")
    target = private_dir(args.target)
    for name, rows in states.items():
        shelf(SQLITE, target, name).fill(rows)
    others = [name for name in (AUTHORITY, CONFIG_FILE, "nodes.json") if (source / name).exists()]
    try:
        for name in others:
            (shutil.copytree if name == AUTHORITY else shutil.copy)(source / name, target / name)
    except OSError as error:
        raise StowerError(f"cannot copy to {target}: {error}") from None
    if store != SQLITE:
        config.set_in_file(target / CONFIG_FILE, {"store": SQLITE})
    copied = [*(file_of(target, name).name for name in states), *others]
    print(f"Copied {', '.join(copied)} to {target}.")


def migrate(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        f"Stop every master and framework first. It sets `store` in DIR's {CONFIG_FILE}, and keeps "
        "the old state, on which no daemon will start. If it is cut short, run it again."
    )
    parser.add_argument(
        "--to", type=checked(parse_store), required=True, metavar="STORE", help="sqlite, or a URL"
    )
    args, folder, store, names = _parse(parser, argv)
    if store == args.to:  # The setting may have been changed first.
        if store == SQLITE or not any(file_of(folder, name).exists() for name in names):
            raise StowerError("the state is there already")
        store = SQLITE
    moves = []
    for name in names:
        source, target = shelf(store, folder, name), shelf(args.to, folder, name)
        for each in (shelf(SQLITE, folder, name), source, target):
            each.check_unused()
        rows, there = source.rows(), target.rows()
        if rows and there and rows != there:
            raise StowerError(f"the new store holds another {name.partition('/')[0]}'s state")
        if rows or there:
            moves.append((source, target, rows if not there else None))
    if not moves:
        raise StowerError(f"{folder} has no state to move; set `store` in its {CONFIG_FILE}")
    for _, target, missing in moves:
        if missing:
            target.fill(missing)
    for source, _, _ in moves:
        source.retire()
    config.set_in_file(folder / CONFIG_FILE, {"store": args.to})
    print(f"Moved the state, and set `store` in {folder / CONFIG_FILE}.")
    if args.config or os.environ.keys() & {"STOWER_CONFIG", "STOWER_CLUSTER_STORE"}:
        print("Your own file or variable ranks higher: change `store` there too.")
