"""The flags of `stower run`, `create` and `exec`, made from the tables of options."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from stower.cli.base.connection import add_host_option
from stower.cli.base.parser import Parser, checked, complain
from stower.common.api.engine_options import ENGINE_OPTIONS, RunOption
from stower.common.api.job_flags import JOB_FLAGS
from stower.common.api.run_request import (
    ARRAY_OPTIONS,
    CONTAINER_OPTIONS,
    DOWNLOAD_OPTION,
    PROCESS_OPTIONS,
)


def time_limit(text: str) -> str:
    """Slurm reads a bare number as minutes, so one of its users would lose a job early."""
    if (number := text.strip()).isdecimal() and number.strip("0"):
        complain(f"warning: --time-limit {number} is read as seconds; write {number}s or {number}m")
    return text


def add_process_options(parser: Parser) -> None:
    """Add the options that `run` and `exec` share."""
    _add_flags(parser.add_argument, PROCESS_OPTIONS)
    add_host_option(parser)


def add_options(parser: Parser, with_arrays: bool = False) -> None:
    add = parser.add_argument
    add_process_options(parser)
    _add_flags(add, CONTAINER_OPTIONS)
    if with_arrays:
        _add_flags(add, (*ARRAY_OPTIONS, DOWNLOAD_OPTION))
    _add_job_options(parser)
    _add_flags(parser.add_argument_group("as in `docker run`").add_argument, ENGINE_OPTIONS)
    add("image", metavar="IMAGE", help="an image, or 'host' for a plain process on the node")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND").required = False


def _add_flags(add: Callable[..., object], options: Iterable[RunOption]) -> None:
    for option in options:
        how: dict[str, Any] = {"action": "store_true"}
        if option.metavar:
            how = {"metavar": option.metavar, "type": checked(option.parse)}
        if option.repeats:
            how |= {"action": "append", "default": []}
        add(*option.flags.split(), dest=option.keyword, help=option.help, **how)


def _add_job_options(parser: Parser) -> None:
    for option in JOB_FLAGS:
        if option.metavar:
            how: dict[str, Any] = {"action": "append", "metavar": option.metavar}
        else:
            how = {"action": "append_const", "const": "true"}
        if option.flag == "--time-limit":
            how["type"] = time_limit
        parser.add_argument(option.flag, default=[], help=option.help.replace("%", "%%"), **how)
