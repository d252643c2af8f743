"""The checks that every test is under can fail."""

import logging

import pytest
from twisted.internet.defer import fail

from stower.common.model.protocol import ClaimChanged
from stower.common.model.resources import Claim
from stower.common.runtime.waiting import spawn
from tests.sim import scenario
from tests.sim.violation import Violation
from tests.sim.world import World, room
from tests.support.logs import logged_exceptions


@pytest.fixture
def no_errors_logged():
    """These tests log errors on purpose."""


async def planted():
    raise ValueError("planted")


def log_exception():
    try:
        raise ValueError("planted")
    except ValueError:
        logging.getLogger("stower").exception("a request failed")


@pytest.mark.parametrize(
    "lose_an_exception",
    [
        pytest.param(log_exception, id="log.exception"),
        pytest.param(lambda: spawn(planted()), id="background work"),
        pytest.param(lambda: fail(ValueError("planted")), id="a Deferred that nobody awaits"),
    ],
)
def test_an_exception_that_is_only_logged_is_noticed(lose_an_exception):
    with logged_exceptions() as found:
        lose_an_exception()
    assert len(found) == 1 and "planted" in found[0]


def test_a_scenario_that_ends_with_wrong_books_is_noticed():
    world = World()
    check_end = scenario.watch(world)
    world.add_node("n1", cpus=2)
    world.framework.loop.submit(ClaimChanged("n1", "leaked", Claim(room(1))))
    with pytest.raises(Violation, match="n1 uses"):
        check_end()
