"""Every message of the contract survives the trip through protobuf."""

import typing

import msgspec.inspect
from hypothesis import given, settings
from hypothesis import strategies as st

from stower.common.model import protocol
from stower.common.model.values import Payload
from stower.common.rpc import wire
from stower.proto import stower_pb2


def values(shape):
    kinds = msgspec.inspect
    match shape:
        case kinds.StructType():
            return st.builds(
                shape.cls, **{field.name: values(field.type) for field in shape.fields}
            )
        case kinds.UnionType():
            return st.one_of(*map(values, shape.types))
        case kinds.VarTupleType():
            return st.lists(values(shape.item_type), max_size=2).map(tuple)
        case kinds.DictType():
            return st.dictionaries(st.text(max_size=3), values(shape.value_type), max_size=2)
        case kinds.EnumType():
            return st.sampled_from(shape.cls)
    return {
        kinds.StrType: st.text(max_size=3),
        kinds.IntType: st.integers(0, 2**31 - 1),
        kinds.FloatType: st.floats(0, 1e10),
        kinds.BoolType: st.booleans(),
        kinds.NoneType: st.none(),
        kinds.CustomType: st.binary(max_size=3).map(Payload),
    }[type(shape)]


STREAMS = [
    (wire.FRAMEWORK.up, protocol.FrameworkCall),
    (wire.FRAMEWORK.down, protocol.FrameworkEvent),
    (wire.EXECUTOR.up, protocol.ExecutorReport),
    (wire.EXECUTOR.down, protocol.ExecutorOrder),
]
BATCHES = [
    st.tuples(*(values(msgspec.inspect.type_info(kind)) for kind in typing.get_args(union)))
    for _, union in STREAMS
]


@settings(max_examples=30)
@given(st.tuples(*BATCHES))
def test_round_trip(batches):
    for (codec, _), messages in zip(STREAMS, batches, strict=True):
        [data] = codec.encode(messages)
        assert tuple(codec.decode(data)) == messages


def test_a_large_batch_is_split_in_order():
    messages = [protocol.Rescind(f"{number}", "x" * 5000) for number in range(2500)]
    batches = list(wire.FRAMEWORK.down.encode(messages))
    assert max(map(len, batches)) <= 1 << 20
    assert [each for batch in batches for each in wire.FRAMEWORK.down.decode(batch)] == messages


def test_an_item_of_an_unknown_kind_is_skipped():
    batch = stower_pb2.FrameworkEvents(items=[{}, {"synced": {}}])
    assert wire.FRAMEWORK.down.decode(batch.SerializeToString()) == [protocol.Synced()]


@given(st.binary(max_size=40))
def test_garbage_is_decoded_or_is_a_wire_error(data):
    try:
        messages = wire.EXECUTOR.up.decode(data)
    except wire.WireError:
        messages = []
    assert all(isinstance(message, protocol.ExecutorReport) for message in messages)
