"""The values that job options can have, and how each is read from a label's text."""

import math
import re
from enum import Enum
from typing import TypeVar

from stower.common.config.parsers import parse_name
from stower.common.docker.signals import NUMBERS, parse_signal
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import is_name
from stower.common.model.resources import WHOLE
from stower.common.model.values import Value
from stower.common.text.dates import parse_date
from stower.common.text.units import MIB, parse_bytes, parse_int, parse_milli, parse_seconds
from stower.framework.core.model.outcomes import FAILURES, Outcome
from stower.framework.core.model.rules import Rule

LARGEST_GANG = 4096  # Every member's environment lists all the members.
MOST_NAMES = 8  # This bounds a list of flavors, sites or sticky volumes.
LONGEST_VALUE = 300
MOST_DEPENDENCIES = 256
LONGEST_DELAY_SECONDS = 3653 * 86400

Choice = TypeVar("Choice", bound=Enum)


class Gang(Value, frozen=True):
    name: str
    size: int


class Split(Enum):
    """How a group is divided among sites."""

    FILL = "fill"
    SPREAD = "spread"
    ONE_REGION = "one-region"


def parse_choice(what: str, kind: type[Choice], text: str) -> Choice:
    try:
        return kind(text.strip().lower().replace("_", "-"))
    except ValueError:
        raise unknown(what, text, (each.value for each in kind), listed=True) from None


def parse_size(text: str) -> int:
    if (size := parse_bytes(text)) < MIB:
        raise StowerError(f"{text!r} is less than 1m; give a unit, as in 512m or 10g")
    return size


def parse_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(re.findall(r"[^\s,;|]+", text)))
    if not 0 < len(names) <= MOST_NAMES or len(text) >= LONGEST_VALUE:
        raise StowerError(f"give from 1 to {MOST_NAMES} names, with commas between them")
    return names


def parse_sites(text: str) -> tuple[Rule, ...]:
    return (Rule("site", "|".join(map(parse_name, parse_names(text)))),)


def parse_reschedule(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("on-node-failure", "no"):
        raise unknown("value", text, ("on-node-failure", "no"))
    return word != "no"


def parse_time_limit(text: str) -> float:
    if not 0 < (seconds := parse_seconds(text)) < math.inf:
        raise StowerError("it must be more than 0, such as 30s or 2h; leave it out for no limit")
    return seconds


def parse_time_limit_or_none(text: str) -> float:
    """Read "unlimited" as infinity, by which a job declines the operator's default."""
    if text.strip().lower() == "unlimited":
        return math.inf
    if not (seconds := parse_seconds(text)):
        raise StowerError("it must be more than 0, such as 30s or 2h, or else 'unlimited'")
    return seconds


def parse_gpu_share(text: str) -> int:
    if percentage := re.fullmatch(r"([0-9]+)%", text.strip()):
        raise StowerError(f"{text!r} is not a fraction; did you mean {int(percentage[1]) / 100:g}?")
    if not 0 < (milli := parse_milli(text)) <= WHOLE:
        raise StowerError(f"{text!r} is not a part of one GPU, such as 0.25; for more, use --gpus")
    return milli


def parse_gang(text: str) -> Gang:
    name, colon, size = (part.strip() for part in text.rpartition(":"))
    if not colon or not is_name(name):
        word = text.strip()
        example = word if is_name(word) and not word.isdecimal() else "train"
        raise StowerError(f"{text[:80]!r} is not NAME:SIZE, such as {example}:4")
    try:
        return Gang(name, parse_int(size, 1, LARGEST_GANG))
    except StowerError as error:
        raise StowerError(f"its size {error}; write {name}:4, for example") from None


def parse_user(text: str) -> str:
    name = text.strip()
    if not 0 < len(name) <= 63 or not name.isprintable() or name == "*":
        raise StowerError(f"{text[:80]!r} is not a name of up to 63 printable characters")
    return name


class OnPreempt(Enum):
    STOP = "stop"
    SUSPEND = "suspend"


class GangFailure(Enum):
    """What becomes of a gang's other members when one of them does not succeed."""

    STOP = "stop"
    CONTINUE = "continue"


class Condition(Enum):
    OK = "ok"  # Every container of the predecessor has succeeded.
    FAILED = "failed"  # All have ended, and at least one has run without succeeding.
    ANY = "any"  # All have ended, in whichever way.
    EACH = "each"  # The member with the same index has succeeded.


class Dependency(Value, frozen=True, cache_hash=True):
    """One `--after`. A job is a container or an array: see `ContainerView.job`."""

    name: str
    condition: Condition = Condition.OK
    # These are the jobs that the name meant at `create`. Only a gang can be more than one job.
    jobs: tuple[str, ...] = ()


def parse_dependencies(text: str) -> tuple[Dependency, ...]:
    dependencies = []
    for item in text.split(",", MOST_DEPENDENCIES):
        name, colon, word = (part.strip() for part in item.partition(":"))
        if not name or len(name) > LONGEST_VALUE:
            raise StowerError(f"{item[:80]!r} is not NAME or NAME:CONDITION, such as train:any")
        condition = parse_choice("condition", Condition, word) if colon else Condition.OK
        dependencies.append(Dependency(name, condition))
    return tuple(dependencies)


class StartTime(Value, frozen=True):
    seconds: float
    is_delay: bool = False  # The seconds count from the container's creation, and not from 1970.


def parse_start_time(text: str) -> StartTime:
    """A date without a time zone is in UTC, since the user's zone is not known here."""
    word = text.strip()
    if re.match(r"[0-9]{4}-", word):
        return StartTime(parse_date(word))
    if word.isdecimal() and len(word) > 6:  # This could be a date, a Unix time or a duration.
        raise StowerError(f"{text!r} is ambiguous; write a date as 2030-01-31, or add a unit")
    try:
        seconds = parse_seconds(word)
    except StowerError:
        examples = "a duration such as 2h, or a date such as 2030-01-31T22:00"
        raise StowerError(f"{text!r} is not {examples}") from None
    if seconds > LONGEST_DELAY_SECONDS:
        raise StowerError(f"{text!r} is a delay of over ten years; give a moment as a date")
    return StartTime(seconds, is_delay=True)


def parse_retry_causes(text: str) -> tuple[int | Outcome, ...]:
    causes: list[int | Outcome] = []
    names = [each.value for each in FAILURES]
    for word in re.findall(r"[^\s,;|]+", text.lower().replace("_", "-")):
        if re.fullmatch(r"[+-]?[0-9]+", word):
            causes.append(parse_int(word[:40], 1, 255))
        elif word in names:
            causes.append(Outcome(word))
        else:
            raise unknown("outcome to retry", word[:40], names, listed=True)
    if not causes:
        raise StowerError("give exit statuses or outcomes, such as 75,lost")
    return tuple(causes)


class WarningSignal(Value, frozen=True):
    signal: int
    seconds: float  # The signal is sent so long before the time limit.


def parse_warning(text: str) -> WarningSignal:
    name, at, duration = (part.strip() for part in text.partition("@"))
    if not at:
        raise StowerError(f"{text!r} is not SIGNAL@TIME, such as USR1@5m")
    if (signal := parse_signal(name)) in (NUMBERS["KILL"], NUMBERS["STOP"]):
        raise StowerError(f"no process can handle {name}; choose another signal, such as USR1")
    if not (seconds := parse_seconds(duration)):
        raise StowerError("its time must be more than 0, as in USR1@5m")
    return WarningSignal(signal, seconds)
