"""The master, as frameworks that speak the bare protocol see it."""

import pytest

from stower.common.model.protocol import (
    Accept,
    Decline,
    Demand,
    Kill,
    Offer,
    Reconcile,
    Refused,
    RegisterFramework,
    Rescind,
    Shape,
    Task,
    TaskState,
    Update,
)
from stower.common.model.resources import Claim, Port
from stower.common.runtime.step import Connected, Received, Send
from stower.common.text.units import GIB
from stower.master.core.core import MasterCore, Saved
from tests.sim.world import ROUND, World, room


def count(world, prefix):
    return sum(name.startswith(prefix) for name in world.running())


def test_dominant_shares_are_made_equal(world):
    # On 9 CPUs and 18 GiB, three of a's take 12/18 of the memory and two of b's 6/9 of the CPUs.
    world.add_peer("a").want(room(1, 4 * GIB), 100)
    world.add_peer("b").want(room(3, 1 * GIB), 100)
    world.add_node("n1", cpus=9, memory=18 * GIB)
    assert (count(world, "a"), count(world, "b")) == (3, 2)


def test_weights_scale_the_shares():
    world = World(weights={"a": 3.0})
    world.add_peer("a").want(room(1), 100)
    world.add_peer("b").want(room(1), 100)
    world.add_node("n1", cpus=8)
    assert (count(world, "a"), count(world, "b")) == (6, 2)


def test_freed_room_goes_to_whoever_has_least_until_shares_are_equal(world):
    world.add_node("n1", cpus=4)
    for number in range(100):
        world.submit(f"ours{number}", seconds=1 + number % 4)
    world.run(ROUND)
    world.add_peer("b").want(room(1), 100)
    world.run(10)
    assert (count(world, "ours"), count(world, "b")) == (2, 2)


@pytest.fixture
def peer(world):
    world.add_node("n1", cpus=4, gpus=1)
    peer = world.add_peer("peer")
    peer.say(Demand((Shape(room(1), 1),)))
    world.run(ROUND)
    return peer


def task(id, cpus=1, image="job", gpus=0, **claim):
    return Task(id, Claim(room(cpus, gpus=gpus), **claim), image)


def test_a_declined_node_is_filtered_until_time_passes(world, peer):
    peer.on_offer = lambda offer: peer.say(Decline((offer.id,), 30))
    peer.on_offer(peer.got(Offer)[0])
    world.run(29)
    assert len(peer.got(Offer)) == 1
    world.run(2)
    assert len(peer.got(Offer)) == 2


def test_a_filter_is_lifted_when_room_is_freed(world, peer):
    peer.say(Decline((peer.got(Offer)[0].id,), 3600))
    world.submit("a", seconds=1)
    world.run(0.9)
    assert len(peer.got(Offer)) == 1
    world.run(0.5)
    assert len(peer.got(Offer)) == 2


def test_an_offer_is_rescinded_when_its_room_is_taken_or_its_node_goes(world, peer):
    world.nodes["n1"].engine.start_outside("theirs", room(1))
    world.run(ROUND)
    assert [offer.resources.milli_cpus for offer in peer.got(Offer)] == [4000, 3000]
    world.nodes["n1"].crash()
    world.run(ROUND)
    assert [each.offer for each in peer.got(Rescind)] == [offer.id for offer in peer.got(Offer)]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        pytest.param([task("a", 3), task("b", 2)], "the tasks need 5 CPU", id="more than offered"),
        pytest.param([task("a"), task("../b")], "up to 200 letters", id="a path for an id"),
        pytest.param([task("a"), task("b", image="host")], "no host runtime", id="no such runtime"),
        pytest.param([task("a", gpus=1)], "one device for each", id="a GPU without a device"),
        pytest.param([task("a", gpus=1, devices=(7,))], "no such GPU", id="a device out of range"),
        pytest.param(
            [task("a", ports=(Port(80),)), task("b", ports=(Port(80),))],
            "claims a port",
            id="one port twice",
        ),
    ],
)
def test_a_wrong_accept_fails_whole_and_takes_no_room(world, peer, tasks, message):
    peer.say(Accept("n1", (peer.got(Offer)[0].id,), tuple(tasks)), Demand())
    world.run(ROUND)
    assert [update.state for update in peer.got(Update)] == [TaskState.FAILED] * len(tasks)
    assert message in peer.got(Update)[0].message
    assert (world.runs, world.booked("n1")) == ([], 0)


def test_an_offer_is_good_once_and_only_for_its_holder(world, peer):
    thief, offer = world.add_peer("thief"), peer.got(Offer)[0]
    thief.say(Accept("n1", (offer.id,), (task("stolen"),)))
    world.run(ROUND)
    peer.say(*(Accept("n1", (offer.id,), (task(name),)) for name in ("first", "second")), Demand())
    world.run(ROUND)
    thief.say(Kill("n1", "first"))
    world.run(ROUND)
    assert world.running() == ["first"]


def test_a_task_id_in_use_ends_the_stream_and_spares_the_task(world, peer):
    peer.on_offer = lambda offer: peer.say(Accept("n1", (offer.id,), (task("same"),)))
    peer.on_offer(peer.got(Offer)[0])
    world.run(ROUND)
    assert "already in use" in peer.got(Refused)[0].message
    assert world.running() == ["same"]


def test_reconciling_tells_a_task_that_never_started_from_one_that_may_have(world, peer):
    instance = world.nodes["n1"].core.node.instance
    peer.say(Reconcile("n1", instance, ("a",)), Reconcile("n1", "an earlier disk", ("b",)))
    peer.say(Reconcile("unknown", "", ("c",)))
    world.run(ROUND)
    states = {update.task: update.state for update in peer.got(Update)}
    assert states == {"a": TaskState.DROPPED, "b": TaskState.LOST}


def test_stale_registrations_are_refused_and_change_nothing():
    master = MasterCore(1000.0, Saved(), 5.0, {})

    def refusals(link, request):
        step = master.handle(1000.0, Connected(link), Received(link, request))
        return [each for each in step.effects if isinstance(each.message, Refused)]

    superseded = Refused("a later framework has registered as f")
    assert refusals(1, RegisterFramework("f", epoch=5)) == []
    assert refusals(2, RegisterFramework("f", epoch=6)) == [Send(1, superseded)]
    assert refusals(3, RegisterFramework("f", epoch=5)) == [Send(3, superseded)]
    assert "stale" in refusals(4, RegisterFramework("f", 7, master.epoch + 1))[0].message.message
    master.handle(1000.0, Received(1, Demand((Shape(room(1), 1),))))
    assert (master.cluster.frameworks["f"].link, master.cluster.frameworks["f"].requests) == (2, {})
