"""Registry credentials: finding those for a build's base, and keeping those that have worked."""

import base64
from urllib.parse import urlsplit

import msgspec

from stower.common.docker.images import split_name
from stower.common.docker.registry_auth import BUILD_HEADER, HEADER, decoded
from stower.common.http.exchange import Request
from stower.common.model.values import EMPTY, Payload
from stower.framework.api.server.request_context import RequestContext

MOST_KEPT = 10_000
_DOCKER_HUB = "docker.io"


def for_base_image(build: Request, name: str) -> dict[str, str]:
    """Return the headers for pulling an image, from a build's credentials for all registries."""
    first, slash, _ = split_name(name)[0].partition("/")
    is_registry = slash and ("." in first or ":" in first or first == "localhost")
    for address, entry in decoded(build.headers, BUILD_HEADER).items():
        host = urlsplit(address if "://" in address else f"//{address}").netloc
        if host.removeprefix("index.") == (first if is_registry else _DOCKER_HUB):
            return {HEADER: base64.urlsafe_b64encode(msgspec.json.encode(entry)).decode()}
    return {}


def remember(context: RequestContext, request: Request, name: str) -> None:
    """Keep credentials that worked, in memory, so that nodes can pull this user's images."""
    forget(context, name)
    known = context.app.credentials
    known[_key(context, name)] = Payload(request.headers.get(HEADER, "").encode("latin-1"))
    if len(known) > MOST_KEPT:
        del known[next(iter(known))]


def remembered(context: RequestContext, name: str) -> Payload:
    return context.app.credentials.get(_key(context, name), EMPTY)


def forget(context: RequestContext, name: str) -> None:
    context.app.credentials.pop(_key(context, name), None)


def _key(context: RequestContext, name: str) -> tuple[str, str]:
    return context.caller.name, split_name(name)[0]
