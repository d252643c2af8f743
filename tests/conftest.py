import compileall
import contextlib

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.ec2 import CREDENTIALS, Ec2
from tests.support.engine import Engine
from tests.support.logs import logged_exceptions
from tests.support.postgres import Postgres
from tests.support.registry import Registry
from tests.support.tools import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


SERVERS = {"both_engines", "old_engines", "postgres", "moto", "start_cluster"}


def is_real(item):
    folder = item.path.parent.name
    parameters = getattr(item, "callspec", None) and item.callspec.id.split("-")
    return (
        folder in ("e2e", "differential")
        or (folder == "drivers" and not item.path.stem.endswith("_core"))
        or not SERVERS.isdisjoint(item.fixturenames)
        or not {"postgresql", "ec2"}.isdisjoint(parameters or ())
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays in one process, and so does a folder whose files share costly fixtures."""
    for item in items:
        if is_real(item):
            item.add_marker(pytest.mark.real)
        folder = item.path.parent.name
        group = folder if folder in ("differential", "drivers") else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def quick_tests_start_no_server(request):
    """A fixture that a test asks for while it runs is not known when the tests are collected."""
    yield
    if not request.node.get_closest_marker("real"):
        assert SERVERS.isdisjoint(request.fixturenames), "mark this test as `real`"


@pytest.fixture(autouse=True, scope="session")
def compiled():
    """As installing does. Where Python may not cache, each process would compile all again."""
    for package in ("cli", "client", "common", "executor", "framework", "master", "proto"):
        compileall.compile_dir(ROOT / package, quiet=1)


@pytest.fixture(autouse=True)
def no_errors_logged():
    """A failure in background work is only logged, so the log is part of every test."""
    with logged_exceptions() as found:
        yield
    assert not found, "\n".join(found)


@pytest.fixture(scope="session")
def both_engines():
    with Engine() as first, Engine() as second:
        yield first, second


@pytest.fixture(scope="module")
def old_engines():
    with Engine(old=True) as first, Engine(old=True) as second:
        yield first, second


@pytest.fixture(scope="session")
def registries(both_engines):
    """A public one and a private one."""
    with Registry(both_engines, 5000) as public, Registry(both_engines, 5001, True) as private:
        yield public, private


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def moto():
    with Ec2() as server:
        yield server


@pytest.fixture
def ec2(moto, monkeypatch):
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    moto.reset()
    return moto


@pytest.fixture
def engines(both_engines):
    yield both_engines
    for engine in both_engines:
        engine.clear()


@pytest.fixture
def start_cluster():
    with contextlib.ExitStack() as stack:
        yield lambda *nodes, **options: stack.enter_context(Cluster(*nodes, **options))
