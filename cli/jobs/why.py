"""`stower why`."""

import argparse

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Row, add_format_option, print_json, print_table
from stower.cli.base.parser import Parser
from stower.common.api.client import why_path
from stower.common.text.units import printable


def why(parser: Parser, argv: list[str]) -> None:
    parser.add_argument("container", metavar="NAME", help="a container, or an array")
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv)
    print_explanation(args, chosen_api(args).call("GET", why_path(args.container)))


def print_explanation(args: argparse.Namespace, found: Row) -> None:
    if args.format == "json":
        print_json(found)
        return
    state = found["state"]
    if not state.startswith("would"):
        state = "has exited" if state == "exited" else f"is {state}"
    where = (
        f" on {found['node']}" if found["node"] and state in ("is running", "would start") else ""
    )
    lines = [f"{found['name']} {state}{where}: {found['reason']}.", *found["notes"]]
    if found["position"]:
        lines.append(f"Place {found['position']} of {found['queue_length']} in the queue.")
    print(*map(printable, lines), sep="\n")
    if ahead := found["ahead"]:
        print("\nAhead of it:")
        print_table(
            ("", each["name"], each["user"], f"priority {each['priority']}", each["because"])
            for each in ahead
        )
        _print_rest(found["position"] - 1 - len(ahead), indent=3)
    if found["ruled_out"]:
        print("\nNodes that are ruled out:")
    for cause in found["ruled_out"]:
        print(f"   {printable(cause['text'])}")
        if cause["count"] > 1 or not cause["text"].endswith(tuple(cause["nodes"].values())):
            print_table(("   ", *pair) for pair in cause["nodes"].items())
        _print_rest(cause["count"] - len(cause["nodes"]), indent=6)
    if found["sites"]:
        print("\nBy site:")
        print_table(("", site or "(none)", text) for site, text in found["sites"].items())
    if found["help"]:
        print("\nWhat would help:", *(f"   {printable(text)}" for text in found["help"]), sep="\n")


def _print_rest(count: int, indent: int) -> None:
    if count:
        print(f"{' ' * indent}and {count} more")
