"""`stower images`."""

from urllib.parse import quote

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Row, add_format_option, print_rows
from stower.cli.base.parser import Parser, UsageError
from stower.common.text.units import some

_CALLS = {"share": ("PUT", "users"), "unshare": ("DELETE", "users"), "publish": ("POST", "publish")}


def images(parser: Parser, argv: list[str]) -> None:
    parser.usage = "stower images [ls | share | unshare | publish] [OPTION]... [IMAGE]"
    parser.epilog = (
        "An image that you build, commit or tag is yours alone until you share it. Others then use "
        "it by the name that is printed. publish, for operators, gives it a plain name for all."
    )
    add = parser.add_argument
    add("action", nargs="?", type=str.lower, choices=("ls", *_CALLS), default="ls")
    add("image", nargs="?", metavar="IMAGE")
    add(
        "--with",
        dest="users",
        action="append",
        metavar="USER",
        help="of share and unshare: only these users (default: everyone)",
    )
    add("--as", dest="name", help="of publish: the name (default: the one that its owner gave)")
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv, intermixed=True)
    if (args.users and "share" not in args.action) or (args.name and args.action != "publish"):
        raise UsageError("that option goes with another action (see `stower images --help`)")
    if (args.image is None) != (args.action == "ls"):
        raise UsageError(f"{args.action} takes {'no' if args.image else 'the'} name of an image")
    api = chosen_api(args)
    if args.action == "ls":
        rows = api.call("GET", "/stower/v1/images")
    else:
        method, action = _CALLS[args.action]
        users = [name for each in args.users or () for name in each.split(",")]
        path = f"/stower/v1/images/{quote(args.image, safe='')}/{action}"
        rows = [api.call(method, path, user=users, name=args.name)]
    columns = {
        "NAME": lambda image: image["name"],
        "ID": lambda image: image["id"][7:19],
        "OWNER": lambda image: image["owner"],
        "SHARED WITH": _users,
        "OTHERS WRITE": lambda image: image["name_for_others"] if image["users"] else "",
    }
    print_rows(args, rows, columns)


def _users(image: Row) -> str:
    return "everyone" if "*" in image["users"] else some(image["users"])
