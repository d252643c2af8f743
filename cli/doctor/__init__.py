"""`stower doctor`: looks at this machine and at its cluster, and says what to do."""

import argparse
import os
from collections.abc import Iterator

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import add_format_option, print_json, print_table
from stower.cli.base.parser import Parser
from stower.cli.doctor import cluster, machine
from stower.cli.doctor.finding import PROBLEM, Finding
from stower.common.api.client import Api, chosen_dir
from stower.common.config.addresses import is_tcp
from stower.common.errors import StowerError
from stower.common.trust.bundle import chosen_bundle_dir

TIMEOUT_SECONDS = 20


def doctor(parser: Parser, argv: list[str]) -> int:
    parser.epilog = "It exits with 1 if it finds a problem. A note or a warning is none."
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv)
    findings = list(_examine(args))
    if args.format == "json":
        print_json([each._asdict() for each in findings])
    else:
        rows = [("STATE", "CHECK", "FOUND")]
        for state, check, found, remedy in findings:
            rows.append((state, check, found))
            if remedy:
                rows.append(("", "", f"-> {remedy}"))
        print_table(rows, heading=True)
    return int(any(each.state == PROBLEM for each in findings))


def _examine(args: argparse.Namespace) -> Iterator[Finding]:
    yield machine.engine()
    try:
        api = Api(chosen_api(args).address, TIMEOUT_SECONDS)
    except StowerError as error:
        yield Finding(PROBLEM, "address", str(error), "mend -H, STOWER_HOST or DOCKER_CERT_PATH")
        return
    if is_tcp(api.address):
        yield from machine.folder(chosen_dir(None))
        certificate = machine.certificate(chosen_bundle_dir())
        yield certificate
        if certificate.state != PROBLEM:
            yield from cluster.examine(api, None)
    elif (args.dir or args.host) and not os.path.isdir(api.folder):
        yield Finding(PROBLEM, "folder", f"there is no {api.folder}", "give that of `stower up`")
    else:
        yield from machine.folder(api.folder)
        yield from cluster.examine(api, api.folder)
