"""Every request passes here: who asks, whether they may, and the record of it."""

import re
from collections.abc import Callable

from stower.common.api.client import RENEW_HEADER
from stower.common.errors import StowerError, Unsupported
from stower.common.http.exchange import HttpError, Request, Response, respond
from stower.common.http.router import Router
from stower.common.service.audit import Audit
from stower.common.service.daemon import StartAfresh
from stower.framework.api import routes
from stower.framework.api.docker import system, unserved
from stower.framework.api.server.app_state import AppState
from stower.framework.api.server.callers import Callers
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import features

# Other arguments are not recorded, since some hold secrets, such as those of a build.
_RECORDED = (
    "name kind count container repo tag t fromImage signal force path names user port".split()
)
_READS_DATA = ("/logs", "/archive", "/export", "/get")
# An engine would take the fields of such a body before those of the query, which we have checked.
_FORMS = ("application/x-www-form-urlencoded", "multipart/")
# `docker inspect NAME` tries every kind of object in turn, and goes on only after a 404.
_LOOK_UPS = ("GET /images/{}/json", "GET /networks/{}", "GET /volumes/{}")


def _is_from_another_site(request: Request) -> bool:
    """A browser that has a user's certificate presents it for any page. Only browsers send these
    two headers, and a page cannot forge them.
    """
    headers = request.headers
    return "origin" in headers and headers.get("sec-fetch-site") != "same-origin"


class Dispatcher:
    def __init__(
        self, app: AppState, callers: Callers, audit: Audit, fence: Callable[[], object]
    ) -> None:
        self._hub = app
        self._callers = callers
        self._audit = audit
        self._fence = fence
        self._router = Router(routes.FOR_USERS | routes.FOR_OPERATORS, unserved.answer)

    async def __call__(self, request: Request) -> Response:
        caller = self._callers.identify(request.peer)
        context, status = RequestContext(self._hub, caller, self._audit), None
        asked = {name: request.text(name)[:200] for name in _RECORDED if name in request.query}
        try:
            response = await respond(lambda _: self._noting_refusal(context, request), request)
            status = response.status
            self._hub.counters.statuses[status // 100] += 1
        finally:  # A change may be made though its client has hung up.
            changes = request.method not in ("GET", "HEAD")
            if changes or status == 403 or request.path.endswith(_READS_DATA):
                self._record(context, request, status, asked)
        identity = caller.identity
        if identity and identity.renewable and self._hub.reactor.seconds() > identity.renewal_due:
            response.headers[RENEW_HEADER] = "due"
        return response

    async def _noting_refusal(self, context: RequestContext, request: Request) -> Response:
        try:
            return await self._serve(context, request)
        except HttpError as error:
            if error.status == 403:
                context.noted["refusal"] = str(error)[:300]
            raise

    async def _serve(self, context: RequestContext, request: Request) -> Response:
        try:
            self._fence()
        except StartAfresh as reason:
            raise HttpError(503, f"this framework no longer leads: {reason}") from None
        self._callers.check(context.caller)
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            raise HttpError(403, "a page of another site may not change anything")
        system.check_version(request.version)
        if "/../" in request.path:
            raise StowerError("a path may not hold '..'")
        if "//" in request.path:  # An engine reads a run of slashes as one.
            request.path = re.sub("/+", "/", request.path)
        if any(form in request.headers.get("content-type", "").lower() for form in _FORMS):
            request.headers["content-type"] = "application/json"
        route, serve, arguments = self._router.find(request)
        if route in routes.FOR_OPERATORS and not context.caller.operator:
            raise HttpError(
                403, f"only an operator may do that, and {context.caller.name} is not one"
            )
        try:
            features.check_route(context.abilities, route)
            return await serve(context, request, *arguments)
        except Unsupported as error:
            status = 404 if route in _LOOK_UPS else 501
            raise HttpError(status, context.abilities.refusal(error)) from None

    def _record(
        self,
        context: RequestContext,
        request: Request,
        status: int | None,
        asked: dict[str, str],
    ) -> None:
        context.audit(
            f"{request.method} {request.path[:300]}",
            query=asked,
            subjects=list(context.subjects)[:20],
            status=status,
            **context.noted,
        )
