"""Builds the manifest of a task's pod."""

import re
from collections.abc import Mapping
from typing import Any

from stower.common.config.settings import KubernetesSettings
from stower.common.docker.words import words
from stower.common.errors import Unsupported
from stower.common.model.protocol import Task
from stower.common.model.resources import WHOLE
from stower.framework.core.model.spec import Spec
from stower.framework.drivers.foreign.core.container_config import ContainerConfig, allow_only
from stower.framework.drivers.kubernetes.core.network_policies import (
    policies,
    port_name,
    user_label,
)
from stower.framework.drivers.kubernetes.core.objects import (
    CONTAINER,
    MAIN,
    OWNER,
    TASK,
    USER,
    pod_name,
)

Json = dict[str, Any]

OPTIONS = (
    "Cmd Entrypoint Env WorkingDir Hostname User Tty OpenStdin StdinOnce NetworkMode PortBindings "
    "Binds Privileged ReadonlyRootfs CapAdd CapDrop"
).split()
# Pods tolerate these taints. Otherwise the cluster would evict them from an unreachable node after
# five minutes, though they may still be running.
_UNREACHABLE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def check_options(given: list[str], body: Mapping[str, Any], spec: Spec) -> None:
    allow_only(given, OPTIONS)
    config = ContainerConfig.checked(body)
    if (network := config.HostConfig.NetworkMode or "default") not in ("default", "bridge", "host"):
        raise Unsupported(f"--network {network[:80]}")
    if config.User and not re.fullmatch("[0-9]{1,9}(:[0-9]{1,9})?", config.User):
        raise Unsupported("--user with a name; give UID[:GID]")
    config.check()


def manifest(task: Task, node: str, owner: str, settings: KubernetesSettings) -> Json:
    config = ContainerConfig.of(task.config)
    binds = {f"bind-{number}": bind for number, bind in enumerate(config.binds())}
    command, arguments = config.command()
    container = {
        "name": MAIN,
        "image": task.image,
        "imagePullPolicy": "IfNotPresent",
        "command": list(map(_literal, command)),
        "args": list(map(_literal, arguments)),
        "env": [{"name": k, "value": _literal(v)} for k, v in config.environment(task).items()],
        "workingDir": config.WorkingDir,
        "tty": config.Tty,
        "stdin": config.OpenStdin,
        "stdinOnce": config.StdinOnce,
        "resources": _resources(task, config, settings.gpu_resource),
        "ports": [
            {
                "name": port_name(port.protocol, position),
                "hostIP": port.address,
                "hostPort": port.host,
                "containerPort": port.inside,
                "protocol": port.protocol.upper(),
            }
            for position, port in enumerate(config.ports())
        ],
        "volumeMounts": [
            {"name": name, "mountPath": bind.target, "readOnly": bind.read_only}
            for name, bind in binds.items()
        ],
        "securityContext": _security(config),
    }
    spec = {
        "containers": [_without_empty(container)],
        "runtimeClassName": _runtime_class(task, settings),
        "hostname": config.Hostname,
        "hostNetwork": config.HostConfig.NetworkMode == "host",
        "volumes": [{"name": name, "hostPath": {"path": b.source}} for name, b in binds.items()],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod_name(task.container, task.id),
            "labels": {
                "app.kubernetes.io/managed-by": "stower",
                OWNER: owner,
                USER: user_label(task.user),
            },
            "annotations": {TASK: task.id, CONTAINER: task.container},
        },
        "spec": _without_empty(spec)
        | {
            "nodeName": node,
            "restartPolicy": "Never",
            # With 0, Kubernetes would not wait for the pod's process to end.
            "terminationGracePeriodSeconds": max(config.grace, 1),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "tolerations": [{"key": k, "operator": "Exists"} for k in sorted(settings.tolerate)]
            + [
                {"key": key, "operator": "Exists", "effect": "NoExecute"}
                for key in _UNREACHABLE_TAINTS
            ],
        },
    }


def network_policies(task: Task, owner: str) -> dict[str, Json]:
    ports = ContainerConfig.of(task.config).ports()
    return policies(owner, task.user, (port.protocol for port in ports))


def _runtime_class(task: Task, settings: KubernetesSettings) -> str:
    if task.claim.resources.milli_gpus and settings.gpu_runtime_class:
        return settings.gpu_runtime_class
    return settings.runtime_class


def _literal(text: str) -> str:
    """Escape a text for a kubelet, which expands $(NAME) and reads $$ as $."""
    return text.replace("$", "$$")


def _resources(task: Task, config: ContainerConfig, gpu: str) -> Json:
    claimed = task.claim.resources
    requests = {"cpu": f"{claimed.milli_cpus}m", "memory": str(claimed.memory)}
    limited = zip(requests.items(), config.limits(task), strict=True)
    limits = dict(pair for pair, is_limit in limited if is_limit)
    if claimed.milli_gpus:
        limits[gpu] = requests[gpu] = str(claimed.milli_gpus // WHOLE)
    return {"requests": requests, "limits": limits}


def _security(config: ContainerConfig) -> Json:
    host = config.HostConfig
    capabilities = {
        how: [name.upper().removeprefix("CAP_") for name in words(names)]
        for how, names in (("add", host.CapAdd), ("drop", host.CapDrop))
    }
    context = {
        "privileged": host.Privileged,
        "readOnlyRootFilesystem": host.ReadonlyRootfs,
        "capabilities": _without_empty(capabilities),
    }
    ids = map(int, config.User.split(":")) if config.User else ()
    return _without_empty(context) | dict(zip(("runAsUser", "runAsGroup"), ids, strict=False))


def _without_empty(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value}
