"""Every setting, once: its name, default, meaning and how its text is read.

The configuration file, the STOWER_* variables and the flags are all derived from these classes.
"""

import ipaddress
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec

from stower.common.config.addresses import DOCKER_PORT, MASTER_PORT, hosts
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import LARGEST_LOG_TAIL
from stower.common.text.units import (
    MIB,
    parse_bool,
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


def setting(default: Any, parse: Callable[[str], Any], meaning: str) -> Any:
    """Declare a setting. If the default is `{}`, the setting is a table of such values."""
    metadata = {"parse": parse, "meaning": meaning}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def named(kind: type, meaning: str) -> Any:
    """Declare a table that has, under each name, settings of this kind."""
    return field(default_factory=dict, metadata={"kind": kind, "meaning": meaning})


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


def _positive(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    return _limited(parse, "it must be more than 0", gt=0)


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    return _limited(str.strip, f"{{}} is not {what}", pattern=f"(?a)^(?:{pattern})$")


def _decimal(text: str) -> float:
    return parse_milli(text) / 1000


_time_limit = _limited(parse_seconds, "{} is not a time from 0.1s to 24h", ge=0.1, le=86400)
_lease = _limited(parse_seconds, "{} is not a time from 1s to 10m", ge=1, le=600)
parse_life = _limited(parse_seconds, "{} is not a time from 2s to 3650d", ge=2, le=3650 * 86400)
# An engine refuses to run a container with less memory than this.
_memory = _limited(parse_bytes, "{} is less than 6m; give a unit, as in 512m or 8g", ge=6 * MIB)
_gpus = _limited(
    parse_milli, "{} is not a whole number of GPUs up to 1024", multiple_of=1000, le=1024_000
)
_fraction = _limited(_decimal, "{} is not a part of 1, such as 0.5", gt=0, le=1)
_factor = _limited(_decimal, "{} is less than 1, which would allow no type", ge=1)
_cpus = _positive(parse_milli)
_weight = _positive(_decimal)
_count = partial(parse_int, low=1, high=10**9)
_port = partial(parse_int, low=1, high=65535)
_machines = partial(parse_int, high=10_000)
parse_name = _matching(
    r"[a-zA-Z0-9][\w.-]{0,62}", "a name of up to 63 letters, digits, '_', '.' and '-'"
)
_role = _matching(r"\*|\w[\w.-]*(/\w[\w.-]*)*", "one role, such as batch or eng/batch")
_namespace = _matching(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 small letters, digits and '-'"
)
_runtime_class = _matching(
    r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a name of small letters, digits, '-' and '.'"
)
_amount = _matching(  # TOML's small floats arrive in the second form, as in 5e-05.
    r"\d{1,9}(\.\d{1,6})?|[1-9](\.\d+)?e-0[56]", "an amount such as 0.096, with no currency"
)


def _money(text: str) -> int:
    """Read an amount of money, in millionths."""
    return round(float(_amount(text)) * 1e6)


def _life_or_never(text: str) -> float:
    return parse_life(text) if parse_seconds(text) else 0.0


def _gpu_part(text: str) -> int:
    return milli if (milli := parse_milli(text)) < 1000 else _gpus(text)


def _text(text: str) -> str:
    if not text.isprintable() or len(text) > 255:
        raise StowerError(f"{text[:80]!r} is not up to 255 printable characters")
    return text.strip()


def _engine(text: str) -> str:
    word = text.strip()
    if word.lower() in ("auto", "none"):
        return word.lower()
    if not word.startswith(("unix://", "/")):
        raise StowerError(f"{text!r} is not auto, none or a socket such as unix:///run/docker.sock")
    return word


def _powers(text: str) -> frozenset[str]:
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


def _cards(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(re.findall(r"[^\s,;+]+", text)))
    for name in names:
        if not re.fullmatch(r"[0-9]{1,4}|GPU-[0-9a-f-]{1,36}", name, re.IGNORECASE):
            raise StowerError(f"{name[:80]!r} is not an index or a UUID that `nvidia-smi -L` shows")
    return names


def _bind(text: str) -> str:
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


def _log_tail_size(text: str) -> int:
    if (size := parse_bytes(text)) > LARGEST_LOG_TAIL:
        raise StowerError(f"{text[:80]!r} is more than {LARGEST_LOG_TAIL >> 10}k")
    return size


def _mount_mode(text: str) -> str:
    if (word := text.strip().lower()) not in ("ro", "rw"):
        raise StowerError(f"{text[:80]!r} is neither ro nor rw")
    return word


def _absolute(text: str) -> str:
    if not text.startswith("/"):
        raise StowerError(f"{text[:80]!r} is not an absolute path")
    return text


def _checked_mounts(mounts: dict[str, str]) -> dict[str, str]:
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


def _names(text: str) -> frozenset[str]:
    return frozenset(map(_text, re.findall(r"[^\s,;]+", text)))


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    """Master and framework share these settings. In a file they come before the first table."""

    addresses: tuple[str, ...] = setting((), hosts, "the hosts of masters and frameworks, for TCP")
    bind: str = setting("", _bind, "the IP address to listen on (default: all)")
    port: int = setting(DOCKER_PORT, _port, "the port of the Docker API")
    master_port: int = setting(MASTER_PORT, _port, "the port of the master")
    certificate_life: float = setting(
        90 * 86400.0, parse_life, "for how long a daemon's certificate is good between renewals"
    )
    store: str = setting(
        SQLITE, parse_store, "sqlite, or a postgresql:// URL, which allows standbys"
    )
    lease: float = setting(10.0, _lease, "a standby takes over from a leader silent for this long")


@dataclass(frozen=True, slots=True)
class MasterSettings:
    offer_timeout: float = setting(5.0, _time_limit, "take back an offer unanswered for this long")
    node_timeout: float = setting(10.0, _time_limit, "a node silent for this long is unreachable")
    weights: dict[str, float] = setting({}, _weight, "a framework's weight in fair sharing")


@dataclass(frozen=True, slots=True)
class SiteSettings:
    region: str = setting("", parse_name, "the region that the site is in")
    zone: str = setting("", parse_name, "the site's zone")
    labels: dict[str, str] = setting({}, _text, "a label of all the site's nodes")


@dataclass(frozen=True, slots=True)
class FlavorSettings:
    cpus: int = setting(0, _cpus, "the flavor's CPUs")
    memory: int = setting(0, _memory, "the flavor's memory")
    gpus: int = setting(0, _gpu_part, "whole GPUs, or a part of one")


@dataclass(frozen=True, slots=True)
class FrameworkSettings:
    name: str = setting("stower", parse_name, "the name under which the framework registers")
    default_cpus: int = setting(100, _cpus, "CPUs reserved if none are asked for")
    default_memory: int = setting(32 * MIB, parse_bytes, "memory reserved if none is asked for")
    reschedule_after: float = setting(
        30.0, _time_limit, "replace containers that ask for it once their node is away this long"
    )
    default_time_limit: float = setting(
        0.0, parse_seconds, "the --time-limit of jobs that give none; 0 for max_time_limit"
    )
    max_time_limit: float = setting(
        0.0, parse_seconds, "the longest --time-limit that a job may ask for; 0 for any"
    )
    default_idle_timeout: float = setting(
        0.0, parse_seconds, "the --idle-timeout of jobs with GPUs that give none; 0 for never"
    )
    max_stop_timeout: float = setting(
        300.0, parse_seconds, "the longest grace period at a time limit, a preemption or a drain"
    )
    strategy: str = setting(
        "pack", parse_strategy, f"how nodes are chosen: {', '.join(STRATEGIES)}"
    )
    holds: int = setting(8, parse_int, "for how many waiting containers or gangs room is held")
    backfill: bool = setting(True, parse_bool, "lend held room to what ends before it is needed")
    supervisor_fraction: float = setting(
        0.5, _fraction, "the part of the cluster that containers which submit others may take"
    )
    max_containers: int = setting(
        500_000, _count, "answer that the cluster is busy rather than keep more containers"
    )
    remove_ended_after: float = setting(
        0.0, _life_or_never, "remove a container this long after its end; 0 for never"
    )
    keep_history: float = setting(
        400 * 86400.0, parse_life, "keep the record of a run for this long after its end"
    )
    log_tail_size: int = setting(
        16 << 10, _log_tail_size, "keep so much of the end of each run's output; 0 keeps none"
    )
    keep_log_tails: float = setting(
        30 * 86400.0, parse_life, "keep the end of a run's output for this long"
    )
    max_log_tails: int = setting(
        128 * MIB, parse_bytes, "the most that the kept output of one user's runs may take"
    )
    max_uploads: int = setting(
        2048 * MIB, parse_bytes, "the most that the stored uploads of one user may take"
    )
    keep_uploads: float = setting(
        3600.0, _time_limit, "keep an upload this long after its last container, to save a transfer"
    )
    share_half_life: float = setting(
        7 * 86400.0, parse_seconds, "past use counts half as much after this long; 0 ignores it"
    )
    user_weights: dict[str, float] = setting({}, _weight, "a user's weight in fair sharing")
    cpu_quotas: dict[str, int] = setting({}, parse_milli, "the most CPUs that a user may have")
    memory_quotas: dict[str, int] = setting({}, parse_bytes, "the most memory that a user may have")
    gpu_quotas: dict[str, int] = setting({}, parse_milli, "the most GPUs that a user may have")
    sites: dict[str, SiteSettings] = named(SiteSettings, "a site's setting, as in east.region=us")
    flavors: dict[str, FlavorSettings] = named(
        FlavorSettings, "a flavor's size, as in small.cpus=2"
    )
    allow: frozenset[str] = setting(
        frozenset(), _powers, f"let containers have these, or 'all': {', '.join(POWERS)}"
    )
    user_allow: dict[str, frozenset[str]] = setting({}, _powers, "further permissions of one user")
    mounts: dict[str, str] = setting(
        {}, _mount_mode, "a path that users may mount, as in /data=ro or /home/{user}=rw"
    )
    max_priorities: dict[str, int] = setting(
        {}, partial(parse_int, low=-1_000_000), "the highest priority that a user may ask for"
    )
    wait_for_start: frozenset[str] = setting(
        frozenset(), _names, "the users whose containers have stower.wait-for-start by default"
    )
    max_user_containers: int = setting(
        100_000, _count, "the most containers, and networks and volumes, that one user may keep"
    )
    operators: frozenset[str] = setting(
        frozenset(),
        _names,
        "who is an operator on a Unix socket, besides root and the daemon's user",
    )
    public_socket: str = setting(
        "", _text, "a further Unix socket, which every local user may open"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "mounts", _checked_mounts(self.mounts))
        if 0 < self.max_time_limit < self.default_time_limit:
            raise StowerError("default_time_limit: it is more than max_time_limit")
        for name, flavor in self.flavors.items():
            if not (flavor.cpus and flavor.memory):
                raise StowerError(f"flavors.{name}: it needs both cpus and memory")


@dataclass(frozen=True, slots=True)
class MesosSettings:
    role: str = setting("*", _role, "the role to be offered room for")
    principal: str = setting("", _text, "the name to authenticate with")
    secret_file: str = setting("", str, "a file that holds the principal's secret")
    ca_file: str = setting("", str, "the authority of an https master (default: the system's)")
    run_as: str = setting("", _text, "the user of tasks on the agents (default: the framework's)")
    allow_commands: bool = setting(False, parse_bool, "run the image 'host' as a plain command")
    failover_timeout: float = setting(
        7 * 86400.0, parse_life, "Mesos kills every task once the framework is away this long"
    )

    def __post_init__(self) -> None:
        if self.secret_file and not self.principal:
            raise StowerError("mesos: secret_file goes with a principal")


@dataclass(frozen=True, slots=True)
class KubernetesSettings:
    kubeconfig: str = setting("", str, "a kubeconfig file (default: this pod's service account)")
    context: str = setting("", _text, "one of its contexts (default: the current one)")
    namespace: str = setting("", _namespace, "for the pods (default: the context's, or this pod's)")
    tolerate: frozenset[str] = setting(frozenset(), _names, "the keys of taints to tolerate")
    gpu_resource: str = setting("nvidia.com/gpu", _text, "the resource that --gpus asks for")
    runtime_class: str = setting("", _runtime_class, "the RuntimeClass of the pods")
    gpu_runtime_class: str = setting("", _runtime_class, "the RuntimeClass of pods with GPUs")

    def __post_init__(self) -> None:
        if self.context and not self.kubeconfig:
            raise StowerError("kubernetes: context goes with a kubeconfig")


@dataclass(frozen=True, slots=True)
class ExecutorSettings:
    launch_timeout: float = setting(
        60.0, _time_limit, "give up a launch that makes no progress for this long"
    )
    resync_interval: float = setting(
        60.0, _time_limit, "list the engine's containers this often, in case an event was missed"
    )
    sample_interval: float = setting(
        2.0, _time_limit, "measure containers and GPUs this often, or less if that costs much"
    )
    allow_host: bool = setting(False, parse_bool, "run the image 'host' as a plain process")
    min_free_disk: int | None = setting(
        None, parse_bytes, "take no work with less disk free (default: by the disk's size)"
    )
    min_free_memory: int | None = setting(
        None, parse_bytes, "with less, kill what is most over its booking (default: up to 1g)"
    )
    max_processes: int | None = setting(
        None,
        partial(parse_int, high=1 << 22),
        "processes and threads of one container (default: 1/16 of the kernel's)",
    )
    log_size: int = setting(64 * MIB, parse_bytes, "how much of a container's output is kept")
    gang_networks: bool = setting(True, parse_bool, "give each gang a network of its own")
    bind_dir: str = setting(
        "/run/stower", _absolute, "where shared data is mounted for the engine, which must see it"
    )


@dataclass(frozen=True, slots=True)
class NodeSettings:
    """The executor finds out by itself whatever is left out here."""

    name: str = setting("", parse_name, "the node's name (default: the host name)")
    cpus: int | None = setting(None, _cpus, "CPUs to offer (default: all)")
    memory: int | None = setting(None, _positive(parse_bytes), "memory to offer (default: all)")
    gpus: int | None = setting(None, _gpus, "GPUs to offer (default: those that NVML finds)")
    gpu_devices: tuple[str, ...] = setting((), _cards, "offer only these cards: indexes or UUIDs")
    exclude_gpus: tuple[str, ...] = setting((), _cards, "never offer these cards")
    disk: int | None = setting(None, parse_bytes, "room for volumes (default: DIR's file system)")
    report_interval: float = setting(
        0.0, _time_limit, "follow no events, and report what has ended this often"
    )
    site: str = setting("", parse_name, "the site that the node stands in")
    address: str = setting("", _text, "the address at which the node is reached")
    labels: dict[str, str] = setting({}, _text, "a label of the node")
    engine: str = setting("auto", _engine, "the Docker engine: auto, none or unix://PATH")


@dataclass(frozen=True, slots=True)
class MachineType:
    cpus: int = setting(0, _cpus, "CPUs that a machine offers")
    memory: int = setting(0, _memory, "memory that a machine offers")
    price: int = setting(0, _positive(_money), "a machine's price for an hour")
    gpus: int = setting(0, _gpus, "GPUs that a machine offers")
    disk: int = setting(0, parse_bytes, "room for volumes")
    spot: bool = setting(
        False, parse_bool, "the provider may take a machine back, so only movable jobs go on it"
    )
    site: str = setting("", parse_name, "the site of the machines")
    labels: dict[str, str] = setting({}, _text, "a label of the machines' nodes")
    instance_type: str = setting("", _text, "the provider's name for the type (default: NAME)")


@dataclass(frozen=True, slots=True)
class PoolSettings:
    provider: str = setting("", _text, "where machines come from: local, ec2 or MODULE:CLASS")
    provider_options: dict[str, str] = setting({}, str, "an option of that provider")
    types: dict[str, MachineType] = named(MachineType, "a type's setting, as in small.cpus=2")
    min_machines: int = setting(0, _machines, "keep this many machines, even idle")
    max_machines: int = setting(64, _positive(_machines), "never have more machines")
    budget: int = setting(0, _positive(_money), "the most that the machines may cost for an hour")
    price_factor: float = setting(1.5, _factor, "accept a machine up to so many times dearer")
    quota_estimate: int = setting(
        0, _positive(_machines), "how many machines the provider will allow"
    )
    idle_limit: float = setting(60.0, _time_limit, "release a machine that is idle for this long")
    boot_timeout: float = setting(600.0, _time_limit, "destroy a machine not joined by then")
    silence_timeout: float = setting(600.0, _time_limit, "destroy a machine away this long")
    list_interval: float = setting(30.0, _time_limit, "read the provider's list this often")

    def __post_init__(self) -> None:
        if self.min_machines > self.max_machines:
            raise StowerError("pool: min_machines is more than max_machines")
        for name, each in self.types.items():
            if not (each.cpus and each.memory and each.price):
                raise StowerError(f"types.{name}: it needs cpus, memory and price")
            if len(name) > 40:
                raise StowerError(f"types.{name}: the limit of a type's name is 40 characters")
            if each.price > self.budget > 0:
                raise StowerError(f"types.{name}: one machine costs more than the pool's budget")
        cheapest = min((each.price for each in self.types.values()), default=0)
        if self.min_machines * cheapest > self.budget > 0:
            raise StowerError("pool: min_machines cost more than the budget")
