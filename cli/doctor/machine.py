"""Checks of this machine: its engine, a cluster's folder, and certificates."""

import argparse
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stower.cli.base import config
from stower.cli.doctor import store
from stower.cli.doctor.finding import NOTE, OK, PROBLEM, WARNING, Finding
from stower.common.api.client import Reply
from stower.common.config.paths import AUTHORITY, CONFIG_FILE, pid_holder, usual_engines
from stower.common.errors import StowerError
from stower.common.text.units import GIB, show_age, show_bytes, some
from stower.common.trust.authority import Authority
from stower.common.trust.bundle import Bundle
from stower.common.trust.certificates import SKEW_SECONDS, identity_in
from stower.common.trust.identity import Role
from stower.common.trust.tls import Session


def engine() -> Finding:
    """Check the engine that an executor on this machine would use."""
    for address in usual_engines():
        path = address.removeprefix("unix://")
        if not os.path.exists(path) and address == os.environ.get("DOCKER_HOST"):
            found_nothing = f"DOCKER_HOST names {path}, which is not there"
            return Finding(WARNING, "engine", found_nothing, "start what it names, or unset it")
        if not os.path.exists(path) or Path(path).with_name("framework.db").exists():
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


def folder(path: Path) -> Iterator[Finding]:
    if not any(
        os.path.exists(path / name)
        for name in ("framework.db", "master.db", "nodes", AUTHORITY, CONFIG_FILE)
    ):
        return
    yield _check_folder(path)
    yield from _settings(path)
    yield from store.examine(path)
    if dead := [each.stem for each in sorted(path.glob("*.pid")) if not pid_holder(each)]:
        remedy = f"see why in {path / 'logs'} or the journal, and start it again"
        yield Finding(PROBLEM, "processes", f"ended without being asked to: {some(dead)}", remedy)
    if (path / AUTHORITY).exists():
        yield _authority(path)
    yield from (certificate(each.parent) for each in sorted(path.glob("nodes/*/cert.pem")))


def _check_folder(path: Path) -> Finding:
    free = shutil.disk_usage(path).free
    if path.stat().st_mode & 0o077:
        return Finding(PROBLEM, "folder", f"others can enter {path}", f"chmod 700 {path}")
    if free < GIB:
        return Finding(WARNING, "folder", f"{path} has {show_bytes(free)} free", "make room there")
    return Finding(OK, "folder", f"{path} is private, and has {show_bytes(free)} free")


def _settings(path: Path) -> Iterator[Finding]:
    try:
        settings = config.Config(argparse.Namespace(config=None), path)
        for section, kinds in config.SECTIONS.items():
            config.build(kinds[0], settings.given(section))
    except StowerError as error:
        yield Finding(PROBLEM, "settings", str(error), "mend that: no daemon would start")


def _authority(path: Path) -> Finding:
    try:
        Authority(path)
    except StowerError as error:
        return Finding(PROBLEM, "certificate", str(error), f"restore `{AUTHORITY}` from a backup")
    return Finding(OK, "certificate", "the authority's key and certificate belong together")


def certificate(folder: Path) -> Finding:
    try:
        bundle = Bundle.read(folder)
        Session(bundle)  # This raises if the key and the certificates do not match.
        identity = identity_in(bundle.certificate)
    except StowerError as error:
        return Finding(PROBLEM, "certificate", str(error), "get a new one from an operator")
    now = time.time()
    whose = f"that of {identity}"
    remedy = (
        "join again with a new `stower token`"
        if identity.role is Role.NODE
        else "get a new one: stower user add"
    )
    if now >= identity.expires:
        return Finding(
            PROBLEM,
            "certificate",
            f"{whose} expired {show_age(now - identity.expires).lower()} ago",
            remedy,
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
        return Finding(WARNING, "certificate", left, remedy)
    return Finding(OK, "certificate", left)
