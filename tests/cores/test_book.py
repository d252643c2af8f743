"""The arithmetic that every ledger rests on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stower.common.docker.limits import declared_resources
from stower.common.model.node_resources import NodeResources
from stower.common.model.resources import NOTHING, Claim, Port, Resources

amounts = st.builds(Resources, st.integers(0, 5), st.integers(0, 5))
claims = st.builds(
    Claim, amounts, st.lists(st.builds(Port, st.integers(1, 3)), max_size=2).map(tuple)
)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | claims)))
def test_a_book_always_equals_a_recount(changes):
    book, model = NodeResources(Resources(6, 6)), {}
    for key, claim in changes:
        book.set(key, claim)
        book.set(key, claim)  # Twice is once.
        model[key] = claim or Claim()
        used = sum((each.resources for each in model.values()), NOTHING)
        assert book.free + used == book.capacity + book.excess
        taken = {port for each in model.values() for port in each.ports}
        assert {Port(n) for n in (1, 2, 3) if book.taken_port([Port(n)])} == taken


def test_a_negative_amount_raises():
    with pytest.raises(ValueError, match="negative"):
        Resources(1) - Resources(2)


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        (Port(80), Port(80), True),
        (Port(80), Port(81), False),
        (Port(80), Port(80, "udp"), False),
        (Port(80), Port(80, "tcp", "::1"), True),
        (Port(80, "tcp", "0.0.0.0"), Port(80, "tcp", "127.0.0.1"), True),
        (Port(80, "tcp", "127.0.0.2"), Port(80, "tcp", "127.0.0.1"), False),
        (Port(80, "tcp", "::"), Port(80, "tcp", "::1"), True),
        (Port(80, "tcp", "::"), Port(80, "tcp", "0.0.0.0"), False),
    ],
)
def test_ports_conflict_as_the_kernel_has_it(first, second, conflict):
    assert first.conflicts_with(second) is second.conflicts_with(first) is conflict


@pytest.mark.parametrize(
    ("host_config", "expected"),
    [
        pytest.param({"NanoCpus": None, "Memory": 0}, Resources(), id="nothing declared"),
        pytest.param({"NanoCpus": 1_500_000_000}, Resources(1500), id="--cpus"),
        pytest.param({"NanoCpus": 1}, Resources(1), id="a sliver rounds up"),
        pytest.param({"CpuQuota": 50_000}, Resources(500), id="a quota of the default period"),
        pytest.param(
            {"CpuQuota": 50_000, "CpuPeriod": 25_000}, Resources(2000), id="its own period"
        ),
        pytest.param({"CpuQuota": -1}, Resources(), id="no quota"),
        pytest.param({"CpuShares": 64}, Resources(63), id="a low weight is little room"),
        pytest.param({"CpuShares": 512}, Resources(500), id="shares are 1024ths"),
        pytest.param(
            {"CpuShares": 2, "NanoCpus": 10**9}, Resources(1000), id="a limit comes first"
        ),
        pytest.param({"MemoryReservation": 5}, Resources(0, 5), id="a reservation"),
        pytest.param({"MemoryReservation": 5, "Memory": 9}, Resources(0, 9), id="or the limit"),
    ],
)
def test_declared_resources(host_config, expected):
    assert declared_resources(host_config) == expected
