"""`stower arrays`, and waiting for an array to end."""

from collections.abc import Callable

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Row, add_format_option, print_rows
from stower.cli.base.parser import Parser
from stower.common.api.client import Api, array_path


def arrays(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "`stower wait`, `stop`, `kill`, `rm` and `why` take an array's name."
    parser.add_argument("name", nargs="?", metavar="ARRAY", help="list this one's members")
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv)
    if args.name is None:
        path, fields = "/stower/v1/arrays", "name user count waiting running succeeded failed"
    else:
        path = array_path(args.name)
        fields = "index name state node exit_code error"
    columns = {field.replace("_", " ").upper(): _cell(field) for field in fields.split()}
    print_rows(args, chosen_api(args).call("GET", path), columns)


def _cell(field: str) -> Callable[[Row], object]:
    return lambda row: "" if row[field] is None else row[field]


def wait_for_array(api: Api, name: str, on_end: Callable[[Row], object] | None = None) -> list[int]:
    """Return the exit statuses by index. On a terminal, show a progress bar meanwhile."""
    from tqdm import tqdm

    lines = api.lines(api.open("POST", array_path(name, "wait")))
    statuses = {}
    failed = 0
    with tqdm(total=next(lines)["count"], desc=name, unit="", disable=None) as bar:
        for member in lines:
            statuses[member["index"]] = member["exit_code"]
            if on_end is not None:
                with bar.external_write_mode():
                    on_end(member)
            if member["exit_code"]:
                failed += 1
                bar.set_postfix(failed=failed, refresh=False)
            bar.update()
    return [statuses[index] for index in sorted(statuses)]
