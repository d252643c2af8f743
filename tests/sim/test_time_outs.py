"""A time-out finds out what has happened before it judges."""

import pytest

from tests.sim.world import ROUND, World

TIMEOUT = 20


@pytest.fixture
def world():
    world = World(launch_timeout=TIMEOUT, resync_interval=3600)
    world.add_node("n1", cpus=2)
    return world


def submit_until_started(world):
    world.submit("a", seconds=1, job={"exit": 7})
    assert world.run(ROUND, until=lambda: world.runs)


def check_real_status(world):
    world.run(3 * TIMEOUT)
    status = world.container("a").status
    assert (status.phase.value, status.exit_code, status.error) == ("exited", 7, "")
    assert len(world.runs) == len(world.nodes["n1"].engine.boxes) == 1


@pytest.mark.parametrize("pause", [TIMEOUT - 0.001, TIMEOUT + 1, 10 * TIMEOUT])
def test_a_pause_of_the_executor_does_not_fail_a_start(world, pause):
    submit_until_started(world)
    world.nodes["n1"].engine.drops_events = True
    reactor = world.nodes["n1"].reactor
    reactor.pause()
    world.run(pause)
    reactor.resume()
    check_real_status(world)


def test_a_pause_of_the_executor_does_not_count_against_a_create(world):
    node = world.nodes["n1"]
    node.engine.latency = 1
    world.submit("a", seconds=1, job={"exit": 7})
    world.run(ROUND)
    node.reactor.pause()
    world.run(10 * TIMEOUT)
    node.reactor.resume()
    check_real_status(world)
    assert world.container("a").status.attempts == 1


def test_a_start_that_is_never_answered_is_looked_for(world):
    engine = world.nodes["n1"].engine
    engine.withholds_starts = engine.drops_events = True
    submit_until_started(world)
    check_real_status(world)


def test_a_start_is_not_judged_while_its_engine_is_down(world):
    submit_until_started(world)
    world.nodes["n1"].set_engine(up=False)
    world.run(10 * TIMEOUT)
    world.nodes["n1"].set_engine(up=True)
    check_real_status(world)


def test_a_start_that_did_not_happen_is_given_up(world):
    node = world.nodes["n1"]
    node.engine.start = lambda box: None
    node.engine.withholds_starts = True
    world.submit("a")
    world.run(2 * TIMEOUT)
    assert "the start made no progress" in world.container("a").status.error
    assert world.booked("n1") == 0


def test_a_paused_framework_does_not_replace_a_container_whose_node_has_returned(world):
    world.submit("a", reschedule_after=30.0)
    world.run(ROUND)
    world.add_node("n2", cpus=2)
    world.nodes["n1"].crash()
    world.run(1)
    world.framework.reactor.pause()
    world.run(60)
    world.nodes["n1"].start()  # The news of that takes a few turns to be read.
    world.framework.reactor.resume()
    world.run(60)
    assert [(run.node, run.ended) for run in world.runs] == [("n1", None)]
