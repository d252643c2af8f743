"""Faults in accounting that other schedulers have shipped, each with its right outcome."""

from stower.common.model import protocol
from stower.common.model.protocol import Offer, Rescind, TaskState, Update
from stower.common.model.resources import Claim, Resources
from stower.common.text.units import GIB, MIB
from stower.framework.core.model.events import Code, RemoveContainer, StartContainer
from tests.sim.world import ROUND, World, room


def test_room_is_held_until_teardown_has_finished(world):
    world.add_node("n1", cpus=2).engine.teardown_seconds = 3
    for number in range(20):
        world.submit(f"job{number}", cpus=2, seconds=1)
    world.run(90)
    assert [run.exit_code for run in world.runs] == [0] * 20
    assert all(a.ended <= b.started for a, b in zip(world.runs, world.runs[1:], strict=False))
    assert world.sent["Launch"] == 20


def test_freed_room_wakes_the_queue_with_nothing_else_submitted(world):
    world.add_node("n1", cpus=4)
    world.submit("a", cpus=3)
    world.submit("b", cpus=2)
    world.run(ROUND)
    assert world.reason("b") == "needs 2 CPU, n1 has 1 free"
    world.ask(RemoveContainer("a", force=True))
    world.run(ROUND)
    assert world.running() == ["b"]


def test_small_idle_frameworks_do_not_starve_a_big_one(world):
    for number in range(4):
        world.add_node(f"n{number}", cpus=8)
    small = [world.add_peer(f"small{number}") for number in range(20)]
    for peer in small:
        peer.want(room(1), 1)
    world.run(1)
    offers_before = sum(len(peer.got(Offer)) for peer in small)
    for number in range(12):
        world.submit(f"big{number}", cpus=1)
    world.run(ROUND)
    assert len(world.running()) == 32
    assert sum(len(peer.got(Offer)) for peer in small) == offers_before


def test_a_hoarded_offer_is_taken_back_and_cannot_be_used_later(world):
    world.add_node("n1", cpus=4)
    world.add_node("n2", cpus=4)
    hoarder = world.add_peer("hoarder")
    hoarder.say(protocol.Demand((protocol.Shape(room(4), 2),)))
    world.run(ROUND)
    world.submit("a", cpus=2)
    world.run(4)
    assert world.running() == []
    assert world.reason("a") == "2 nodes are offered to other frameworks"
    world.run(1 + ROUND)
    assert world.running() == ["a"]

    stale = hoarder.got(Offer)[0]
    assert stale.id in [rescind.offer for rescind in hoarder.got(Rescind)]
    hoarder.say(
        protocol.Accept(stale.node, (stale.id,), (protocol.Task("late", Claim(room(1)), "job"),))
    )
    world.run(ROUND)
    assert [(u.task, u.state) for u in hoarder.got(Update)] == [("late", TaskState.DROPPED)]
    assert world.running() == ["a"]


def test_a_hoarded_node_does_not_hold_up_work_that_fits_elsewhere(world):
    world.add_node("n1", cpus=2)
    world.add_node("n2", cpus=4)
    world.add_peer("hoarder").say(protocol.Demand((protocol.Shape(room(2), 1, ("n1",)),)))
    world.run(ROUND)
    world.submit("a", cpus=2)
    world.run(1 + ROUND)
    assert [run.node for run in world.runs] == ["n2"]


def test_a_create_that_hangs_delays_nothing_else_and_its_room_comes_back():
    world = World(launch_timeout=20)
    world.add_node("n1", cpus=2).engine.hangs = True
    world.add_node("n2", cpus=2)
    world.submit("stuck", cpus=2)
    world.run(ROUND)
    world.submit("other", cpus=2, seconds=30)
    world.run(ROUND)
    assert [(run.container[:5], run.node) for run in world.runs] == [("other", "n2")]
    assert world.booked("n1") == 2
    world.run(20)
    assert world.booked("n1") == 0
    assert "n1 is failing launches (the launch made no progress on n1 for 20 s)" in world.reason(
        "stuck"
    )
    world.run(30)
    assert [run.node for run in world.runs_of("stuck")] == ["n2"]


def test_the_queue_timeout_does_not_count_a_long_pull():
    world = World(launch_timeout=5)
    world.add_node("n1", cpus=2).engine.pull_seconds = 20
    began = world.clock.now
    start = world.submit("a", queue_timeout=1.0)
    world.run(25)
    [run] = world.runs
    assert 20 < run.started - began < 20 + ROUND
    assert world.answers[start].code is Code.DONE
    assert world.container("a").status.error == ""


def test_an_overfilled_node_invents_no_room(world):
    node = world.add_node("n1", cpus=8, gpus=3, gpu_ids=())
    world.submit("a", gpus=2)
    world.submit("b", gpus=1)
    world.run(ROUND)
    node.node = protocol.Node("n1", room(8, 64 * GIB, gpus=2), "", node.node.runtimes)
    node.restart()
    world.run(1)
    book = world.framework.core.state.ledger.nodes["n1"].resources
    assert book.excess == Resources(milli_gpus=1000)

    world.ask(RemoveContainer("b", force=True))
    world.submit("c", gpus=1)
    world.run(1)
    assert world.reason("c") == "needs 1 GPU, n1 has 0 free"
    world.ask(RemoveContainer("c", force=True))
    world.ask(RemoveContainer("a", force=True))
    world.run(1)
    assert (book.free.milli_gpus, book.free_devices()) == (2000, (0, 1))


def test_a_missed_removal_is_found_by_resync_and_a_late_event_frees_nothing_more():
    world = World(resync_interval=60)
    engine = world.add_node("n1", cpus=2).engine
    for name in "abc":
        world.submit(name, cpus=2)
    world.run(20)
    _, box = world.box("a")
    engine.drops_events = True
    world.remove_directly("a")
    engine.drops_events = False
    assert world.run(60, until=lambda: world.running() == ["b"])
    engine.event(box)
    world.run(5)
    assert (world.running(), world.booked("n1"), world.phase("c")) == (["b"], 2, "queued")


def test_work_that_finds_no_room_has_the_nodes_look_again():
    world = World(resync_interval=3600)
    engine = world.add_node("n1", cpus=2).engine
    world.submit("a", cpus=2)
    world.run(5)
    engine.drops_events = True
    world.remove_directly("a")
    world.submit("b", cpus=2)
    world.run(ROUND)
    assert world.running() == ["b"]


def test_failed_launches_give_their_room_back_without_waiting_for_a_report():
    world = World(resync_interval=60)
    world.add_node("site", cpus=10).engine.drops_events = True
    bad = [world.submit(f"bad{number}", image="bad") for number in range(10)]
    for number in range(10):
        world.submit(f"good{number}")
    world.run(1)
    assert {world.answers[start].message for start in bad} == {"cannot pull bad"}
    assert (len(world.running()), world.booked("site")) == (10, 10)
    world.run(120)
    assert (len(world.running()), world.booked("site")) == (10, 10)


def test_exited_containers_hold_nothing(world):
    world.add_node("n1", cpus=8, memory=2 * GIB)
    for number in range(4):
        world.submit(f"old{number}", memory=512 * MIB, seconds=1)
    world.run(2)
    world.submit("large", memory=2 * GIB)
    world.run(ROUND)
    assert world.running() == ["large"]
    assert world.answer(StartContainer("old0")).code is Code.DONE
    assert world.reason("old0") == "its files are on n1; needs 512 MiB of memory, n1 has 0 B free"


def test_a_launch_on_an_expired_offer_keeps_its_place_and_costs_no_retry():
    world = World(offer_timeout=0.5)
    world.add_node("n1", cpus=4)
    start = world.submit("first", cpus=2)
    world.run(1, until=lambda: world.sent["Offer"] == 1)
    world.framework.reactor.pause()
    world.submit("later", cpus=3)
    world.run(0.499)
    world.framework.reactor.resume()  # The accept and the rescind cross.
    world.run(1)
    assert world.container("first").status.attempts == 2
    assert world.container("first").node_failures == 0
    assert world.answers[start].code is Code.DONE
    assert (len(world.runs), world.running(), world.booked("n1")) == (1, ["first"], 2)
