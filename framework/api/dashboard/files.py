"""The page's own files."""

import functools
from importlib import resources

from stower.common.http.exchange import HttpError, Request, Response
from stower.framework.api.server.request_context import RequestContext

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# So that users' text could run nothing and send nothing, even if it did become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


@functools.cache
def _files() -> dict[str, bytes]:
    return {
        each.name: each.read_bytes() for each in (resources.files(__package__) / "static").iterdir()
    }


async def serve(context: RequestContext, request: Request, name: str = "index.html") -> Response:
    if name not in _files() or (kind := _TYPES.get(name.rpartition(".")[2])) is None:
        raise HttpError(404, "the dashboard has no such file")
    headers = {"content-type": f"{kind}; charset=utf-8", "content-security-policy": _POLICY}
    return Response(200, _files()[name], headers)
