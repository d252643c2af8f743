"""Things done directly on a node's engine."""

from stower.framework.core.model.events import RemoveContainer, StopContainer
from tests.sim.world import ROUND, room


def full_node(world):
    engine = world.add_node("n1", cpus=2).engine
    world.submit("a", cpus=2)
    world.submit("b", cpus=2)
    world.run(5)
    return engine, world.box("a")[1]


def test_a_removed_container_frees_its_room_and_its_name(world):
    full_node(world)
    world.remove_directly("a")
    world.run(ROUND)
    assert world.running() == ["b"]
    assert list(world.by_name) == ["b"]
    story = [(n.action, n.status.exit_code) for n in world.notices if n.definition.name == "a"]
    assert story[-2:] == [("die", 137), ("destroy", 137)]


def test_a_stopped_container_frees_its_room_and_keeps_its_status(world):
    engine, box = full_node(world)
    engine.stop(box, 3)
    world.run(ROUND)
    assert (world.running(), world.container("a").status.exit_code) == (["b"], 3)


def test_a_container_started_again_on_the_engine_is_followed_and_can_be_stopped(world):
    engine, box = full_node(world)
    engine.stop(box)
    world.run(ROUND)
    engine.start(box, by_us=False)
    world.run(ROUND)
    assert (world.phase("a"), world.booked("n1")) == ("running", 4)
    world.answer(StopContainer("a"))
    assert (world.running(), world.booked("n1")) == (["b"], 2)


def test_a_restart_too_quick_to_be_seen_is_an_exit_and_a_start(world):
    engine = world.add_node("n1", cpus=2).engine
    world.submit("a", cpus=2)
    world.run(1)
    _, box = world.box("a")
    engine.stop(box, 143)
    engine.start(box, by_us=False)
    world.run(ROUND)
    assert [n.action for n in world.notices][-2:] == ["die", "start"]
    assert (world.phase("a"), world.booked("n1")) == ("running", 2)


def test_a_resized_container_changes_the_ledger(world):
    engine = world.add_node("n1", cpus=2).engine
    world.submit("a", cpus=2)
    world.submit("b", cpus=1)
    world.run(1)
    _, box = world.box("a")
    box.limits = room(1, memory=0)
    box.run.claim = box.claim = type(box.claim)(room(1))
    engine.event(box)
    world.run(ROUND)
    assert (world.running(), world.booked("n1")) == (["a", "b"], 2)


def test_a_resized_run_is_recorded_with_its_mean_size(world):
    engine = world.add_node("n1", cpus=4).engine
    world.submit("a", cpus=4, seconds=1000)
    for seconds, cpus in ((500, 2), (250, 1)):
        world.run(seconds)
        _, box = world.box("a")
        box.limits = room(cpus, memory=0)
        box.run.claim = box.claim = type(box.claim)(room(cpus))
        engine.event(box)
    world.run(300)
    (record,) = world.history("a")
    assert abs(record.resources.milli_cpus - (4000 / 2 + 2000 / 4 + 1000 / 4)) < 10


def test_a_container_that_is_not_ours_takes_room_and_is_left_alone(world):
    engine = world.add_node("n1", cpus=2).engine
    theirs = engine.start_outside("theirs", room(1.5))
    world.run(ROUND)
    world.submit("a", cpus=1)
    world.run(100)
    assert world.reason("a") == "needs 1 CPU, n1 has 0.5 free"
    assert (
        world.answer(RemoveContainer("theirs", force=True)).message == "No such container: theirs"
    )
    assert theirs.running
    engine.stop(theirs)
    world.run(ROUND)
    assert world.running() == ["a"]
