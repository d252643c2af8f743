"""`stower backup`."""

import shutil
from pathlib import Path

from stower.cli.main import Parser
from stower.cli.where import chosen_api
from stower.common.database import back_up
from stower.common.errors import StowerError
from stower.common.paths import private_dir

# Not the executors' databases: an old copy of one would be wrong about what has run.
_DATABASES = ("framework.db", "master.db")


def backup(parser: Parser, argv: list[str]) -> None:
    parser.add_argument("target", type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--dir", type=Path, help="the folder of the master or framework")
    parser.set_defaults(host=None)
    args = parser.parse(argv)
    source = chosen_api(args).folder
    if not (names := [name for name in _DATABASES if (source / name).exists()]):
        raise StowerError(f"{source} holds no master's or framework's state")
    if args.target.is_dir() and any(args.target.iterdir()):
        raise StowerError(f"{args.target} is not empty")
    target = private_dir(args.target)
    for name in names:
        back_up(source / name, target / name)
    if (source / "nodes.json").exists():
        shutil.copy(source / "nodes.json", target)
    print(f"Copied {' and '.join(names)} to {target}.")
