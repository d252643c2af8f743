"""What an ordinary user's request may hold. An operator's is taken as it is."""

from collections.abc import Collection
from typing import Any

from stower.common.http.exchange import HttpError
from stower.common.model.protocol import HOST
from stower.common.model.values import replace
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import permissions
from stower.framework.api.translate.filters import Filters
from stower.framework.api.translate.forms import is_set
from stower.framework.core.model.policy import EVERYONE
from stower.framework.core.model.spec import Spec


def _names(text: str) -> frozenset[str]:
    return frozenset(text.casefold().split())


# Each is harmless, or is looked at by `policy` or `references`. A later engine's may be neither.
_CONFIG = _names(
    "Image Cmd Entrypoint Env Labels WorkingDir Hostname Domainname User Tty OpenStdin StdinOnce "
    "AttachStdin AttachStdout AttachStderr ExposedPorts Volumes Healthcheck ArgsEscaped OnBuild "
    "Shell StopSignal StopTimeout NetworkDisabled MacAddress HostConfig NetworkingConfig Name "
    "Platform"
)
HOST_CONFIG = _names(
    "NanoCpus CpuShares CpuQuota CpuPeriod CpusetCpus CpusetMems Memory MemoryReservation "
    "MemorySwap MemorySwappiness KernelMemory KernelMemoryTCP PidsLimit ShmSize StorageOpt Ulimits "
    "BlkioWeight BlkioWeightDevice BlkioDeviceReadBps BlkioDeviceWriteBps BlkioDeviceReadIOps "
    "BlkioDeviceWriteIOps RestartPolicy AutoRemove PortBindings PublishAllPorts Dns DnsOptions "
    "DnsSearch ExtraHosts GroupAdd ReadonlyRootfs Tmpfs Init Sysctls ConsoleSize ContainerIDFile "
    "Isolation CapDrop DeviceRequests Binds Mounts VolumesFrom VolumeDriver Links NetworkMode "
    "PidMode IpcMode UTSMode UsernsMode CgroupnsMode Privileged CapAdd Capabilities Devices "
    "DeviceCgroupRules SecurityOpt MaskedPaths ReadonlyPaths CgroupParent LogConfig Runtime "
    "OomScoreAdj OomKillDisable"
)
_MOUNT = _names("Type Source Target ReadOnly Consistency BindOptions VolumeOptions TmpfsOptions")
EXEC = _names(
    "Cmd Env User WorkingDir Privileged Tty ConsoleSize AttachStdin AttachStdout AttachStderr "
    "Detach DetachKeys Container"
)
VOLUME = _names("Name Driver DriverOpts Labels")
NETWORK = _names(
    "Name Driver Labels IPAM Options Internal Attachable CheckDuplicate EnableIPv4 EnableIPv6 Scope"
)
BUILD = _names(
    "t dockerfile q nocache pull rm forcerm memory memswap cpushares cpusetcpus cpusetmems "
    "cpuperiod cpuquota buildargs shmsize squash labels networkmode platform target cachefrom "
    "extrahosts version buildid cgroupparent remote ulimits"
)


def owned(context: RequestContext, spec: Spec) -> Spec:
    if (user := context.user) is None:
        return spec
    if spec.user != user:
        raise HttpError(403, "label stower.user: only an operator may act for another user")
    check_priority(context, spec.priority, "label stower.priority")
    affinities = tuple(replace(rule, user=user) for rule in spec.affinities)
    return replace(spec, confined=True, affinities=affinities)


def check_priority(context: RequestContext, priority: int, place: str) -> None:
    if (user := context.user) is None:
        return
    ceilings = context.settings.max_priorities
    if priority > (ceiling := ceilings.get(user, ceilings.get(EVERYONE, 0))):
        raise HttpError(
            403,
            f"{place}: the highest for {user} is {ceiling}; "
            "an operator can raise that with max_priorities",
        )


def check_host_image(context: RequestContext, spec: Spec) -> None:
    """A plain process runs as its executor's account, which may hold the cluster's keys."""
    if spec.image == HOST and spec.confined and context.user is not None:
        permissions.require("host-processes", "the image 'host'", context.allowed)
        context.noted["permitted"] = ["the image 'host'"]


def may_be_chosen(context: RequestContext, filters: Filters, spec: Spec) -> bool:
    """Compose takes every container with its project's label for its own, and may remove it.

    So a filter by a project's name leaves out the projects of other users, even for an operator.
    A container that an operator has made for another user counts as the operators'.
    """
    if spec.user == context.caller.name or not filters.names_project:
        return True
    return spec.is_private and not spec.confined


def check_options(body: dict[str, Any]) -> None:
    check_known(body, _CONFIG)
    check_known(body["HostConfig"], HOST_CONFIG)
    for mount in body["HostConfig"].get("Mounts") or ():
        check_known(mount, _MOUNT)


def check_known(options: dict[str, Any], known: Collection[str]) -> None:
    """Refuse unknown options. Empty ones are taken out, since even those may mean something."""
    for name in [name for name in options if name.casefold() not in known]:
        if is_set(options.pop(name)):
            raise HttpError(
                403, f"{name[:80]} is for operators only, since Stower cannot tell that it is safe"
            )
