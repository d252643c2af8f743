"""Reads the command's name, and imports only the module that serves it, so that it starts fast."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from stower.common import VERSION
from stower.common.errors import StowerError, unknown
from stower.common.units import printable

# By group: each command's module and what it does.
COMMANDS = {
    "A cluster on this machine": {
        "up": ("local", "start a master, a framework and nodes"),
        "down": ("local", "stop them, and their containers"),
    },
    "Containers": {
        "run": ("run", "run a container, now or as soon as there is room"),
        "create": ("run", "create a container, to be started later"),
        "exec": ("run", "run another command in a running container"),
        "ps": ("containers", "list containers"),
        "arrays": ("arrays", "list arrays, and how far each has come"),
        "logs": ("containers", "print a container's output"),
        "wait": ("containers", "wait for containers to end, and print their exit statuses"),
        "start": ("containers", "start containers"),
        "stop": ("containers", "stop containers"),
        "kill": ("containers", "send containers a signal"),
        "rm": ("containers", "remove containers"),
        "inspect": ("containers", "print all that is known of containers"),
        "events": ("containers", "follow what happens to containers"),
        "info": ("cluster", "print totals for the cluster"),
        "version": ("cluster", "print the versions of this command and of the cluster"),
    },
    "The cluster's side": {
        "dashboard": ("dashboard", "show the cluster in a browser"),
        "nodes": ("cluster", "list nodes and what is used of them"),
        "sites": ("cluster", "list sites, and how many of each flavor each can still take"),
        "volumes": ("volumes", "list volumes and their claims; create, release or remove one"),
        "pool": ("pool", "show the machines that were bought for the queue, and their cost"),
        "queue": ("cluster", "list the containers that wait, and why"),
        "why": ("why", "say why a container waits, or why it runs where it does"),
        "shares": ("cluster", "list users, with what they have and may have"),
        "offers": ("cluster", "list recent offers: what was packed on each, and what declined"),
        "drain": ("cluster", "place nothing more on a node, and move what can be moved"),
        "forget": ("cluster", "declare that an unreachable node is gone for good"),
        "backup": ("state", "copy the state of master and framework, while they run"),
        "simulate": ("simulate", "see how a list of tasks would fare on a list of nodes"),
        "replay": ("replay", "feed a recording to the scheduler, and show its decisions"),
    },
    "A cluster of many hosts and users": {
        "init": ("trust", "make a cluster's certificate authority and configuration"),
        "token": ("trust", "print a token with which nodes can join"),
        "user": ("trust", "write the certificate of a user, an operator or a framework"),
        "revoke": ("trust", "shut out a user, a node, a framework or all tokens"),
        "migrate": ("state", "move the state between SQLite and PostgreSQL"),
    },
    "This installation": {
        "doctor": (
            "doctor",
            "check the engine, sockets, certificates and clocks, and say what to do",
        ),
        "completion": ("completion", "print what a shell needs to complete these commands"),
    },
    "One process each": {
        "master": ("daemons", "run a master"),
        "framework": ("daemons", "run the framework, which serves the Docker API"),
        "executor": ("daemons", "run a node"),
    },
}
ALL_COMMANDS = {name: entry for group in COMMANDS.values() for name, entry in group.items()}


class Parser(argparse.ArgumentParser):
    def _get_formatter(self) -> argparse.HelpFormatter:
        """argparse makes one for each option, and its way to find the width is slow to import."""
        width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
        return argparse.HelpFormatter(self.prog, width=(width or 80) - 2)

    def format_help(self) -> str:
        from stower.cli.examples import EXAMPLES

        lines = "".join(f"  {line}\n" for line in EXAMPLES[self.prog.split()[-1]])
        return f"{super().format_help()}\nexamples:\n{lines}"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def parse(self, argv: list[str], intermixed: bool = False) -> argparse.Namespace:
        args, rest = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(
            argv
        )
        if rest and rest[0].startswith("--"):
            raise UsageError(
                str(unknown("option", rest[0].partition("=")[0], self._option_string_actions))
            )
        if rest:
            self.error(f"unexpected argument {rest[0]!r}")
        return args


class UsageError(StowerError):
    pass


def checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """As the type of an option."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except StowerError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def main() -> NoReturn:
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("stower.cli.completion").complete()
    name, *argv = sys.argv[1:] or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(name, argv)
        sys.stdout.flush()
    except StowerError as error:
        complain(error)
        # As with `docker run`, 125 tells our failure from the container's own status.
        status = 125 if name in ("run", "exec") else 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


def complain(problem: object) -> None:
    print(f"stower: {printable(str(problem))}", file=sys.stderr)


def _dispatch(name: str, argv: list[str]) -> int:
    if name == "help" and argv:
        name, argv = argv[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        print(f"stower {VERSION}")
        return 0
    if name not in ALL_COMMANDS:
        raise UsageError(str(unknown("command", name, ALL_COMMANDS)))
    return run_command(name, argv)


def run_command(name: str, argv: list[str], kind: type[Parser] = Parser) -> int:
    module, purpose = ALL_COMMANDS[name]
    parser = kind(
        prog=f"stower {name}", description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    command = getattr(importlib.import_module(f"stower.cli.{module}"), name)
    status: int | None = command(parser, argv)
    return status or 0


def _overview() -> str:
    lines = [
        "usage: stower COMMAND [--help]",
        "",
        "Many machines as one Docker engine with a queue.",
    ]
    for title, group in COMMANDS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {name:<11}{purpose}" for name, (_, purpose) in group.items()]
    lines += ["", "To begin with:", "  stower up -- stower run host echo hello"]
    return "\n".join(lines)
