"""Completion in a shell, by argcomplete: commands, options, and names from the cluster."""

import argparse
import contextlib
import json
import os
import re
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import argcomplete

from stower.cli.base.parser import Parser
from stower.cli.commands import ALL_COMMANDS, run_command
from stower.cli.launch.monitoring import LOG_FORMATS
from stower.common.api.client import Api
from stower.common.api.run_request import PULL_POLICIES
from stower.common.config.parsers import POWERS, STRATEGIES
from stower.common.errors import StowerError

TIMEOUT_SECONDS = 2
MOST_NAMES = 500
_OPTION_VALUES = {
    "strategy": STRATEGIES,
    "allow": POWERS,
    "log_format": LOG_FORMATS,
    "pull": PULL_POLICIES,
}


def completion(parser: Parser, argv: list[str]) -> None:
    parser.epilog = 'Or put this in your shell\'s start-up file: eval "$(stower completion zsh)"'
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["stower"], shell=parser.parse(argv).shell))


class _ParserBuilt(Exception):
    def __init__(self, parser: Parser) -> None:
        self.parser = parser


class _StoppingParser(Parser):
    def parse(self, argv: list[str], intermixed: bool = False) -> NoReturn:
        raise _ParserBuilt(self)


def parser_of(name: str) -> Parser:
    """Return a command's parser, by running the command until it tries to parse."""
    try:
        run_command(name, [], _StoppingParser)
    except _ParserBuilt as built:
        return built.parser
    raise AssertionError(f"{name} parses no arguments")


def complete() -> None:
    """Answer the shell that has started us, and exit."""
    # Without a limit, a list of addresses would make the shell wait for a new leader.
    signal.alarm(3 * TIMEOUT_SECONDS)
    top = argparse.ArgumentParser(prog="stower")
    commands = top.add_subparsers()
    words = os.environ.get("COMP_LINE", "").split()
    for name, (_, purpose) in ALL_COMMANDS.items():
        parents = [parser_of(name)] if words[1:2] == [name] else []
        for action in commands.add_parser(
            name, help=purpose, parents=parents, add_help=False
        )._actions:
            if not action.choices and action.type is not Path and action.metavar != "FILE":
                vars(action)["completer"] = _completer(name, action)
    argcomplete.autocomplete(top, always_complete_options=False)


def _completer(command: str, action: argparse.Action) -> Callable[..., Sequence[str]]:
    """Return an argument's completer. Without one, a shell would offer the names of files."""
    if action.option_strings and action.dest != "after":
        return lambda **_: _OPTION_VALUES.get(action.dest, ())
    names = _arrays if command == "arrays" else _NAMES.get(action.dest)
    return _from_cluster(names) if names else lambda **_: ()


def _arrays(api: Api, prefix: str) -> list[str]:
    return [each["name"] for each in api.call("GET", "/stower/v1/arrays")]


def _containers(api: Api, prefix: str) -> list[str]:
    filters = json.dumps({"name": [f"^{re.escape(prefix)}"]})
    listed = api.call("GET", "/containers/json", all=1, limit=MOST_NAMES, filters=filters)
    arrays = (each["Labels"].get("stower.array") for each in listed)
    return [*filter(None, dict.fromkeys(arrays)), *(each["Names"][0][1:] for each in listed)]


def _nodes(api: Api, prefix: str) -> list[str]:
    return [each["name"] for each in api.call("GET", "/stower/v1/nodes")]


_NAMES = {"container": _containers, "containers": _containers, "after": _containers, "node": _nodes}


def _from_cluster(names: Callable[[Api, str], list[str]]) -> Callable[..., list[str]]:
    def completer(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        with contextlib.suppress(StowerError):
            address = Api.find(parsed_args.host, parsed_args.dir).address
            return names(Api(address, TIMEOUT_SECONDS), prefix)
        return []

    return completer
