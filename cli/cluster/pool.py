"""`stower pool`."""

from urllib.parse import quote

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Row, add_format_option, print_json, print_rows, show_room
from stower.cli.base.parser import Parser, UsageError
from stower.common.text.units import plural, printable, show_money, show_seconds


def pool(parser: Parser, argv: list[str]) -> None:
    parser.add_argument("--hold", metavar="MACHINE", help="give it no work, and never destroy it")
    parser.add_argument("--undo", action="store_true", help="with --hold: end that")
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv)
    if args.undo and not args.hold:
        raise UsageError("--undo goes with --hold MACHINE")
    api = chosen_api(args)
    if args.hold:
        api.call(
            "DELETE" if args.undo else "PUT", f"/stower/v1/pool/{quote(args.hold, safe='')}/hold"
        )
    found = api.call("GET", "/stower/v1/pool")
    if args.format == "json":
        print_json(found)
        return
    if not (found["types"] or found["machines"]):
        print("This cluster has no pool: see [pool] in the manual.")
        return
    print(*map(printable, _summary(found)), "", sep="\n")
    print_rows(
        args,
        found["types"],
        {
            "TYPE": lambda kind: kind["name"],
            "SIZE": lambda kind: show_room(kind["size"]),
            "PRICE": lambda kind: show_money(kind["price"]) + (" spot" if kind["spot"] else ""),
            "TROUBLE": lambda kind: kind["trouble"],
        },
    )
    print()
    print_rows(
        args,
        found["machines"],
        {
            "MACHINE": lambda machine: machine["name"],
            "STATE": lambda machine: machine["state"],
            "CONTAINERS": lambda machine: machine["containers"],
            "AGE": lambda machine: show_seconds(round(machine["age"])),
            "COST": lambda machine: show_money(machine["cost"]),
            "NOTES": lambda machine: machine["note"],
        },
    )


def _summary(found: Row) -> list[str]:
    budget = f" of a budget of {show_money(found['budget'])}" if found["budget"] else ""
    return [
        f"{plural(len(found['machines']), 'machine')} from {found['provider'] or 'no provider'}, "
        f"of {found['min']} to {found['max']}. Quota estimate: {found['quota'] or 'none met'}.",
        f"Cost: {show_money(found['hourly'])} an hour{budget}; {show_money(found['cost'])} so far, "
        f"for {plural(found['bought'], 'machine')}.",
        *(f"Trouble: {each}" for each in found["troubles"]),
    ]
