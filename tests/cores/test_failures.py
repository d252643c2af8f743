"""Crashes and lost nodes: faults that other schedulers have shipped, and what we promise."""

import copy

import pytest

from stower.common.model import protocol
from stower.common.model.protocol import VOLUME, Accept, Task, TaskState, Update
from stower.common.model.resources import NO_CLAIM
from stower.framework.core.model.events import (
    Code,
    CreateShared,
    DrainNode,
    ForgetNode,
    RemoveContainer,
    StartContainer,
    StopContainer,
)
from stower.framework.core.model.shared import SharedRecord
from tests.sim.processes import Framework, Master
from tests.sim.world import ROUND, World

MOVABLE = {"reschedule_after": 30.0}


def cut_off(world, name):
    world.network.isolated.add(name)
    world.network.cut(list(world.nodes[name].ends.values()), silently=True)


def nodes_of(world, name):
    return [run.node for run in world.runs_of(name)]


def test_a_framework_that_leads_a_second_time_does_not_use_its_old_memory(world):
    world.add_node("n1", cpus=4)
    world.submit("t1")
    world.run(ROUND)
    first = world.framework
    first.reactor.pause()
    second = world.framework = Framework(world, "stower")
    second.disk.tables = first.disk.tables
    second.start()
    world.run(1)
    world.answer(StopContainer("t1"))
    world.submit("t2")
    world.submit("t3")
    world.run(1)

    second.crash()
    world.sent.clear()
    world.framework = first
    first.reactor.resume()  # It learns that it was superseded, exits, and starts from the disk.
    world.run(5)
    assert (world.sent["Kill"], world.sent["Launch"]) == (0, 0)
    assert [world.phase(name) for name in ("t1", "t2", "t3")] == ["exited", "running", "running"]


def test_a_master_that_was_superseded_is_not_obeyed_when_it_wakes(world):
    world.add_node("n1", cpus=4)
    first = world.master
    first.reactor.pause()
    world.network.cut(list(first.ends.values()), silently=False)
    second = world.master = Master(world, "master")
    second.disk.tables = copy.deepcopy(first.disk.tables)
    second.start()
    world.run(1)
    world.submit("t2")
    world.run(1)

    second.crash()
    world.master = first
    first.reactor.resume()
    world.sent.clear()
    world.submit("t3")
    world.run(5)
    assert (world.sent["Registered"], world.sent["Kill"], world.running()) == (0, 0, ["t2"])
    first.restart()
    world.run(1)
    assert world.running() == ["t2", "t3"]


def test_rescheduling_makes_one_replacement_and_stops_the_stale_copy(world):
    for name in ("n1", "n2", "n3"):
        world.add_node(name, cpus=2)
    world.submit("x", **MOVABLE)
    world.submit("stays")
    world.run(1)
    cut_off(world, "n1")
    world.run(29)
    assert nodes_of(world, "x") == ["n1"]
    world.run(600)
    assert (nodes_of(world, "x"), nodes_of(world, "stays")) == (["n1", "n2"], ["n1"])

    world.network.isolated.clear()
    world.run(1)
    assert world.running() == ["stays", "x"]
    assert (world.container("x").status.node, world.booked("n1")) == ("n2", 1)
    assert "die" not in [notice.action for notice in world.notices]


def test_losing_the_master_is_not_losing_a_node(world):
    world.add_node("n1", cpus=1)
    world.add_node("n2", cpus=1)
    world.submit("x", **MOVABLE)
    world.run(1)
    world.master.crash()
    world.run(600)
    world.master.start()
    world.run(600)
    assert nodes_of(world, "x") == ["n1"]


def test_a_replacement_waits_for_its_volume_and_makes_no_twin(world):
    world.add_node("n1", cpus=1)
    world.add_node("n2", cpus=1)
    world.answer(CreateShared(SharedRecord(VOLUME, "v", "v", 0.0)))
    world.submit("x", uses=((VOLUME, "v"),), **MOVABLE)
    world.run(1)
    cut_off(world, "n1")
    world.run(100)
    assert world.reason("x") == "its volume v is on n1; n1 is unreachable"
    world.network.isolated.clear()
    world.run(2)
    assert (nodes_of(world, "x"), world.running()) == (["n1", "n1"], ["x"])


@pytest.mark.parametrize("how", ["broken", "fails_oddly"])
@pytest.mark.parametrize("pause", [0, 3], ids=["at once", "one by one"])
def test_a_node_that_fails_every_launch_is_avoided(world, how, pause):
    setattr(world.add_node("n1", cpus=4).engine, how, True)  # The fullest, so the first choice.
    world.add_node("n2", cpus=8)
    world.add_node("n3", cpus=8)
    starts = []
    for number in range(12):
        starts.append(world.submit(f"job{number}"))
        world.run(pause)
    world.run(60)
    assert len(world.running()) == 12 and {run.node for run in world.runs} == {"n2", "n3"}
    assert {world.answers[start].code for start in starts} == {Code.DONE}
    assert world.sent["Launch"] <= 12 + 5
    assert world.framework.core.state.ledger.nodes["n1"].failures


def test_a_container_that_fails_everywhere_blames_no_node(world):
    for name in ("n1", "n2", "n3"):
        world.add_node(name, cpus=1).engine.fails_oddly = True
    start = world.submit("a")
    world.run(1)
    assert (world.answers[start].message, world.sent["Launch"]) == ("something went wrong", 2)
    assert not any(each.failures for each in world.framework.core.state.ledger.nodes.values())


def test_no_gpu_is_given_twice_after_restarts(world):
    node = world.add_node("n1", cpus=8, gpus=4)
    for name in "ab":
        world.submit(name, gpus=1)
    world.run(1)
    for process in (world.master, world.framework, node):
        process.restart()
    for name in "cde":
        world.submit(name, gpus=1)
    world.run(2)
    assert sorted(run.claim.devices for run in world.runs) == [(0,), (1,), (2,), (3,)]
    assert world.phase("e") == "queued"


def test_a_container_that_starts_again_waits_for_its_own_gpu(world):
    world.add_node("n1", cpus=8, gpus=2)
    world.submit("a", gpus=1, seconds=1)
    world.run(2)
    world.submit("b", gpus=1, seconds=5)
    world.run(1)
    world.answer(StartContainer("a"))
    assert world.reason("a").endswith("n1 has the GPUs taken that it was created with")
    world.run(6)
    assert [run.claim.devices for run in world.runs] == [(0,)] * 3


def test_nothing_is_placed_on_a_node_until_its_tasks_are_known(world):
    node = world.add_node("n1", cpus=4)
    world.add_peer("peer").want(protocol.Resources(3000), 1)
    world.run(1)
    node.engine.latency = 10
    for process in (world.master, world.framework, node):
        process.restart()
    world.submit("a", cpus=2)
    world.run(5)
    assert world.reason("a") == "n1 is unreachable"
    world.run(10)
    assert (world.reason("a"), len(world.runs)) == ("needs 2 CPU, n1 has 1 free", 1)


@pytest.mark.parametrize("forgotten", [True, False])
def test_a_new_node_does_not_inherit_the_bookings_of_one_with_its_name(world, forgotten):
    old = world.add_node("n1", cpus=4)
    world.submit("a", cpus=3)
    world.run(1)
    old.crash()
    old.engine.stop(world.box("a")[1])
    world.note("empty_node_disk")
    world.run(1)
    if forgotten:
        world.answer(ForgetNode("n1"))
    world.add_node("n1", cpus=4)
    world.submit("b", cpus=4)
    world.run(1)
    assert (world.running(), world.container("a").status.exit_code) == (["b"], 255)


@pytest.mark.parametrize("what", ["executor", "link", "engine"])
def test_work_sent_to_a_node_that_has_just_died_runs_elsewhere_once(world, what):
    node = world.add_node("n1", cpus=8)
    world.add_node("n2", cpus=8)
    {
        "executor": node.crash,
        "link": lambda: cut_off(world, "n1"),
        "engine": lambda: node.set_engine(False),
    }[what]()
    starts = [world.submit(f"job{number}") for number in range(6)]
    world.run(11)
    assert [run.node for run in world.runs] == ["n2"] * 6
    assert {world.answers[start].code for start in starts} == {Code.DONE}


@pytest.mark.parametrize("who", ["master", "framework", "n1", "all"])
def test_exits_in_the_gap_arrive_and_the_queue_keeps_its_order(world, who):
    node = world.add_node("n1", cpus=1)
    world.submit("a", seconds=5, job={"exit": 7})
    for name in "dbc":
        world.submit(name, seconds=1)
    world.run(1)
    everyone = {"master": world.master, "framework": world.framework, "n1": node}
    for process in everyone.values() if who == "all" else [everyone[who]]:
        process.crash()
        world.clock.later(20, process.start)
    world.run(30)
    assert world.container("a").status.exit_code == 7
    assert "".join(run.container[0] for run in world.runs) == "adbc"


def test_drain_moves_what_asked_for_it_and_lets_the_rest_finish(world):
    world.add_node("n1", cpus=2).engine.teardown_seconds = 1
    world.add_node("n2", cpus=4)
    world.submit("moves", **MOVABLE)
    world.submit("stays")
    world.run(1)
    world.answer(DrainNode("n1"))
    world.run(5)
    old, new = world.runs_of("moves")
    assert (old.node, new.node) == ("n1", "n2") and old.ended < new.started

    world.master.restart()
    world.submit("later", cpus=1)
    world.submit("large", cpus=2)
    world.submit("waits", cpus=1)
    world.run(2)
    assert world.reason("waits") == "needs 1 CPU, n2 has 0 free; n1 is drained"
    world.answer(DrainNode("n1", undo=True))
    world.run(1)
    assert (nodes_of(world, "waits"), nodes_of(world, "stays")) == (["n1"], ["n1"])


def test_a_forgotten_node_that_returns_removes_its_containers_first(world):
    node = world.add_node("n1", cpus=1)
    world.submit("a")
    world.run(1)
    assert world.answer(ForgetNode("n1")).code is Code.CONFLICT
    cut_off(world, "n1")
    world.run(11)
    world.answer(ForgetNode("n1"))
    world.run(1)
    assert (world.phase("a"), world.framework.core.state.ledger.described()) == ("exited", [])
    world.master.restart()
    world.network.isolated.clear()
    world.run(2)
    assert (node.engine.boxes, world.booked("n1")) == ({}, 0)


def test_a_removal_calls_off_a_restart_that_is_under_way(world):
    world.add_node("n1", cpus=1).engine.pull_seconds = 5
    world.submit("a")
    world.run(1)
    world.ask(StopContainer("a", start_again=True))
    world.ask(RemoveContainer("a", force=True))
    world.run(20)
    assert (world.sent["Launch"], world.runs) == (1, [])


def test_a_delete_that_an_executor_did_not_finish_is_finished_by_the_next(world):
    node = world.add_node("n1", cpus=1)
    start = world.submit("a", job={"unstartable": True})
    world.run(1, until=lambda: start in world.answers)
    assert node.engine.boxes
    node.restart()
    world.run(1)
    assert node.engine.boxes == {}


def test_a_restored_database_adopts_what_has_been_started_since(world):
    world.add_node("n1", cpus=1)
    world.submit("a", seconds=5)
    world.submit("b")
    world.run(1)
    backup = copy.deepcopy(world.framework.disk.tables)
    world.run(10)
    world.framework.crash()
    world.framework.disk.tables = backup
    world.note("restored_backup")
    world.framework.start()
    world.run(5)
    assert (world.phase("a"), world.phase("b"), len(world.runs)) == ("exited", "running", 2)


def test_a_restored_database_does_not_run_again_what_has_run_since(world):
    world.add_node("n1", cpus=1)
    world.submit("a", seconds=5)
    world.submit("b", job={"seconds": 1, "exit": 3})
    world.run(1)
    backup = copy.deepcopy(world.framework.disk.tables)
    world.run(10)
    world.framework.crash()
    world.framework.disk.tables = backup
    world.note("restored_backup")
    world.framework.start()
    world.run(5)
    assert (world.phase("b"), world.container("b").status.exit_code) == ("exited", 3)
    assert (len(world.runs), world.booked("n1")) == (2, 0)


@pytest.mark.parametrize("restart", [False, True])
def test_a_node_that_the_master_has_lost_track_of_is_away_and_can_be_forgotten(world, restart):
    world.add_node("n1", cpus=2)
    world.submit("moves", **MOVABLE)
    world.submit("stays")
    world.run(ROUND)
    world.add_node("n2", cpus=2)
    cut_off(world, "n1")
    world.master.crash()
    world.master.disk.tables.clear()
    world.note("empty_master_disk")
    world.master.start()
    if restart:
        world.framework.restart()
    world.run(32)
    assert nodes_of(world, "moves") == ["n1", "n2"]
    assert world.answer(ForgetNode("n1")).code is Code.DONE
    world.run(ROUND)
    assert world.container("stays").status.exit_code == 255


def test_drain_leaves_a_container_running_until_it_has_somewhere_to_go(world):
    world.add_node("n1", cpus=1)
    world.submit("x", **MOVABLE)
    world.run(ROUND)
    world.ask(DrainNode("n1"))
    world.run(60)
    assert (world.running(), len(world.runs)) == (["x"], 1)
    world.add_node("n2", cpus=1)
    world.run(1)
    assert nodes_of(world, "x") == ["n1", "n2"]


def test_a_clock_that_is_set_back_does_not_stretch_time_limits_or_time_outs(world):
    world.add_node("n1", cpus=1)
    world.submit("runs", time_limit=20.0)
    world.submit("waits", queue_timeout=10.0)
    world.run(1)
    world.framework.skew = -3600
    world.framework.restart()
    world.run(21)
    assert (world.phase("runs"), world.phase("waits"), len(world.runs)) == ("exited", "exited", 1)


def test_a_start_whose_answer_and_event_are_both_lost_is_found_running(world):
    engine = world.add_node("n1", 1).engine
    world.submit("a")
    world.run(ROUND)
    world.answer(StopContainer("a"))
    engine.loses_replies = engine.drops_events = True
    world.ask(StartContainer("a"))
    world.run(ROUND)
    assert world.phase("a") == "running"


def test_files_are_not_put_on_a_node_that_lost_its_disk_while_the_order_was_on_its_way(world):
    node, peer = world.add_node("n1", 1), world.add_peer("late")
    task = Task("t", NO_CLAIM, "job", container="box", create_only=True)
    peer.say(Accept("n1", (), (task,), instance="an earlier one"))
    world.run(ROUND)
    assert [each.state for each in peer.got(Update)] == [
        TaskState.DROPPED
    ] and not node.engine.boxes


def test_a_start_that_a_slow_disk_holds_back_does_not_time_out():
    world = World(launch_timeout=15)
    node = world.add_node("n1", cpus=1)
    world.submit("a")
    world.run(1, until=lambda: node.engine.boxes)
    node.disk.latency = 25
    world.run(1)
    node.disk.latency = 0.001
    world.run(60)
    assert world.running() == ["a"]
