"""`stower run`, `create` and `exec`."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable

from stower.cli.base.connection import chosen_api, chosen_connection
from stower.cli.base.parser import Parser, UsageError, checked, complain
from stower.cli.base.terminal import Terminal, copy_both_ways, read_input, write_output
from stower.cli.jobs.forward import describe
from stower.cli.jobs.request import add_options, add_process_options
from stower.cli.jobs.why import print_explanation
from stower.common.api.attaching import Attachment, StartError, start
from stower.common.api.client import Api, Unavailable, array_path, container_path
from stower.common.api.forwarding import Forward
from stower.common.api.port_pairs import parse_port_pair
from stower.common.api.reconnecting import Connection, GaveUpError
from stower.common.api.removing import remove_job
from stower.common.api.run_request import (
    PREVIEW_PATH,
    Values,
    for_attached_run,
    is_array,
    post_request,
    process_config,
)
from stower.common.docker.failures import start_exit_code
from stower.common.docker.frames import STARTED, IncompleteOutputError
from stower.common.errors import StowerError


def create(parser: Parser, argv: list[str]) -> None:
    add_options(parser)
    args = parser.parse(argv)
    if args.detach:
        raise UsageError("-d is an option of `stower run`")
    print(_create(chosen_connection(args), vars(args)))


def _create(connection: Connection, values: Values) -> str:
    created = post_request(connection, "/containers/create", values, complain)
    _warn(created["Warnings"])
    return str(created["Id"])


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        complain(f"warning: {warning}")


def run(parser: Parser, argv: list[str]) -> int:
    add_options(parser, with_arrays=True)
    parser.add_argument(
        "--forward",
        metavar="[LOCAL:]PORT",
        type=checked(parse_port_pair),
        action="append",
        default=[],
        help="reach this port of the container on localhost, as with `stower forward`",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would become of it")
    parser.add_argument("--format", type=str.lower, choices=("table", "json"), help="of --dry-run")
    args = parser.parse(argv)
    if args.format and not args.dry_run:
        raise UsageError("--format goes with --dry-run")
    if args.download and args.detach:
        raise UsageError("--download cannot go with -d; use `stower cp` when the job has ended")
    if args.forward and (args.detach or is_array(vars(args))):
        raise UsageError(
            "--forward lasts while this command is attached to one container; with -d or an "
            "array, run `stower forward NAME PORT` afterwards"
        )
    _check_terminal(args)
    connection = chosen_connection(args)
    if args.dry_run:
        found = post_request(connection, PREVIEW_PATH, vars(args), complain)
        print_explanation(args, found)
        return 0
    if is_array(vars(args)):
        return _run_array(connection, args)
    try:
        if not args.detach:
            with Forward(connection, args.forward) as forward:
                return _run_attached(connection, args, forward)
        container = _create(connection, vars(args))
        print(container, flush=True)
        start(connection, container)
        _say_if_queued(connection.api, container)
        return 0
    except StartError as error:
        complain(error)
        return code if (code := start_exit_code(str(error))) in (126, 127) else 125


def _run_attached(connection: Connection, args: argparse.Namespace, forward: Forward) -> int:
    api, container = connection.api, _create(connection, for_attached_run(vars(args)))
    name = args.name or container[:12]
    forward.start_with_new(container)
    for pair in forward.pairs:
        complain(describe(pair, name))
    terminal = Terminal(args.tty, args.interactive, _resizer(api, container_path(container)))

    def note(message: str) -> None:
        terminal.release()
        complain(message)

    connection.on_note = note
    _forward_signals(api, container_path(container, "kill"))
    attachment = Attachment(
        connection, container, read_input if args.interactive else None, args.tty
    )
    try:
        for kind, data in attachment.run(lambda: _say_if_queued(api, container)):
            if kind == STARTED:
                terminal.connect()
            else:
                write_output(kind, data)
    except StartError:
        if args.rm and args.download:
            remove_job(connection, container_path(container))
        raise
    except (GaveUpError, IncompleteOutputError) as error:
        raise StowerError(f"{error}; see `stower logs {name}`") from None
    finally:
        terminal.release()
    ending = attachment.ending
    if ending["detached"]:
        complain(f"detached; {name} runs on, and `docker attach {name}` returns to it")
        if args.download:
            complain(f"nothing is downloaded; see `stower cp {name}:PATH DIR`")
        return 0
    if ending["cause"]:
        complain(ending["cause"])
    status = int(ending["exit_code"])
    if args.download:
        from stower.cli.jobs.copying import download  # Other runs start faster without it.

        if not download(connection, container, name, args.download):
            return status or 125
        if args.rm:
            remove_job(connection, container_path(container))
    elif args.rm:
        attachment.await_removal()
    return status


def _run_array(connection: Connection, args: argparse.Namespace) -> int:
    if args.interactive or args.tty:
        raise UsageError("--count, --each and --each-line cannot go with -i or -t")
    if args.log_driver == "none" and not args.detach:
        raise UsageError("an array shows its members' logs, so --log-driver none needs -d")
    # This command removes the members itself, once their output has been shown.
    values = vars(args) | {"rm": args.rm and args.detach}
    try:
        created = post_request(connection, "/stower/v1/arrays", values, complain)
    except KeyboardInterrupt:
        complain("the array may have been submitted all the same; see `stower ps`")
        raise
    _warn(created["warnings"])
    name = created["name"]
    if args.detach:
        print(name)
        return 0

    from stower.cli.jobs.attached_array import show_array  # Other runs start faster without it.

    _forward_signals(connection.api, array_path(name, "kill"))
    return show_array(connection, name, args.rm, args.download)


def exec(parser: Parser, argv: list[str]) -> int:
    add_process_options(parser)
    parser.add_argument("container", metavar="CONTAINER")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    args = parser.parse(argv)
    _check_terminal(args)
    api = chosen_api(args)
    attached = not args.detach
    config = process_config(vars(args)) | {"AttachStdout": attached, "AttachStderr": attached}
    config["AttachStdin"] = attached and args.interactive
    found = api.call("GET", container_path(args.container, "json"))
    if found["Stower"]["Phase"] != "running":
        _say_if_queued(api, found["Id"])
    path = "/exec/" + api.call("POST", container_path(args.container, "exec"), config)["Id"]
    if args.detach:
        api.call("POST", f"{path}/start", {"Detach": True})
        return 0
    stream = api.upgrade(f"{path}/start", {"Tty": args.tty}, mark_end=1)
    advice = f"before you repeat the command, check that it has ended in {args.container}"
    try:
        terminal = Terminal(args.tty, args.interactive, _resizer(api, path))
        copy_both_ways(stream, args.interactive, terminal)
    except IncompleteOutputError as error:
        raise StowerError(f"{error}; {advice}") from None
    if (code := api.call("GET", f"{path}/json")["ExitCode"]) is None:
        raise StowerError(f"the output ended while the command still ran; {advice}")
    return int(code)


def _resizer(api: Api, path: str) -> Callable[[int, int], None]:
    def resize(lines: int, columns: int) -> None:
        with contextlib.suppress(StowerError):
            api.call("POST", f"{path}/resize", h=lines, w=columns)

    return resize


def _check_terminal(args: argparse.Namespace) -> None:
    if args.tty and args.interactive and not args.detach and not sys.stdin.isatty():
        raise UsageError("the input device is not a TTY")


def _say_if_queued(api: Api, container: str) -> None:
    with contextlib.suppress(StowerError):
        # With a limit, the listing stops as soon as the container is found.
        filters = f'{{"id": ["{container}"]}}'
        waiting = api.call("GET", "/containers/json", filters=filters, limit=1)
        if waiting and waiting[0]["Status"].startswith("Queued"):
            complain(waiting[0]["Status"])


def _forward_signals(api: Api, path: str) -> None:
    """Pass signals on, as `docker run` does. A third Ctrl-C exits and leaves the container."""
    interrupts = 0

    def forward(number: int, _frame: object) -> None:
        nonlocal interrupts
        if number == signal.SIGINT:
            interrupts += 1
        if interrupts >= 3:
            raise KeyboardInterrupt
        name = signal.Signals(number).name
        try:
            api.call("POST", path, signal=name)
        except Unavailable as error:  # To wait for the cluster now would be to ignore the signal.
            complain(f"cannot pass {name} on, so the job is left as it is: {error}")
            sys.exit(128 + number)
        except StowerError:
            pass

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
