"""The rules by which a node keeps one container from harming another."""

import itertools
from ipaddress import IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stower.common.docker.limits import declared_resources
from stower.common.http.exchange import HttpError
from stower.common.model.resources import NOTHING, Resources
from stower.common.text.units import GIB, MIB
from stower.executor.monitors import rules
from stower.executor.runtimes import limits, usage
from stower.executor.runtimes.docker import bridge
from stower.executor.runtimes.docker.capabilities import Capabilities
from stower.executor.runtimes.docker.limits import for_create
from stower.framework.api.translate import forms, permissions

LIMITS = limits.ContainerLimits(processes=1000, log_bytes=400)
DEFAULT_BOOKING = Resources(100, 32 * MIB)
GB = 10**9


def created(host, booked=DEFAULT_BOOKING, **engine):
    able = {"has_cpu_shares": True, "has_pids_limit": True, "log_driver": "json-file"}
    return for_create(host, booked, LIMITS, Capabilities(memory=100 * GIB, **able | engine))


@given(st.integers(2, 256_000))
def test_a_booking_is_read_back_from_its_shares(milli_cpus):
    assert declared_resources({"CpuShares": limits.cpu_shares(milli_cpus)}).milli_cpus == milli_cpus


@pytest.mark.parametrize(
    ("host", "field", "expected", "warns"),
    [
        ({}, "CpuShares", 102, False),
        ({"NanoCpus": 8 * 10**9}, "CpuShares", 8192, False),
        ({"CpusetCpus": "0-1", "CpuShares": 99_999}, "CpuShares", 2048, True),
        ({"CpuShares": 3000}, "CpuShares", 3000, False),
        ({}, "PidsLimit", 1000, False),
        ({"PidsLimit": 10}, "PidsLimit", 10, False),
        ({"PidsLimit": -1}, "PidsLimit", 1000, True),
        ({"PidsLimit": 1001}, "PidsLimit", 1000, True),
        ({}, "OomScoreAdj", 1000, False),
        ({"MemoryReservation": 25 * GIB}, "OomScoreAdj", 750, False),
        ({"MemoryReservation": 25 * GIB, "OomScoreAdj": 1}, "OomScoreAdj", 750, True),
        ({"MemoryReservation": 25 * GIB, "OomScoreAdj": 900}, "OomScoreAdj", 900, False),
        ({"Memory": GIB}, "OomScoreAdj", None, False),
        ({"OomScoreAdj": -500}, "OomScoreAdj", -500, False),
    ],
)
def test_what_reaches_the_engine(host, field, expected, warns):
    found, warnings = created(host)
    assert (found.get(field), bool(warnings)) == (expected, warns)


def test_an_engine_is_not_asked_for_what_it_cannot_do_or_was_not_booked():
    found, _ = created({}, has_cpu_shares=False, has_pids_limit=False, log_driver="journald")
    assert set(found) == {"OomScoreAdj"}
    assert "CpuShares" not in created({}, NOTHING)[0]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, {"max-size": "100", "max-file": "4"}),
        ({"Config": {"max-file": "2"}}, {"max-size": "200", "max-file": "2"}),
        ({"Config": {"max-size": "1g"}}, {"max-size": "1g"}),
        ({"Type": "none"}, None),
    ],
)
def test_a_log_rotates_unless_its_user_has_chosen(asked, expected):
    assert created({"LogConfig": asked})[0]["LogConfig"].get("Config") == expected


@pytest.mark.parametrize(
    "host",
    [
        {"Memory": GIB, "MemorySwap": -1},
        {"Memory": GIB, "MemorySwap": 3 * GIB},
        {"BlkioWeight": 1000},
        {"LogConfig": {"Config": {"max-size": "500m", "max-file": "3"}}},
    ],
)
def test_an_ordinary_user_needs_leave_for_what_nobody_books(host):
    config = forms.read({"HostConfig": host}, forms.Config)
    with pytest.raises(HttpError, match="unconfined"):
        permissions.check_powers(config, frozenset(), confined=True)
    assert permissions.check_powers(config, frozenset(), confined=False) == []


def test_the_kernels_score_is_highest_for_the_process_most_over_its_booking():
    total = 100 * GIB

    def score(used, booked):
        return used + limits.oom_score_adj(booked, total) * total // 1000

    assert score(3 * GIB, 32 * MIB) > score(42 * GIB, 40 * GIB) > score(MIB, 32 * MIB)
    assert score(MIB, 32 * MIB) > score(50 * GIB, 55 * GIB)


@pytest.mark.parametrize(
    "stat",
    [
        {"total_rss": 5, "total_shmem": 2, "total_cache": 99},
        {"total_rss": 5, "total_active_anon": 4, "total_inactive_anon": 3, "total_cache": 99},
        {"anon": 4, "shmem": 2, "slab_unreclaimable": 1, "file": 99},
    ],
)
def test_the_cache_of_files_is_not_memory_in_use(stat):
    assert usage.unreclaimable(stat) == 7


@given(st.lists(st.integers(-GIB, 100 * GIB), max_size=20))
def test_a_claim_covers_the_overuse_closely_and_then_rests(overuses):
    claim = 0
    for overuse in overuses:
        claim = rules.overuse_claim(overuse, claim)
        assert overuse - 8 * MIB <= claim <= max(overuse, 0) * 8 / 7 + 40 * MIB
        assert rules.overuse_claim(overuse, claim) == claim


def test_a_container_that_wavers_around_one_size_causes_one_message():
    sizes = itertools.islice(itertools.cycle([1000 * MIB, 960 * MIB, 1020 * MIB]), 30)
    claims = itertools.accumulate(
        sizes, lambda claim, size: rules.overuse_claim(size, claim), initial=0
    )
    assert len(set(claims) - {0}) == 1


def test_only_a_real_overuse_of_memory_is_killed():
    assert rules.most_over_booking({"a": 50 * MIB, "b": 60 * MIB, "c": -GIB}) == "b"
    assert rules.most_over_booking({"a": 10 * MIB, "c": -GIB}) is None


@pytest.mark.parametrize(
    ("size", "free", "was_short", "is_short"),
    [
        (60 * GB, 3.1 * GB, False, False),
        (60 * GB, 2.9 * GB, False, True),
        (60 * GB, 3.5 * GB, True, True),
        (60 * GB, 3.8 * GB, True, False),
        (10_000 * GB, 60 * GB, False, False),
        (10_000 * GB, 50 * GB, False, True),
    ],
)
def test_when_a_disk_is_short(size, free, was_short, is_short):
    disk = rules.FileSystem(size, free, inodes=0, free_inodes=0)
    assert bool(rules.disk_pressure(disk, rules.default_disk_reserve(size), was_short)) == is_short


def test_a_disk_may_be_short_of_inodes_unless_the_reserve_is_zero():
    disk = rules.FileSystem(60 * GB, 50 * GB, inodes=10**6, free_inodes=100)
    assert "inodes" in rules.disk_pressure(disk, GB, was_short=False)
    assert rules.disk_pressure(disk, 0, was_short=False) == ""


@pytest.mark.parametrize(
    ("now", "victim"),
    [
        pytest.param({"data": 9000, "hog": 900}, "hog", id="the fastest, and not the largest"),
        pytest.param({"data": 9010, "hog": 500}, None, id="a slow writer is spared"),
        pytest.param({"data": 9000, "new": 400}, None, id="a small writer is spared"),
        pytest.param({"data": 9000, "new": 600}, "new", id="a newcomer began at nothing"),
    ],
)
def test_who_is_filling_the_disk(now, victim):
    assert rules.filling_the_disk({"data": 9000, "hog": 500}, now, reserve=1000) == victim


def test_one_block_of_an_engines_pool_serves_64_users():
    block, taken = IPv4Network("172.18.0.0/16"), [IPv4Network("172.17.0.0/16")]
    while subnet := bridge.free_subnet(block, taken):
        taken.append(subnet)
    assert len(set(taken)) == 1 + 64
    small = IPv4Network("10.89.0.0/24")
    assert bridge.free_subnet(small, taken) == small
