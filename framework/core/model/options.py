"""The table of job options: all that a job can ask of the scheduler.

To add an option, add a field to `JobOptions` and run `make options`. The option is then a
`stower.*` label, an attribute of `Spec`, a flag of `stower run` and `stower create`, a keyword of
`Cluster.submit`, a column of `stower simulate` and a row of the manual's reference.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints

from stower.common.config.settings import parse_name, parse_strategy
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import is_name
from stower.common.model.resources import WHOLE
from stower.common.model.values import Value
from stower.common.text.units import (
    MIB,
    parse_bool,
    parse_bytes,
    parse_int,
    parse_milli,
    parse_seconds,
)
from stower.framework.core.model.rules import MOST_RULES, Rule, parse_rules

LARGEST_GANG = 4096  # Every member's environment lists all the members.
MOST_NAMES = 8  # This bounds a list of flavors, sites or sticky volumes.
LONGEST_VALUE = 300

Choice = TypeVar("Choice", bound=Enum)


@dataclass(frozen=True, slots=True)
class Option:
    """How one option is written, read and explained."""

    name: str  # The label is stower.NAME, and the flag is --NAME.
    metavar: str  # The flag takes no value if this is empty.
    parse: Callable[[str], Any]  # The parser raises StowerError for a text that it refuses.
    help: str
    example: str
    guide: str  # This is the page of the manual that explains the option.
    # An option with a `most` is a list of up to so many items, and its parser returns a tuple.
    # Its flag may be repeated, and the values are joined with commas.
    most: int = 0
    has_flag: bool = True  # An option that has no flag has no Python keyword either.
    has_column: bool = True

    @property
    def label(self) -> str:
        return f"stower.{self.name}"

    @property
    def keyword(self) -> str:
        """Return the name of the Python client's keyword and of the simulator's column."""
        return self.name.replace("-", "_")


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


def _sites(text: str) -> tuple[Rule, ...]:
    return (Rule("site", "|".join(map(parse_name, parse_names(text)))),)


def _reschedule(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("on-node-failure", "no"):
        raise unknown("value", text, ("on-node-failure", "no"))
    return word != "no"


def _time_limit(text: str) -> float:
    if not 0 < (seconds := parse_seconds(text)) < math.inf:
        raise StowerError("it must be more than 0, such as 30s or 2h; leave it out for no limit")
    return seconds


def _gpu_share(text: str) -> int:
    if percentage := re.fullmatch(r"([0-9]+)%", text.strip()):
        raise StowerError(f"{text!r} is not a fraction; did you mean {int(percentage[1]) / 100:g}?")
    if not 0 < (milli := parse_milli(text)) <= WHOLE:
        raise StowerError(f"{text!r} is not a part of one GPU, such as 0.25; for more, use --gpus")
    return milli


def _gang(text: str) -> Gang:
    name, colon, size = (part.strip() for part in text.rpartition(":"))
    if not colon or not is_name(name):
        word = text.strip()
        example = word if is_name(word) and not word.isdecimal() else "train"
        raise StowerError(f"{text[:80]!r} is not NAME:SIZE, such as {example}:4")
    try:
        return Gang(name, parse_int(size, 1, LARGEST_GANG))
    except StowerError as error:
        raise StowerError(f"its size {error}; write {name}:4, for example") from None


def _user(text: str) -> str:
    name = text.strip()
    if not 0 < len(name) <= 63 or not name.isprintable() or name == "*":
        raise StowerError(f"{text[:80]!r} is not a name of up to 63 printable characters")
    return name


class JobOptions(Value, frozen=True, kw_only=True):
    """The options that are stored as they were read. `Spec` inherits these fields."""

    priority: Annotated[
        int,
        Option(
            "priority",
            "N",
            lambda text: parse_int(text, -1_000_000),
            help="higher goes first (default: 0)",
            example="10",
            guide="placement.md",
        ),
    ] = 0
    queue_timeout: Annotated[
        float | None,
        Option(
            "queue-timeout",
            "TIME",
            parse_seconds,
            help="give up waiting for room after this long; 0 gives up at once",
            example="10m",
            guide="placement.md",
        ),
    ] = None
    time_limit: Annotated[
        float | None,
        Option(
            "time-limit",
            "TIME",
            _time_limit,
            help="stop the job after it has run this long",
            example="2h",
            guide="placement.md",
        ),
    ] = None
    constraints: Annotated[
        tuple[Rule, ...],
        Option(
            "constraint",
            "RULE",
            parse_rules,
            help="run only on nodes like this: disk==ssd, site!=west, node==~gpu*",
            example="disk==ssd,site!=west",
            guide="placement.md#constraints-and-affinities",
            most=MOST_RULES,
        ),
        Option(
            "site",
            "NAME,...",
            _sites,
            help="run only at one of these sites",
            example="east,west",
            guide="sites.md",
            most=MOST_RULES,
        ),
    ] = ()
    affinities: Annotated[
        tuple[Rule, ...],
        Option(
            "affinity",
            "RULE",
            parse_rules,
            help="run only beside, or away from: container==db, image==redis, app!=web",
            example="app!=web",
            guide="placement.md#constraints-and-affinities",
            most=MOST_RULES,
        ),
    ] = ()
    strategy: Annotated[
        str,
        Option(
            "strategy",
            "NAME",
            parse_strategy,
            help="how the node is chosen: pack, spread or best-fit (default: the operator's)",
            example="spread",
            guide="placement.md",
        ),
    ] = ""
    gang: Annotated[
        Gang | None,
        Option(
            "gang",
            "NAME:SIZE",
            _gang,
            help="SIZE containers start together; with --count, SIZE may be left out",
            example="train:4",
            guide="placement.md#gangs",
        ),
    ] = None
    preemptible: Annotated[
        bool,
        Option(
            "preemptible",
            "",
            parse_bool,
            help="let the job be stopped and queued again for others",
            example="true",
            guide="placement.md",
        ),
    ] = False
    supervisor: Annotated[
        bool,
        Option(
            "supervisor",
            "",
            parse_bool,
            help="the job submits others and waits for them, so leave room for those",
            example="true",
            guide="pool.md#what-is-bought",
        ),
    ] = False
    split: Annotated[
        Split | None,
        Option(
            "split",
            "HOW",
            lambda text: parse_choice("split", Split, text),
            help="how a group is divided among sites: fill, spread or one-region",
            example="spread",
            guide="sites.md",
        ),
    ] = None
    group: Annotated[
        str,
        Option(
            "group",
            "NAME",
            parse_name,
            help="the group for --sticky and --split (default: the array's, gang's or job's name)",
            example="db",
            guide="volumes.md#sticky-volumes",
            has_column=False,  # In other schedulers' traces, this column is the user's group.
        ),
    ] = ""
    user: Annotated[
        str,
        Option(
            "user",
            "NAME",
            _user,
            help="the owner, whose share the job counts toward; only an operator may name another",
            example="ann",
            guide="placement.md",
            has_flag=False,  # Docker's --user names the user inside the container.
        ),
    ] = ""


class RequestedOptions(JobOptions, frozen=True, kw_only=True):
    """All options. The API turns those added here into other fields of a `Spec` at `create`."""

    gpu_share: Annotated[
        int,
        Option(
            "gpu-share",
            "PART",
            _gpu_share,
            help="a part of one GPU, such as 0.25",
            example="0.25",
            guide="gpus.md",
        ),
    ] = 0
    flavor_names: Annotated[
        tuple[str, ...],
        Option(
            "flavor",
            "NAME,...",
            parse_names,
            help="a named size, or several by preference; see `stower sites`",
            example="large,small",
            guide="sites.md",
            most=MOST_NAMES,
        ),
    ] = ()
    reschedule: Annotated[
        bool,
        Option(
            "reschedule",
            "on-node-failure",
            _reschedule,
            help="replace the job if its node fails or is drained",
            example="on-node-failure",
            guide="failures.md#rescheduling",
        ),
    ] = False
    sticky_names: Annotated[
        tuple[str, ...],
        Option(
            "sticky",
            "VOLUME,...",
            parse_names,
            help="each member of the group claims its own volume, which its replacement takes over",
            example="data",
            guide="volumes.md#sticky-volumes",
            most=MOST_NAMES,
            has_column=False,
        ),
    ] = ()
    volume_size: Annotated[
        int,
        Option(
            "volume-size",
            "SIZE",
            parse_size,
            help="the size of each volume that is created for the job",
            example="10g",
            guide="volumes.md",
            has_column=False,
        ),
    ] = 0


class OptionField(NamedTuple):
    """An option, and the field of `RequestedOptions` that takes its value."""

    option: Option
    name: str
    type: object


def _fields_by_label() -> dict[str, OptionField]:
    fields = {}
    for name, hint in get_type_hints(RequestedOptions, include_extras=True).items():
        if name in RequestedOptions.__struct_fields__:
            kind, *options = get_args(hint)
            for option in options:
                fields[option.label] = OptionField(option, name, kind)
    return fields


LABELS = _fields_by_label()
