"""The table of job options: all that a job can ask of the scheduler.

To add an option, add a field to `JobOptions` and run `make options`. The option is then a
`stower.*` label, an attribute of `Spec`, a flag of `stower run` and `stower create`, a keyword of
`Cluster.submit`, a column of `stower simulate` and a row of the manual's reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from stower.common.config.settings import parse_name, parse_strategy
from stower.common.model.values import Value
from stower.common.text.units import (
    parse_bool,
    parse_int,
    parse_seconds,
)
from stower.framework.core.model.option_values import (
    MOST_DEPENDENCIES,
    MOST_NAMES,
    Dependency,
    Gang,
    GangFailure,
    OnPreempt,
    Split,
    StartTime,
    WarningSignal,
    parse_choice,
    parse_dependencies,
    parse_gang,
    parse_gpu_share,
    parse_names,
    parse_reschedule,
    parse_retry_causes,
    parse_sites,
    parse_size,
    parse_start_time,
    parse_time_limit,
    parse_time_limit_or_none,
    parse_user,
    parse_warning,
)
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.rules import MOST_RULES, Rule, parse_rules

MOST_RETRIES = 1000
MOST_RETRY_CAUSES = 64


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
            parse_time_limit_or_none,
            help="stop the job after it has run this long; 'unlimited' declines a default",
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
            parse_sites,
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
            parse_gang,
            help="SIZE containers start together; with --count, SIZE may be left out",
            example="train:4",
            guide="placement.md#gangs",
        ),
    ] = None
    gang_failure: Annotated[
        GangFailure | None,
        Option(
            "gang-failure",
            "WHAT",
            lambda text: parse_choice("value", GangFailure, text),
            help="when a member fails, the others: stop (the default) or continue",
            example="continue",
            guide="distributed.md",
            has_column=False,
        ),
    ] = None
    dependencies: Annotated[
        tuple[Dependency, ...],
        Option(
            "after",
            "NAME[:WHEN]",
            parse_dependencies,
            help="wait for a container, array or gang; WHEN is ok (default), failed, any or each",
            example="prepare,train:any",
            guide="pipelines.md",
            most=MOST_DEPENDENCIES,
            has_column=False,
        ),
    ] = ()
    not_before: Annotated[
        StartTime | None,
        Option(
            "not-before",
            "TIME",
            parse_start_time,
            help="start no sooner than this date, or than this long after its creation",
            example="2h",
            guide="pipelines.md#start-later",
            has_column=False,
        ),
    ] = None
    max_parallel: Annotated[
        int,
        Option(
            "max-parallel",
            "N",
            lambda text: parse_int(text, 1),
            help="run at most N members of the array at a time",
            example="8",
            guide="sweeps.md",
            has_column=False,
        ),
    ] = 0
    max_failures: Annotated[
        int,
        Option(
            "max-failures",
            "N",
            lambda text: parse_int(text, 1),
            help="once N members of the array have failed, skip those that have not started",
            example="5",
            guide="sweeps.md",
            has_column=False,
        ),
    ] = 0
    retries: Annotated[
        int,
        Option(
            "retries",
            "N",
            lambda text: parse_int(text, 0, MOST_RETRIES),
            help="after a failure, run the job afresh on any node, up to N times",
            example="3",
            guide="sweeps.md#retries",
            has_column=False,
        ),
    ] = 0
    retry_on: Annotated[
        tuple[int | Outcome, ...],
        Option(
            "retry-on",
            "CAUSE,...",
            parse_retry_causes,
            help="retry only on these exit statuses and outcomes",
            example="75,lost",
            guide="sweeps.md#retries",
            most=MOST_RETRY_CAUSES,
            has_column=False,
        ),
    ] = ()
    warn: Annotated[
        WarningSignal | None,
        Option(
            "warn",
            "SIGNAL@TIME",
            parse_warning,
            help="send this signal so long before the time limit",
            example="USR1@5m",
            guide="sweeps.md#save-work-before-the-time-limit",
            has_column=False,
        ),
    ] = None
    detach_timeout: Annotated[
        float | None,
        Option(
            "detach-timeout",
            "TIME",
            parse_time_limit,
            help="stop the job once no client has been attached to it for this long",
            example="5m",
            guide="using.md#interactive-jobs",
            has_column=False,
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
    on_preempt: Annotated[
        OnPreempt | None,
        Option(
            "on-preempt",
            "WHAT",
            lambda text: parse_choice("value", OnPreempt, text),
            help="make the job preemptible; for a preemption or when idle: stop or suspend it",
            example="suspend",
            guide="suspending.md",
        ),
    ] = None
    idle_timeout: Annotated[
        float | None,
        Option(
            "idle-timeout",
            "TIME",
            parse_seconds,
            help="end the job once its GPUs have done nothing for this long; 0 for never",
            example="30m",
            guide="gpus.md#idle-jobs",
            has_column=False,
        ),
    ] = None
    gpu_memory: Annotated[
        int,
        Option(
            "gpu-memory",
            "SIZE",
            parse_size,
            help="a part of one GPU that has this much memory, on any model",
            example="10g",
            guide="gpus.md#share-a-card",
        ),
    ] = 0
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
    project: Annotated[
        str,
        Option(
            "project",
            "NAME",
            parse_name,
            help="count the job toward this project in `stower usage`",
            example="vision",
            guide="lab.md#see-who-has-used-what",
            has_column=False,
        ),
    ] = ""
    user: Annotated[
        str,
        Option(
            "user",
            "NAME",
            parse_user,
            help="the owner, whose share the job counts toward; only an operator may name another",
            example="ann",
            guide="placement.md",
            has_flag=False,  # Docker's --user names the user inside the container.
        ),
    ] = ""


class RequestedOptions(JobOptions, frozen=True, kw_only=True):
    """All options. Only the API reads those added here. Most become other fields of a `Spec`."""

    gpu_share: Annotated[
        int,
        Option(
            "gpu-share",
            "PART",
            parse_gpu_share,
            help="a part of one GPU, such as 0.25",
            example="0.25",
            guide="gpus.md#share-a-card",
        ),
    ] = 0
    wait_for_start: Annotated[
        bool | None,
        Option(
            "wait-for-start",
            "",
            parse_bool,
            help="answer `start` only once the job runs, and stop the job if the client hangs up",
            example="true",
            guide="tools.md#make-start-wait",
            has_column=False,
        ),
    ] = None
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
            parse_reschedule,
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
