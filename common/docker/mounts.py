"""The named volumes in a container's HostConfig, which has two ways to write them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stower.common.model.protocol import VOLUME

Json = dict[str, Any]

# A framework asks a node here whether the node could make a container's binds.
BIND_CHECK_PATH = "/stower/bind-check"


class Mount(NamedTuple):
    name: str
    target: str
    writes: bool
    config: Json  # The volume is created with this config if it does not exist.


def named_volumes(host: Json) -> Iterator[Mount]:
    for bind in host.get("Binds") or ():
        source, *rest = bind.split(":", 2)
        if rest and not source.startswith("/"):
            writes = "ro" not in ",".join(rest[1:]).split(",")
            yield Mount(source, rest[0], writes, {"Driver": host.get("VolumeDriver") or "local"})
    for mount in host.get("Mounts") or ():
        if mount.get("Type") == VOLUME and mount.get("Source"):
            options = mount.get("VolumeOptions") or {}
            driver = options.get("DriverConfig") or {}
            config = {
                "Driver": driver.get("Name") or "local",
                "DriverOpts": driver.get("Options"),
                "Labels": options.get("Labels"),
            }
            yield Mount(
                mount["Source"], mount.get("Target") or "", not mount.get("ReadOnly"), config
            )


def with_volumes_renamed(host: Json, names: Mapping[str, str]) -> Json:
    binds = (bind.partition(":") for bind in host.get("Binds") or ())
    return host | {
        "Binds": [names.get(source, source) + colon + rest for source, colon, rest in binds],
        "Mounts": [
            each | {"Source": names[each["Source"]]} if each.get("Source") in names else each
            for each in host.get("Mounts") or ()
        ],
    }
