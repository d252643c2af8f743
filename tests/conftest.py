import contextlib
import logging

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.engine import Engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_errors_logged(caplog):
    """A failure in background work is only logged, so the log is part of every test."""
    yield
    records = caplog.get_records("call")
    assert [
        r.getMessage()
        for r in records
        if r.levelno >= logging.ERROR and "Traceback" in r.getMessage()
    ] == []


@pytest.fixture(scope="session")
def both_engines():
    with Engine() as first, Engine() as second:
        yield first, second


@pytest.fixture
def engines(both_engines):
    yield both_engines
    for engine in both_engines:
        engine.clear()


@pytest.fixture
def start_cluster():
    with contextlib.ExitStack() as stack:
        yield lambda *nodes, **options: stack.enter_context(Cluster(*nodes, **options))
