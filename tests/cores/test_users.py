"""What a name means to each user, and what each is told of the others."""

import pytest

from stower.common.docker.names import private_image
from stower.framework.core.model import events
from stower.framework.core.model.container import ContainerView, Definition
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.spec import Spec
from stower.framework.core.model.status import Status
from stower.framework.core.model.viewer import Viewer
from stower.framework.core.state.container_index import ContainerIndex
from tests.sim.images import image_id, put_image
from tests.sim.world import ROUND, room

ANN, BOB, BOSS = Viewer("ann"), Viewer("bob"), Viewer("boss", is_operator=True)


@pytest.mark.parametrize(
    ("viewer", "reference", "expected"),
    [
        (ANN, "train", "ann/train"),
        (ANN, "ann/train", "ann/train"),
        (ANN, "bob/train", "No such container: bob/train"),
        (ANN, "train@bob", "No such container: train@bob"),
        (ANN, "his", "No such container: his"),
        (BOSS, "his", "bob/his"),
        (BOSS, "train", "2 users have the name train; write one of ann/train, bob/train"),
        (BOSS, "/bob/train", "bob/train"),
        (BOSS, "train@bob", "bob/train"),
        (BOSS, "web", "boss/web"),
        (BOSS, "sweep", "2 users have the name sweep; write one of ann/sweep, bob/sweep"),
    ],
)
def test_what_a_containers_name_means(viewer, reference, expected):
    index = ContainerIndex()
    names = "ann/train bob/train bob/his ann/web boss/web ann/sweep bob/sweep-0".split()
    for number, (user, _, name) in enumerate(each.partition("/") for each in names):
        spec = Spec("job", room(1), user=user, array="sweep" if name == "sweep-0" else "")
        index.add(ContainerView(Definition(str(number), name, str(number), 0, spec), Status()))
    try:
        found = index.find(reference, viewer).full_name
    except events.Refusal as refusal:
        found = str(refusal)
    assert found == expected


def test_a_job_that_an_operator_submits_for_a_user_names_no_other_users(world):
    world.add_node("n1", cpus=2)
    world.submit("runs", user="bob")
    world.run(1)
    world.submit("secret", cpus=2, user="carl", priority=1)
    world.run(1)
    world.submit("hers", user="ann", labels={"stower.user": "ann"})
    world.submit("own", user="boss")
    world.run(1)
    assert "held for another user's container" in world.reason("hers")
    assert "held for carl/secret" in world.reason("own")


@pytest.fixture
def node(world):
    return world.add_node("n1", cpus=4)


def seen_by(world, reference):
    views = {each.name: world.framework.core.queries.images.seen_by(each) for each in (ANN, BOB)}
    return [name for name, view in views.items() if view.resolve(reference)]


def pull(world, node, content, user, is_public=False):
    is_new = not any("app:1" in each.names for each in node.engine.images.values())
    node.engine.images.clear()
    put_image(node, content, "app:1", f"app@sha256:{content}")
    world.run(ROUND)
    ids = (image_id(node.engine, content),)
    world.answer(events.NotePull("app:1", ids, "", user, is_public, is_new))


def test_an_image_that_needed_credentials_is_for_those_who_pulled_that_very_image(world, node):
    pull(world, node, "one", "ann")
    for reference in ("app:1", "app@sha256:one", image_id(node.engine, "one")):
        assert seen_by(world, reference) == ["ann"]
    pull(world, node, "one", "bob")
    world.framework.restart()
    world.run(1)
    assert seen_by(world, "app:1") == ["ann", "bob"]
    world.answer(events.SetImageUsers("app:1", remove=("ann",)))
    assert seen_by(world, "app:1") == ["bob"]
    pull(world, node, "two", "ann")
    assert seen_by(world, "app:1") == ["ann"]
    pull(world, node, "two", "ann", is_public=True)
    assert seen_by(world, "app:1") == ["ann", "bob"]


def test_a_pull_whose_end_was_not_heard_of_leaves_the_image_to_nobody(world, node):
    world.answer(events.HideImage("app:1"))
    put_image(node, "one", "app:1")
    world.run(ROUND)
    world.answer(events.HideImage("app:1", undo=True))
    assert seen_by(world, "app:1") == []


def test_a_newer_image_by_a_pulled_name_is_not_for_those_who_pulled_the_older(world, node):
    pull(world, node, "one", "ann")
    node.engine.images.clear()
    put_image(node, "two", "app:1")
    world.run(ROUND)
    assert seen_by(world, "app:1") == []


def test_a_name_that_came_with_credentials_is_nobodys_once_its_record_is_lost(world, node):
    put_image(node, "one", "app:1", restricted_names=("app:1",))
    world.run(ROUND)
    assert seen_by(world, "app:1") == []
    world.answer(events.NotePull("app:1", (image_id(node.engine, "one"),), "", "bob", False, False))
    assert seen_by(world, "app:1") == ["bob"]


def test_a_pull_that_failed_leaves_no_record(world, node):
    world.answer(events.HideImage("app:1"))
    world.answer(events.HideImage("app:1", undo=True))
    assert world.framework.core.state.images.tags == {}


def test_a_name_that_the_last_release_gave_is_its_givers(world, node):
    put_image(node, "one", "app:1")
    world.run(ROUND)
    assert seen_by(world, "app:1") == ["ann", "bob"]
    world.answer(events.TagImage("app:1", (image_id(node.engine, "one"),), "ann"))
    assert seen_by(world, "app:1") == ["ann"]


def test_a_private_name_without_a_record_is_its_owners_alone(world, node):
    put_image(node, "one", name := private_image("ann", "app:1"))
    world.run(ROUND)
    assert seen_by(world, name) == seen_by(world, "app:1") == ["ann"]


def test_a_share_is_of_the_image_that_its_record_names(world, node):
    put_image(node, "one", name := private_image("ann", "app:1"))
    world.run(ROUND)
    world.answer(events.SetImageUsers(name, add=("bob",)))
    assert seen_by(world, name) == ["ann", "bob"]
    node.engine.images.clear()
    put_image(node, "built after the backup", name)
    world.run(ROUND)
    assert seen_by(world, name) == ["ann"]
    world.answer(events.SetImageUsers(name, add=("carl",)))
    assert world.framework.core.state.images.shared_with(name) == ("carl",)


def test_a_container_that_waited_for_a_name_does_not_get_anothers_private_image(world, node):
    world.submit("busy", cpus=4)
    world.submit("early", image="app:1", user="bob", confined=True)
    world.run(1)
    world.answer(events.HideImage("app:1"))
    pull(world, node, "one", "ann")
    spec = world.container("early").spec
    assert (spec.image_ids, spec.image_reference) == ((), private_image("bob", "app:1"))


def test_an_image_affinity_finds_only_the_users_own_private_names(world, node):
    put_image(node, "one", private_image("ann", "app:1"))
    for user in ("ann", "bob"):
        world.submit(user, user=user, affinities=(Rule("image", "*app*", user=user),))
    world.run(1)
    assert world.running() == ["ann"]
