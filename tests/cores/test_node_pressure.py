"""Nodes that are short of disk, and memory that is in use beyond bookings."""

import pytest

from stower.common.docker.limits import OVERUSE_PREFIX
from stower.common.model.resources import Claim, Resources
from stower.common.model.values import replace
from stower.common.text.units import GIB
from stower.executor.core.events import OutsideClaimObserved
from tests.sim.images import image_id, local_image, put_image
from tests.sim.world import ROUND
from tests.support.pools import kind, pooled

SHORT = "it needs 4 GiB free in /data"


def set_pressure(world, name, pressure):
    world.nodes[name].engine.set_disk_pressure(pressure)
    world.run(ROUND)


def status(world, name):
    return world.framework.core.queries.nodes.status(name)


def test_a_node_that_is_short_of_disk_keeps_its_work_and_takes_no_more(world):
    world.add_node("n1", cpus=4)
    world.submit("old")
    world.run(ROUND)
    set_pressure(world, "n1", SHORT)
    world.submit("new")
    world.run(30)
    assert (world.running(), status(world, "n1").state) == (["old"], "disk-pressure")
    assert world.reason("new") == f"n1 is short of disk ({SHORT})"
    assert "removing containers, volumes or images from n1" in world.why("new").help
    set_pressure(world, "n1", "")
    assert world.running() == ["new", "old"]


def test_nobody_is_preempted_on_a_node_that_is_short_of_disk(world):
    world.add_node("n1", cpus=1)
    world.submit("victim", preemptible=True)
    world.run(ROUND)
    set_pressure(world, "n1", SHORT)
    world.submit("urgent", priority=9)
    world.run(30)
    assert world.running() == ["victim"]
    set_pressure(world, "n1", "")
    assert world.run(30, until=lambda: world.running() == ["urgent"])


def test_no_room_stays_held_on_a_node_that_becomes_short_of_disk(world):
    for name in ("n1", "n2"):
        world.add_node(name, cpus=3)
        world.submit(f"on-{name}", cpus=2)
        world.run(ROUND)
    world.submit("large", cpus=3)
    world.submit_array("small", 2)
    world.run(ROUND)
    [held] = world.framework.core.state.holds.by_node
    set_pressure(world, held, SHORT)
    assert held not in world.framework.core.state.holds.by_node


def test_a_pool_replaces_a_machine_that_is_short_of_disk_but_not_one_that_came_so():
    world = pooled({"four": kind(4, 0.10)})
    world.submit("first")
    world.run(15)
    set_pressure(world, world.cloud.bought[0].name, SHORT)
    world.cloud.delivers = lambda node: replace(node, disk_pressure=SHORT)
    world.submit("second")
    world.run(300)
    assert len(world.cloud.bought) == 2
    assert "was of no use: disk pressure" in world.reason("second")
    world.cloud.delivers = lambda node: node
    assert world.run(600, until=lambda: world.running() == ["first", "second"])


def report_overuse(world, task, memory):
    claim = Claim(Resources(memory=memory)) if memory else None
    node, event = world.nodes["n1"], OutsideClaimObserved(OVERUSE_PREFIX + task, claim)
    node.reactor.deliver(lambda: node.loop.submit(event))
    world.run(ROUND)


def test_overuse_is_not_offered_and_preempting_its_container_frees_it(world):
    world.add_node("n1", cpus=4, memory=8 * GIB)
    world.submit("modest", memory=GIB, preemptible=True)
    world.submit("hog", memory=GIB, preemptible=True)
    world.run(ROUND)
    task = world.container("hog").status.task
    report_overuse(world, task, 5 * GIB)
    assert (status(world, "n1").overuse, status(world, "n1").other_claims) == (5 * GIB, 0)
    world.submit("waits", memory=7 * GIB, priority=-1)
    world.run(ROUND)
    assert "n1 has 1 GiB free (5 GiB is in use beyond bookings)" in world.reason("waits")

    world.submit("urgent", memory=7 * GIB, priority=9)
    world.run(5)
    assert world.running() == ["modest"]  # It is spared while the node has yet to withdraw that.
    report_overuse(world, task, 0)
    assert world.running() == ["modest", "urgent"]


def spare(world):
    node = world.nodes["n1"]
    return world.framework.core.queries.nodes.spare_images("n1", node.engine.images)


@pytest.mark.parametrize(
    ("names_here", "in_registry", "names_there", "is_spare"),
    [
        pytest.param(["app:1"], False, None, False, id="the only copy stays"),
        pytest.param(["app:1"], False, ["app:1"], True, id="another node has it"),
        pytest.param([], False, ["app:1"], True, id="a copy without a name"),
        pytest.param(["app:1", "mine:1"], False, ["app:1"], False, id="a name would be lost"),
        pytest.param(["app:1", "app@sha256:1"], True, None, True, id="a registry has it"),
        pytest.param(["app@sha256:1", "mine:1"], True, None, False, id="its registry lacks a name"),
    ],
)
def test_an_image_is_spare_if_it_and_its_names_can_be_had_again(
    world, names_here, in_registry, names_there, is_spare
):
    here, there = world.add_node("n1", cpus=1), world.add_node("n2", cpus=1)
    put_image(here, "app", *names_here, in_registry=in_registry)
    if names_there is not None:
        put_image(there, "app", *names_there)
    set_pressure(world, "n1", SHORT)
    assert spare(world) == ([image_id(here.engine, "app")] if is_spare else [])


def test_an_image_is_not_spare_while_its_other_holder_is_short_or_a_container_needs_it(world):
    for name in ("n1", "n2"):
        put_image(world.add_node(name, cpus=1), "app", "app:1")
        set_pressure(world, name, SHORT)
    assert spare(world) == []
    set_pressure(world, "n2", "")
    assert spare(world) != []
    world.create("later", **local_image(world.nodes["n2"], "app"))
    world.run(ROUND)
    assert spare(world) == []
