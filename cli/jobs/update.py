"""`stower update`."""

import argparse
from typing import Any

from stower.cli.base.parser import Parser, complain
from stower.cli.jobs.actions import post_for_each
from stower.cli.jobs.request import time_limit
from stower.common.text.units import printable


def update(parser: Parser, argv: list[str]) -> int:
    parser.epilog = (
        "A job that waits keeps its place among those of its priority. For CPUs and memory, use "
        "`docker update`."
    )
    add = parser.add_argument
    add("--priority", metavar="N", help="higher goes first")
    add(
        "--time-limit",
        type=time_limit,
        metavar="TIME",
        help="counted from the start of the run, or 'unlimited'",
    )
    add(
        "--constraint",
        action="append",
        metavar="RULE",
        help="these replace all of the job's constraints, and its --site; 'none' removes them",
    )
    add("--max-parallel", metavar="N", help="of an array, or 'unlimited'; no member is stopped")
    return post_for_each(parser, argv, "update", "a container, an array or a gang", _report, _body)


def _body(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "priority": args.priority,
        "time-limit": args.time_limit,
        "constraint": args.constraint and ",".join(args.constraint),
        "max-parallel": args.max_parallel,
    }


def _report(name: str, answer: Any) -> int:
    print(printable(name))
    for text in answer["warnings"]:
        complain(text)
    return 0
