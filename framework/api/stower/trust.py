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
    core = context.core
    if kind == "user":
        return Response.of({"containers": len(core.registry.of_user(name)), "warning": ""})
    account = core.ledger.accounts.get(name) if kind == "node" else None
    with contextlib.suppress(HttpError):
        await once(
            context,
            lambda: (
                not core.ledger.complete
                or not (core.revoked.is_pending() or (account and account.ready))
            ),
            seconds=3,
        )
    warning = ""
    if core.revoked.is_pending():
        warning = "the master is unreachable; this holds from the moment that it is back"
    elif kind == "node" and not (account and account.node):
        warning = f"no node named {name} has been seen"
    elif account and account.ready:
        warning = f"{name} is still connected: it needs no certificate, or can make its own"
    return Response.of({"containers": len(account.residents) if account else 0, "warning": warning})
