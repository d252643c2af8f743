"""Time limits, preemptions and time-outs hold whatever else has been asked of a container."""

import pytest

from stower.framework.core.model.events import (
    ForgetNode,
    KillContainer,
    StartContainer,
    StopContainer,
)
from stower.framework.core.model.policy import Policy
from tests.sim.world import ROUND, World

STUBBORN = {"stubborn": True}
HALF_HEARTED = {
    "kill -s TERM": lambda name: KillContainer(name, signal=15),
    "stop -t 9999": lambda name: StopContainer(name, timeout=9999),
    "stop -t -1": lambda name: StopContainer(name, timeout=-1),
}


@pytest.fixture
def world():
    world = World(policy=Policy(max_stop_timeout=30))
    world.add_node("n1", cpus=1)
    return world


def result(world, name):
    found = world.container(name).status.result
    return found.outcome.value, found.exit_code


@pytest.mark.parametrize("order", HALF_HEARTED)
def test_a_time_limit_applies_after_a_stop_that_is_ignored(world, order):
    world.submit("a", time_limit=5.0, job=STUBBORN)
    world.run(1)
    world.ask(HALF_HEARTED[order]("a"))
    world.run(13)
    assert world.running() == ["a"]
    world.run(2)
    assert (world.running(), result(world, "a")) == ([], ("timed-out", 124))


@pytest.mark.parametrize("order", HALF_HEARTED)
def test_a_container_is_preempted_after_a_stop_that_is_ignored_and_stays_stopped(world, order):
    world.submit("a", preemptible=True, job=STUBBORN)
    world.run(1)
    world.ask(HALF_HEARTED[order]("a"))
    world.submit("b", priority=1)
    world.run(11)
    assert (world.running(), world.phase("a")) == (["b"], "exited")


@pytest.mark.parametrize("stop_timeout", [-1, 9999])
def test_the_grace_period_at_a_time_limit_has_the_operators_ceiling(world, stop_timeout):
    world.submit("a", time_limit=5.0, stop_timeout=stop_timeout, job=STUBBORN)
    world.run(34)
    assert world.running() == ["a"]
    world.run(2)
    assert result(world, "a") == ("timed-out", 124)


@pytest.mark.parametrize("stop_timeout", [-1, 9999])
def test_a_preemptor_waits_no_longer_than_the_operators_ceiling(world, stop_timeout):
    world.submit("a", preemptible=True, stop_timeout=stop_timeout, job=STUBBORN)
    world.run(1)
    world.submit("b", priority=1)
    world.run(29)
    assert world.running() == ["a"]
    world.run(2)
    assert (world.running(), world.phase("a")) == (["b"], "queued")


def test_a_users_own_stop_has_no_ceiling(world):
    world.submit("a", job=STUBBORN)
    world.run(1)
    world.ask(StopContainer("a", timeout=100))
    world.run(99)
    assert world.running() == ["a"]
    world.run(2)
    assert result(world, "a") == ("stopped", 137)


def test_the_earliest_deadline_survives_a_restart_of_everything(world):
    world.submit("a", time_limit=5.0, job=STUBBORN)
    world.run(6)
    world.ask(StopContainer("a", timeout=9999))
    world.run(1)
    for process in (world.framework, world.master, world.nodes["n1"]):
        process.restart()
    world.run(15)
    assert result(world, "a") == ("timed-out", 124)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"seconds": 1}, ("succeeded", 0), id="it ends by itself"),
        pytest.param({"seconds": 1, "job": {"exit": 3}}, ("failed", 3), id="it fails"),
        pytest.param({"job": {"graceful": True}}, ("timed-out", 124), id="it exits with 0 on TERM"),
        pytest.param({}, ("timed-out", 124), id="TERM ends it"),
        pytest.param({"job": {"unstartable": True}}, ("failed", 127), id="it cannot start"),
    ],
)
def test_the_result_of_a_run_with_a_time_limit(world, options, expected):
    world.submit("a", time_limit=5.0, **options)
    world.run(6)
    assert result(world, "a") == expected


def test_a_run_that_ended_before_its_limit_is_not_timed_out_by_a_late_report(world):
    world.submit("a", time_limit=5.0, seconds=4)
    world.run(1)
    world.nodes["n1"].crash()
    world.run(10)
    world.nodes["n1"].start()
    world.run(1)
    assert result(world, "a") == ("succeeded", 0)


@pytest.mark.parametrize("loss", ["declared gone", "long away", "preempted"])
def test_a_queue_time_out_counts_from_the_return_to_the_queue(world, loss):
    patience = 5.0 if loss == "long away" else 500.0
    world.submit("a", queue_timeout=20.0, reschedule_after=patience, preemptible=True)
    world.run(100)
    if loss == "preempted":
        world.submit("b", priority=1)
    else:
        world.nodes["n1"].crash()
    if loss == "declared gone":
        world.note("forget")
        world.run(1)
        world.answer(ForgetNode("n1"))
    assert world.run(10, until=lambda: world.phase("a") == "queued")
    world.run(19)
    assert world.phase("a") == "queued"
    world.run(2)
    assert world.container("a").status.error.startswith("gave up after 20 s in the queue")
    world.nodes["n1"].start()


def test_countdowns_go_on_while_nothing_happens(world):
    world.submit("a", time_limit=600.0)
    world.submit("b")
    world.run(30)
    before = (world.why("a").notes, world.why("b").notes)
    world.run(60)
    assert before == (
        ("Its time limit ends in 9m30s.",),
        ("Room is held on n1 for b, and will be free within 9m40s.",),
    )
    assert (world.why("a").notes, world.why("b").notes) == (
        ("Its time limit ends in 8m30s.",),
        ("Room is held on n1 for b, and will be free within 8m40s.",),
    )
    world.run(600 + ROUND)


@pytest.mark.parametrize("down", [0, 20])
def test_a_restart_of_the_executor_does_not_lengthen_the_grace_period(world, down):
    world.submit("a", time_limit=5.0, stop_timeout=20, job=STUBBORN)
    world.run(20)
    world.nodes["n1"].crash()
    world.run(down)
    world.nodes["n1"].start()
    world.run(6)
    assert result(world, "a") == ("timed-out", 124)


def test_the_deadline_of_one_run_does_not_end_the_next(world):
    world.submit("a", job=STUBBORN)
    world.run(1)
    world.ask(StopContainer("a", timeout=1))
    world.run(2)
    world.ask(StartContainer("a"))
    world.run(1)
    world.nodes["n1"].restart()
    world.run(10)
    world.ask(StopContainer("a", timeout=5))
    world.run(4)
    assert world.running() == ["a"]
    world.run(2)
    assert world.running() == []
