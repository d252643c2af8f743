"""Reads and checks the text of each kind of setting."""

import ipaddress
import itertools
import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec

from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import LARGEST_LOG_TAIL
from stower.common.text.units import (
    MIB,
    parse_bytes,
    parse_int,
    parse_milli,
    parse_seconds,
)

# Each of these lets a container reach into its node, so it needs the operator's permission.
POWERS = (
    "privileged",
    "host-mounts",
    "host-namespaces",
    "host-processes",
    "devices",
    "capabilities",
    "unconfined",
    "subnets",
)
SQLITE = "sqlite"
USER_IN_PATH = "{user}"
STRATEGIES = ("pack", "spread", "best-fit")


Parsed = TypeVar("Parsed")


def _limited(
    parse: Callable[[str], Parsed], complaint: str, **limits: Any
) -> Callable[[str], Parsed]:
    """Return a parser whose result msgspec checks against `limits`, the arguments of its `Meta`.

    The limits are not part of the fields' types, because they bind only what a person writes. A
    default, such as 0 for no budget, may lie outside them, and recordings hold those defaults.
    """
    meta = msgspec.Meta(**limits)

    def parse_limited(text: str) -> Parsed:
        value = parse(text)
        kind: Any = type(value)
        try:
            msgspec.convert(value, Annotated[kind, meta])
        except msgspec.ValidationError:
            raise StowerError(complaint.format(repr(text[:80]))) from None
        return value

    return parse_limited


def positive(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    return _limited(parse, "it must be more than 0", gt=0)


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    return _limited(str.strip, f"{{}} is not {what}", pattern=f"(?a)^(?:{pattern})$")


def _decimal(text: str) -> float:
    return parse_milli(text) / 1000


parse_interval = _limited(parse_seconds, "{} is not a time from 0.1s to 24h", ge=0.1, le=86400)
parse_lease = _limited(parse_seconds, "{} is not a time from 1s to 10m", ge=1, le=600)
parse_life = _limited(parse_seconds, "{} is not a time from 2s to 3650d", ge=2, le=3650 * 86400)
# An engine refuses to run a container with less memory than this.
parse_memory = _limited(
    parse_bytes, "{} is less than 6m; give a unit, as in 512m or 8g", ge=6 * MIB
)
parse_gpus = _limited(
    parse_milli, "{} is not a whole number of GPUs up to 1024", multiple_of=1000, le=1024_000
)
parse_fraction = _limited(_decimal, "{} is not a part of 1, such as 0.5", gt=0, le=1)
parse_factor = _limited(_decimal, "{} is less than 1, which would allow no type", ge=1)
parse_cpus = positive(parse_milli)
parse_weight = positive(_decimal)
parse_count = partial(parse_int, low=1, high=10**9)
parse_port = partial(parse_int, low=1, high=65535)
parse_machine_count = partial(parse_int, high=10_000)
parse_name = _matching(
    r"[a-zA-Z0-9][\w.-]{0,62}", "a name of up to 63 letters, digits, '_', '.' and '-'"
)
parse_role = _matching(r"\*|\w[\w.-]*(/\w[\w.-]*)*", "one role, such as batch or eng/batch")
parse_namespace = _matching(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 small letters, digits and '-'"
)
parse_runtime_class = _matching(
    r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a name of small letters, digits, '-' and '.'"
)
_amount = _matching(  # TOML's small floats arrive in the second form, as in 5e-05.
    r"\d{1,9}(\.\d{1,6})?|[1-9](\.\d+)?e-0[56]", "an amount such as 0.096, with no currency"
)


def parse_money(text: str) -> int:
    """Read an amount of money, in millionths."""
    return round(float(_amount(text)) * 1e6)


def parse_life_or_never(text: str) -> float:
    return parse_life(text) if parse_seconds(text) else 0.0


def parse_gpu_part(text: str) -> int:
    return milli if (milli := parse_milli(text)) < 1000 else parse_gpus(text)


def parse_text(text: str) -> str:
    if not text.isprintable() or len(text) > 255:
        raise StowerError(f"{text[:80]!r} is not up to 255 printable characters")
    return text.strip()


def parse_engine(text: str) -> str:
    word = text.strip()
    if word.lower() in ("auto", "none"):
        return word.lower()
    if not word.startswith(("unix://", "/")):
        raise StowerError(f"{text!r} is not auto, none or a socket such as unix:///run/docker.sock")
    return word


def parse_powers(text: str) -> frozenset[str]:
    words = frozenset(re.findall(r"[^\s,;]+", text.lower()))
    if strange := words - {*POWERS, "all"}:
        raise unknown("permission", min(strange), [*POWERS, "all"])
    return frozenset(POWERS) if "all" in words else words


def parse_strategy(text: str) -> str:
    word = text.strip().lower()
    if word == "binpack":  # This is classic Swarm's name for it.
        return "pack"
    if word not in STRATEGIES:
        raise unknown("strategy", text, STRATEGIES)
    return word


def parse_cards(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(re.findall(r"[^\s,;+]+", text)))
    for name in names:
        if not re.fullmatch(r"[0-9]{1,4}|GPU-[0-9a-f-]{1,36}", name, re.IGNORECASE):
            raise StowerError(f"{name[:80]!r} is not an index or a UUID that `nvidia-smi -L` shows")
    return names


def parse_bind(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise StowerError(f"{text[:80]!r} is not an IP address such as 0.0.0.0") from None


def parse_store(text: str) -> str:
    word = text.strip()
    if word.lower() != SQLITE and not word.startswith(("postgresql://", "postgres://")):
        # The text is not shown, for it may hold a password.
        raise StowerError("it must be sqlite, or a URL such as postgresql://USER@HOST/DATABASE")
    return word if "://" in word else SQLITE


def parse_log_tail_size(text: str) -> int:
    if (size := parse_bytes(text)) > LARGEST_LOG_TAIL:
        raise StowerError(f"{text[:80]!r} is more than {LARGEST_LOG_TAIL >> 10}k")
    return size


def parse_mount_mode(text: str) -> str:
    if (word := text.strip().lower()) not in ("ro", "rw"):
        raise StowerError(f"{text[:80]!r} is neither ro nor rw")
    return word


def parse_absolute_path(text: str) -> str:
    if not text.startswith("/"):
        raise StowerError(f"{text[:80]!r} is not an absolute path")
    return text


def checked_mounts(mounts: dict[str, str]) -> dict[str, str]:
    """Return the declared paths without spare slashes, or raise if they cannot be enforced."""
    checked: dict[str, str] = {}
    for given, mode in mounts.items():
        path = str(PurePosixPath("/", given.lstrip("/")))
        if not given.startswith("/") or ".." in given.split("/") or ":" in given:
            raise StowerError(f"mounts: {given!r} must be an absolute path, without '..' or ':'")
        if re.search("[{}]", path.replace(USER_IN_PATH, "")):
            raise StowerError(f"mounts: {given!r}: only {USER_IN_PATH} may stand in braces")
        if checked.setdefault(path, mode) != mode:
            raise StowerError(f"mounts: {path} is both ro and rw")
    for inner, outer in itertools.permutations(checked, 2):
        is_within = PurePosixPath(inner).is_relative_to(outer)
        if is_within and (checked[inner], checked[outer]) == ("ro", "rw"):
            raise StowerError(
                f"mounts: {inner} cannot be ro, since users could write to it through {outer}"
            )
    return checked


def parse_name_set(text: str) -> frozenset[str]:
    return frozenset(map(parse_text, re.findall(r"[^\s,;]+", text)))
