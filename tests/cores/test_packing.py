"""How the framework uses offers."""

from stower.common.model.protocol import Accept, Demand, Offer
from stower.common.model.resources import Port
from stower.common.text.units import GIB
from stower.framework.core.model.events import Code, RemoveContainer
from stower.framework.core.placement.scheduler import MOST_PLANS
from tests.sim.world import ROUND, room


def accepts(world):
    effects = (e for _, name, _, effects in world.steps if name == "stower" for e in effects)
    return [effect for effect in effects if isinstance(effect, Accept)]


def test_forty_containers_go_on_one_offer_and_a_neighbour_gets_the_rest_at_once(world):
    for number in range(40):
        world.submit(f"job{number}", cpus=0.1)
    world.run(ROUND)
    assert world.reason("job0") == "no node has joined"
    neighbour = world.add_peer("neighbour")
    world.add_node("n1", cpus=8, start=False).start()
    world.run(1, until=lambda: world.sent["Offer"] == 1)
    neighbour.want(room(1), 100)
    world.run(0.02)

    [record] = world.framework.core.state.offer_history
    assert (record.offered.milli_cpus, record.declined.milli_cpus) == (8000, 4000)
    assert [len(accept.tasks) for accept in accepts(world)] == [40]
    assert [offer.resources.milli_cpus for offer in neighbour.got(Offer)] == [4000]
    world.run(ROUND)
    assert len(world.running()) == 44


def test_an_idle_cluster_exchanges_no_messages(world):
    world.add_node("n1", cpus=2)
    world.submit("runs", cpus=2)
    world.submit("waits", cpus=2)
    world.run(5)
    world.sent.clear()
    world.run(3600)
    assert world.sent == {}


def test_one_container_on_many_nodes_moves_one_offer(world):
    for number in range(300):
        world.add_node(f"n{number}", cpus=4, start=False).start()
    world.run(1)
    world.submit("a")
    world.run(ROUND)
    assert (world.running(), world.sent["Offer"]) == (["a"], 1)


def test_the_fullest_node_that_fits_is_chosen(world):
    world.add_node("large", cpus=8)
    world.add_node("small", cpus=2)
    for name, cpus in (("a", 1), ("b", 1), ("c", 8)):
        world.submit(name, cpus=cpus)
    world.run(ROUND)
    assert [world.runs_of(name)[0].node for name in "abc"] == ["small", "small", "large"]


def test_the_queue_goes_by_priority_and_then_by_arrival_across_shapes(world):
    world.add_node("n1", cpus=2)
    world.submit("blocker", cpus=2, seconds=1)
    world.run(ROUND)
    for name, cpus, priority in (
        ("c", 2, 0),
        ("d", 1.5, 0),
        ("a", 1.6, 5),
        ("e", 2, -1),
        ("b", 2, 5),
    ):
        world.submit(name, cpus=cpus, priority=priority, seconds=1)
    world.run(10)
    assert "".join(run.container[0] for run in world.runs[1:]) == "abcde"


def test_placements_of_one_round_see_each_others_ports_and_gpus(world):
    world.add_node("n1", cpus=8, gpus=4)
    for name in "ab":
        world.submit(name, ports=(Port(80),))
    for name in "xyz":
        world.submit(name, gpus=2)
    world.run(ROUND)
    assert world.running() == ["a", "x", "y"]
    assert [world.runs_of(name)[0].claim.devices for name in "xy"] == [(0, 1), (2, 3)]
    assert world.reason("b") == "n1 has port 80/tcp taken"
    world.ask(RemoveContainer("a", force=True))
    world.run(ROUND)
    assert world.running() == ["b", "x", "y"]


def test_what_can_never_fit_is_refused_naming_the_largest_node(world):
    world.add_node("small", cpus=2, memory=64 * GIB)
    world.add_node("large", cpus=4, memory=8 * GIB)
    create = world.create("a", cpus=6)
    world.run(ROUND)
    assert world.answers[create].code is Code.INVALID
    assert "the largest node, large, has 4 CPU, 8 GiB" in world.answers[create].message
    assert list(world.framework.core.state.containers) == []


def test_the_reason_counts_nodes_by_cause(world):
    for name, cpus in (("tiny", 1), ("busy1", 4), ("busy2", 4), ("away", 4)):
        world.add_node(name, cpus=cpus)
    world.nodes["away"].crash()
    world.run(ROUND)
    for name, cpus in (("a", 3), ("b", 3.5), ("waits", 2)):
        world.submit(name, cpus=cpus)
    world.run(ROUND)
    assert world.reason("waits") == (
        "needs 2 CPU, 2 nodes have at most 1 free; away is unreachable; tiny is too small"
    )
    world.master.crash()
    world.run(ROUND)
    assert world.reason("waits") == "the master is unreachable"


def test_a_flood_is_planned_a_bounded_number_at_a_time_and_none_of_it_gives_up(world):
    for number in range(20):
        world.add_node(f"n{number}", cpus=100, start=False).start()
    world.run(1)
    for number in range(2000):
        world.submit(f"job{number}", queue_timeout=0.0)
    world.run(1)
    effects = (e for _, name, _, effects in world.steps if name == "stower" for e in effects)
    asked = [sum(shape.count for shape in e.shapes) for e in effects if isinstance(e, Demand)]
    assert (len(world.running()), max(asked)) == (2000, MOST_PLANS)
