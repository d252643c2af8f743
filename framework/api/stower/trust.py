"""The routes that renew and revoke certificates."""

import contextlib

from stower.common.config.settings import parse_name
from stower.common.errors import StowerError, unknown
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.trust.identity import ANY_NODE, REVOCABLE
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.stower.cluster import once
from stower.framework.core.model.events import RevokeCertificates


async def renew(context: RequestContext, request: Request) -> Response:
    if not isinstance(request.peer, bytes):
        raise StowerError("there is no certificate to renew on a Unix socket")
    pem = context.app.home.authority.renew(request.peer, context.reactor.seconds())
    return Response.of({"pem": pem.decode()})


async def revoke(context: RequestContext, request: Request) -> Response:
    kind, name = request.text("kind"), request.text("name")
    if not context.app.home.secured:
        raise StowerError("this cluster has no certificates: it was not made by `stower init`")
    if kind not in REVOCABLE:
        raise unknown("kind", kind, REVOCABLE)
    if kind == "token" and name:
        raise StowerError("tokens are revoked all together, so give no name")
    if (kind, name) == ("framework", context.settings.name):
        raise StowerError(f"{name} is the cluster's own framework")
    await context.ask(RevokeCertificates(kind, ANY_NODE if kind == "token" else parse_name(name)))
    context.reactor.callLater(0.1, context.app.cut_revoked)  # Our caller's answer goes out first.
    queries = context.queries
    if kind == "user":
        return Response.of({"containers": len(queries.containers.of_user(name)), "warning": ""})
    is_node = kind == "node"

    def has_settled() -> bool:
        is_connected = is_node and queries.nodes.is_ready(name)
        is_under_way = queries.has_unconfirmed_revocations() or is_connected
        return not (is_under_way and queries.nodes.cluster().complete)

    with contextlib.suppress(HttpError):
        await once(context, has_settled, seconds=3)
    warning = ""
    if queries.has_unconfirmed_revocations():
        warning = "the master is unreachable; this holds from the moment that it is back"
    elif is_node and not queries.nodes.info(name):
        warning = f"no node named {name} has been seen"
    elif is_node and queries.nodes.is_ready(name):
        warning = f"{name} is still connected: it needs no certificate, or can make its own"
    containers = queries.containers.on_node(name) if is_node else []
    return Response.of({"containers": len(containers), "warning": warning})
