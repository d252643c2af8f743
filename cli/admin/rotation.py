"""`stower rotate`. It changes the authority in a folder, and the daemons follow by themselves."""

import time

from stower.cli.admin.trust import parse_with_folder, record_action
from stower.cli.base.parser import Parser, UsageError, checked
from stower.common.config.parsers import SQLITE, parse_life
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.stores.opening import sync_trust
from stower.common.trust import key_ring
from stower.common.trust.key_ring import SHORTEST_OVERLAP, KeyRing

OVERLAP_SECONDS = 30 * 86400.0
STOLEN_OVERLAP_SECONDS = 600.0
_ROLES = ("master", "framework")


def rotate(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        "Containers run on, and no daemon needs a restart. During the overlap both keys count, and "
        "certificates move to the new one as their holders renew them."
    )
    parser.add_argument(
        "--overlap",
        type=checked(parse_life),
        metavar="TIME",
        help="for how long the old key still counts (default: 30d, or 10m with --stolen)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--stolen",
        action="store_true",
        help="refuse the old key at once, except to the nodes that have joined",
    )
    mode.add_argument("--finish", action="store_true", help="end the overlap now; make no new key")
    args, folder, cluster = parse_with_folder(parser, argv)
    if args.finish and args.overlap:
        raise UsageError("give either --finish or --overlap")
    if args.overlap and args.overlap < SHORTEST_OVERLAP:
        raise UsageError(f"--overlap: nodes need at least {SHORTEST_OVERLAP:g}s to renew")
    sync_trust(cluster.store, folder)  # Another host may have rotated before.
    ring, now = key_ring.read(folder), time.time()
    if args.finish:
        if not ring.overlapping(now):
            raise StowerError("there is no overlap to finish")
        ring = ring.finished(now)
    elif ring.overlapping(now) and not args.stolen:
        raise StowerError(
            f"the last rotation overlaps until {_end_of(ring)}; end that with --finish first"
        )
    else:
        usual = STOLEN_OVERLAP_SECONDS if args.stolen else OVERLAP_SECONDS
        ring = ring.rotated(now, args.overlap or usual, args.stolen)
    key_ring.write(folder, ring)
    action = "finish rotation" if args.finish else "rotate"
    record_action(folder, action, until=_end_of(ring), stolen=ring.stolen)
    sync_trust(cluster.store, folder)
    if key_ring.read(folder) != ring:
        raise StowerError("another `stower rotate` ran at the same moment, and its change stands")
    print(_outcome(ring, args.finish))
    if cluster.store == SQLITE and not all((folder / f"{role}.db").exists() for role in _ROLES):
        print(f"If a master or framework runs in another folder, copy {folder}/authority there.")


def _end_of(ring: KeyRing) -> str:
    return f"{show_time(ring.overlap_until)[:19]}Z"


def _outcome(ring: KeyRing, finished: bool) -> str:
    if finished:
        return (
            f"The old key is refused from {_end_of(ring)}. Whoever has not renewed by then needs\n"
            "`stower user add` or `stower token` again."
        )
    if ring.stolen:
        return (
            "The authority has a new key. Users, tokens and other frameworks are refused from now\n"
            "on: give each a new certificate with `stower user add`. Nodes that have joined renew\n"
            f"by themselves until {_end_of(ring)}. Revoke any in `stower nodes` that is not yours."
        )
    return (
        f"The authority has a new key. The old one counts until {_end_of(ring)}.\n"
        "Daemons renew by themselves. Users must run any `stower` command before then, and\n"
        "`stower user list` shows who has not. Make a new backup."
    )
