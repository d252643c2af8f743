"""How a gRPC channel to the master is addressed and tuned."""

from stower.common.config.addresses import MASTER_PORT, Endpoint, endpoints, is_tcp
from stower.common.config.paths import socket_path
from stower.common.trust.identity import MASTER_NAME

MAX_MESSAGE = 64 << 20
PATIENCE_SECONDS = 10.0


def channel_options(silence: float = PATIENCE_SECONDS) -> list[tuple[str, int | str]]:
    """Return gRPC's settings for either end. A peer silent for `silence` seconds is cut off."""
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE),
        ("grpc.keepalive_time_ms", int(silence * 400)),
        ("grpc.keepalive_timeout_ms", int(silence * 600)),
        ("grpc.http2.ping_timeout_ms", int(silence * 600)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        # A fixed window bounds what a stalled reader makes us buffer; a probed one keeps growing.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 << 20),
        ("grpc.http2.max_frame_size", 1 << 20),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", int(silence * 100)),
        # Despite its name, this option is the time allowed for one attempt to connect.
        ("grpc.min_reconnect_backoff_ms", int(silence * 1000)),
        ("grpc.so_reuseport", 0),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.ssl_target_name_override", MASTER_NAME),
    ]


def target_of(master: str | Endpoint) -> str:
    return f"unix:{socket_path(master)}" if isinstance(master, str) else f"dns:///{master}"


def masters_at(address: str, port: int = MASTER_PORT) -> list[str | Endpoint]:
    return list(endpoints(address, port)) if is_tcp(address) else [socket_path(address)]
