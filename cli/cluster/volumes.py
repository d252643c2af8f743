"""`stower volumes`."""

from urllib.parse import quote

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Row, add_format_option, print_rows
from stower.cli.base.parser import Parser, UsageError
from stower.common.text.units import show_bytes, some

# Each option sets the label stower.NAME, which the cluster checks.
_TERMS = {
    "size": "counted against its node's disk",
    "constraint": "only on a node like this: disk==ssd",
    "access": "multi-writer (the default), single-writer or read-only",
    "sticky": "let a container claim it as its sticky volume of this name",
}


def volumes(parser: Parser, argv: list[str]) -> None:
    parser.usage = "stower volumes [ls | create | release | rm] [OPTION]... [NAME]..."
    parser.epilog = (
        "release, for operators, ends a volume's claim. A volume that has none, and whose node is "
        "away, it gives up for an empty one. It deletes no file."
    )
    add = parser.add_argument
    add("action", nargs="?", type=str.lower, choices=("ls", "create", "release", "rm"))
    add("names", nargs="*", metavar="NAME")
    for name, meaning in _TERMS.items():
        add(f"--{name}", action="append", help=f"of create: {meaning}")
    add("-f", "--force", action="store_true", help="of rm: even if its node is unreachable")
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv, intermixed=True)
    labels = {f"stower.{name}": ",".join(vars(args)[name]) for name in _TERMS if vars(args)[name]}
    if (labels and args.action != "create") or (args.force and args.action != "rm"):
        raise UsageError("that option goes with another action (see `stower volumes --help`)")
    if not args.names and args.action not in (None, "ls"):
        raise UsageError(f"{args.action} takes the name of a volume")
    api = chosen_api(args)
    for name in args.names:
        if args.action == "rm":
            api.call("DELETE", f"/volumes/{quote(name, safe='')}", force=int(args.force))
        elif args.action == "create":
            api.call("POST", "/volumes/create", {"Name": name, "Labels": labels})
        elif args.action == "release":
            api.call("POST", f"/stower/v1/volumes/{quote(name, safe='')}/release")
    if args.action == "rm":
        return
    listed = api.call("GET", "/stower/v1/volumes")
    rows = [row for row in listed if not args.names or row["name"] in args.names]
    print_rows(
        args,
        rows,
        {
            "NAME": lambda volume: volume["name"],
            "ID": lambda volume: volume["id"][:12],
            "NODE": lambda volume: (
                volume["node"]
                + "".join(f" (an old copy may be on {node})" for node in volume["left_on"])
            ),
            "STATE": lambda volume: volume["state"],
            "SIZE": lambda volume: show_bytes(volume["size"]) if volume["size"] else "",
            "ACCESS": lambda volume: volume["access"],
            "CLAIM": _claim,
            "CONTAINERS": lambda volume: some(volume["containers"]),
        },
    )


def _claim(volume: Row) -> str:
    if claim := volume["claim"]:
        return f"{claim['group']}/{claim['slot']} ({claim['holder']})"
    return f"unclaimed {volume['sticky']}" if volume["sticky"] else ""
