"""Calls to the API server, with the credentials that the client library finds and renews."""

import asyncio
import logging
import os
import ssl
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config.incluster_config import SERVICE_TOKEN_FILENAME
from twisted.internet.defer import CancelledError, DeferredLock

from stower.common import VERSION
from stower.common.config.settings import KubernetesSettings
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Response, read_all
from stower.common.runtime.asyncio_bridge import await_asyncio
from stower.common.runtime.waiting import Reactor
from stower.common.text.files import open_text
from stower.framework.drivers.foreign import web

RENEW_SECONDS = 60.0  # Credentials are read again this often, and after a 401.
PLUGIN_SECONDS = 60.0
_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")

# The library also raises every error that it logs.
logging.getLogger("kubernetes_asyncio").setLevel(logging.CRITICAL)


def check_source(settings: KubernetesSettings) -> None:
    if settings.kubeconfig:
        with open_text(Path(settings.kubeconfig).expanduser()):
            pass
    elif "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise StowerError("--driver kubernetes needs --kubeconfig FILE, unless it runs in a pod")


class Api:
    def __init__(self, reactor: Reactor, settings: KubernetesSettings) -> None:
        self._reactor = reactor
        self._settings = settings
        self._lock = DeferredLock()
        self._good_until = 0.0
        self._configuration = Configuration()
        self._sessions: dict[tuple[object, ...], aiohttp.ClientSession] = {}
        self._session: aiohttp.ClientSession | None = None
        self.server = ""
        self.namespace = settings.namespace  # The namespace never changes once it is known.

    async def call(self, method: str, path: str, json: object = None, **query: object) -> bytes:
        """Return the response's body. Raise HttpError if the server refuses the call."""
        session, options = await self._prepare(query)
        if json is not None:
            kind = "merge-patch+json" if method == "PATCH" else "json"
            options["headers"]["content-type"] = f"application/{kind}"
            options["data"] = msgspec.json.encode(json)
        status, data = await web.call(session, method, self.server + path, **options)
        self._check(status, data)
        return data

    async def stream(
        self, scope: ExitStack, path: str, silence: float | None, **query: object
    ) -> Response:
        session, options = await self._prepare(query)
        response = await web.open_stream(
            session, scope, "GET", self.server + path, silence, **options
        )
        if response.status >= 300:
            self._check(response.status, await read_all(response.body, 1 << 20))
        return response

    async def socket(
        self, scope: ExitStack, path: str, **query: object
    ) -> aiohttp.ClientWebSocketResponse:
        session, options = await self._prepare(query)

        async def connect() -> aiohttp.ClientWebSocketResponse:
            async with asyncio.timeout(web.ANSWER_SECONDS):
                socket: aiohttp.ClientWebSocketResponse = await session.ws_connect(
                    self.server + path, protocols=_PROTOCOLS, **options
                )
                return socket

        socket = await web.guarded(connect())
        scope.callback(lambda: asyncio.ensure_future(socket.close()))
        return socket

    async def prepare(self) -> None:
        """Read the credentials, if that is due."""
        if self._reactor.seconds() < self._good_until:
            return
        async with self._lock:
            if self._reactor.seconds() >= self._good_until:
                try:
                    await await_asyncio(self._load())
                except (StowerError, CancelledError):
                    raise
                except Exception as error:
                    # A malformed file can make the library raise any exception.
                    raise StowerError(self._describe_error(error)) from None
                self._good_until = self._reactor.seconds() + RENEW_SECONDS

    async def _prepare(self, query: dict[str, Any]) -> tuple[aiohttp.ClientSession, dict[str, Any]]:
        await self.prepare()
        assert self._session is not None
        found = self._configuration
        headers = {"user-agent": f"stower/{VERSION}"}
        if token := found.api_key.get("BearerToken"):
            headers["authorization"] = token.strip()
        lists = ((k, v if isinstance(v, list) else [v]) for k, v in query.items() if v is not None)
        return self._session, {
            "headers": headers,
            "params": [(name, str(each)) for name, values in lists for each in values],
            "proxy": found.proxy,
            "server_hostname": found.tls_server_name,
        }

    async def _load(self) -> None:
        found = Configuration()
        settings = self._settings
        if settings.kubeconfig:
            path = Path(settings.kubeconfig).expanduser()
            with open_text(path) as file:
                document = yaml.safe_load(file)
            loader = config.kube_config.KubeConfigLoader(
                document, settings.context or None, config_base_path=str(path.absolute().parent)
            )
            async with asyncio.timeout(PLUGIN_SECONDS):
                await loader.load_and_set(found)
            namespace = (loader.current_context or {})["context"].get("namespace")
        else:
            config.load_incluster_config(found, try_refresh_token=False)
            namespace = Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
        files = (found.ssl_ca_cert, found.cert_file, found.key_file)
        tls = (found.verify_ssl, *(each and Path(each).read_bytes() for each in files))
        # Sessions for older certificates are kept, since they may still carry streams.
        if tls not in self._sessions:
            self._sessions[tls] = RESTClientObject(found, maxsize=0).pool_manager
        self._session = self._sessions[tls]
        self._configuration = found
        self.server = str(found.host)
        self.namespace = self.namespace or namespace or "default"

    def _describe_error(self, error: Exception) -> str:
        source = self._settings.kubeconfig or "this pod's service account"
        # The error's message quotes the file, which holds credentials.
        if isinstance(error, yaml.YAMLError):
            mark = getattr(error, "problem_mark", None)
            return f"{source} is not YAML" + (f" at line {mark.line + 1}" if mark else "")
        if isinstance(error, TimeoutError):
            return f"{source}: its credential plugin did not answer in {PLUGIN_SECONDS:g} s"
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
            return f"{source}: cannot use a file or the credential plugin that it names: {error}"
        if isinstance(error, config.ConfigException | OSError | ValueError):
            return f"{source}: {error}"
        return f"{source} is not a kubeconfig file"

    def _check(self, status: int, data: bytes) -> None:
        if status < 300:
            return
        try:
            message = str(msgspec.json.decode(data)["message"])
        except (ValueError, KeyError, TypeError):
            message = f"it answered {status}: {data[:200].decode(errors='replace').strip()}"
        if status == 401:
            self._good_until = min(self._good_until, self._reactor.seconds() + 1)
            message = "it does not accept our credentials (401)"
        raise HttpError(status, message)
