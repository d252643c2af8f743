"""Ping, version, info, events and health."""

import itertools
import platform
import time
from collections import Counter

from stower.common import VERSION
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.http.exchange import (
    Request,
    Response,
    Version,
    read_version,
    show_version,
)
from stower.common.model.resources import WHOLE
from stower.common.service.health import STORE_WARNING
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import blanks
from stower.framework.core.model.status import Phase
from stower.framework.drivers.abilities import Feature

OLDEST_API, NEWEST_API = (1, 24), (1, 51)
_MOST_NODES_IN_INFO = 50
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def api_version(context: RequestContext) -> Version:
    """Return the oldest engine's version, so that clients refuse what a node would ignore."""
    engines = context.queries.nodes.api_versions()
    return min([NEWEST_API, *map(read_version, engines)])


def check_version(asked: Version | None) -> None:
    """Some clients read the version to fall back to from these messages, which are an engine's."""
    if asked and asked > NEWEST_API:
        raise StowerError(
            f"client version {show_version(asked)} is too new. "
            f"Maximum supported API version is {show_version(NEWEST_API)}"
        )
    if asked and asked < OLDEST_API:
        raise StowerError(
            f"client version {show_version(asked)} is too old. "
            f"Minimum supported API version is {show_version(OLDEST_API)}, "
            "please upgrade your client to a newer version"
        )


async def ping(context: RequestContext, request: Request) -> Response:
    headers = {
        "api-version": show_version(api_version(context)),
        # Clients with buildx use BuildKit anyway. This steers older ones to the classic builder.
        "builder-version": "1",
        "cache-control": "no-cache, no-store, must-revalidate",
        "content-type": "text/plain; charset=utf-8",
        "pragma": "no-cache",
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
        **dict.fromkeys(("GitCommit", "GoVersion", "BuildTime"), ""),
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
        | {"Experimental": False}
    )


async def info(context: RequestContext, request: Request) -> Response:
    has_engines = context.abilities.has(Feature.IMAGES)
    engine = await context.app.engine_info.current() if has_engines else {}
    queries = context.queries
    cluster, phases = queries.nodes.cluster(), queries.containers.count_by_phase()
    total = cluster.capacity
    names = itertools.islice(queries.nodes.names(), _MOST_NODES_IN_INFO)
    if context.user is not None:
        phases = Counter((each.phase, each.status.paused) for each in context.containers())
    queued, paused = phases[Phase.QUEUED, False], phases[Phase.RUNNING, True]
    running = phases[Phase.RUNNING, False]
    status = [
        ["Queued", str(queued)],
        ["Nodes", str(cluster.nodes)],
        ["Ready nodes", str(cluster.ready_nodes)],
    ] + [
        [f" {node.info.name}", f"{node.state}; {node.used} of {node.info.capacity}"]
        for node in filter(None, map(queries.nodes.status, names))
    ]
    # A client warns of each of these that is false. Whether they hold is each node's to say.
    abilities = (
        "MemoryLimit SwapLimit CpuCfsPeriod CpuCfsQuota CPUShares CPUSet PidsLimit IPv4Forwarding "
        "BridgeNfIptables BridgeNfIp6tables OomKillDisable"
    )
    return Response.of(
        blanks.filled(engine, blanks.INFO)
        | {
            "ID": context.settings.name,
            "Name": context.settings.name,
            "ServerVersion": VERSION,
            "Containers": phases.total(),
            "ContainersRunning": running,
            "ContainersPaused": paused,
            "ContainersStopped": phases.total() - running - paused,
            "Images": len(
                {queries.images.ids(name)[0] for name in context.images().all_tags().values()}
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
            "Warnings": _warnings(context),
        }
        | dict.fromkeys(abilities.split(), True)
    )


def _warnings(context: RequestContext) -> list[str]:
    warnings = []
    if not (cluster := context.queries.nodes.cluster()).connected:
        warnings.append(f"WARNING: {cluster.trouble}")
    if text := context.app.store_warning():
        warnings.append(f"{STORE_WARNING}{text}")
    return warnings


async def events(context: RequestContext, request: Request) -> Response:
    return context.app.events.stream(context.reactor, request, context.viewer)


async def health(context: RequestContext, request: Request) -> Response:
    return await context.app.health.serve(request)
