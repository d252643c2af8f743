"""Converts batches of control messages to and from protobuf's bytes.

The converters are derived from protobuf's descriptors, so this module names no field.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import astuple

from stower.common.model import protocol, resources
from stower.common.model.values import EMPTY, Message, Payload, snake_case
from stower.proto import stower_pb2

_BATCH_BYTES = 1 << 20  # Larger batches are split, so that none keeps the receiver busy for long.
_BATCH_ITEMS = 250
_CACHED_TYPES = ("Claim", "Resources")  # Most messages hold these, and few of their values differ.
_CACHE_SIZE = 4096


class WireError(Exception):
    """The peer sent bytes that break the contract."""


class _Converter(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _value_class(name: str) -> Any:
    return getattr(protocol, name, None) or getattr(resources, name)


@functools.cache
def _message(descriptor: Any) -> _Converter:
    cls = _value_class(descriptor.name)
    names = cls.__struct_fields__
    if names != tuple(field.name for field in descriptor.fields):
        raise TypeError(f"the class {descriptor.name} has other fields than stower.proto gives it")
    converted = []
    optional = []  # In an optional field, zero is not the same as nothing.
    for index, field in enumerate(descriptor.fields):
        if converter := _field(field):
            converted.append((index, field.name, *converter))
        if field.containing_oneof:
            optional.append((index, field.name))
    read_fields = _tuple_getter(names)

    def encode(value: Any) -> dict[str, Any]:
        items = astuple(value)
        # Only the fields that are not zero or empty are passed on, which saves protobuf work.
        encoded = dict(itertools.compress(zip(names, items, strict=True), items))
        for index, name in optional:
            if items[index] is not None:
                encoded[name] = items[index]
        for index, name, encode_field, _ in converted:
            if name in encoded:
                encoded[name] = encode_field(items[index])
        return encoded

    def decode(message: Any) -> Any:
        items = list(read_fields(message))
        for index, name in optional:
            if not message.HasField(name):
                items[index] = None
        for index, _, _, decode_field in converted:
            if items[index] is not None:
                items[index] = decode_field(items[index])
        return cls(*items)

    if descriptor.name in _CACHED_TYPES:
        return _cached(getattr(stower_pb2, descriptor.name), _Converter(encode, decode))
    return _Converter(encode, decode)


def _tuple_getter(names: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    if len(names) > 1:  # Only then does `attrgetter`, which is faster, return a tuple.
        return operator.attrgetter(*names)
    return lambda message: [getattr(message, name) for name in names]


def _cached(stub: Any, plain: _Converter) -> _Converter:
    """Convert each value once. Equal values are then one object, which saves memory too."""
    cache = functools.lru_cache(_CACHE_SIZE)
    encode = cache(lambda value: stub(**plain.encode(value)))
    from_bytes = cache(lambda data: plain.decode(stub.FromString(data)))
    return _Converter(encode, lambda message: from_bytes(message.SerializeToString()))


def _field(field: Any) -> _Converter | None:
    """Return how to convert a field, or None if its value is the same on both sides."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return _Converter(dict, dict)
    one = _single_value(field)
    if not field.is_repeated:
        return one
    # Slicing a repeated field is faster than iterating over it, which ends in an exception.
    if one is None:
        return _Converter(tuple, lambda items: tuple(items[:]))
    return _Converter(
        lambda items: list(map(one.encode, items)),
        lambda items: tuple(map(one.decode, items[:])),
    )


def _single_value(field: Any) -> _Converter | None:
    if field.message_type:
        return _message(field.message_type)
    if enum := field.enum_type:
        prefix = snake_case(enum.name).upper()
        members = _value_class(enum.name).__members__
        numbers = {name: enum.values_by_name[f"{prefix}_{name}"].number for name in members}
        by_number = {numbers[name]: member for name, member in members.items()}
        return _Converter(lambda member: numbers[member._name_], by_number.__getitem__)
    if field.type == field.TYPE_BYTES:
        return _Converter(
            operator.attrgetter("data"), lambda data: Payload(data) if data else EMPTY
        )
    return None


class Codec:
    """Converts one direction of one kind of control stream."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        kinds = batch.DESCRIPTOR.fields_by_name["items"].message_type.fields
        self._converters = {kind.name: _message(kind.message_type) for kind in kinds}
        self._kinds = {_value_class(kind.message_type.name): kind.name for kind in kinds}

    def encode(self, messages: Sequence[Message]) -> Iterator[bytes]:
        """Yield the messages in order, in as few batches as the limits allow."""
        for start in range(0, len(messages), _BATCH_ITEMS):
            yield from self._split(list(map(self._item, messages[start : start + _BATCH_ITEMS])))

    def decode(self, data: bytes) -> list[Any]:
        try:
            return [
                self._converters[kind].decode(getattr(item, kind))
                for item in self._batch.FromString(data).items[:]
                if (kind := item.WhichOneof("kind"))
            ]
        except (DecodeError, KeyError) as error:
            raise WireError(f"not a valid {self._batch.DESCRIPTOR.full_name}") from error

    def _item(self, message: Message) -> dict[str, Any]:
        kind = self._kinds[type(message)]
        return {kind: self._converters[kind].encode(message)}

    def _split(self, items: list[dict[str, Any]]) -> Iterator[bytes]:
        data = self._batch(items=items).SerializeToString()
        if len(data) <= _BATCH_BYTES or len(items) == 1:
            yield data
        else:
            yield from self._split(items[: len(items) // 2])
            yield from self._split(items[len(items) // 2 :])


class Method(NamedTuple):
    """A control stream, as the side that dials sees it: `up` goes to the master."""

    name: str
    up: Codec
    down: Codec


SERVICE = "stower.v1.Master"
FRAMEWORK = Method("Framework", Codec(stower_pb2.FrameworkCalls), Codec(stower_pb2.FrameworkEvents))
EXECUTOR = Method("Executor", Codec(stower_pb2.ExecutorReports), Codec(stower_pb2.ExecutorOrders))
