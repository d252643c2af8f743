"""A blocking connection to whichever master leads."""

import contextlib
import time
from pathlib import Path

import grpc

from stower.common.config.addresses import Endpoint
from stower.common.errors import StowerError
from stower.common.rpc import channels
from stower.common.trust.bundle import Bundle, chosen_bundle_dir, fingerprint_of, store_renewal
from stower.proto.stower_pb2 import CertifyRequest
from stower.proto.stower_pb2_grpc import MasterStub

_TRY_SECONDS = 1.0


class Masters:
    def __init__(self, address: str, certificates: Path | None) -> None:
        self._address = address
        self._masters = channels.masters_at(address)
        secured = isinstance(self._masters[0], Endpoint)
        self._folder = (certificates or chosen_bundle_dir()) if secured else None

    def connect(self, seconds: float) -> grpc.Channel:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for master in self._masters:
                channel = self._channel(master)
                try:
                    grpc.channel_ready_future(channel).result(_TRY_SECONDS)
                except grpc.FutureTimeoutError:
                    channel.close()
                else:
                    self._renew(channel)
                    return channel
        why = f", or takes the certificate in {self._folder}" if self._folder else ""
        raise StowerError(f"no master answers at {self._address}{why}")

    def authority_changed(self, channel: grpc.Channel, fingerprint: str) -> None:
        if self._folder and fingerprint != fingerprint_of(Bundle.read(self._folder).authority):
            self._renew(channel)

    def _channel(self, master: str | Endpoint) -> grpc.Channel:
        target = channels.target_of(master)
        options = channels.channel_options()
        if self._folder is None:
            return grpc.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(*Bundle.read(self._folder))
        return grpc.secure_channel(target, credentials, options)

    def _renew(self, channel: grpc.Channel) -> None:
        if self._folder is not None:
            # If renewal fails, the old certificate is used until it expires.
            with contextlib.suppress(grpc.RpcError, StowerError):
                answer = MasterStub(channel).Certify(CertifyRequest(), timeout=_TRY_SECONDS)
                if answer.pem:
                    store_renewal(self._folder, answer.pem, answer.authority)
