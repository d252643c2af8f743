"""Every route of the API, in one table."""

import functools
from collections.abc import Awaitable, Callable

from stower.common import VERSION
from stower.common.errors import StowerError
from stower.common.http.exchange import Handler, HttpError, Request, Response, show_version
from stower.common.http.router import Router
from stower.common.units import printable
from stower.framework.docker_api import cluster, containers, listing, output, system
from stower.framework.docker_api.gateway import Gateway

HEADERS = {"server": f"Stower/{VERSION}", "ostype": "linux", "docker-experimental": "false"}

ROUTES: dict[str, Callable[..., Awaitable[Response]]] = {
    "GET /_ping": system.ping,
    "HEAD /_ping": system.ping,
    "GET /version": system.version,
    "GET /info": system.info,
    "GET /events": system.events,
    "GET /containers/json": listing.list_containers,
    "POST /containers/create": containers.create_container,
    "POST /containers/{}/start": containers.start,
    "POST /containers/{}/wait": containers.wait,
    "POST /containers/{}/attach": output.attach,
    "GET /containers/{}/json": containers.inspect,
    "GET /containers/{}/logs": output.logs,
    "POST /containers/{}/stop": containers.stop,
    "POST /containers/{}/restart": containers.restart,
    "POST /containers/{}/kill": containers.kill,
    "POST /containers/{}/rename": containers.rename,
    "DELETE /containers/{}": containers.remove,
    "GET /stower/v1/nodes": cluster.nodes,
    "GET /stower/v1/offers": cluster.offers,
    "GET /stower/v1/queue": cluster.queue,
}


def handler(gateway: Gateway) -> Handler:
    bound = {route: functools.partial(serve, gateway) for route, serve in ROUTES.items()}
    router = Router(bound, otherwise=_not_served)

    async def handle(request: Request) -> Response:
        if request.version and not system.OLDEST_API <= request.version <= system.NEWEST_API:
            raise StowerError(
                f"client version {show_version(request.version)} is not supported: Stower speaks "
                f"API {show_version(system.OLDEST_API)} to {show_version(system.NEWEST_API)}"
            )
        return await router(request)

    return handle


async def _not_served(request: Request) -> Response:
    raise HttpError(404, f"Stower does not serve {request.method} {printable(request.path[:200])}")
