"""Races and arithmetic that a live server does not bring about on request."""

import msgspec
import pytest

from stower.common.model.protocol import (
    Accept,
    ClaimChanged,
    Demand,
    Kill,
    Node,
    Offer,
    Shape,
    Task,
    TaskState,
    Update,
)
from stower.common.model.resources import Claim, Resources
from stower.common.runtime.step import TIME_OUT_PARTS
from stower.framework.core.model.events import NodeClosed
from stower.framework.drivers.foreign.core.runs import LAUNCH_SECONDS
from stower.framework.drivers.kubernetes.core import events, objects
from stower.framework.drivers.kubernetes.core.core import KubernetesCore
from stower.framework.drivers.kubernetes.core.objects import (
    ContainerState,
    ContainerStateDetails,
    KubernetesNode,
    OwnPodStatus,
    Pod,
)

ONE = Claim(Resources(1000))
TASK = Task("t-1", ONE, "image", container="a.0123")
KEY = "ns/a-t-1"
RUNNING = ContainerState(running=ContainerStateDetails())


def ours(state=RUNNING, claim=ONE, **more):
    return events.Watched(
        Pod(KEY, "n1", claim, OwnPodStatus(TASK.id, TASK.container, state, **more))
    )


class Driver:
    def __init__(self):
        self.now, self.core = 1000.0, KubernetesCore(1000.0, [])
        self.kube_node = KubernetesNode(Node("n1", Resources(2000), "uid"), True, "", 110)
        self.do(events.ListingBegan("ns"), events.Listed((self.kube_node,), ()))

    def do(self, *happened, after=0):
        self.now += after
        return self.core.handle(self.now, *happened).effects

    def offer(self):
        [offer] = self.do(Demand((Shape(ONE.resources, 1, ("n1",)),)))
        return offer

    def launch(self):
        [create] = self.do(Accept("n1", (self.offer().id,), (TASK,)), Demand())
        return create


@pytest.fixture
def driver():
    return Driver()


def states(effects):
    return [each.state for each in effects if isinstance(each, Update)]


def orders(effects):
    return [each for each in effects if isinstance(each, events.Order)]


def test_room_that_another_scheduler_took_under_an_offer_drops_the_task(driver):
    offer = driver.offer()
    assert offer == Offer("1", "n1", Resources(2000))
    rival = events.Watched(Pod("x/y", "n1", Claim(Resources(1500))))
    effects = driver.do(rival, Accept("n1", (offer.id,), (TASK,)))
    assert (states(effects), orders(effects)) == ([TaskState.DROPPED], [])


def test_a_creation_with_no_answer_is_repeated_under_the_same_name(driver):
    create = driver.launch()
    assert states(driver.do(events.Answered(create, 0, "it does not answer"))) == []
    assert orders(driver.do(after=1)) == [create]
    assert states(driver.do(events.Answered(create, 409, "pods already exists"), ours())) == [
        TaskState.RUNNING
    ]


def test_a_pod_that_appears_after_it_was_given_up_is_counted_and_deleted(driver):
    create = driver.launch()
    assert states(driver.do(Kill("n1", TASK.id), events.Answered(create, 0))) == [TaskState.DROPPED]
    assert driver.do(ours()) == [ClaimChanged("n1", KEY, ONE), events.Delete(KEY, 1)]
    driver.do(events.Answered(events.Delete(KEY, 1), 500))
    assert orders(driver.do(after=1)) == [events.Delete(KEY, 1)]


def test_a_listing_ends_only_the_tasks_that_it_must_have_shown(driver):
    create, empty = driver.launch(), events.Listed((driver.kube_node,), ())
    assert states(driver.do(events.ListingBegan("ns"), events.Answered(create, 200), empty)) == []
    driver.do(ours())
    assert states(driver.do(events.ListingBegan("ns"), empty)) == [TaskState.LOST]


def test_what_admission_adds_to_our_pod_is_counted_and_ends_with_it(driver):
    driver.launch()
    larger = Claim(Resources(1250))
    assert ClaimChanged("n1", KEY, Claim(Resources(250))) in driver.do(ours(claim=larger))
    effects = driver.do(ours(ContainerState(terminated=ContainerStateDetails()), claim=larger))
    assert (states(effects), orders(effects)) == ([TaskState.EXITED], [events.Expire(KEY)])
    assert driver.do(ours(ContainerState(terminated=ContainerStateDetails()), claim=None)) == [
        ClaimChanged("n1", KEY)
    ]


def test_a_pod_that_never_starts_is_given_up_unless_its_node_is_away(driver):
    driver.launch()
    away = msgspec.structs.replace(driver.kube_node, ready=False)
    driver.do(
        ours(ContainerState(waiting=ContainerStateDetails("ContainerCreating"))),
        events.Watched(away),
    )

    def wait_it_out():
        part = LAUNCH_SECONDS / TIME_OUT_PARTS
        return [each for _ in range(TIME_OUT_PARTS) for each in driver.do(after=part)]

    assert states(wait_it_out()) == []
    driver.do(events.Watched(driver.kube_node))
    effects = wait_it_out()
    assert (states(effects), orders(effects)) == ([TaskState.DROPPED], [events.Delete(KEY, 1)])


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(
            ours(ContainerState(), None, reason="Evicted"), id="a node under pressure refuses it"
        ),
        pytest.param(
            events.Watched(ours(ContainerState()).found, True), id="something deletes it at once"
        ),
    ],
)
def test_a_pod_that_ends_before_it_starts_closes_its_node_for_a_while(driver, end):
    driver.launch()
    effects = driver.do(end)
    assert states(effects) == [TaskState.DROPPED]
    assert [each.reason[:20] for each in effects if isinstance(each, NodeClosed)] == [
        "it has refused a pod"
    ]
    assert driver.do(after=1) == [NodeClosed("n1")]


@pytest.mark.parametrize(
    ("reason", "message", "state"),
    [
        ("ErrImagePull", "pull QPS exceeded", TaskState.STARTING),
        ("ErrImagePull", "pull access denied", TaskState.DROPPED),
        ("InvalidImageName", "could not parse it", TaskState.DROPPED),
        ("CreateContainerError", "context deadline exceeded", TaskState.STARTING),
        ("CreateContainerError", "no command specified", TaskState.FAILED),
    ],
)
def test_a_kubelet_may_try_again_what_may_pass(driver, reason, message, state):
    driver.launch()
    update = driver.do(ours(ContainerState(waiting=ContainerStateDetails(reason, message))))[0]
    assert (update.state, update.message) == (state, message)


@pytest.mark.parametrize(
    ("text", "scale", "amount"),
    [
        ("1500m", 1000, 1500),
        ("0.1", 1000, 100),
        ("100u", 1000, 1),
        ("129e6", 1, 129_000_000),
        ("1E", 1, 10**18),
        ("123Mi", 1, 123 << 20),
        ("1.5Gi", 1, 3 << 29),
        ("1e102", 1, 1 << 60),
        ("2k", 1, 2000),
    ],
)
def test_quantities(text, scale, amount):
    assert objects.quantity(text, scale) == amount


def container(cpus, **more):
    return {"name": f"c{cpus}", "resources": {"requests": {"cpu": str(cpus)}}, **more}


SIDECAR = container(1, restartPolicy="Always")
HAS_ONE = {"name": "c2", "allocatedResources": {"cpu": "1"}}


def resizing(reason):
    condition = {"type": "PodResizePending", "status": "True", "reason": reason}
    return {"containerStatuses": [HAS_ONE], "conditions": [condition]}


@pytest.mark.parametrize(
    ("spec", "status", "cpus"),
    [
        pytest.param({"containers": [container(2), container(3)]}, {}, 5, id="containers add up"),
        pytest.param(
            {"initContainers": [container(3), container(4)]}, {}, 4, id="first ones do not"
        ),
        pytest.param({"initContainers": [SIDECAR]}, {}, 3, id="a sidecar stays"),
        pytest.param({"initContainers": [SIDECAR, container(4)]}, {}, 5, id="beside later ones"),
        pytest.param(
            {"initContainers": [container(4), SIDECAR]}, {}, 4, id="not beside earlier ones"
        ),
        pytest.param({"overhead": {"cpu": "1"}}, {}, 3, id="overhead"),
        pytest.param({"resources": {"requests": {"cpu": "6"}}}, {}, 6, id="the pod's own request"),
        pytest.param(
            {},
            {"containerStatuses": [{"name": "c2", "allocatedResources": {"cpu": "7"}}]},
            7,
            id="shrinking",
        ),
        pytest.param(
            {},
            {"containerStatuses": [{"name": "c2", "resources": {"requests": {"cpu": "7"}}}]},
            7,
            id="shrinking, as its runtime reports it",
        ),
        pytest.param({}, resizing("Deferred"), 2, id="a resize that waits for room"),
        pytest.param({}, resizing("Infeasible"), 1, id="a resize that can never be made"),
        pytest.param(
            {}, {"containerStatuses": [HAS_ONE], "resize": "Infeasible"}, 1, id="the same in 1.32"
        ),
    ],
)
def test_what_a_pod_takes(spec, status, cpus):
    found = {"metadata": {}, "spec": {"containers": [container(2)]} | spec, "status": status}
    pod = objects.pod(msgspec.convert(found, objects.PodObject), "gpu", "owner", "ns")
    assert pod.claim == Claim(Resources(1000 * cpus))
