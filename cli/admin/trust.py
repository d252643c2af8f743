"""`stower init`, `token`, `user` and `revoke`."""

import argparse
import os
import shlex
import sys
import time
from pathlib import Path

from stower.cli.base import config
from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.output import Columns, print_rows
from stower.cli.base.parser import Parser, UsageError, checked, complain
from stower.common.api.client import chosen_dir
from stower.common.api.logins import ADDRESS_FILE
from stower.common.config.addresses import MASTER_PORT, Endpoint
from stower.common.config.parsers import parse_life, parse_name
from stower.common.config.paths import (
    AUTHORITY,
    CONFIG_FILE,
    login_name,
    private_dir,
    write_private,
)
from stower.common.config.settings import ClusterSettings, FrameworkSettings
from stower.common.errors import StowerError
from stower.common.model.protocol import Account
from stower.common.service.audit import Audit
from stower.common.stores.encryption import StoreKey
from stower.common.text.units import parse_int, plural
from stower.common.trust import roster
from stower.common.trust.authority import YEAR, Authority
from stower.common.trust.bundle import FILES, Bundle
from stower.common.trust.certificates import identity_in
from stower.common.trust.identity import ANY_NODE, REVOCABLE, Role

TOKEN_SECONDS = 3600.0
_NOT_FOR = {
    "add": ("--format", "--host"),
    "list": ("NAME", "--out", "--role", "--expires", "--uid", "--gid"),
}
_HIGHEST_ID = (1 << 31) - 1  # Docker takes no higher uid or gid.
_MOST_GROUPS = 1024


def init(parser: Parser, argv: list[str]) -> None:
    parser.add_argument("--dir", type=Path, help="where the cluster keeps its state")
    parser.add_argument(
        "--address",
        dest="addresses",
        action="append",
        required=True,
        metavar="HOST",
        help="the name or IP address by which others reach this host; repeat it for standbys",
    )
    config.add_options(parser, ClusterSettings, without="addresses")
    args = parser.parse(argv)
    folder = chosen_dir(args.dir)
    settings = config.Config(args)
    if args.config:
        raise UsageError(f"init writes {CONFIG_FILE}; add your settings to that afterwards")
    given = settings.given("cluster")
    cluster = config.build(ClusterSettings, given)
    if os.path.exists(folder / AUTHORITY):
        raise StowerError(f"{folder} has a certificate authority already; it was left as it is")
    if cluster.port == cluster.master_port:
        raise UsageError("--port and --master-port must differ")
    if wildcard := {"0.0.0.0", "::"} & set(cluster.addresses):
        raise UsageError(f"--address: others cannot reach this host at {wildcard.pop()}")
    folder = private_dir(folder)
    values = given | {"addresses": list(cluster.addresses)}
    config.set_in_file(folder / CONFIG_FILE, values)
    StoreKey.ensure(folder)
    Authority.create(folder)
    record_action(folder, "init")
    where = f"--dir {shlex.quote(str(args.dir or folder))}"
    print(
        f"Made a certificate authority and {CONFIG_FILE} in {folder}. Next:\n"
        f"  stower up -d {where}    # or `stower master` and `stower framework`\n"
        f"  stower token {where}    # for nodes to join with\n"
        f"  stower user add NAME {where} --out FOLDER"
    )


def token(parser: Parser, argv: list[str]) -> None:
    parser.add_argument("--expires", type=checked(parse_life), metavar="TIME", help="default: 1h")
    parser.add_argument("--node", type=checked(parse_name), metavar="NAME", help="for it alone")
    args, folder, cluster = parse_with_folder(parser, argv)
    name = args.node or ANY_NODE
    life = args.expires or TOKEN_SECONDS
    print(_grant(folder, Role.TOKEN, name, life, renewable=False).as_token())
    ports = [Endpoint(host, cluster.master_port) for host in cluster.addresses]
    masters = ",".join(str(each).removesuffix(f":{MASTER_PORT}") for each in ports)
    if sys.stdout.isatty():
        print(f"On the node: stower executor --join {masters} --token TOKEN", file=sys.stderr)


def user(parser: Parser, argv: list[str]) -> None:
    parser.usage = (
        "stower user add NAME --out FOLDER [--role ROLE] [--expires TIME] [--dir DIR]\n"
        "       stower user add NAME --uid UID --gid GID[,GID...] [--out FOLDER ...] [--dir DIR]\n"
        "       stower user list [--format FORMAT] [-H HOST | --dir DIR]"
    )
    parser.epilog = "`stower revoke user NAME` takes a certificate back."
    add = parser.add_argument
    add("action", choices=["add", "list"])
    add("name", nargs="?", type=checked(parse_name), metavar="NAME")
    add("--out", type=Path, metavar="FOLDER", help="for ca.pem, cert.pem and key.pem")
    add("--role", type=str.lower, choices=("user", "operator", "framework"), help="default: user")
    add(
        "--expires", type=checked(parse_life), metavar="TIME", help="default: a year, and renewable"
    )
    add("--uid", type=checked(_parse_uid), help="who the user is on shared file systems")
    add("--gid", type=checked(_parse_gids), help="the user's groups there, the primary one first")
    add("--format", type=str.lower, choices=("table", "json"))
    add_host_option(parser)
    parser.set_defaults(config=None)
    args = parser.parse(argv, intermixed=True)
    for option in _NOT_FOR[args.action]:
        if getattr(args, option.lstrip("-").lower()) is not None:
            parser.error(f"`user {args.action}` takes no {option}")
    if args.action == "list":
        _list_users(args)
    elif (args.uid is None) != (args.gid is None):
        parser.error("--uid and --gid go together")
    elif args.name is None or (args.out is None and args.uid is None):
        parser.error("`user add` needs a NAME and --out FOLDER, or --uid and --gid, or all")
    elif args.out is None and (args.role or args.expires):
        parser.error("--role and --expires go with --out FOLDER")
    elif args.role == "framework" and args.uid is not None:
        parser.error("a framework has no --uid")
    elif args.out is None:
        _record_account(args, _secured_cluster(args)[0])
    else:
        _add_user(args)


def _parse_uid(text: str) -> int:
    if not (uid := parse_int(text, high=_HIGHEST_ID)):
        raise StowerError("0 is root, who owns the nodes; give the user's own uid")
    return uid


def _parse_gids(text: str) -> tuple[int, ...]:
    gids = tuple(dict.fromkeys(parse_int(each, high=_HIGHEST_ID) for each in text.split(",")))
    if len(gids) > _MOST_GROUPS:
        raise StowerError(f"the limit is {_MOST_GROUPS} groups")
    return gids


def _record_account(args: argparse.Namespace, folder: Path) -> None:
    record = roster.AccountRecord(Account(args.name, args.uid, args.gid), time.time())
    roster.add(folder, roster.Roster(accounts=(record,)))
    record_action(folder, "record uid", name=args.name, uid=args.uid, gids=args.gid)
    groups = ",".join(map(str, args.gid))
    print(f"Recorded uid {args.uid} and groups {groups} for {args.name}.", file=sys.stderr)


def _list_users(args: argparse.Namespace) -> None:
    columns: Columns = {
        "NAME": lambda row: row["name"],
        "ROLE": lambda row: row["role"],
        "STATE": lambda row: row["state"],
        "EXPIRES": lambda row: (row["expires"] or "-")[:10],
        "CONTAINERS": lambda row: "-" if row["containers"] is None else row["containers"],
        "UID": lambda row: "-" if row["uid"] is None else row["uid"],
        "GROUPS": lambda row: ",".join(map(str, row["gids"])) or "-",
    }
    print_rows(args, chosen_api(args).call("GET", "/stower/v1/users"), columns)


def _add_user(args: argparse.Namespace) -> None:
    folder, cluster = _secured_cluster(args)
    role = Role(args.role or "user")
    Authority(folder)  # Check that the authority is usable before any folder is created.
    if existing := next((name for name in FILES if os.path.lexists(args.out / name)), None):
        raise StowerError(f"{args.out / existing} exists; it was left as it is")
    # Not `args`, whose NAME would be taken for the framework's setting of that name.
    settings = config.Config(argparse.Namespace(config=None), folder).given("framework")
    operators = config.build(FrameworkSettings, settings).operators
    if role is Role.USER and args.name in {"root", login_name(folder.stat().st_uid), *operators}:
        raise StowerError(
            f"{args.name} is an operator here, whose containers this would open; choose another "
            "name, or give --role operator"
        )
    out = args.out if os.path.isdir(args.out) else private_dir(args.out)
    bundle = _grant(folder, role, args.name, args.expires or YEAR, renewable=not args.expires)
    roster.add(folder, roster.Roster.of_grant(identity_in(bundle.certificate)))
    bundle.write(out)
    if args.uid is not None:
        _record_account(args, folder)
    port = cluster.master_port if role is Role.FRAMEWORK else cluster.port
    addresses = [f"tcp://{Endpoint(host, port)}" for host in cluster.addresses]
    variables = (
        {"STOWER_MASTER": ",".join(addresses)}
        if role is Role.FRAMEWORK
        else {
            "DOCKER_HOST": addresses[0],
            "DOCKER_TLS_VERIFY": "1",
            "STOWER_HOST": ",".join(addresses),
        }
    )
    variables["DOCKER_CERT_PATH"] = str(out.absolute())
    print(f"Wrote the certificate of {role.value} {args.name} to {out}.", file=sys.stderr)
    if role is not Role.FRAMEWORK:
        write_private(out / ADDRESS_FILE, f"{','.join(addresses)}\n".encode())
        print("With that folder, `stower login FOLDER` needs none of these:", file=sys.stderr)
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()))


def revoke(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        "It ends their connections, and holds for every certificate granted under the name so far. "
        "Containers go on running."
    )
    parser.add_argument("kind", type=str.lower, choices=REVOCABLE)
    parser.add_argument("name", nargs="?", metavar="NAME", help="none for `token`")
    add_host_option(parser)
    args = parser.parse(argv)
    if args.kind != "token" and not args.name:
        raise UsageError(f"name the {args.kind} to revoke")
    answer = chosen_api(args).call("POST", "/stower/v1/revocations", kind=args.kind, name=args.name)
    if answer["warning"]:
        complain(f"warning: {answer['warning']}")
    revoked = f"{args.kind} {args.name}" if args.name else "all tokens"
    if args.kind in ("user", "node"):
        revoked += f", with {plural(answer['containers'], 'container')}"
    print(f"Revoked {revoked}.")


def parse_with_folder(
    parser: Parser, argv: list[str]
) -> tuple[argparse.Namespace, Path, ClusterSettings]:
    parser.add_argument("--dir", type=Path, help="as given to `stower init`")
    parser.set_defaults(config=None)
    args = parser.parse(argv)
    return args, *_secured_cluster(args)


def _secured_cluster(args: argparse.Namespace) -> tuple[Path, ClusterSettings]:
    folder = chosen_dir(args.dir)
    cluster = config.build(ClusterSettings, config.Config(args, folder).given("cluster"))
    if not cluster.addresses:
        raise StowerError(f"{folder} is not a folder that `stower init` has made, or is not yours")
    return folder, cluster


def _grant(folder: Path, role: Role, name: str, life: float, renewable: bool) -> Bundle:
    bundle = Authority(folder).grant(role, name, life, renewable)
    record_action(folder, f"grant {role.value}", name=name, seconds=life)
    return bundle


def record_action(folder: Path, action: str, **details: object) -> None:
    Audit(folder).record(time.time(), login_name(os.getuid()), "operator", action, **details)
