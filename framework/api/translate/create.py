"""Turns a create request into what the scheduler needs to know, and a config for the node."""

import ipaddress
import re
from collections.abc import Iterator
from typing import Any

from stower.common.config.settings import FrameworkSettings
from stower.common.docker.limits import SHARES_PER_CPU, declared_resources
from stower.common.docker.signals import parse_signal
from stower.common.docker.words import words
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import HOST
from stower.common.model.resources import Port, Resources
from stower.common.text.units import MIB, STEERING, plural
from stower.framework.api.translate import forms, gpus, job_options, permissions
from stower.framework.core.model.option_values import OnPreempt
from stower.framework.core.model.spec import DEFAULT_STOP_TIMEOUT, Restart, Spec

MOST_LABELS, MOST_LABEL_BYTES = 1024, 256 << 10
MOST_CPUS_AS_SHARES = 64  # As in classic Swarm, `-c N` up to this many means N CPUs.
SMALLEST_BYTES = 65536  # No container runs in less, so `-m 100` can only mean MiB.
_NAME = re.compile(r"/?([a-zA-Z0-9][a-zA-Z0-9_.-]{0,254})")
_IMAGE = re.compile(r"[a-zA-Z0-9\[][a-zA-Z0-9_.:/@\[\]-]{0,511}")
_CPU_SET = re.compile(r"[0-9]{1,6}(-[0-9]{1,6})?(,[0-9]{1,6}(-[0-9]{1,6})?)*")
# Real-time CPU goes before what others have reserved.
_UNBOOKED = {"CpuRealtimeRuntime": "--cpu-rt-runtime", "CpuRealtimePeriod": "--cpu-rt-period"}
_FOR_WINDOWS = {"CpuCount": "--cpu-count", "CpuPercent": "--cpu-percent"}

# Before API 1.18 these stood at the top level, and engines up to 27 still take them from there.
_ONCE_AT_TOP = {"cpuset": "CpusetCpus"} | {
    name.casefold(): name
    for name in ("Memory", "MemorySwap", "CpuShares", "CpusetCpus", "VolumeDriver")
}


def container_name(text: str) -> str:
    if not (match := _NAME.fullmatch(text)):
        raise StowerError(
            f"Invalid container name ({ascii(text[:300])[1:-1]}), "
            "only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
        )
    return match[1]


def translate(
    body: dict[str, Any], settings: FrameworkSettings, user: str
) -> tuple[Spec, list[str]]:
    """Check `body` and make it what an engine should get. Return its spec, and warnings."""
    config = forms.read(body, forms.Config)
    body["HostConfig"] = body.get("HostConfig") or {}
    if warnings := _move_into_host_config(body):
        config = forms.read(body, forms.Config)
    host = config.HostConfig or forms.HostConfigForm()
    _check(config, host)
    warnings += normalize_limits(body["HostConfig"])
    declared = declared_resources(body["HostConfig"])
    restart, restart_limit = restart_policy(host.RestartPolicy, bool(host.AutoRemove))
    options = job_options.read_options(config.Labels or {}, config.Env or ())
    if config.Env:
        body["Env"] = [entry for entry in config.Env if not job_options.is_swarm_variable(entry)]
    spec = Spec(
        image=config.Image or "",
        resources=Resources(
            declared.milli_cpus or settings.default_cpus,
            declared.memory or settings.default_memory,
        ),
        ports=tuple(_ports(host)),
        auto_remove=bool(host.AutoRemove),
        restart=restart,
        restart_limit=restart_limit,
        stop_timeout=DEFAULT_STOP_TIMEOUT if config.StopTimeout is None else config.StopTimeout,
        labels=config.Labels or {},
        user=user,
        size_notes=tuple(warnings),
    )
    spec, about_gpus = gpus.with_gpus(spec, body)
    warnings += about_gpus
    if options.flavor_names and (declared or spec.resources.milli_gpus):
        raise StowerError("label stower.flavor: it gives the size; leave out CPUs, memory and GPUs")
    if config.Image == HOST:
        permissions.check_host_runtime(body)
    spec = job_options.with_options(spec, options, settings)
    if spec.on_preempt is OnPreempt.SUSPEND and gpus.may_have_gpus(spec):
        raise StowerError(f"label stower.on-preempt: {gpus.CANNOT_SUSPEND}; use stower.preemptible")
    return spec, warnings


def _move_into_host_config(body: dict[str, Any]) -> list[str]:
    """Move the limits that stand at the top level to where they are booked. Return warnings."""
    host, warnings = body["HostConfig"], []
    for given in [name for name in body if name.casefold() in _ONCE_AT_TOP]:
        name = _ONCE_AT_TOP[given.casefold()]
        if value := body.pop(given):
            host[name] = host.get(name) or value
            warnings.append(
                f"{given} belongs in HostConfig, and counts only if {name} is not there"
            )
    return warnings


def _check(config: forms.Config, host: forms.HostConfigForm) -> None:
    if not config.Image:
        raise StowerError("Image: it is missing; name an image, or 'host' for a plain process")
    if not _IMAGE.fullmatch(config.Image):
        raise StowerError("Image: invalid reference format")
    if config.Image == HOST:
        command = [*words(config.Entrypoint), *words(config.Cmd)]
        if not any(command):
            raise StowerError("no command specified")
    check_labels(config.Labels or {})
    for entry in config.Env or ():
        if not entry.partition("=")[0] or "\0" in entry:
            raise StowerError("Env: invalid environment variable: it has no name, or holds a NUL")
    if config.WorkingDir and not config.WorkingDir.startswith("/"):
        raise StowerError(
            f"the working directory {config.WorkingDir[:300]!r} is invalid, "
            "it needs to be an absolute path"
        )
    if config.StopSignal:
        parse_signal(config.StopSignal)
    check_cpu_options(host)
    if any(mount.Type == "image" for mount in host.Mounts or ()):
        raise StowerError("--mount type=image is not supported: its node may lack that image")


def check_labels(labels: dict[str, str]) -> None:
    if len(labels) > MOST_LABELS or sum(map(len, (*labels, *labels.values()))) > MOST_LABEL_BYTES:
        raise StowerError(f"Labels: the limit is {MOST_LABELS}, of {MOST_LABEL_BYTES} bytes in all")
    for key, value in labels.items():
        if re.search(STEERING, key + value):  # Docker's clients print labels as they are.
            raise StowerError(f"Labels: {key[:80]!a} holds a control character")


def check_cpu_options(limits: forms.Limits) -> None:
    if limits.NanoCpus and (limits.CpuQuota or limits.CpuPeriod):
        raise StowerError("Conflicting options: Nano CPUs and CPU Quota cannot both be set")
    if limits.CpusetCpus and not _CPU_SET.fullmatch(limits.CpusetCpus):
        raise StowerError(f"Invalid value {limits.CpusetCpus[:80]} for cpuset cpus")
    for field, option in _UNBOOKED.items():
        if getattr(limits, field):
            raise StowerError(f"{option} is not supported: Stower cannot book it; use --cpus")


def normalize_limits(host: dict[str, Any]) -> list[str]:
    """Rewrite classic Swarm's shorthands as what they mean to an engine. Return warnings."""
    warnings = []
    if 0 < (host.get("CpuShares") or 0) <= MOST_CPUS_AS_SHARES:
        shares, hard_limit = host["CpuShares"], declared_resources(host | {"CpuShares": 0})
        host["CpuShares"] *= SHARES_PER_CPU
        if not hard_limit.milli_cpus:
            warnings.append(
                f"-c (--cpu-shares) {shares} is read as {plural(shares, 'CPU')}, as is any number "
                f"up to {MOST_CPUS_AS_SHARES}; to say what you mean, give --cpus"
            )
    for field, option in _FOR_WINDOWS.items():
        if host.get(field):
            host[field] = 0
            warnings.append(f"{option} is for Windows, and is discarded; use --cpus")
    for name in ("Memory", "MemoryReservation"):
        if 0 < (amount := host.get(name) or 0) < SMALLEST_BYTES:
            host[name] = amount * MIB
            warnings.append(f"a memory size of {amount} is read as {amount} MiB; write {amount}m")
    return warnings


def restart_policy(given: forms.RestartPolicyForm | None, auto_remove: bool) -> tuple[Restart, int]:
    name, limit = (given.Name or "no", given.MaximumRetryCount or 0) if given else ("no", 0)
    try:
        restart = Restart(name)
    except ValueError:
        raise unknown("restart policy", name, (each.value for each in Restart)) from None
    if limit and restart is not Restart.ON_FAILURE:
        raise StowerError(f"maximum retry count cannot be used with restart policy '{name}'")
    if auto_remove and restart is not Restart.NO:
        raise StowerError("can't create 'AutoRemove' container with restart policy")
    return restart, limit


def name_host(body: dict[str, Any], container_id: str) -> None:
    """Name the host after the container, as an engine does, unless it has or shares a name."""
    host = body["HostConfig"]
    network = host.get("NetworkMode") or ""
    shares = network == "host" or network.startswith("container:") or host.get("UTSMode") == "host"
    if container_id and not (body["Image"] == HOST or body.get("Hostname") or shares):
        body["Hostname"] = container_id[:12]


def _ports(host: forms.HostConfigForm) -> Iterator[Port]:
    """Yield the host ports that were named. A port that the engine chooses is learned later."""
    named: dict[int, list[Port]] = {}
    for exposed, bindings in (host.PortBindings or {}).items():
        protocol = exposed.partition("/")[2].lower() or "tcp"
        for binding in bindings or ():
            text = binding.HostPort or "0"
            if not re.fullmatch(r"[0-9]{1,5}(-[0-9]{1,5})?", text):
                raise StowerError(f"invalid port specification: {text[:40]!r}")
            first, last = int(text.partition("-")[0]), int(text.rpartition("-")[2])
            if not first <= last <= 65535:
                raise StowerError(f"invalid port specification: {text!r}")
            port = Port(first, protocol, _address(binding.HostIp or ""))
            if first == last != 0:
                if any(map(port.conflicts_with, named.setdefault(first, []))):
                    raise StowerError(f"host port {port} is published twice")
                named[first].append(port)
                yield port


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text)) if text else ""
    except ValueError:
        raise StowerError(f"invalid IP address: {text[:60]!r}") from None
