import pytest

from tests.sim import scenario
from tests.sim.world import World


@pytest.fixture(autouse=True)
def invariants_hold(monkeypatch):
    """Every world that a test makes is judged at each step, and again when the test has ended."""
    end_checks, build = [], World.__init__

    def build_and_watch(world, *arguments, **options):
        build(world, *arguments, **options)
        end_checks.append(scenario.watch(world))

    monkeypatch.setattr(World, "__init__", build_and_watch)
    yield
    for check in end_checks:
        check()


@pytest.fixture
def world():
    return World()
