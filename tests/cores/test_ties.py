"""Containers that share something, and changes of size."""

from stower.common.model.protocol import NETWORK, VOLUME
from stower.common.model.resources import NOTHING
from stower.common.text.units import GIB
from stower.framework.core.model.events import (
    Code,
    CreateShared,
    InstallContainer,
    RemoveContainer,
    RemoveShared,
    ReserveRoom,
    StartContainer,
    StopContainer,
)
from stower.framework.core.model.rules import parse_rules
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.model.spec import CONTAINER
from tests.sim.world import ROUND, room
from tests.support.volumes import mounts


def shared(world, kind, name):
    world.answer(CreateShared(SharedRecord(kind, name, name, 0.0)))
    return (kind, name)


def two_nodes(world):
    world.add_node("n1", cpus=4)
    world.add_node("n2", cpus=4)


def test_users_of_one_volume_that_start_together_go_to_one_node(world):
    two_nodes(world)
    volume = shared(world, VOLUME, "v")
    for number in range(6):
        world.submit(f"c{number}", uses=(volume,))
    world.run(ROUND)
    assert [run.node for run in world.runs] == ["n1"] * 4
    assert world.reason("c5") == "its volume v is on n1; needs 1 CPU, n1 has 0 free"


def test_a_volume_stays_where_it_is_when_its_users_have_gone(world):
    two_nodes(world)
    volume = shared(world, VOLUME, "v")
    world.submit("writer", uses=(volume,), seconds=1, auto_remove=True)
    world.run(2)
    world.framework.restart()
    world.run(1)
    world.submit("filler", cpus=4, seconds=5)
    world.run(ROUND)
    world.submit("reader", uses=(volume,))
    world.run(10)
    assert [run.node for run in world.runs] == ["n1"] * 3
    assert world.answer(RemoveShared(*volume)).code is Code.CONFLICT


def test_two_networks_that_a_third_container_will_join_are_not_parted(world):
    two_nodes(world)
    front, back = shared(world, NETWORK, "front"), shared(world, NETWORK, "back")
    world.create("both", uses=(front, back))
    world.submit("proxy", uses=(front,))
    world.run(ROUND)
    world.submit("db", uses=(back,))
    world.ask(StartContainer("both"))
    world.run(ROUND)
    assert [run.node for run in world.runs] == ["n1"] * 3


def test_a_group_settles_where_its_largest_member_fits(world):
    world.add_node("wide", cpus=8, memory=GIB)
    world.add_node("deep", cpus=2, memory=8 * GIB)
    network = shared(world, NETWORK, "net")
    world.create("db", memory=4 * GIB, uses=(network,))
    world.submit("web", uses=(network,))
    world.run(ROUND)
    assert [run.node for run in world.runs] == ["deep"]


def test_a_container_waits_for_the_queued_one_whose_namespace_it_shares(world):
    world.add_node("n1", cpus=3)
    world.submit("blocker", cpus=2, seconds=5)
    world.submit("main", cpus=2)
    world.submit("sidecar", uses=((CONTAINER, world.ids["main"]),))
    world.run(1)
    assert world.reason("sidecar") == "it waits for main to start"
    world.run(5)
    assert world.running() == ["main", "sidecar"]


def test_installing_takes_no_room_and_a_start_meanwhile_follows_it(world):
    engine = world.add_node("n1", cpus=1).engine
    world.create("idle")
    assert world.answer(InstallContainer("idle")).code is Code.DONE
    assert (len(engine.boxes), world.runs, world.booked("n1")) == (1, [], 0)
    world.create("a")
    requests = [world.ask(InstallContainer("a")), world.ask(StartContainer("a"))]
    world.run(1)
    assert [world.answers[each].code for each in requests] == [Code.DONE] * 2
    assert world.running() == ["a"]
    world.answer(RemoveContainer("idle"))
    assert len(engine.boxes) == 1


def test_of_a_growth_and_another_frameworks_launch_exactly_one_takes_effect(world):
    world.add_node("n1", cpus=8, memory=8 * GIB)
    world.submit("a", memory=4 * GIB)
    peer = world.add_peer("peer")
    world.run(ROUND)
    outcomes = set()
    for lead in (-0.004, -0.002, 0.0, 0.002, 0.004):
        world.clock.later(0.01 + lead, lambda: peer.want(room(1, 4 * GIB), 1, seconds=1))
        world.run(0.01)
        growth = world.ask(ReserveRoom("a", room(1, 6 * GIB)))
        world.run(ROUND)
        grown = world.answers[growth].code is Code.DONE
        assert grown != (len(world.running()) == 2)
        outcomes.add(grown)
        world.answer(ReserveRoom("a", NOTHING))
        world.run(2)
    assert outcomes == {True, False}


def test_nothing_is_preempted_on_a_node_where_the_rest_of_a_group_could_not_follow(world):
    world.add_node("ssd", 1, labels={"disk": "ssd"})
    world.submit("fixed")
    world.run(ROUND)
    world.add_node("hdd", 1)
    world.submit("victim", preemptible=True)
    world.create("follower", constraints=parse_rules("disk==ssd"), **mounts("v"))
    world.run(ROUND)
    world.submit("first", priority=1, **mounts("v"))
    world.run(5)
    assert world.container("victim").status.preemptions == 0
    assert world.running() == ["fixed", "victim"]


def test_a_node_that_failed_a_companion_is_not_ruled_out_for_the_rest_of_its_group(world):
    world.add_node("busy", 1)
    world.submit("filler")
    world.run(ROUND)
    node = world.add_node("odd", 1)
    node.engine.fails_oddly = True
    world.submit("failed", **mounts("v"))
    world.run(1)
    world.answer(StopContainer("failed"))
    node.engine.fails_oddly = False
    world.submit("next", **mounts("v"))
    world.run(1)
    assert world.running() == ["filler", "next"]
