"""What users ask of a container, in each state that it can be in."""

import pytest

from stower.framework.core.model.events import (
    Code,
    ForgetNode,
    KillContainer,
    RemoveContainer,
    RenameContainer,
    StartContainer,
    StopContainer,
)
from stower.framework.core.model.spec import Restart
from tests.sim.world import ROUND


def queued(world):
    world.nodes["n1"].engine.start_outside("blocker", world.nodes["n1"].node.capacity)
    world.run(ROUND)
    world.submit("a")
    world.run(ROUND)
    world.clock.later(1, lambda: world.nodes["n1"].engine.remove("blocker"))


def pulling(world):
    world.nodes["n1"].engine.pull_seconds = 10
    world.submit("a")
    world.run(1)


def running(world):
    world.submit("a")
    world.run(ROUND)


def unreachable(world):
    running(world)
    world.nodes["n1"].crash()
    world.run(ROUND)
    world.clock.later(30, world.nodes["n1"].start)


def restarting(world):
    world.submit("a", seconds=0.01, restart=Restart.ALWAYS)
    world.run(20)
    world.run(20, until=lambda: world.phase("a") == "restarting")


@pytest.mark.parametrize("state", [queued, pulling, running, unreachable, restarting])
@pytest.mark.parametrize(
    "command", [StopContainer("a"), KillContainer("a"), RemoveContainer("a", force=True)], ids=repr
)
def test_stop_kill_and_remove_are_prompt_and_final_in_every_state(world, state, command):
    world.add_node("n1", cpus=1)
    state(world)
    assert world.answer(command).code is Code.DONE
    runs = len(world.runs_of("a"))
    world.run(200)
    assert (world.running(), len(world.runs_of("a")), world.booked("n1")) == ([], runs, 0)
    if isinstance(command, RemoveContainer):
        assert world.nodes["n1"].engine.boxes == {}
        assert world.framework.disk.tables["containers"] == {}
    else:
        assert world.phase("a") == "exited"


def test_a_name_is_taken_once_however_many_ask_at_once(world):
    creates = [world.create("web") for _ in range(20)]
    world.run(ROUND)
    outcomes = [world.answers[create].code for create in creates]
    assert outcomes == [Code.DONE] + [Code.CONFLICT] * 19


def test_a_name_is_free_again_after_a_rename_or_a_removal_on_an_unreachable_node(world):
    world.add_node("n1", cpus=2)
    unreachable(world)
    world.create("b")
    assert world.answer(RenameContainer("b", "a")).code is Code.CONFLICT
    world.answer(RemoveContainer("a", force=True))
    assert world.answer(RenameContainer("b", "a")).code is Code.DONE
    assert world.booked("n1") == 1  # Unreachable is not dead.


def test_stop_turns_to_sigkill_after_its_timeout(world):
    world.add_node("n1", cpus=1)
    world.submit("a", job={"stubborn": True})
    world.run(ROUND)
    asked = world.clock.now
    world.answer(StopContainer("a", timeout=4), within=5)
    assert world.runs[0].exit_code == 137
    assert 4 < world.runs[0].ended - asked < 4 + ROUND


def test_a_start_that_failed_never_happens_and_frees_its_room(world):
    world.add_node("n1", cpus=1)
    start = world.submit("a", job={"unstartable": True})
    world.submit("b")
    world.run(100)
    assert world.answers[start].code is Code.FAILED
    assert (world.phase("a"), world.container("a").status.exit_code) == ("created", 127)
    assert world.running() == ["b"]
    assert len(world.nodes["n1"].engine.boxes) == 1


def test_a_start_that_fails_after_it_was_queued_ends_as_an_exit(world):
    world.add_node("n1", cpus=1)
    world.submit("blocker", seconds=5)
    start = world.submit("a", job={"unstartable": True})
    world.run(10)
    assert world.answers[start].code is Code.DONE
    status = world.container("a").status
    assert (world.phase("a"), status.exit_code) == ("exited", 127)
    assert "executable file not found" in status.error


def test_a_start_is_answered_within_thirty_seconds_and_still_happens(world):
    world.add_node("n1", cpus=1).engine.pull_seconds = 50
    start = world.submit("a")
    world.run(29)
    assert start not in world.answers
    world.run(1 + ROUND)
    assert world.answers[start].code is Code.DONE
    world.run(25)
    assert world.running() == ["a"]


@pytest.mark.parametrize(("timeout", "outcome"), [(0.0, Code.FAILED), (5.0, Code.DONE)])
def test_a_queue_timeout_gives_up_with_the_reason(world, timeout, outcome):
    world.add_node("n1", cpus=1)
    world.submit("blocker", seconds=6)
    start = world.submit("a", queue_timeout=timeout)
    world.run(20)
    assert world.answers[start].code is outcome
    assert world.container("a").status.error.endswith("needs 1 CPU, n1 has 0 free")
    assert world.runs_of("a") == []


def test_auto_remove_follows_an_exit_and_a_failed_start(world):
    engine = world.add_node("n1", cpus=2).engine
    world.submit("ran", seconds=1, auto_remove=True)
    world.submit("failed", job={"unstartable": True}, auto_remove=True)
    world.run(2)
    assert (list(world.framework.core.state.containers), engine.boxes) == ([], {})


def test_a_container_that_has_run_restarts_on_its_node(world):
    world.add_node("n1", cpus=1)
    world.submit("a", seconds=1)
    world.run(2)
    world.submit("blocker", seconds=5)
    world.add_node("n2", cpus=8)
    world.answer(StartContainer("a"))
    world.run(10)
    assert [run.node for run in world.runs_of("a")] == ["n1", "n1"]


@pytest.mark.parametrize(
    ("policy", "limit", "exit_code", "runs"),
    [
        pytest.param(Restart.NO, 0, 1, 1, id="no"),
        pytest.param(Restart.ON_FAILURE, 0, 0, 1, id="on-failure leaves a success"),
        pytest.param(Restart.ON_FAILURE, 3, 1, 4, id="on-failure stops at its limit"),
        pytest.param(Restart.ALWAYS, 0, 0, 9, id="always backs off: 0.1 s, 0.2 s, ... 12.8 s"),
    ],
)
def test_restart_policies(world, policy, limit, exit_code, runs):
    world.add_node("n1", cpus=1)
    world.submit("a", seconds=0.1, job={"exit": exit_code}, restart=policy, restart_limit=limit)
    world.run(40)
    assert len(world.runs) == runs


def test_restart_runs_it_again_and_does_not_auto_remove(world):
    world.add_node("n1", cpus=1)
    world.submit("a", auto_remove=True)
    world.run(ROUND)
    assert world.answer(StopContainer("a", start_again=True)).code is Code.DONE
    assert ([run.exit_code for run in world.runs], world.phase("a")) == ([143, None], "running")


@pytest.mark.parametrize("state", [running, unreachable])
@pytest.mark.parametrize(
    "later", [StopContainer("a", timeout=1000), KillContainer("a", signal=1)], ids=repr
)
def test_a_later_and_milder_order_does_not_undo_a_stop(world, state, later):
    world.add_node("n1", cpus=1)
    state(world)
    world.box("a")[1].job["stubborn"] = True
    world.ask(StopContainer("a", timeout=2))
    world.run(1)
    world.ask(later)
    world.run(40)
    assert [run.exit_code for run in world.runs] == [137]


def test_a_start_after_a_stop_on_an_unreachable_node_is_not_lost(world):
    world.add_node("n1", cpus=1)
    unreachable(world)
    world.answer(StopContainer("a"))
    assert world.answer(StartContainer("a")).code is Code.DONE
    world.run(40)
    assert [run.exit_code for run in world.runs] == [143, None]


def test_a_queue_timeout_does_not_end_a_restart_policy(world):
    world.add_node("n1", cpus=1)
    world.submit("a", seconds=1, restart=Restart.ALWAYS, queue_timeout=1.0)
    world.submit("b", seconds=10)
    world.run(12)
    assert len(world.runs_of("a")) == 2


def test_a_start_is_not_told_of_the_failure_of_a_restart_that_overtook_it(world):
    node = world.add_node("n1", cpus=1)
    start = world.submit("a", queue_timeout=0.0, job={"stubborn": True})
    world.run(1, until=node.engine.running)
    restart = world.ask(StopContainer("a", timeout=5, start_again=True))
    world.run(0.1)
    node.crash()
    world.run(0.1)
    world.answer(ForgetNode("n1"))
    world.run(0.1)
    assert (world.answers[start].code, world.answers[restart].code) == (Code.DONE, Code.FAILED)
