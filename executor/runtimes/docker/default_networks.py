"""Gives each user a network of their own on an engine, in place of its default bridge.

An engine lets nothing pass between two networks but published ports. A user's network is made with
their first container, and is removed once it has been idle for a while.
"""

import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network
from typing import Any

from twisted.internet.defer import DeferredLock

from stower.common.docker import labels
from stower.common.http.exchange import HttpError, Request, fetch
from stower.common.model.protocol import Fault, Node
from stower.common.runtime.waiting import Reactor
from stower.executor.runtimes import LaunchError
from stower.executor.runtimes.docker.bridge import (
    BRIDGE,
    default_network_name,
    free_subnet,
    is_default_network,
    with_links,
)
from stower.executor.runtimes.docker.engine import Engine

log = logging.getLogger(__name__)

Json = dict[str, Any]

_BLOCK_LABEL = "stower.block"  # The network's subnet is a part of this block of addresses.
# This block is used only if the engine's pools are empty. RFC 2544 keeps it off the Internet.
_SPARE_BLOCK = IPv4Network("198.18.0.0/15")
_ATTEMPTS = 4  # Another client of the engine may take a subnet just before we do.
# What the machine's owner has set for the default bridge holds for the users' networks too.
_INHERITED_OPTIONS = [
    f"com.docker.network.{name}"
    for name in (
        "driver.mtu",
        "bridge.enable_icc",
        "bridge.enable_ip_masquerade",
        "bridge.host_binding_ipv4",
    )
]
_CHOOSES_IPV6_SUBNETS = (1, 46)  # From this version of the API on, an engine needs no IPv6 pool.


class DefaultNetworks:
    def __init__(self, reactor: Reactor, engine: Engine, node: Node, idle_seconds: float) -> None:
        self._reactor = reactor
        self._engine = engine
        self._node = node
        self._idle_seconds = idle_seconds
        self.bridge_id = ""
        self._ids: dict[str, str] = {}  # These networks are known to exist. The key is the name.
        self._last_used: dict[str, float] = {}  # This has all of the node's networks, by name.
        self._holders: Counter[str] = Counter()
        self._lock = DeferredLock()

    def name_for(self, user: str) -> str:
        return default_network_name(self._node.instance, user)

    def on_listed(self, networks: list[Json]) -> None:
        """Take note of the engine's networks. The machine's owner may have pruned some of ours."""
        ids = {each["Name"]: each["Id"] for each in networks}
        self.bridge_id = ids.get(BRIDGE, "")
        self._ids = {name: each for name, each in self._ids.items() if ids.get(name) == each}
        for network in networks:
            # This goes by the node's name, so that what an earlier instance left is removed too.
            is_ours = (network.get("Labels") or {}).get(labels.NODE) == self._node.name
            if is_ours and is_default_network(network["Name"]):
                self._last_used.setdefault(network["Name"], self._reactor.seconds())

    async def provide(self, user: str) -> str:
        """Return the name of a user's network. The engine is asked only if it may lack that."""
        name = self.name_for(user)
        if name not in self._ids:
            async with self._lock:
                if name not in self._ids:
                    self._ids[name] = await self._find_or_create(name, user)
        self._last_used[name] = self._reactor.seconds()
        return name

    @contextlib.contextmanager
    def kept(self, name: str) -> Iterator[None]:
        """Keep a network while nothing runs on it, as between the steps of a build."""
        self._holders += Counter([name])
        try:
            yield
        finally:
            self._holders -= Counter([name])

    async def before_start(
        self, engine_id: str, joined: Mapping[str, str], user: str, stays_on_bridge: bool
    ) -> None:
        """Put a stopped container on its user's network, unless it is on that already.

        The network may have been removed since the container last ran, and a container from an
        earlier release is on the engine's own bridge. `joined` has its networks' ids, by name.
        """
        if BRIDGE not in joined and self.name_for(user) not in joined:
            return
        name = await self.provide(user)
        if BRIDGE not in joined and joined[name] in ("", self._ids.get(name)):
            return
        found = await self._engine.call("GET", f"/containers/{engine_id}/json")
        networks = found["NetworkSettings"].get("Networks") or {}
        links = found["HostConfig"].get("Links") or networks.get(name, {}).get("Links")
        for former in networks.keys() & ({name} if stays_on_bridge else {BRIDGE, name}):
            leaving = {"Container": engine_id, "Force": True}
            await self._engine.call("POST", f"/networks/{former}/disconnect", leaving)
        await self.connect(engine_id, name, with_links({}, links))

    async def connect(self, engine_id: str, name: str, endpoint: Json) -> None:
        body = {"Container": engine_id, "EndpointConfig": endpoint}
        await self._engine.call("POST", f"/networks/{name}/connect", body)

    async def members(self) -> Json:
        """Return the running containers of all the users' networks, as an inspection lists them."""
        members: Json = {}
        for name in list(self._last_used):
            found = await self._engine.call_unless(404, "GET", f"/networks/{name}")
            members |= (found or {}).get("Containers") or {}
        return members

    async def remove_idle(self, at_once: bool = False) -> None:
        """Remove the networks on which nothing runs, and nothing has been started for a while."""
        for name in list(self._last_used):
            async with self._lock:
                now = self._reactor.seconds()
                is_idle = now - self._last_used.get(name, now) >= self._idle_seconds
                if (is_idle or at_once) and name not in self._holders:
                    await self._remove_if_empty(name)

    async def _remove_if_empty(self, name: str) -> None:
        self._ids.pop(name, None)  # From here on, a launch waits for the lock and looks again.
        self._last_used[name] = self._reactor.seconds()
        with contextlib.suppress(HttpError):  # Podman keeps the network of a stopped container.
            found = await self._engine.call_unless(404, "GET", f"/networks/{name}")
            if found and found.get("Containers"):
                self._ids[name] = found["Id"]
                return
            await self._engine.call_unless(404, "DELETE", f"/networks/{name}")
            self._last_used.pop(name, None)

    async def _find_or_create(self, name: str, user: str) -> str:
        for _ in range(_ATTEMPTS):
            listed = {each["Name"]: each for each in await self._engine.call("GET", "/networks")}
            if name in listed:
                return str(listed[name]["Id"])
            try:
                return await self._create(name, user, listed)
            except HttpError as error:
                failure = error
        raise LaunchError(f"cannot make a user's default network: {failure}", Fault.NODE)

    async def _create(self, name: str, user: str, listed: Mapping[str, Json]) -> str:
        block, subnet = await self._choose_subnet(listed)
        bridge = listed.get(BRIDGE, {})
        given = bridge.get("Options") or {}
        options = {option: given[option] for option in _INHERITED_OPTIONS if option in given}
        if self._engine.capabilities.is_podman:
            options["isolate"] = "strict"
        has_ipv6 = bool(bridge.get("EnableIPv6")) and self._engine.newest >= _CHOOSES_IPV6_SUBNETS
        body = {
            "Name": name,
            "Driver": "bridge",
            "CheckDuplicate": True,
            "EnableIPv6": has_ipv6,
            "IPAM": {"Driver": "default", "Config": [{"Subnet": str(subnet)}]},
            "Options": options,
            "Labels": {labels.NODE: self._node.name, labels.OWNER: user, _BLOCK_LABEL: str(block)},
        }
        created = await fetch(self._engine.request, Request.of("POST", "/networks/create", body))
        return str(created["Id"])

    async def _choose_subnet(self, listed: Mapping[str, Json]) -> tuple[IPv4Network, IPv4Network]:
        """Return a block of addresses, and a free part of it.

        An engine's default pools have only about 30 blocks, so the users' networks share them.
        """
        taken = [subnet for network in listed.values() for subnet in _subnets(network)]
        blocks = {
            IPv4Network(block)
            for name, network in listed.items()
            if is_default_network(name) and (block := (network["Labels"] or {}).get(_BLOCK_LABEL))
        }
        for block in sorted(blocks):
            if subnet := free_subnet(block, taken):
                return block, subnet
        block = await self._new_block()
        if subnet := free_subnet(block, taken):
            return block, subnet
        raise HttpError(500, "the engine has no addresses left")

    async def _new_block(self) -> IPv4Network:
        """Have the engine choose, since it knows its pools and avoids the machine's routes."""
        name = default_network_name(self._node.instance, secrets.token_hex())
        body = {"Name": name, "Labels": {labels.NODE: self._node.name}}
        try:
            await self._engine.call("POST", "/networks/create", body)
        except HttpError as error:
            log.warning("using %s for users' networks, since: %s", _SPARE_BLOCK, error)
            return _SPARE_BLOCK
        probe = await self._engine.call("GET", f"/networks/{name}")
        await self._engine.call("DELETE", f"/networks/{name}")
        return next(_subnets(probe), _SPARE_BLOCK)


def _subnets(network: Json) -> Iterator[IPv4Network]:
    for pool in (network.get("IPAM") or {}).get("Config") or ():
        if "." in (subnet := pool.get("Subnet") or "") and ":" not in subnet:
            yield IPv4Network(subnet, strict=False)
