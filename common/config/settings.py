"""Every setting, once: its name, default, meaning and how its text is read.

The configuration file, the STOWER_* variables and the flags are all derived from these classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stower.common.config.addresses import DOCKER_PORT, MASTER_PORT, hosts
from stower.common.config.parsers import (
    POWERS,
    SQLITE,
    STRATEGIES,
    checked_mounts,
    parse_absolute_path,
    parse_bind,
    parse_cards,
    parse_count,
    parse_cpus,
    parse_engine,
    parse_factor,
    parse_fraction,
    parse_gpu_part,
    parse_gpus,
    parse_interval,
    parse_lease,
    parse_life,
    parse_life_or_never,
    parse_log_tail_size,
    parse_machine_count,
    parse_memory,
    parse_money,
    parse_mount_mode,
    parse_name,
    parse_name_set,
    parse_namespace,
    parse_port,
    parse_powers,
    parse_role,
    parse_runtime_class,
    parse_store,
    parse_strategy,
    parse_text,
    parse_weight,
    positive,
)
from stower.common.errors import StowerError
from stower.common.text.units import (
    MIB,
    parse_bool,
    parse_bytes,
    parse_int,
    parse_milli,
    parse_seconds,
)


def setting(default: Any, parse: Callable[[str], Any], meaning: str) -> Any:
    """Declare a setting. If the default is `{}`, the setting is a table of such values."""
    metadata = {"parse": parse, "meaning": meaning}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def named(kind: type, meaning: str) -> Any:
    """Declare a table that has, under each name, settings of this kind."""
    return field(default_factory=dict, metadata={"kind": kind, "meaning": meaning})


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    """Master and framework share these settings. In a file they come before the first table."""

    addresses: tuple[str, ...] = setting((), hosts, "the hosts of masters and frameworks, for TCP")
    bind: str = setting("", parse_bind, "the IP address to listen on (default: all)")
    port: int = setting(DOCKER_PORT, parse_port, "the port of the Docker API")
    master_port: int = setting(MASTER_PORT, parse_port, "the port of the master")
    certificate_life: float = setting(
        90 * 86400.0, parse_life, "for how long a daemon's certificate is good between renewals"
    )
    store: str = setting(
        SQLITE, parse_store, "sqlite, or a postgresql:// URL, which allows standbys"
    )
    lease: float = setting(
        10.0, parse_lease, "a standby takes over from a leader silent for this long"
    )


@dataclass(frozen=True, slots=True)
class MasterSettings:
    offer_timeout: float = setting(
        5.0, parse_interval, "take back an offer unanswered for this long"
    )
    node_timeout: float = setting(
        10.0, parse_interval, "a node silent for this long is unreachable"
    )
    weights: dict[str, float] = setting({}, parse_weight, "a framework's weight in fair sharing")


@dataclass(frozen=True, slots=True)
class SiteSettings:
    region: str = setting("", parse_name, "the region that the site is in")
    zone: str = setting("", parse_name, "the site's zone")
    labels: dict[str, str] = setting({}, parse_text, "a label of all the site's nodes")


@dataclass(frozen=True, slots=True)
class FlavorSettings:
    cpus: int = setting(0, parse_cpus, "the flavor's CPUs")
    memory: int = setting(0, parse_memory, "the flavor's memory")
    gpus: int = setting(0, parse_gpu_part, "whole GPUs, or a part of one")


@dataclass(frozen=True, slots=True)
class FrameworkSettings:
    name: str = setting("stower", parse_name, "the name under which the framework registers")
    default_cpus: int = setting(100, parse_cpus, "CPUs reserved if none are asked for")
    default_memory: int = setting(32 * MIB, parse_bytes, "memory reserved if none is asked for")
    reschedule_after: float = setting(
        30.0, parse_interval, "replace containers that ask for it once their node is away this long"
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
        0.5, parse_fraction, "the part of the cluster that containers which submit others may take"
    )
    max_containers: int = setting(
        500_000, parse_count, "answer that the cluster is busy rather than keep more containers"
    )
    remove_ended_after: float = setting(
        0.0, parse_life_or_never, "remove a container this long after its end; 0 for never"
    )
    keep_history: float = setting(
        400 * 86400.0, parse_life, "keep the record of a run for this long after its end"
    )
    log_tail_size: int = setting(
        16 << 10, parse_log_tail_size, "keep so much of the end of each run's output; 0 keeps none"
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
        3600.0,
        parse_interval,
        "keep an upload this long after its last container, to save a transfer",
    )
    share_half_life: float = setting(
        7 * 86400.0, parse_seconds, "past use counts half as much after this long; 0 ignores it"
    )
    user_weights: dict[str, float] = setting({}, parse_weight, "a user's weight in fair sharing")
    cpu_quotas: dict[str, int] = setting({}, parse_milli, "the most CPUs that a user may have")
    memory_quotas: dict[str, int] = setting({}, parse_bytes, "the most memory that a user may have")
    gpu_quotas: dict[str, int] = setting({}, parse_milli, "the most GPUs that a user may have")
    sites: dict[str, SiteSettings] = named(SiteSettings, "a site's setting, as in east.region=us")
    flavors: dict[str, FlavorSettings] = named(
        FlavorSettings, "a flavor's size, as in small.cpus=2"
    )
    allow: frozenset[str] = setting(
        frozenset(), parse_powers, f"let containers have these, or 'all': {', '.join(POWERS)}"
    )
    user_allow: dict[str, frozenset[str]] = setting(
        {}, parse_powers, "further permissions of one user"
    )
    mounts: dict[str, str] = setting(
        {}, parse_mount_mode, "a path that users may mount, as in /data=ro or /home/{user}=rw"
    )
    max_priorities: dict[str, int] = setting(
        {}, partial(parse_int, low=-1_000_000), "the highest priority that a user may ask for"
    )
    wait_for_start: frozenset[str] = setting(
        frozenset(),
        parse_name_set,
        "the users whose containers have stower.wait-for-start by default",
    )
    max_user_containers: int = setting(
        100_000,
        parse_count,
        "the most containers, and networks and volumes, that one user may keep",
    )
    operators: frozenset[str] = setting(
        frozenset(),
        parse_name_set,
        "who is an operator on a Unix socket, besides root and the daemon's user",
    )
    public_socket: str = setting(
        "", parse_text, "a further Unix socket, which every local user may open"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "mounts", checked_mounts(self.mounts))
        if 0 < self.max_time_limit < self.default_time_limit:
            raise StowerError("default_time_limit: it is more than max_time_limit")
        for name, flavor in self.flavors.items():
            if not (flavor.cpus and flavor.memory):
                raise StowerError(f"flavors.{name}: it needs both cpus and memory")


@dataclass(frozen=True, slots=True)
class MesosSettings:
    role: str = setting("*", parse_role, "the role to be offered room for")
    principal: str = setting("", parse_text, "the name to authenticate with")
    secret_file: str = setting("", str, "a file that holds the principal's secret")
    ca_file: str = setting("", str, "the authority of an https master (default: the system's)")
    run_as: str = setting(
        "", parse_text, "the user of tasks on the agents (default: the framework's)"
    )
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
    context: str = setting("", parse_text, "one of its contexts (default: the current one)")
    namespace: str = setting(
        "", parse_namespace, "for the pods (default: the context's, or this pod's)"
    )
    tolerate: frozenset[str] = setting(
        frozenset(), parse_name_set, "the keys of taints to tolerate"
    )
    gpu_resource: str = setting("nvidia.com/gpu", parse_text, "the resource that --gpus asks for")
    runtime_class: str = setting("", parse_runtime_class, "the RuntimeClass of the pods")
    gpu_runtime_class: str = setting("", parse_runtime_class, "the RuntimeClass of pods with GPUs")

    def __post_init__(self) -> None:
        if self.context and not self.kubeconfig:
            raise StowerError("kubernetes: context goes with a kubeconfig")


@dataclass(frozen=True, slots=True)
class ExecutorSettings:
    launch_timeout: float = setting(
        60.0, parse_interval, "give up a launch that makes no progress for this long"
    )
    resync_interval: float = setting(
        60.0, parse_interval, "list the engine's containers this often, in case an event was missed"
    )
    sample_interval: float = setting(
        2.0, parse_interval, "measure containers and GPUs this often, or less if that costs much"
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
        "/run/stower",
        parse_absolute_path,
        "where shared data is mounted for the engine, which must see it",
    )


@dataclass(frozen=True, slots=True)
class NodeSettings:
    """The executor finds out by itself whatever is left out here."""

    name: str = setting("", parse_name, "the node's name (default: the host name)")
    cpus: int | None = setting(None, parse_cpus, "CPUs to offer (default: all)")
    memory: int | None = setting(None, positive(parse_bytes), "memory to offer (default: all)")
    gpus: int | None = setting(None, parse_gpus, "GPUs to offer (default: those that NVML finds)")
    gpu_devices: tuple[str, ...] = setting(
        (), parse_cards, "offer only these cards: indexes or UUIDs"
    )
    exclude_gpus: tuple[str, ...] = setting((), parse_cards, "never offer these cards")
    disk: int | None = setting(None, parse_bytes, "room for volumes (default: DIR's file system)")
    report_interval: float = setting(
        0.0, parse_interval, "follow no events, and report what has ended this often"
    )
    site: str = setting("", parse_name, "the site that the node stands in")
    address: str = setting("", parse_text, "the address at which the node is reached")
    labels: dict[str, str] = setting({}, parse_text, "a label of the node")
    engine: str = setting("auto", parse_engine, "the Docker engine: auto, none or unix://PATH")


@dataclass(frozen=True, slots=True)
class MachineType:
    cpus: int = setting(0, parse_cpus, "CPUs that a machine offers")
    memory: int = setting(0, parse_memory, "memory that a machine offers")
    price: int = setting(0, positive(parse_money), "a machine's price for an hour")
    gpus: int = setting(0, parse_gpus, "GPUs that a machine offers")
    disk: int = setting(0, parse_bytes, "room for volumes")
    spot: bool = setting(
        False, parse_bool, "the provider may take a machine back, so only movable jobs go on it"
    )
    site: str = setting("", parse_name, "the site of the machines")
    labels: dict[str, str] = setting({}, parse_text, "a label of the machines' nodes")
    instance_type: str = setting("", parse_text, "the provider's name for the type (default: NAME)")


@dataclass(frozen=True, slots=True)
class PoolSettings:
    provider: str = setting("", parse_text, "where machines come from: local, ec2 or MODULE:CLASS")
    provider_options: dict[str, str] = setting({}, str, "an option of that provider")
    types: dict[str, MachineType] = named(MachineType, "a type's setting, as in small.cpus=2")
    min_machines: int = setting(0, parse_machine_count, "keep this many machines, even idle")
    max_machines: int = setting(64, positive(parse_machine_count), "never have more machines")
    budget: int = setting(
        0, positive(parse_money), "the most that the machines may cost for an hour"
    )
    price_factor: float = setting(1.5, parse_factor, "accept a machine up to so many times dearer")
    quota_estimate: int = setting(
        0, positive(parse_machine_count), "how many machines the provider will allow"
    )
    idle_limit: float = setting(
        60.0, parse_interval, "release a machine that is idle for this long"
    )
    boot_timeout: float = setting(600.0, parse_interval, "destroy a machine not joined by then")
    silence_timeout: float = setting(600.0, parse_interval, "destroy a machine away this long")
    list_interval: float = setting(30.0, parse_interval, "read the provider's list this often")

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
