"""Batches of control messages, to and from protobuf's bytes.

The converters are derived from the protobuf descriptors, so a new field or message is declared in
`stower.proto` and `protocol.py` and nowhere else.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import astuple

from stower.common.config.addresses import MASTER_PORT, Endpoint, endpoints, is_tcp
from stower.common.config.paths import socket_path
from stower.common.model import protocol, resources
from stower.common.model.values import EMPTY, Message, Payload
from stower.common.trust.identity import MASTER_NAME
from stower.proto import stower_pb2

MAX_MESSAGE = 64 << 20
_BATCH_BYTES = 1 << 20  # Larger batches are split, so that none keeps the receiver busy for long.
_BATCH_ITEMS = 250
_FEW_VALUES = ("Claim", "Resources")  # They are in most messages, and are mostly alike.
_MOST_REMEMBERED = 4096


class WireError(Exception):
    """The peer sent bytes that break the contract."""


class _Converter(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _mirror(name: str) -> Any:
    return getattr(protocol, name, None) or getattr(resources, name)


@functools.cache
def _message(descriptor: Any) -> _Converter:
    mirror = _mirror(descriptor.name)
    names, fields = mirror.__struct_fields__, descriptor.fields_by_name
    if set(names) != set(fields):
        raise TypeError(f"{descriptor.name} has other fields in protocol.py than in stower.proto")
    converted = [(at, name, c) for at, name in enumerate(names) if (c := _field(fields[name]))]
    optional = [(at, name) for at, name in enumerate(names) if fields[name].containing_oneof]
    read = operator.attrgetter(*names, "DESCRIPTOR", "DESCRIPTOR")  # So always a tuple.

    def encode(value: Any) -> dict[str, Any]:
        items = astuple(value)
        encoded = dict(itertools.compress(zip(names, items, strict=True), items))
        for at, name in optional:  # For these, zero is not the same as nothing.
            if items[at] is not None:
                encoded[name] = items[at]
        for at, name, converter in converted:
            if name in encoded:
                encoded[name] = converter.encode(items[at])
        return encoded

    def decode(message: Any) -> Any:
        items = list(read(message)[:-2])
        for at, _, converter in converted:
            items[at] = converter.decode(items[at])
        for at, name in optional:
            if not message.HasField(name):
                items[at] = None
        return mirror(*items)

    converter = _Converter(encode, decode)
    return _remembering(descriptor, converter) if descriptor.name in _FEW_VALUES else converter


def _remembering(descriptor: Any, plain: _Converter) -> _Converter:
    """Convert each value once. Equal values are then one object, which saves memory too."""
    kind = getattr(stower_pb2, descriptor.name)
    remember = functools.lru_cache(_MOST_REMEMBERED)
    from_bytes = remember(lambda data: plain.decode(kind.FromString(data)))
    return _Converter(
        remember(lambda value: kind(**plain.encode(value))),
        lambda message: from_bytes(message.SerializeToString()),
    )


def _field(field: Any) -> _Converter | None:
    """How to convert a field, or None if its value is the same on both sides."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return _Converter(dict, dict)
    if field.message_type:
        one = _message(field.message_type)
        if not field.is_repeated:
            return one
        return _Converter(
            lambda items: [one.encode(item) for item in items],
            lambda items: tuple(map(one.decode, items[:])),
        )
    if field.is_repeated:
        return _Converter(tuple, lambda items: tuple(items[:]))  # Iterating ends in an exception.
    if field.enum_type:
        members = _mirror(field.enum_type.name)
        numbers = {value.name.rpartition("_")[2]: value.number for value in field.enum_type.values}
        by_number = {numbers[member.name]: member for member in members}
        return _Converter(lambda member: numbers[member._name_], by_number.__getitem__)
    if field.type == field.TYPE_BYTES:
        return _Converter(
            lambda payload: payload.data, lambda data: Payload(data) if data else EMPTY
        )
    return None


class Codec:
    """Converts one direction of one kind of control stream."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        kinds = batch.DESCRIPTOR.fields_by_name["items"].message_type.fields
        self._converters = {kind.name: _message(kind.message_type) for kind in kinds}
        self._kinds = {_mirror(kind.message_type.name): kind.name for kind in kinds}

    def encode(self, messages: Sequence[Message]) -> Iterator[bytes]:
        """Yield the messages in order, in as few batches as the limits allow."""
        for start in range(0, len(messages), _BATCH_ITEMS):
            yield from self._split(list(self._items(messages[start : start + _BATCH_ITEMS])))

    def decode(self, data: bytes) -> list[Any]:
        try:
            return [
                self._converters[kind].decode(getattr(item, kind))
                for item in self._batch.FromString(data).items[:]
                if (kind := item.WhichOneof("kind"))
            ]
        except (DecodeError, KeyError) as error:
            raise WireError(f"not a valid {self._batch.DESCRIPTOR.full_name}") from error

    def _items(self, messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
        for message in messages:
            kind = self._kinds[type(message)]
            yield {kind: self._converters[kind].encode(message)}

    def _split(self, items: list[dict[str, Any]]) -> Iterator[bytes]:
        data = self._batch(items=items).SerializeToString()
        if len(data) <= _BATCH_BYTES or len(items) == 1:
            yield data
        else:
            yield from self._split(items[: len(items) // 2])
            yield from self._split(items[len(items) // 2 :])


class Method(NamedTuple):
    """A control stream, from the side of the one who dials."""

    name: str
    up: Codec
    down: Codec


PATIENCE_SECONDS = 10.0
SERVICE = "stower.v1.Master"
FRAMEWORK = Method("Framework", Codec(stower_pb2.FrameworkCalls), Codec(stower_pb2.FrameworkEvents))
EXECUTOR = Method("Executor", Codec(stower_pb2.ExecutorReports), Codec(stower_pb2.ExecutorOrders))


def channel_options(silence: float = PATIENCE_SECONDS) -> list[tuple[str, int | str]]:
    """gRPC's settings for either end. A peer that is silent for `silence` seconds is cut off."""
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
        # The time for one attempt, despite its name.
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
