"""Requests and responses, the same on a socket, on a data stream and inside a process.

Bodies are read by pulling, so flow control holds from end to end, and relaying a request is
passing it on and returning the response.
"""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

import msgspec
from twisted.internet.defer import CancelledError

from stower.common.errors import StowerError
from stower.common.text.units import harmless

log = logging.getLogger(__name__)

Body = bytes | AsyncIterator[bytes]
Version = tuple[int, int]
Peer = int | bytes | None  # A user id on a Unix socket; a verified certificate on TCP.
MAX_JSON = 1 << 20
_VERSION_PREFIX = re.compile(r"/v([0-9]{1,3})\.([0-9]{1,3})(?:\.0)?(?=/)")


class HttpError(StowerError):
    """Becomes a response in Docker's error form. A plain StowerError becomes a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class OutputGapError(ConnectionError):
    """Raised at the end of a body when the node has lost part of the container's output."""


@dataclass(slots=True)
class Request:
    method: str
    path: str  # The path is decoded, and has no version prefix.
    query: dict[str, list[str]] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)  # Header names are in lower case.
    body: Body = b""
    version: Version | None = None  # The API version that the caller speaks.
    peer: Peer = None
    # What the caller sends after an upgrade. If this is set, the body is bytes.
    upgraded: AsyncIterator[bytes] | None = None
    # The scope is closed when the exchange ends, however it ends. Register clean-ups with it.
    scope: ExitStack = field(default_factory=ExitStack)

    @classmethod
    def parse(cls, method: str, target: str, headers: dict[str, str]) -> "Request":
        path, _, query = target.partition("?")
        version = None
        if prefix := _VERSION_PREFIX.match(path):
            version = (int(prefix[1]), int(prefix[2]))
            path = path[prefix.end() :]
        arguments = parse_qs(query, keep_blank_values=True) if query else {}
        return cls(method, unquote(path), arguments, headers, version=version)

    @classmethod
    def of(cls, method: str, path: str, json: object = None, **query: object) -> "Request":
        request = cls(method, path, {name: [str(value)] for name, value in query.items()})
        return request if json is None else request.with_json(json)

    def with_json(self, json: object) -> "Request":
        headers = {name: value for name, value in self.headers.items() if name != "content-length"}
        headers["content-type"] = "application/json"
        return replace(self, headers=headers, body=msgspec.json.encode(json))

    def again(self, json: object = None) -> "Request":
        """Return a copy of this request with no headers or body, and with a scope of its own."""
        request = Request(self.method, self.path, self.query, version=self.version)
        return request if json is None else request.with_json(json)

    @property
    def target(self) -> str:
        prefix = f"/v{show_version(self.version)}" if self.version else ""
        query = urlencode(self.query, doseq=True)
        return f"{prefix}{quote(self.path, safe='/:@')}{'?' if query else ''}{query}"

    def text(self, name: str) -> str:
        return self.query.get(name, [""])[0]

    def flag(self, name: str) -> bool:
        """Read a query parameter as a boolean, the way that Docker does."""
        return self.text(name).strip().lower() not in ("", "0", "no", "false", "none")

    def integer(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if not re.fullmatch(r"[+-]?[0-9]{1,10}", text) or abs(int(text)) >= 1 << 31:
            raise StowerError(f"{name}: {text[:40]!r} is not a whole number")
        return int(text)

    async def json(self) -> dict[str, Any]:
        """Return the body as a JSON object, which is empty if there is no body."""
        self.body = await read_all(self.body, MAX_JSON)
        try:
            found = msgspec.json.decode(self.body or b"{}", type=dict[str, Any] | None)
        except (ValueError, RecursionError) as error:
            raise StowerError(f"the request's body is not a JSON object: {error}") from None
        return found or {}


@dataclass(slots=True)
class Response:
    status: int
    body: Body = b""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, json: object, status: int = 200) -> "Response":
        return cls(status, json_line(json), {"content-type": "application/json"})

    @classmethod
    def error(cls, error: StowerError) -> "Response":
        return cls.of({"message": harmless(str(error))}, getattr(error, "status", 400))

    async def checked(self) -> "Response":
        """Return this response, or raise it as an HttpError if its status is an error."""
        if self.status < 400:
            return self
        data = await read_all(self.body, MAX_JSON)
        try:
            message = str(msgspec.json.decode(data)["message"])
        except (ValueError, KeyError, TypeError):
            message = data.decode(errors="replace").strip()
        raise HttpError(self.status, message)


Handler = Callable[[Request], Awaitable[Response]]


async def respond(handler: Handler, request: Request) -> Response:
    """Return the handler's response, or an error response if the handler raises."""
    try:
        return await handler(request)
    except StowerError as error:
        return Response.error(error)
    except (ConnectionError, TimeoutError) as error:
        return Response.error(HttpError(503, str(error)))
    except CancelledError:
        raise
    except Exception:
        log.exception("internal error in %s %r", request.method, request.path)
        return Response.error(HttpError(500, "internal error; the daemon's log has the details"))


def show_version(version: Version) -> str:
    return "{}.{}".format(*version)


def read_version(text: str) -> Version:
    if not (match := _VERSION_PREFIX.match(f"/v{text}/")):
        raise StowerError(f"{text[:40]!r} is not an API version such as 1.41")
    return int(match[1]), int(match[2])


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


async def json_list(pages: AsyncIterator[list[Any]]) -> AsyncIterator[bytes]:
    """Stream pages of values as a single JSON list."""
    opening = b"["
    async for page in pages:
        if page:
            yield opening + msgspec.json.encode(page)[1:-1]
            opening = b","
    yield b"[]\n" if opening == b"[" else b"]\n"


async def chunks(body: Body) -> AsyncIterator[bytes]:
    if not isinstance(body, bytes):
        async for chunk in body:
            yield chunk
    elif body:
        yield body


async def read_all(body: Body, limit: int = 256 << 20) -> bytes:
    data = bytearray()
    async for chunk in chunks(body):
        data += chunk
        if len(data) > limit:
            raise HttpError(413, f"the body is larger than the limit of {limit} bytes")
    return bytes(data)


async def json_lines(body: Body) -> AsyncIterator[Any]:
    """Yield the values of a stream that has one JSON value on each line."""
    rest = b""
    async for chunk in chunks(body):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(bytes.strip, lines):
            yield msgspec.json.decode(line)
    if rest.strip():
        yield msgspec.json.decode(rest)


async def fetch(handler: Handler, request: Request) -> Any:
    """Make a request, and return the response's JSON, if any. Raise an error response."""
    with request.scope:
        response = await (await handler(request)).checked()
        data = await read_all(response.body)
    return msgspec.json.decode(data) if data.strip() else None


_CONNECTION_HEADERS = frozenset(
    ("connection", "upgrade", "transfer-encoding", "host", "expect", "keep-alive", "date", "te")
)


def end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers without those that describe only the connection."""
    return {name: value for name, value in headers.items() if name not in _CONNECTION_HEADERS}
