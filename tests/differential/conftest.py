import contextlib
import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import engine
from tests.support.cluster import Cluster
from tests.support.registry import Registry

# What cannot be the same twice.
_VOLATILE = [
    (r"\b[0-9a-f]{12,80}\b", "ID"),
    (r"(?!0001)\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)", "TIME"),
    (r"(Less than a second|\d+ seconds?)", "A WHILE"),
    (r"\b([0-9a-f]{2}:){5}[0-9a-f]{2}\b", "MAC"),
    (r"/[\w/.-]*engine-\w+", "ENGINE"),
]


def steady(text):
    for pattern, word in _VOLATILE:
        text = re.sub(pattern, word, text)
    return text


@contextlib.contextmanager
def _compared(engines):
    """A plain engine and a cluster. Each has registries of its own."""
    nodes = [
        f"name=n{n},cpus=2,memory=2g,address=10.0.0.{n},engine={each.address}"
        for n, each in enumerate(engines, 1)
    ]
    with (
        engine.Engine(old=engines[0].old) as plain,
        Registry([plain], 5000),
        Registry([plain], 5001, private=True),
        Cluster(*nodes, options=["--allow=host-mounts"]) as cluster,
    ):
        yield plain, cluster
        left = [each.docker("ps", "-a", "--format={{.Command}}").stdout for each in engines]
        assert left == ["", ""]


@pytest.fixture(scope="package")
def compared(both_engines, registries):
    with _compared(both_engines) as found:
        yield found


@pytest.fixture
def addresses(compared):
    return [each.address for each in compared]


@pytest.fixture
def cluster(compared):
    return compared[1]


@pytest.fixture(scope="module")
def old_addresses(old_engines):
    with (
        Registry(old_engines, 5000),
        Registry(old_engines, 5001, private=True),
        _compared(old_engines) as found,
    ):
        yield [each.address for each in found]


def compare(addresses, function):
    """Call a function with each address. Return what it gave for the engine, and for Stower."""

    def one(address):
        try:
            return json.loads(steady(json.dumps(function(address))))
        finally:
            engine.clear(address)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(one, addresses))


@pytest.fixture
def on_both(addresses):
    return functools.partial(compare, addresses)


@pytest.fixture
def on_both_old(old_addresses):
    return functools.partial(compare, old_addresses)
