"""Ping, version, info, events and health."""

import itertools
import platform
import time
from collections import Counter

from stower.common import VERSION
from stower.common.docker.times import show_time
from stower.common.http.exchange import Request, Response, Version, read_version, show_version
from stower.common.model.resources import WHOLE
from stower.common.service.health import STORE_WARNING
from stower.framework.api.server.node_summary import node_state
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.container import Phase

OLDEST_API, NEWEST_API = (1, 24), (1, 51)
_MOST_NODES_IN_INFO = 50
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def api_version(context: RequestContext) -> Version:
    """That of the oldest engine, so that a client refuses an option that a node would ignore."""
    engines = filter(None, +context.core.ledger.api_versions)
    return min([NEWEST_API, *map(read_version, engines)])


async def ping(context: RequestContext, request: Request) -> Response:
    headers = {
        "api-version": show_version(api_version(context)),
        "builder-version": "1",  # Steers clients to the classic builder.
        "cache-control": "no-cache, no-store, must-revalidate",
        "content-type": "text/plain; charset=utf-8",
        "swarm": "inactive",
    }
    return Response(200, b"OK", headers)


async def version(context: RequestContext, request: Request) -> Response:
    facts = {
        "ApiVersion": show_version(api_version(context)),
        "MinAPIVersion": show_version(OLDEST_API),
        "Os": "linux",
        "Arch": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "KernelVersion": platform.release(),
    }
    component = {
        "Name": "Stower",
        "Version": VERSION,
        "Details": {"Driver": context.abilities.driver},
    }
    engine = {"Name": "Engine", "Version": VERSION, "Details": facts | {"Experimental": "false"}}
    return Response.of(
        {"Platform": {"Name": "Stower"}, "Version": VERSION, "Components": [engine, component]}
        | facts
    )


async def info(context: RequestContext, request: Request) -> Response:
    core = context.core
    nodes = ((each.node, each) for each in core.ledger.accounts.values() if each.node)
    total, phases = core.ledger.capacity, core.registry.phases
    if context.user is not None:
        phases = Counter((each.status.phase, each.status.paused) for each in context.containers())
    queued, paused = phases[Phase.QUEUED, False], phases[Phase.RUNNING, True]
    running = phases[Phase.RUNNING, False]
    status = [
        ["Queued", str(queued)],
        ["Nodes", str(core.ledger.api_versions.total())],
        ["Ready nodes", str(core.ledger.ready)],
    ] + [
        [f" {node.name}", f"{node_state(node, account)[0]}; {account.used} of {node.capacity}"]
        for node, account in itertools.islice(nodes, _MOST_NODES_IN_INFO)
    ]
    # A client warns of each of these that is false. Whether they hold is each node's to say.
    abilities = (
        "MemoryLimit SwapLimit CpuCfsPeriod CpuCfsQuota CPUShares CPUSet PidsLimit IPv4Forwarding "
        "BridgeNfIptables BridgeNfIp6tables OomKillDisable"
    )
    return Response.of(
        {
            "ID": context.settings.name,
            "Name": context.settings.name,
            "ServerVersion": VERSION,
            "Containers": phases.total(),
            "ContainersRunning": running,
            "ContainersPaused": paused,
            "ContainersStopped": phases.total() - running - paused,
            "Images": len(
                {each for ids in core.catalog.images.named.values() for each in ids.values()}
            ),
            "Driver": "stower",
            "DriverStatus": status,
            "NCPU": total.milli_cpus // WHOLE,
            "MemTotal": total.memory,
            "OSType": "linux",
            "OperatingSystem": "Stower",
            "Architecture": platform.machine(),
            "KernelVersion": platform.release(),
            "SystemTime": show_time(time.time()),
            "IndexServerAddress": "https://index.docker.io/v1/",
            "Swarm": {"LocalNodeState": "inactive"},
            "Labels": [],
            "Warnings": _warnings(context),
        }
        | dict.fromkeys(abilities.split(), True)
    )


def _warnings(context: RequestContext) -> list[str]:
    warnings = []
    if not context.core.ledger.connected:
        warnings.append(f"WARNING: {context.core.ledger.trouble}")
    if text := context.app.store_warning():
        warnings.append(f"{STORE_WARNING}{text}")
    return warnings


async def events(context: RequestContext, request: Request) -> Response:
    return context.app.events.stream(context.reactor, request, context.user)


async def health(context: RequestContext, request: Request) -> Response:
    return await context.app.health.serve(request)
