"""Finds the function that serves a request."""

import re
from collections.abc import Awaitable, Callable, Mapping

from stower.common.http.exchange import Request, Response

Route = Callable[..., Awaitable[Response]]


class Router:
    """Routes are written "GET /containers/{}/json". Each {} becomes an argument of the function.

    As in Docker, a {} may span slashes, since image names do. The first route to match wins.
    """

    def __init__(self, routes: Mapping[str, Route], otherwise: Route) -> None:
        self._otherwise = otherwise
        self._routes: dict[str, list[tuple[re.Pattern[str], str, Route]]] = {}
        for route, serve in routes.items():
            method, path = route.split()
            pattern = re.compile("(.+)".join(map(re.escape, path.split("{}"))), re.DOTALL)
            self._routes.setdefault(method, []).append((pattern, route, serve))

    def find(self, request: Request) -> tuple[str, Route, tuple[str, ...]]:
        """Return the matching route as it was written, its function, and the arguments."""
        for pattern, route, serve in self._routes.get(request.method, ()):
            if match := pattern.fullmatch(request.path):
                return route, serve, match.groups()
        return "", self._otherwise, ()

    async def __call__(self, request: Request) -> Response:
        _, serve, arguments = self.find(request)
        return await serve(request, *arguments)
