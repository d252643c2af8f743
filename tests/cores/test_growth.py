"""What a placement costs must not grow with the cluster. Work is counted here, never timed."""

import sys
from collections import Counter

import pytest

from stower.common.protocol import (
    DOCKER,
    Accept,
    Demand,
    Launch,
    Node,
    NodeChanged,
    Offer,
    Proceed,
    RegisterNode,
    Synced,
    TaskState,
    Update,
)
from stower.common.step import Connected, Received
from stower.framework.core import events
from stower.framework.core.container import Spec
from stower.framework.core.core import FrameworkCore, Saved
from stower.framework.core.policy import Policy
from stower.framework.core.rules import parse_rules
from stower.framework.drivers.session import Session
from stower.master.core import core as master
from tests.sim.world import room


def lines_run(work):
    """Lines of Python: however a node is examined, short of within one built-in call."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def node(number):
    labels = {"zone": str(number % 5)}
    return Node(f"n{number}", room(8, 8 << 30, number % 2), "-", (DOCKER,), labels=labels)


def spec(number):
    rules = parse_rules(f"zone=={number % 5}") * (number % 2)
    size = room(4 + number % 4, (1 + number % 20) << 20, 0.5 * (number % 5 == 1))
    return Spec("image", size, constraints=rules)


class Pair:
    """Master and framework, with nodes that start whatever they are given."""

    def __init__(self, nodes):
        self.master = master.MasterCore(0.0, master.Saved(), 5.0, {})
        self.framework = FrameworkCore(0.0, Saved(), Policy())
        self.up, self.down, self.running = [Connected(0)], [], []
        self.counts, self._made = Counter(), 0
        self._session = Session(
            "stower", 1, lambda send: self.up.append(Received(0, send.message)), self.down.append
        )
        self._session.on_events(Connected(0))
        self.join(range(nodes))

    def join(self, numbers):
        for link in (number + 1 for number in numbers):
            hello = (RegisterNode(node(link - 1)), Synced())
            self.up += [Connected(link), *(Received(link, each) for each in hello)]
        self.settle()

    def submit(self, count, together=False):
        members = []
        for number in range(self._made, self._made + count):
            name = f"{number:012x}"
            members.append(events.CreateContainer(name, name, spec(0 if together else number)))
        self._made += count
        if together:
            self.down.append(events.SubmitArray(tuple(members)))
        else:
            self.down += (c for each in members for c in (each, events.StartContainer(each.id)))
        self.settle()

    def end_one(self):
        link, task = self.running.pop(0)
        self.up.append(Received(link, Update(task.id, "", TaskState.EXITED, "stower")))
        self.settle()

    def settle(self):
        while self.up or self.down:
            heard, self.down[:] = list(self.down), []
            step = self.framework.handle(0.0, *heard)
            self.counts["commits"] += bool(step.writes)
            for effect in step.effects:
                if not isinstance(effect, events.Answer | events.Notice):
                    self.counts[type(effect)] += 1
                    self._session.send(effect)
            heard, self.up = self.up, []
            step = self.master.handle(0.0, *heard)
            self.counts["master's commits"] += bool(step.writes)
            for send in step.effects:
                self.counts[type(send.message)] += 1
                self._deliver(send.link, send.message)

    def _deliver(self, link, message):
        if link == 0:
            self._session.on_events(Received(0, message))
        elif isinstance(message, Launch):
            task = message.task
            self.running.append((link, task))
            for state in (TaskState.STARTING, TaskState.RUNNING):
                update = Update(task.id, "", state, "stower", task.container, task.claim)
                self.up.append(Received(link, update))


def test_a_placement_costs_the_same_on_twenty_times_the_nodes():
    def cost(nodes):
        pair = Pair(nodes)
        pair.submit(nodes // 2)
        for _ in range(40):  # Each shape has been ranked since the mix was last learned.
            pair.submit(1)
        lines = lines_run(lambda: [pair.submit(1) for _ in range(20)])
        assert len(pair.running) == nodes // 2 + 60
        return lines

    assert cost(4000) < 1.2 * cost(200)


def test_freed_room_costs_the_same_with_twenty_times_the_queue():
    def cost(waiting):
        pair = Pair(40)
        pair.submit(waiting)
        before = pair.counts[Launch]
        lines = lines_run(lambda: [pair.end_one() for _ in range(20)])
        return lines / (pair.counts[Launch] - before)

    assert cost(8000) < 1.2 * cost(400)


def test_a_node_that_returns_costs_the_same_among_ten_times_the_nodes_while_work_waits():
    def cost(nodes):
        pair = Pair(nodes)
        pair.submit(3 * nodes)
        assert len(pair.framework.planner.queue) > nodes
        changed = NodeChanged(node(nodes - 1))
        pair.framework.handle(0.0, changed)
        return lines_run(lambda: pair.framework.handle(0.0, changed))

    assert cost(3000) < 1.2 * cost(300)


def test_losing_a_node_costs_the_same_among_ten_times_the_nodes_while_work_waits():
    def cost(nodes):
        pair = Pair(nodes)
        pair.submit(3 * nodes)
        return lines_run(lambda: pair.framework.handle(0.0, NodeChanged(node(1), unreachable=True)))

    assert cost(3000) < 2.5 * cost(300)  # It depends on how many lines had named that node.


def test_a_listing_looks_at_the_nodes_once_for_each_line_however_they_change():
    pair, earlier = Pair(100), {}
    pair.submit(300)
    explainer, waiting = pair.framework.explainer, list(pair.framework.planner.queue.line_of)
    first = lines_run(lambda: [explainer.reason(each, earlier) for each in waiting])
    pair.framework.handle(0.0, NodeChanged(node(1)))
    assert lines_run(lambda: [explainer.reason(each, earlier) for each in waiting]) < first / 10


@pytest.mark.parametrize("nodes", [10, 1000])
def test_the_messages_and_commits_of_one_container(nodes):
    pair = Pair(nodes)
    pair.counts.clear()
    pair.submit(1)
    expected = {Demand: 2, Offer: 1, Accept: 1, Launch: 1, Proceed: 1, Update: 1, "commits": 3}
    assert +pair.counts == expected


def test_an_array_shares_its_commits_and_demands():
    pair = Pair(1000)
    pair.counts.clear()
    pair.submit(2000, together=True)
    assert 2000 == pair.counts[Launch] > pair.counts[Offer] == pair.counts[Accept]
    assert pair.counts["commits"] + pair.counts[Demand] < 20


def test_losing_the_master_costs_the_same_however_many_containers_run():
    def cost(containers):
        pair = Pair(200)
        pair.submit(containers, together=True)
        return lines_run(lambda: pair.framework.handle(0.0, events.ClusterLost()))

    assert cost(400) < 1.1 * cost(1)
