"""`stower doctor`: looks at this machine and at its cluster, and says what to do."""

import contextlib
import json
import os
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stower.cli.main import Parser
from stower.cli.output import add_format_option, print_json, print_table
from stower.cli.where import add_host_option, chosen_api
from stower.common.addresses import is_tcp
from stower.common.api import Api, ApiError, Reply, chosen_dir
from stower.common.errors import StowerError
from stower.common.paths import AUTHORITY, pid_holder, usual_engines
from stower.common.times import read_time
from stower.common.trust.authority import Authority
from stower.common.trust.bundle import Bundle, chosen_bundle_dir
from stower.common.trust.certificates import SKEW_SECONDS, identity_in
from stower.common.units import GIB, plural, show_age, show_bytes, some

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "problem"
PATIENCE_SECONDS = 20
CLOSE_SECONDS = 2.0  # Clocks further apart than this muddle logs and time limits.
_NODE_REMEDIES = {
    "unreachable": "start its executor, or if it is gone for good: stower forget {node}",
    "degraded": "look at its engine, and at `stower nodes`",
    "overcommitted": "stop what was started directly on its engine",
}


class Finding(NamedTuple):
    state: str
    check: str
    found: str
    remedy: str = ""


def doctor(parser: Parser, argv: list[str]) -> int:
    parser.epilog = "It exits with 1 if it finds a problem. A note or a warning is none."
    add_host_option(parser)
    add_format_option(parser)
    args = parser.parse(argv)
    findings = [_engine()]
    try:
        api = Api(chosen_api(args).address, PATIENCE_SECONDS)
    except StowerError as error:
        findings.append(
            Finding(PROBLEM, "address", str(error), "mend -H, STOWER_HOST or DOCKER_CERT_PATH")
        )
    else:
        remote = is_tcp(api.address)
        folder = chosen_dir(args.dir) if remote else api.folder
        findings += _folder(folder)
        findings += [_certificate(chosen_bundle_dir())] if remote else []
        findings += _cluster(api, None if remote else folder, named=remote or bool(args.host))
    if args.format == "json":
        print_json([each._asdict() for each in findings])
    else:
        rows = [("STATE", "CHECK", "FOUND")]
        for state, check, found, remedy in findings:
            rows += [(state, check, found), *[("", "", f"-> {remedy}")] * bool(remedy)]
        print_table(rows, heading=True)
    return int(any(each.state == PROBLEM for each in findings))


def _engine() -> Finding:
    """The one that an executor here would take."""
    for address in usual_engines():
        path = address.removeprefix("unix://")
        if not os.path.exists(path) or Path(path).with_name("framework.pid").exists():
            continue
        try:
            found = _ask_engine(path)
        except PermissionError:
            remedy = "join the group `docker` and log in again, or use a rootless engine"
            return Finding(WARNING, "engine", f"you may not open {path}", remedy)
        except (OSError, StowerError, ValueError):
            return Finding(WARNING, "engine", f"no engine answers at {path}", "start it")
        if found.get("Platform", {}).get("Name") != "Stower":
            return Finding(OK, "engine", f"Docker {found.get('Version')} at {path}")
    remedy = "install Docker to run images here"
    return Finding(
        NOTE, "engine", "this machine has none, so it can run only the image 'host'", remedy
    )


def _ask_engine(path: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        connection.connect(path)
        connection.sendall(b"GET /version HTTP/1.1\r\nHost: docker\r\n\r\n")
        return dict(json.loads(b"".join(Reply(connection, path, upgrading=False))))


def _folder(folder: Path) -> Iterator[Finding]:
    if not _holds_state(folder):
        return
    free = shutil.disk_usage(folder).free
    if folder.stat().st_mode & 0o077:
        yield Finding(PROBLEM, "folder", f"others can enter {folder}", f"chmod 700 {folder}")
    elif free < GIB:
        yield Finding(
            WARNING, "folder", f"{folder} has {show_bytes(free)} free", "make room on its disk"
        )
    else:
        yield Finding(OK, "folder", f"{folder} is private, and has {show_bytes(free)} free")
    dead = [each.stem for each in sorted(folder.glob("*.pid")) if not pid_holder(each)]
    if dead:
        remedy = f"see why in {folder / 'logs'} or the journal, and start it again"
        yield Finding(PROBLEM, "processes", f"ended without being asked to: {some(dead)}", remedy)
    if (folder / AUTHORITY).exists():
        try:
            Authority(folder)
            yield Finding(OK, "certificate", "the authority's key and certificate belong together")
        except StowerError as error:
            yield Finding(
                PROBLEM, "certificate", str(error), f"restore `{AUTHORITY}` from a backup"
            )
    for each in sorted(folder.glob("nodes/*/cert.pem")):
        yield _certificate(each.parent)


def _holds_state(folder: Path) -> bool:
    return any(
        os.path.exists(folder / name) for name in ("framework.db", "master.db", "nodes", AUTHORITY)
    )


def _certificate(folder: Path) -> Finding:
    try:
        identity = identity_in(Bundle.read(folder).certificate)
    except StowerError as error:
        return Finding(PROBLEM, "certificate", str(error), "get a new one from an operator")
    now, whose = time.time(), f"that of {identity}"
    anew = (
        "join again with a new `stower token`"
        if identity.role.value == "node"
        else "get a new one: stower user add"
    )
    if now >= identity.expires:
        return Finding(
            PROBLEM,
            "certificate",
            f"{whose} expired {show_age(now - identity.expires).lower()} ago",
            anew,
        )
    if now < identity.issued - SKEW_SECONDS:
        return Finding(
            PROBLEM, "certificate", f"{whose} is not good yet", "set this machine's clock"
        )
    left = f"{whose} has {show_age(identity.expires - now).lower()} left"
    if (folder / "key.pem").stat().st_mode & 0o077 and folder.stat().st_mode & 0o077:
        return Finding(
            WARNING, "certificate", f"others can read the key in {folder}", f"chmod 700 {folder}"
        )
    if identity.expires - now < (identity.expires - identity.issued) / 10:
        return Finding(WARNING, "certificate", left, anew)
    return Finding(OK, "certificate", left)


def _cluster(api: Api, folder: Path | None, named: bool) -> Iterator[Finding]:
    began = time.time()
    try:
        info = api.call("GET", "/info")
    except StowerError as error:
        yield _unreached(str(error), folder, named)
        return
    theirs = read_time(info["SystemTime"])
    ahead = {"the framework": theirs - min(max(theirs, began), time.time())}
    yield Finding(OK, "socket", f"the framework answers at {api.address}")
    if os.environ.get("DOCKER_HOST", "").split(",")[0] != (first := api.address.split(",")[0]):
        remedy = f"export DOCKER_HOST={first}"
        yield Finding(NOTE, "socket", "`docker` does not point at this cluster", remedy)
    if info["Warnings"]:
        yield Finding(
            PROBLEM,
            "master",
            info["Warnings"][0].removeprefix("WARNING: "),
            "start it, or see the framework's log",
        )
        return
    yield from _nodes(api.call("GET", "/stower/v1/nodes"))
    with contextlib.suppress(ApiError):  # Only an operator may ask.
        ahead |= {k: v for k, v in api.call("GET", "/stower/v1/clocks").items() if v is not None}
    yield _clocks(ahead)


def _unreached(cause: str, folder: Path | None, named: bool) -> Finding:
    if cause.startswith("standby"):
        return Finding(NOTE, "socket", f"this framework is a {cause}")
    if folder is None or not cause.startswith("no cluster is running"):
        return Finding(PROBLEM, "socket", cause, "run `stower doctor` on the framework's host")
    if (
        named
        or os.environ.get("STOWER_HOST")
        or (folder / "docker.sock").exists()
        or (folder / "framework.pid").exists()
    ):
        return Finding(
            PROBLEM, "socket", f"no framework listens in {folder}", f"stower up -d --dir {folder}"
        )
    return Finding(
        NOTE,
        "socket",
        f"no framework runs in {folder}",
        "`stower up -d` starts a cluster; -H names another",
    )


def _nodes(nodes: list[dict[str, Any]]) -> Iterator[Finding]:
    by_state = defaultdict(list)
    for node in nodes:
        by_state[node["state"]].append(node)
    ready = by_state["ready"]
    found = f"{len(ready)} of {plural(len(nodes), 'node')} can take work"
    yield (
        Finding(OK, "nodes", found)
        if ready
        else Finding(WARNING, "nodes", found, "see `stower nodes` and `stower pool`")
    )
    for state, remedy in _NODE_REMEDIES.items():
        if troubled := by_state[state]:
            names, note = [each["name"] for each in troubled], troubled[0]["note"]
            found = f"{state}: {some(names)}{f' ({note})' if note else ''}"
            yield Finding(PROBLEM, "nodes", found, remedy.format(node=names[0]))


def _clocks(ahead: dict[str, float]) -> Finding:
    """The framework's is set against ours, and the nodes' against the framework's."""
    who = max(ahead, key=lambda each: abs(ahead[each]))
    if (gap := abs(ahead[who])) <= CLOSE_SECONDS:
        return Finding(OK, "clocks", f"{len(ahead) + 1} agree within {CLOSE_SECONDS:g} s")
    other = "this machine" if who == "the framework" else "the framework"
    found = f"{who} is {gap:.0f} s {'ahead of' if ahead[who] > 0 else 'behind'} {other}"
    return Finding(
        PROBLEM if gap > SKEW_SECONDS else WARNING, "clocks", found, "turn on NTP on both"
    )
