"""Translates between `bridge`, as a user names it, and that user's default network on an engine."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Network
from typing import Any

Json = dict[str, Any]

BRIDGE = "bridge"
BRIDGE_NAMES = ("", "default", BRIDGE)
_PREFIX = "stower-default-"
_NAME = re.compile(_PREFIX + "[0-9a-f]{24}")
# A Linux bridge has 1,024 ports, so a larger subnet would be of no use.
_PREFIX_LENGTH = 22
# An engine repeats these fields of the default bridge's endpoint at the top of NetworkSettings.
_REPEATED_FIELDS = (
    "EndpointID Gateway GlobalIPv6Address GlobalIPv6PrefixLen IPAddress IPPrefixLen IPv6Gateway "
    "MacAddress"
).split()


def default_network_name(instance: str, user: str) -> str:
    return _PREFIX + hashlib.sha256(f"{instance}/{user}".encode()).hexdigest()[:24]


def is_default_network(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def is_on_bridge(config: Json) -> bool:
    endpoints = (config.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    names = (config["HostConfig"].get("NetworkMode") or "", *endpoints)
    return any(name in BRIDGE_NAMES for name in names)


def with_default_network(config: Json, network: str) -> Json:
    """Put a create request on `network` wherever it asks for the bridge."""
    host = dict(config["HostConfig"])
    given = (config.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    endpoints = {network if name in BRIDGE_NAMES else name: each for name, each in given.items()}
    if (host.get("NetworkMode") or "") in BRIDGE_NAMES:
        host["NetworkMode"] = network
        endpoints[network] = with_links(endpoints.get(network) or {}, host.get("Links"))
    return config | {"HostConfig": host, "NetworkingConfig": {"EndpointsConfig": endpoints}}


def with_links(endpoint: Json, links: Iterable[str] | None) -> Json:
    """Off the engine's own bridge, a link is a name in DNS, and belongs to the endpoint."""
    pairs = [f"{target}:{alias}" for target, alias in read_links(links)]
    return endpoint | {"Links": pairs} if pairs else endpoint


def read_links(links: Iterable[str] | None) -> Iterator[tuple[str, str]]:
    """Yield each link's target and alias. An inspection writes them as /TARGET:/OWNER/ALIAS."""
    for link in links or ():
        target, _, alias = link.partition(":")
        yield target.lstrip("/"), (alias or target).rpartition("/")[2]


def joined_networks(inspection: Mapping[str, Any]) -> dict[str, str]:
    """Return the id of each network of a container, by name. An id may not be known yet."""
    networks = inspection["NetworkSettings"].get("Networks") or {}
    if networks:
        return {name: each.get("NetworkID") or "" for name, each in networks.items()}
    # An engine starts a container that has left all its networks on the one it was created with.
    mode = inspection["HostConfig"].get("NetworkMode") or ""
    return {BRIDGE if mode in BRIDGE_NAMES else mode: ""}


def shown_on_bridge(inspection: Json, bridge_id: str) -> Json:
    """Return an inspection as it would be if the user's default network were the bridge."""
    host, settings = dict(inspection["HostConfig"]), dict(inspection["NetworkSettings"])
    networks = dict(settings.get("Networks") or {})
    if is_default_network(host.get("NetworkMode") or ""):
        host["NetworkMode"] = BRIDGE
    for name in list(filter(is_default_network, networks)):
        endpoint = networks.pop(name)
        if links := list(read_links(endpoint.get("Links"))):
            host["Links"] = [f"/{target}:{inspection['Name']}/{alias}" for target, alias in links]
        unset = {field: None for field in ("Links", "Aliases", "DNSNames") if field in endpoint}
        networks[BRIDGE] = endpoint | unset | {"NetworkID": bridge_id}
        settings |= {f: endpoint[f] for f in _REPEATED_FIELDS if f in settings and f in endpoint}
        settings["Networks"] = networks
    return inspection | {"HostConfig": host, "NetworkSettings": settings}


def free_subnet(block: IPv4Network, taken: Iterable[IPv4Network]) -> IPv4Network | None:
    """Return the first part of a block of addresses that would do for one user's network."""
    overlapping = [each for each in taken if each.overlaps(block)]
    subnets = block.subnets(new_prefix=max(block.prefixlen, _PREFIX_LENGTH))
    return next((each for each in subnets if not any(map(each.overlaps, overlapping))), None)
