"""A container's networks and mounts, as `ps` and `inspect` show them."""

from collections.abc import Iterator

from stower.common.docker.names import given_name
from stower.common.model.protocol import HOST, NETWORK, VOLUME
from stower.framework.api.translate import blanks
from stower.framework.api.translate.blanks import Json
from stower.framework.core.model.container import ContainerView
from stower.framework.core.queries.queries import Queries

_PROPAGATIONS = ("private", "rprivate", "shared", "rshared", "slave", "rslave")


def shown_name(queries: Queries, container: ContainerView, kind: str, name: str) -> str:
    """Return the name of a container's network or volume as the container's user writes it."""
    if (record := queries.shared.record((kind, name))) is None:
        return given_name(container.spec.user, name)
    return record.given_name


def asked_endpoints(networks: Json) -> Json:
    """Return the endpoints that a request has asked for, as an engine shows them before a start."""
    return {name: blanks.filled(each, blanks.ENDPOINT) for name, each in networks.items()}


def shown_endpoints(queries: Queries, container: ContainerView, endpoints: Json) -> Json:
    """The networks that we made get our ids, where the engine has its own."""
    shown = {}
    for name, endpoint in endpoints.items():
        if record := queries.shared.record((NETWORK, name)):
            endpoint["NetworkID"] = record.id
        shown[shown_name(queries, container, NETWORK, name)] = endpoint
    return shown


def asked_mounts(container: ContainerView, config: Json) -> list[Json]:
    """Return the mounts that a request has asked for.

    A volume has no source until it is on a node, and an anonymous one has no name either.
    """
    host = config.get("HostConfig") or {}
    driver = HOST if container.spec.image == HOST else host.get("VolumeDriver") or "local"
    anonymous = config.get("Volumes")
    mounts = [
        *(_volume("", path, driver) for path in (anonymous if isinstance(anonymous, dict) else ())),
        *_of_binds(host, driver),
        *_of_mounts(host, driver),
    ]
    claimed = dict(container.status.claimed)
    for mount in mounts:
        if mount.get("Name") in claimed:
            mount["Name"] = claimed[mount["Name"]]
    # Clients list the target of a bind in `Volumes` too, and the bind wins.
    return list({each["Destination"]: each for each in mounts}.values())


def _volume(name: str, target: str, driver: str) -> Json:
    return blanks.MOUNT | {"Type": VOLUME, "Name": name, "Destination": target, "Driver": driver}


def _from_node(kind: str, source: str, target: str, propagation: str) -> Json:
    fields = {"Type": kind, "Source": source, "Destination": target, "Propagation": propagation}
    return blanks.MOUNT | fields


def _of_binds(host: Json, driver: str) -> Iterator[Json]:
    for bind in host.get("Binds") or ():
        source, _, rest = bind.partition(":")
        target, _, mode = rest.partition(":")
        options = mode.split(",")
        if not target:
            mount = _volume("", source, driver)
        elif source.startswith("/"):
            propagation = next((each for each in options if each in _PROPAGATIONS), "")
            mount = _from_node("bind", source, target, propagation)
        else:
            mount = _volume(source, target, driver)
        yield mount | {"Mode": mode, "RW": "ro" not in options}


def _of_mounts(host: Json, driver: str) -> Iterator[Json]:
    for given in host.get("Mounts") or ():
        kind, source, target = (given.get(name) or "" for name in ("Type", "Source", "Target"))
        if kind == VOLUME:
            chosen = (given.get("VolumeOptions") or {}).get("DriverConfig") or {}
            mount = _volume(source, target, chosen.get("Name") or driver)
        else:
            propagation = (given.get("BindOptions") or {}).get("Propagation") or ""
            mount = _from_node(kind, source, target, propagation)
        yield mount | {"RW": not given.get("ReadOnly")}


def shown_mounts(queries: Queries, container: ContainerView, mounts: list[Json]) -> list[Json]:
    named = [
        each | {"Name": shown_name(queries, container, VOLUME, each["Name"])}
        if each.get("Name")
        else each
        for each in mounts
    ]
    if (data := container.spec.shared_data) is None:
        return named
    # The engine knows shared data only by where its executor has mounted it.
    return [each for each in named if each.get("Type") != "bind"] + [
        _from_node("bind", each.source, each.target, "rprivate")
        | {"Mode": "ro" if each.read_only else "rw", "RW": not each.read_only}
        for each in data.binds
    ]
