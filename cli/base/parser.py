"""The argument parser of every command, and how a mistake is reported."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from stower.common.errors import StowerError, unknown
from stower.common.text.units import printable


class Parser(argparse.ArgumentParser):
    def _get_formatter(self) -> argparse.HelpFormatter:
        """Build a formatter cheaply. argparse makes one per option, and imports `shutil` for it."""
        width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
        return argparse.HelpFormatter(self.prog, width=(width or 80) - 2)

    def format_help(self) -> str:
        from stower.cli.base.examples import EXAMPLES

        lines = "".join(f"  {line}\n" for line in EXAMPLES[self.prog.split()[-1]])
        return f"{super().format_help()}\nexamples:\n{lines}"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def parse(self, argv: list[str], intermixed: bool = False) -> argparse.Namespace:
        parse = self.parse_known_intermixed_args if intermixed else self.parse_known_args
        args, rest = parse(argv)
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
    """Wrap a parser as an option's `type`, so that argparse reports its StowerError."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except StowerError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def complain(problem: object) -> None:
    print(f"stower: {printable(str(problem))}", file=sys.stderr)
