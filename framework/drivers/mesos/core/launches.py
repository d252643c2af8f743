"""Builds the TaskInfo for a task.

An agent gives a command's environment to its executor too, which runs on the host and often as
root. So a user's variables for a container are never put in the command's environment.
"""

from collections.abc import Mapping
from typing import Any

from stower.common.docker.words import words
from stower.common.errors import Unsupported
from stower.common.model.protocol import HOST, Task
from stower.framework.core.model.spec import Spec
from stower.framework.drivers.foreign.core.container_config import ContainerConfig, allow_only
from stower.framework.drivers.mesos.core.messages import Json
from stower.framework.drivers.mesos.core.room import in_thousandths

COMMAND_OPTIONS = "Cmd Entrypoint Env NetworkMode".split()
GPU_OPTIONS = [*COMMAND_OPTIONS, "Binds"]
OPTIONS = [
    *GPU_OPTIONS,
    *"WorkingDir Hostname User PortBindings Privileged ReadonlyRootfs CapAdd CapDrop".split(),
]
MOST_PROCESSES = 16_384  # Mesos bounds no container's processes by itself.
_NETWORKS = {"default": "BRIDGE", "bridge": "BRIDGE", "host": "HOST", "none": "NONE"}


def check_options(given: list[str], body: Mapping[str, Any], spec: Spec) -> None:
    allow_only(given, OPTIONS)
    config = ContainerConfig.checked(body)
    config.check()
    if (network := config.HostConfig.NetworkMode or "default") not in _NETWORKS:
        raise Unsupported(f"--network {network[:80]}")
    if any(each.address not in ("", "0.0.0.0") for each in config.ports()):
        raise Unsupported("a port that is published on one address")
    if spec.image == HOST:
        allow_only(given, COMMAND_OPTIONS, " for the image 'host'")
    elif spec.resources.milli_gpus or any(each.resources.milli_gpus for each in spec.flavors):
        allow_only(given, GPU_OPTIONS, " with GPUs")
        if network != "host":
            raise Unsupported("GPUs without --network host")
        if config.Env and not any(config.command()):
            raise Unsupported("-e with GPUs, unless a command is given")


def task_info(task: Task, agent: str, resources: list[Json]) -> Json:
    config = ContainerConfig.of(task.config)
    amounts = in_thousandths(task.claim.resources)
    command: Json = {"shell": False}
    info: Json = {
        "name": task.alias,
        "task_id": {"value": task.id},
        "agent_id": {"value": agent},
        "resources": resources,
        # Without limits, Mesos would enforce the reservation, which is small by default.
        "limits": {
            name: {"value": amounts[name] / 1000 if is_limit else "Infinity"}
            for name, is_limit in zip(("cpus", "mem"), config.limits(task), strict=True)
            if amounts[name]
        },
        "kill_policy": kill_policy(config.grace),
        "command": command,
    }
    entry, arguments = config.command()
    volumes = [
        {"host_path": source, "container_path": target, "mode": "RO" if read_only else "RW"}
        for source, target, read_only in config.binds()
    ]
    if task.image != HOST and not amounts["gpus"]:
        command["arguments"] = [*entry[1:], *arguments]
        info["container"] = _docker(task, config, entry[:1]) | {"volumes": volumes}
        return info
    whole = [*entry, *arguments]
    env = config.environment(task)
    if task.image != HOST and config.Env:
        whole, env = ["env", "--", *map("=".join, env.items()), *whole], {}
    command["environment"] = {"variables": [{"name": k, "value": v} for k, v in env.items()]}
    if whole:
        command |= {"value": whole[0], "arguments": whole}
    if task.image != HOST:  # Only Mesos's own containerizer hands out GPUs.
        image = {"type": "DOCKER", "docker": {"name": task.image}}
        info["container"] = {"type": "MESOS", "mesos": {"image": image}, "volumes": volumes}
    return info


def kill_policy(grace: int) -> Json:
    return {"grace_period": {"nanoseconds": grace * 10**9}}


def _docker(task: Task, config: ContainerConfig, entry: list[str]) -> Json:
    host = config.HostConfig
    parameters = [
        *(("entrypoint", program) for program in entry),
        *(("env", "=".join(pair)) for pair in config.environment(task).items()),
        ("pids-limit", str(MOST_PROCESSES)),
        ("workdir", config.WorkingDir),
        ("user", config.User),
        ("read-only", "true" if host.ReadonlyRootfs else ""),
        *(("cap-add", name) for name in words(host.CapAdd)),
        *(("cap-drop", name) for name in words(host.CapDrop)),
    ]
    docker = {
        "image": task.image,
        "network": _NETWORKS[host.NetworkMode or "default"],
        "privileged": bool(host.Privileged),
        "parameters": [{"key": key, "value": value} for key, value in parameters if value],
        "port_mappings": [
            {"host_port": each.host, "container_port": each.inside, "protocol": each.protocol}
            for each in config.ports()
        ],
    }
    return {"type": "DOCKER", "docker": docker} | (
        {"hostname": config.Hostname} if config.Hostname else {}
    )
