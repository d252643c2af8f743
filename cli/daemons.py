"""`stower master`, `framework` and `executor`. Each imports only its own role."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from stower.cli import config
from stower.cli.main import Parser
from stower.common import daemon
from stower.common.api import address_in, chosen_dir
from stower.common.paths import private_dir, socket_path
from stower.common.settings import ExecutorSettings, FrameworkSettings, MasterSettings, NodeSettings


def _parse(
    parser: Parser, argv: list[str], section: str
) -> tuple[argparse.Namespace, config.Given, Path]:
    parser.add_argument("--dir", type=Path, help="where it keeps its state")
    if section != "master":
        parser.add_argument(
            "--master",
            metavar="ADDRESS",
            help="the master's socket (default: master.sock in --dir, or $STOWER_MASTER)",
        )
    config.add_options(parser, *config.SECTIONS[section])
    args = parser.parse(argv)
    given = config.Config(args).given(section)
    return args, given, private_dir(chosen_dir(args.dir))


def _master_address(args: argparse.Namespace, folder: Path) -> str:
    address: str = (
        args.master
        or (not args.dir and os.environ.get("STOWER_MASTER"))
        or address_in(folder, "master.sock")
    )
    socket_path(address)
    return address


def master(parser: Parser, argv: list[str]) -> NoReturn:
    parser.add_argument("--listen", metavar="ADDRESS", help="default: master.sock in DIR")
    args, given, folder = _parse(parser, argv, "master")
    listen = args.listen or address_in(folder, "master.sock")
    settings = config.build(MasterSettings, given)
    from stower.master.service import serve

    daemon.run(folder / "master.pid", "a master", lambda d: serve(d, folder, listen, settings))


def framework(parser: Parser, argv: list[str]) -> NoReturn:
    parser.add_argument("--listen", metavar="ADDRESS", help="default: docker.sock in DIR")
    parser.add_argument("--record", type=Path, metavar="FILE", help="record for `stower replay`")
    args, given, folder = _parse(parser, argv, "framework")
    from stower.framework.service import Options, serve

    options = Options(
        folder,
        master=_master_address(args, folder),
        listen=args.listen or address_in(folder),
        record=args.record,
        settings=config.build(FrameworkSettings, given),
    )
    daemon.run(folder / "framework.pid", "a framework", lambda d: serve(d, options))


def executor(parser: Parser, argv: list[str]) -> NoReturn:
    parser.add_argument(
        "--shares-engine",
        action="store_true",
        help="another node counts the containers that are started directly on this engine",
    )
    parser.add_argument(
        "--stop-tasks", action="store_true", help="stop the tasks that were left running, and exit"
    )
    args, given, folder = _parse(parser, argv, "executor")
    from stower.executor.machine import host_name
    from stower.executor.service import Options, serve

    node = config.build(NodeSettings, {"name": host_name()} | given)
    options = Options(
        private_dir(private_dir(folder / "nodes") / node.name),
        master=_master_address(args, folder),
        node=node,
        settings=config.build(ExecutorSettings, given),
        shares_engine=args.shares_engine,
        stop_tasks=args.stop_tasks,
    )
    daemon.run(folder / f"{node.name}.pid", f"node {node.name}", lambda d: serve(d, options))
