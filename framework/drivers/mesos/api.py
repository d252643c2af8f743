"""Calls to Mesos's masters and agents."""

import base64
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stower.common.config.settings import MesosSettings
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, read_all
from stower.common.runtime.asyncio_bridge import await_asyncio
from stower.common.runtime.waiting import Reactor, within
from stower.common.text.files import open_text
from stower.framework.drivers.foreign import web
from stower.framework.drivers.mesos.core import messages
from stower.framework.drivers.mesos.recordio import records

SCHEDULER, OPERATOR = "/api/v1/scheduler", "/api/v1"
USUAL_PORT = 5050
MISSED_HEARTBEATS = 5
_MOST_REDIRECTS = 3


class Subscription(NamedTuple):
    first: messages.Body | None
    rest: AsyncIterator[messages.Body]
    stream_id: str


def master_urls(text: str) -> list[str]:
    urls = [_origin(each.strip(), "http") for each in text.replace(";", ",").split(",")]
    if not all(urls):  # The error does not quote the text, which may hold a password.
        raise StowerError(
            "--master: give Mesos's masters as http[s]://HOST[:PORT],... with no path, "
            "user or ZooKeeper; see --principal"
        )
    return urls


def _origin(text: str, scheme: str, any_path: bool = False) -> str:
    try:
        url = urlsplit(text if "//" in text else f"//{text}", scheme)
        plain = url.hostname and "@" not in url.netloc and (any_path or url.path in ("", "/"))
        if plain and url.scheme in ("http", "https"):
            return f"{url.scheme}://{url.netloc}{'' if url.port else f':{USUAL_PORT}'}"
    except ValueError:
        pass
    return ""


def read_secret(settings: MesosSettings) -> str:
    with open_text(Path(settings.secret_file)) as file:
        return file.read(1 << 16).strip()


def tls_context(settings: MesosSettings) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=settings.ca_file or None)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise StowerError(f"cannot read {settings.ca_file}: {cause}") from None


class Api:
    def __init__(self, reactor: Reactor, urls: list[str], settings: MesosSettings) -> None:
        self._reactor = reactor
        self._urls = urls
        self._settings = settings
        self._headers = {"content-type": "application/json", "accept": "application/json"}
        self._session: aiohttp.ClientSession
        self._turns = 0
        self.master = urls[0]

    async def open(self) -> None:
        async def make() -> aiohttp.ClientSession:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls_context(self._settings))
            return aiohttp.ClientSession(connector=connector)

        self._session = await await_asyncio(make())

    def next_master(self) -> None:
        """Move on to the next master, and read the secret again in case it has changed."""
        self.master, self._turns = self._urls[self._turns % len(self._urls)], self._turns + 1
        if self._settings.secret_file:
            pair = f"{self._settings.principal}:{read_secret(self._settings)}"
            self._headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"

    async def subscribe(self, scope: ExitStack, path: str, call: messages.Json) -> Subscription:
        """Subscribe at the leader, following redirects. The leader becomes `master`."""
        options: dict[str, Any] = {"headers": self._headers, "data": msgspec.json.encode(call)}
        for _ in range(_MOST_REDIRECTS + 1):
            response = await web.open_stream(
                self._session, scope, "POST", self.master + path, None, **options
            )
            if response.status != 307:
                break
            scheme = urlsplit(self.master).scheme
            leader = _origin(response.headers.get("location", ""), scheme, any_path=True)
            # A redirect from HTTPS to HTTP would send the credentials in the clear.
            if not leader.startswith(scheme):
                raise ConnectionError("its reply is malformed: a redirect names no master")
            self.master = leader
        if response.status != 200:
            raise _refusal(response.status, await read_all(response.body, 1 << 20))
        stream = records(response.body)
        first = (await _next_event(stream)).body
        beat = first.heartbeat_interval_seconds if isinstance(first, messages.Subscribed) else 15
        rest = self._bodies(stream, MISSED_HEARTBEATS * beat)
        return Subscription(first, rest, response.headers.get("mesos-stream-id", ""))

    async def _bodies(
        self, stream: AsyncIterator[bytes], silence: float
    ) -> AsyncIterator[messages.Body]:
        while True:
            try:
                event = await within(self._reactor, silence, _next_event(stream))
            except TimeoutError:
                raise ConnectionError(f"no heartbeat in {silence:g} s") from None
            if event.body is not None:
                yield event.body

    async def call(self, url: str, call: messages.Json, stream_id: str = "") -> bytes:
        headers = self._headers | ({"mesos-stream-id": stream_id} if stream_id else {})
        data = msgspec.json.encode(call)
        status, reply = await web.call(self._session, "POST", url, headers=headers, data=data)
        if status not in (200, 202):
            raise _refusal(status, reply)
        return reply


async def _next_event(stream: AsyncIterator[bytes]) -> messages.Event:
    if (record := await anext(stream, None)) is None:
        raise ConnectionError("it ended the stream")
    return web.decode(record, messages.Event)


def _refusal(status: int, data: bytes) -> HttpError:
    known = {
        307: "it is not the leader",
        401: "it does not accept our credentials (401); see --principal and --secret-file",
    }
    text = data[:300].decode(errors="replace").strip()
    return HttpError(status, known.get(status) or f"it answered {status}: {text}")
