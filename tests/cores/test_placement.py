"""Constraints, affinities, strategies, parts of GPUs, and what is said about them."""

import copy

import pytest

from stower.common.errors import StowerError
from stower.common.model.protocol import IMAGE, Holding, HoldingChanged, Node
from stower.common.text.units import GIB
from stower.framework.core.model.events import (
    CreateContainer,
    Refusal,
    RemoveContainer,
    RenameContainer,
)
from stower.framework.core.model.rules import parse_rules
from stower.framework.core.model.spec import Spec
from tests.sim.world import ROUND, room

WEB = {"labels": {"app": "web"}}


def node_of(world, name):
    return world.runs_of(name)[-1].node


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("disk==ssd", True),
        ("Disk == ssd", True),
        ("disk==SSD", False),
        ("disk!=ssd", False),
        ("rack!=1", True),
        ("rack==*", False),
        ("node==gpu-?", True),
        ("node==gpu.1", False),
        ("node.hostname==g*", True),
        ("node.labels.disk==hdd|ssd", True),
        ("site==/^(?i)E.{1,3}$/,disk==ssd", True),
        ("disk==ssd, site!=east", False),
    ],
)
def test_what_a_constraint_matches(text, expected):
    node = Node("gpu-1", room(1), site="east", labels={"disk": "ssd"})
    assert all(rule.admits(node) for rule in parse_rules(text)) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("disk=ssd", "did you mean 'disk==ssd'"),
        ("disk=~ssd", "did you mean 'disk==~ssd'"),
        ("disk<>ssd", "did you mean 'disk!=ssd'"),
        ("ssd", "did you mean 'ssd==VALUE'"),
        ("ram>=4", "only == and != compare"),
        ("disk==", "has no value"),
        ("==ssd", "has no key"),
        ("a==b;c==d", "separate them with a comma"),
        ("a==/(/", "not a valid regular expression: missing \\)"),
        ("a==/(a{1000}){1000}/", "not a valid regular expression"),
        ("a==" + "b" * 300, "the limit of 256"),
    ],
)
def test_a_bad_rule_is_refused_with_the_nearest_right_form(text, complaint):
    with pytest.raises(StowerError, match=complaint):
        parse_rules(text)


def test_a_regular_expression_that_would_backtrack_for_years_is_answered():
    [rule] = parse_rules("a==/^(a+)+$/")
    assert not rule.finds(["a" * 10_000 + "b"])


def test_a_constraint_that_no_node_meets_is_refused(world):
    world.add_node("n1", cpus=2, labels={"disk": "ssd"})
    asked = [
        world.create(f"c{n}", constraints=parse_rules(t))
        for n, t in enumerate(["disk==sdd", "dsk==ssd"])
    ]
    world.run(ROUND)
    assert [world.answers[each].message for each in asked] == [
        "no node meets the constraint disk==sdd; nodes have ssd; did you mean disk==ssd?",
        "no node meets the constraint dsk==ssd; did you mean the key disk?",
    ]


def test_a_soft_constraint_is_a_preference_and_a_hard_one_is_not(world):
    world.add_node("hdd", cpus=2, labels={"disk": "hdd"})
    world.add_node("ssd", cpus=4, labels={"disk": "ssd"})
    for name, text in (
        ("a", "disk==~ssd"),
        ("b", "disk==ssd"),
        ("c", "disk==ssd"),
        ("d", "disk==~ssd"),
    ):
        world.submit(name, cpus=2, constraints=parse_rules(text))
    world.run(ROUND)
    assert [node_of(world, name) for name in "abd"] == ["ssd", "ssd", "hdd"]
    assert world.reason("c") == "needs 2 CPU, ssd has 0 free; hdd fails the constraint disk==ssd"


def test_containers_placed_in_one_round_see_each_other(world):
    for name in ("n1", "n2"):
        world.add_node(name, cpus=8)
    for name in "abc":
        world.submit(name, affinities=parse_rules("app!=web"), **WEB)
    world.run(ROUND)
    assert [node_of(world, name) for name in "ab"] == ["n1", "n2"]
    assert world.reason("c") == "2 nodes fail the affinity app!=web"
    engine, box = world.box("b")
    engine.stop(box)
    world.run(ROUND)
    assert node_of(world, "c") == "n2"


def test_an_affinity_follows_a_container_that_is_still_waiting(world):
    world.add_node("n1", cpus=1)
    world.add_node("n2", cpus=4)
    world.submit("blocker", cpus=4, seconds=5)
    world.submit("web", affinities=parse_rules("container==db"))
    world.submit("db", cpus=2)
    world.run(1)
    assert world.running() == ["blocker"]
    world.run(5)
    assert [node_of(world, name) for name in ("db", "web")] == ["n2", "n2"]


def test_an_affinity_follows_a_renaming(world):
    world.add_node("n1", cpus=4)
    world.submit("old")
    world.submit("web", affinities=parse_rules("container==db"))
    world.run(ROUND)
    assert world.reason("web") == "n1 fails the affinity container==db"
    world.answer(RenameContainer(world.ids["old"], "db"))
    world.run(ROUND)
    assert world.phase("web") == "running"


def test_the_removal_of_an_image_opens_its_node_to_those_that_avoid_it(world):
    def report(holding):
        change = HoldingChanged("n1", IMAGE, "sha256:1", holding)
        world.framework.reactor.deliver(lambda: world.framework.loop.submit(change))
        world.run(ROUND)

    world.add_node("n1", cpus=1)
    world.run(ROUND)
    report(Holding(("redis:7",)))
    world.submit("shy", affinities=parse_rules("image!=redis"))
    world.run(5)
    assert world.reason("shy") == "n1 fails the affinity image!=redis"
    report(None)
    assert world.phase("shy") == "running"


def test_room_is_held_once_what_a_container_follows_has_come(world):
    for name in ("n1", "n2"):
        world.add_node(name, cpus=3)
    world.submit("blocker", constraints=parse_rules("node==n2"))
    world.submit("web", cpus=2, affinities=parse_rules("container==db"))
    world.run(5)
    world.submit("db", constraints=parse_rules("node==n2"))
    world.run(5)
    assert [hold.node.name for hold in world.framework.core.state.holds] == ["n2"]


def test_those_that_seek_each_other_need_no_first_one(world):
    for name in ("n1", "n2"):
        world.add_node(name, cpus=2)
    for name in "abc":
        world.submit(name, affinities=parse_rules("app==web"), strategy="spread", **WEB)
    world.run(ROUND)
    assert ([run.node for run in world.runs], world.phase("c")) == (["n1", "n1"], "queued")


def test_spread_evens_the_load_and_avoids_a_node_that_fails_everything(world):
    for name in ("n1", "n2", "n3"):
        world.add_node(name, cpus=8)
    world.nodes["n1"].engine.broken = True
    for number in range(12):
        world.submit(f"job{number}", strategy="spread")
    world.run(5)
    assert [world.booked(name) for name in world.nodes] == [0, 6, 6]
    assert world.sent["Launch"] <= 12 + 5


def test_parts_share_a_gpu_and_leave_the_others_whole(world):
    world.add_node("n1", cpus=16, gpus=2)
    for name, gpus in (("a", 0.5), ("b", 0.25), ("c", 0.25), ("whole", 1), ("late", 0.25)):
        world.submit(name, gpus=gpus)
    world.run(ROUND)
    assert [run.claim.devices for run in world.runs] == [(0,), (0,), (0,), (1,)]
    assert world.reason("late") == "needs 0.25 GPU, n1 has 0 free"


def test_two_halves_on_two_gpus_are_not_a_whole_one(world):
    world.add_node("n1", cpus=16, gpus=2)
    for name in "abcd":
        world.submit(name, gpus=0.5)
    world.run(ROUND)
    for name in "ad":
        world.ask(RemoveContainer(name, force=True))
    world.submit("whole", gpus=1)
    world.run(5)
    world.sent.clear()
    world.run(60)
    assert (world.reason("whole"), world.sent) == ("needs 1 GPU, n1 has 0 free", {})


def test_work_without_gpus_does_not_strand_them(world):
    world.add_node("gpu", cpus=4, gpus=1)
    world.add_node("plain", cpus=16)
    world.submit("a", cpus=4)
    world.run(ROUND)
    assert node_of(world, "a") == "plain"


@pytest.mark.parametrize(("usual", "expected"), [(3, "four"), (4, "six")])
def test_packing_learns_which_gaps_are_usable(world, usual, expected):
    """Taking 1 of 4 leaves room for a 3 but not for a 4. The fullest node would be wrong once."""
    world.add_node("four", cpus=4)
    world.add_node("six", cpus=6)
    for number in range(8):
        world.submit(f"usual{number}", cpus=usual, seconds=0.1)
    world.run(5)
    world.submit("a", cpus=1)
    world.run(ROUND)
    assert node_of(world, "a") == expected


@pytest.fixture
def busy(world):
    world.add_node("n1", cpus=4, labels={"disk": "ssd"})
    world.add_node("n2", cpus=1, memory=GIB, labels={"disk": "hdd"})
    world.submit("runs", cpus=3, time_limit=100.0, constraints=parse_rules("disk==ssd"))
    world.submit("large", cpus=4, user="ann")
    world.run(ROUND)
    return world


def test_why_names_who_is_ahead_what_is_ruled_out_and_what_would_help(busy):
    busy.submit("small", constraints=parse_rules("disk==ssd"))
    busy.run(10)
    small = busy.why("small")
    assert (small.position, small.queue_length) == (2, 2)
    assert [(each.name, each.because) for each in small.ahead] == [("large", "earlier")]
    assert [(each.cause, each.nodes) for each in small.ruled_out] == [
        ("hold", {"n1": "is held for ann/large"}),
        ("constraint", {"n2": "disk=hdd"}),
    ]
    assert small.help[0] == "a time limit under 1m29s, to use n1 meanwhile"
    assert busy.why("large").notes == (
        "Room is held on n1 for large, and will be free within 1m40s.",
    )
    assert busy.why("runs").reason.endswith("with 4 CPU, 64 GiB free before it")


@pytest.mark.parametrize(
    "options",
    [{}, {"memory": 2 * GIB}, {"memory": 2 * GIB, "time_limit": 5.0}, {"cpus": 2}],
    ids=str,
)
def test_a_dry_run_says_what_then_happens_and_changes_nothing(busy, options):
    spec = Spec(
        "job",
        room(options.get("cpus", 1), options.get("memory", 1 << 20)),
        time_limit=options.get("time_limit"),
    )
    before = copy.deepcopy(busy.framework.disk.tables), busy.sent.total()
    said = busy.preview(CreateContainer("f" * 64, "x", spec))
    busy.run(ROUND)
    assert (busy.framework.disk.tables, busy.sent.total()) == before
    busy.submit("x", **options)
    busy.run(ROUND)
    done = busy.why("x")
    if said.state == "would start":
        assert (done.state, done.node) == ("running", said.node)
    else:
        assert (done.reason, done.position, done.ruled_out) == (
            said.reason,
            said.position,
            said.ruled_out,
        )


def test_a_dry_run_is_refused_as_the_real_one_would_be(busy):
    with pytest.raises(Refusal, match="no node can ever fit"):
        busy.preview(CreateContainer("f" * 64, "x", Spec("job", room(9))))
