"""The fields that an engine always gives, each with the value that it has when it is not set.

Clients index these fields without looking, so an answer that no engine has made needs them too.
"""

from typing import Any

from stower.common.docker.times import NEVER

Json = dict[str, Any]


def filled(found: Json, blank: Json) -> Json:
    """Return a copy of `found` in which each missing or null field of `blank` is filled in."""
    result = dict(found)
    for name, value in blank.items():
        if isinstance(value, dict):
            given = found.get(name)
            result[name] = filled(given if isinstance(given, dict) else {}, value)
        elif found.get(name) is None:
            result[name] = value
    return result


def _each(names: str, value: object) -> Json:
    return dict.fromkeys(names.split(), value)


_ADDRESSES = {
    **_each("EndpointID Gateway IPAddress IPv6Gateway GlobalIPv6Address MacAddress", ""),
    **_each("IPPrefixLen GlobalIPv6PrefixLen", 0),
}
ENDPOINT: Json = {
    **_each("IPAMConfig Links Aliases DriverOpts DNSNames", None),
    "NetworkID": "",
    "GwPriority": 0,
    **_ADDRESSES,
}
_CONFIG = {
    **_each("Hostname Domainname User WorkingDir", ""),
    **_each("AttachStdin AttachStdout AttachStderr Tty OpenStdin StdinOnce", False),
    **_each("Env Cmd Entrypoint Volumes OnBuild", None),
}
_HOST_CONFIG = {
    **_each("ContainerIDFile VolumeDriver Runtime Isolation CpusetCpus CpusetMems", ""),
    **_each("Cgroup CgroupParent CgroupnsMode IpcMode PidMode UTSMode UsernsMode", ""),
    **_each("Privileged PublishAllPorts ReadonlyRootfs OomKillDisable", False),
    **_each("NanoCpus CpuShares CpuPeriod CpuQuota CpuRealtimePeriod CpuRealtimeRuntime", 0),
    **_each("CpuCount CpuPercent Memory MemoryReservation MemorySwap ShmSize OomScoreAdj", 0),
    **_each("BlkioWeight IOMaximumIOps IOMaximumBandwidth", 0),
    **_each("Binds VolumesFrom PortBindings Links Dns DnsOptions DnsSearch ExtraHosts", None),
    **_each("CapAdd CapDrop GroupAdd SecurityOpt MaskedPaths ReadonlyPaths Ulimits", None),
    **_each("Devices DeviceCgroupRules DeviceRequests MemorySwappiness PidsLimit", None),
    **_each("BlkioWeightDevice BlkioDeviceReadBps BlkioDeviceWriteBps", None),
    **_each("BlkioDeviceReadIOps BlkioDeviceWriteIOps", None),
    "ConsoleSize": (0, 0),
    "NetworkMode": "default",
    "LogConfig": {"Type": "json-file", "Config": {}},
}
CONTAINER: Json = {
    **_each("ResolvConfPath HostnamePath HostsPath LogPath Driver", ""),
    **_each("MountLabel ProcessLabel AppArmorProfile", ""),
    "Platform": "linux",
    "ExecIDs": None,
    "GraphDriver": {"Name": "", "Data": None},
    "Config": _CONFIG,
    "HostConfig": _HOST_CONFIG,
    "NetworkSettings": {
        **_each("Bridge SandboxID SandboxKey LinkLocalIPv6Address", ""),
        **_each("SecondaryIPAddresses SecondaryIPv6Addresses", None),
        "HairpinMode": False,
        "LinkLocalIPv6PrefixLen": 0,
        **_ADDRESSES,
    },
}
SIZES: Json = _each("SizeRw SizeRootFs", 0)
MOUNT: Json = {**_each("Source Destination Mode Propagation", ""), "RW": True}

EXEC: Json = {
    **_each("OpenStdin OpenStdout OpenStderr CanRemove", False),
    **_each("ContainerID DetachKeys", ""),
    "Pid": 0,
    "ProcessConfig": {"tty": False, "privileged": False, "entrypoint": "", "arguments": ()},
}

_CPU_STATS = {
    "cpu_usage": _each("total_usage usage_in_kernelmode usage_in_usermode", 0),
    "throttling_data": _each("periods throttled_periods throttled_time", 0),
}
STATS: Json = {
    **_each("read preread", NEVER),
    **_each("pids_stats storage_stats memory_stats", {}),
    **_each("cpu_stats precpu_stats", _CPU_STATS),
    "num_procs": 0,
    "blkio_stats": _each(
        "io_service_bytes_recursive io_serviced_recursive io_queue_recursive sectors_recursive "
        "io_service_time_recursive io_wait_time_recursive io_merged_recursive io_time_recursive",
        None,
    ),
}

INFO: Json = {
    **_each("LoggingDriver CgroupDriver CgroupVersion DefaultRuntime InitBinary Isolation", ""),
    **_each("OSVersion DockerRootDir HttpProxy HttpsProxy NoProxy ProductLicense", ""),
    **_each("Debug ExperimentalBuild LiveRestoreEnabled KernelMemoryTCP", False),
    **_each("NFd NGoroutines NEventsListener", 0),
    **_each("Labels SecurityOptions GenericResources CDISpecDirs DefaultAddressPools", ()),
    **_each("ContainerdCommit RuncCommit InitCommit", {"ID": "", "Expected": ""}),
    "Runtimes": {},
    "Plugins": _each("Volume Network Authorization Log", ()),
    "RegistryConfig": {"IndexConfigs": {}, "InsecureRegistryCIDRs": (), "Mirrors": ()},
    "Swarm": {
        **_each("NodeID NodeAddr Error", ""),
        "LocalNodeState": "inactive",
        "ControlAvailable": False,
        "RemoteManagers": None,
    },
}
