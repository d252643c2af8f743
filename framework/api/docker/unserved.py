"""The routes of features that Stower lacks, answered as by an engine that has them turned off.

Clients tell such an engine by the status and by the first words of the message.
"""

from stower.common.http.exchange import HttpError, Request, Response
from stower.common.text.units import printable
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate.filters import Filters

NO_SWARM = "Stower does not support swarm mode"
NOT_A_MANAGER = f"This node is not a swarm manager. {NO_SWARM}"
_OF_A_SWARM = ("swarm", "services", "tasks", "nodes", "secrets", "configs")
_NEW_PLUGIN = ("privileges", "pull", "create")
_PLUGIN_ACTIONS = ("json", "enable", "disable", "upgrade", "push", "set")


async def answer(context: RequestContext, request: Request) -> Response:
    """Answer a request that no route has matched."""
    kind, _, rest = request.path.removeprefix("/").partition("/")
    # An engine answers every OPTIONS, and cancels by id only a kind of build that we refuse.
    if request.method == "OPTIONS" or (request.method, request.path) == ("POST", "/build/cancel"):
        return Response(200)
    if kind in _OF_A_SWARM:
        raise _about_swarm(request.path)
    if kind == "plugins":
        return _about_plugins(request, rest)
    if kind == "volumes" and request.method == "PUT":
        message = "volume update only valid for cluster volumes, but swarm is unavailable"
        raise HttpError(503, message)
    if kind == "containers" and rest.endswith("/checkpoints"):
        return await checkpoints(context, request)
    if kind == "containers" and rest.endswith("/attach/ws"):
        context.find(rest.removesuffix("/attach/ws"))
        raise HttpError(501, "Stower does not support attaching over a WebSocket")
    if kind == "stower":  # The client may be of a later release than this framework.
        path = printable(request.path[:200])
        raise HttpError(404, f"Stower does not serve {request.method} {path}")
    raise HttpError(404, "page not found")


async def checkpoints(context: RequestContext, request: Request, *_: str) -> Response:
    raise HttpError(
        501, "This experimental feature is disabled: Stower does not support checkpoints"
    )


def _about_swarm(path: str) -> HttpError:
    if path in ("/swarm/init", "/swarm/join"):
        return HttpError(501, NO_SWARM)
    if path == "/swarm/leave":
        return HttpError(503, "This node is not part of a swarm")
    return HttpError(503, NOT_A_MANAGER)


def _about_plugins(request: Request, rest: str) -> Response:
    if not rest:
        Filters(request, ("capability", "enabled"))
        return Response.of([])
    if rest in _NEW_PLUGIN:
        raise HttpError(501, "Stower does not support plugins")
    name, _, action = rest.rpartition("/")
    if request.method == "DELETE" or action not in _PLUGIN_ACTIONS:
        name = rest
    raise HttpError(404, f'plugin "{printable(name[:200])}" not found')
