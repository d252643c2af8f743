"""Answers to the requests that the framework would make of a node."""

from collections.abc import AsyncIterator

from stower.common.http.exchange import HttpError, Request, Response


def raw_stream(request: Request, body: AsyncIterator[bytes]) -> Response:
    headers = {"content-type": "application/vnd.docker.raw-stream"}
    return Response(200 if request.upgraded is None else 101, body, headers)


async def not_known(request: Request) -> Response:
    """Answer 404, so that the framework describes the container from its own records."""
    raise HttpError(404, f"the cluster has no answer to {request.method} {request.path}")
