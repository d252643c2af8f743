"""The routes that show, renew and revoke certificates."""

import contextlib
import os
from collections import Counter
from typing import Any

from stower.common.config.parsers import parse_name
from stower.common.config.paths import login_name
from stower.common.docker.times import show_time
from stower.common.errors import StowerError, unknown
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import Account
from stower.common.trust import roster
from stower.common.trust.identity import ANY_NODE, REVOCABLE, Role
from stower.common.trust.roster import Grant
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.stower.cluster import once
from stower.framework.api.translate.shared_data import declared_for
from stower.framework.core.model.events import RevokeCertificates


async def renew(context: RequestContext, request: Request) -> Response:
    if not isinstance(request.peer, bytes):
        raise StowerError("there is no certificate to renew on a Unix socket")
    home = context.app.home
    pem = home.authority.renew(request.peer, context.reactor.seconds())
    home.note_holder(home.identify(pem))
    trusted = home.authority.trusted_by(context.caller.role)
    return Response.of({"pem": pem.decode(), "authority": trusted.decode()})


async def whoami(context: RequestContext, request: Request) -> Response:
    caller, identity = context.caller, context.caller.identity
    answer: dict[str, object] = {"name": caller.name, "role": caller.role.value}
    answer["via"] = "tls" if identity else "socket"
    answer["expires"] = show_time(identity.expires) if identity else None
    answer["renewable"] = identity.renewable if identity else None
    answer["permissions"] = sorted(context.allowed)
    answer |= _account_fields(context.app.accounts.of(caller.name, caller))
    answer["mounts"] = declared_for(context.settings.mounts, caller.name)
    return Response.of(answer)


def _account_fields(account: Account | None) -> dict[str, Any]:
    return {"uid": account.uid, "gids": account.gids} if account else {"uid": None, "gids": ()}


async def list_users(context: RequestContext, request: Request) -> Response:
    """List who has a certificate, a uid or containers, or has been revoked."""
    home = context.app.home
    known = roster.read(home.folder)
    counts = Counter(each.spec.user for each in context.containers())
    rows = [_row_of_grant(context, grant) for grant in known.grants]
    listed = {grant.name for grant in known.grants if grant.role != Role.FRAMEWORK.value}
    revoked = {each.name for each in known.revocations if each.kind == "user"}
    with_uid = {each.account.name for each in known.accounts}
    for name in (counts.keys() | revoked | with_uid) - listed - {""}:
        is_operator = name in ("root", login_name(os.getuid()), *context.settings.operators)
        role = Role.OPERATOR if is_operator else Role.USER
        state = "revoked" if name in revoked else "no certificate"
        rows.append({"name": name, "role": role.value, "state": state, "expires": None})
    for row in rows:
        is_person = row["role"] != Role.FRAMEWORK.value
        row["containers"] = counts[row["name"]] if is_person else None
        account = context.app.accounts.recorded(row["name"]) if is_person else None
        row.update(_account_fields(account))
    return Response.of(sorted(rows, key=lambda row: (row["name"], row["role"])))


def _row_of_grant(context: RequestContext, grant: Grant) -> dict[str, Any]:
    identity, authority = grant.identity, context.app.home.authority
    if context.queries.is_revoked(identity):
        state = "revoked"
    elif context.reactor.seconds() >= identity.expires:
        state = "expired"
    elif not authority.accepts(identity):
        state = "key replaced"
    else:
        state = "valid" if authority.is_current(identity) else "must renew"
    expires = show_time(grant.expires)
    return {"name": grant.name, "role": grant.role, "state": state, "expires": expires}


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
