"""The master's gRPC server."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import grpc
from twisted.internet.defer import CancelledError, Deferred

from stower.common.config.addresses import Endpoint
from stower.common.config.paths import vacant_socket
from stower.common.errors import StowerError
from stower.common.rpc import channels, wire
from stower.common.rpc.stream import DeniedError, Stream
from stower.common.runtime.asyncio_bridge import await_asyncio
from stower.common.trust.bundle import Bundle

Handler = Callable[[Stream], Coroutine[Any, Any, None]]


class Listener:
    """Serves each gRPC method with its handler."""

    def __init__(self, handlers: Mapping[str, Handler], silence: float) -> None:
        self._server = grpc.aio.server(options=channels.channel_options(silence))
        methods = {name: _adapt(handler) for name, handler in handlers.items()}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)]
        )

    def add_socket(self, address: str) -> None:
        try:
            self._server.add_insecure_port(f"unix:{vacant_socket(address)}")
        except RuntimeError:
            raise StowerError(f"cannot listen on {address}") from None

    def add_port(self, endpoint: Endpoint, credentials: Callable[[], Bundle]) -> None:
        latest = credentials()

        def configuration(bundle: Bundle) -> grpc.ServerCertificateConfiguration:
            pair = (bundle.key, bundle.certificate)
            return grpc.ssl_server_certificate_configuration([pair], bundle.authority)

        def renewed() -> Any:
            nonlocal latest
            before, latest = latest, credentials()
            return None if latest is before else configuration(latest)

        secured = grpc.dynamic_ssl_server_credentials(configuration(latest), renewed, True)
        try:
            self._server.add_secure_port(str(endpoint), secured)
        except RuntimeError:
            raise StowerError(
                f"cannot listen on {endpoint}: it is in use, or is not this machine's"
            ) from None

    async def start(self) -> None:
        await await_asyncio(self._server.start())

    async def stop(self) -> None:
        await await_asyncio(self._server.stop(None))


def _adapt(handler: Handler) -> Any:
    async def serve(_requests: object, context: Any) -> None:
        local = context.peer().startswith("unix:")
        certificate = None if local else context.auth_context()["x509_pem_cert"][0]
        work = Deferred.fromCoroutine(handler(Stream(context, certificate)))
        context.add_done_callback(lambda _: work.cancel())
        try:
            await work.asFuture(asyncio.get_running_loop())
        except (ConnectionError, CancelledError) as error:
            codes = grpc.StatusCode
            context.set_code(
                codes.PERMISSION_DENIED if isinstance(error, DeniedError) else codes.UNAVAILABLE
            )
            context.set_details(str(error))

    return grpc.stream_stream_rpc_method_handler(serve)
