"""The state machine between the framework's core and an API server."""

from collections.abc import Iterable

from stower.common.model.protocol import Accept, Decline, Demand, Kill, Remove, Revoke, TaskState
from stower.common.model.values import Value
from stower.common.runtime.step import Core
from stower.framework.core.container import Container
from stower.framework.core.model.events import ClusterLost
from stower.framework.drivers.foreign.core.mirror import Mirror
from stower.framework.drivers.foreign.core.runs import Runs
from stower.framework.drivers.kubernetes.core import events
from stower.framework.drivers.kubernetes.core.nodes import Nodes
from stower.framework.drivers.kubernetes.core.objects import Machine, Pod
from stower.framework.drivers.kubernetes.core.offers import Offers
from stower.framework.drivers.kubernetes.core.pods import Pods


class KubernetesCore(Core[events.Event, Value]):
    def __init__(self, now: float, containers: Iterable[Container]) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self._mirror = Mirror(context)
        self._nodes = Nodes(context, self._mirror)
        self._offers = Offers(context, self._mirror)
        self.runs: Runs = Runs(context, self._mirror, containers, lambda run: self.pods.review(run))
        self.pods = Pods(context, self._mirror, self._nodes, self.runs)

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Watched(found=Pod() as pod):
                (self.pods.deleted if event.deleted else self.pods.seen)(pod)
            case events.Watched(found=Machine() as machine, deleted=False):
                self._nodes.describe(machine, self.runs)
            case events.Watched(found=Machine() as machine):
                self._nodes.remove(machine.node.name, self.runs)
            case events.Answered():
                self.pods.answered(event)
            case Demand():
                self._offers.demand(event)
            case Accept():
                self._accept(event)
            case Decline():
                self._offers.answered(event)
            case Kill():
                self.runs.kill(event)
            case Remove():
                self.runs.remove(event)
            case events.ListingBegan():
                self.pods.namespace = event.namespace
                self.pods.listing_began()
            case events.Listed():
                self._listed(event)
            case ClusterLost():
                self._offers.end_all()
                self._mirror.lose(event.reason)
            case Revoke():
                self.context.emit(event)
            case _:  # Listing is our reconciling, and the front door refuses what is left.
                pass

    def _decide(self) -> None:
        self._offers.make()

    def _listed(self, listed: events.Listed) -> None:
        names = {each.node.name for each in listed.machines}
        for name in sorted(self._nodes.machines.keys() - names):
            self._nodes.remove(name, self.runs)
        for machine in listed.machines:
            self._nodes.describe(machine, self.runs)
        present = {(each.node.name, each.node.instance) for each in listed.machines}
        for name, instance in sorted(self.runs.places() - present):
            self.runs.lose_node(name, instance)
        self.pods.listed(listed.pods)
        self._mirror.connect()

    def _accept(self, accept: Accept) -> None:
        node, book = accept.node, self._mirror.books[accept.node]
        machine, is_open = self._nodes.machines.get(node), self._offers.answered(accept)
        for task in accept.tasks:
            fits = book.free.covers(task.claim.resources) and not book.taken_port(task.claim.ports)
            run = self.runs.launch(task, node, machine.node.instance if machine else "")
            if is_open and fits and self._mirror.is_open(node):
                self.pods.launch(task, run)
            else:
                self.runs.end(run, TaskState.DROPPED, f"the room on {node} has just been taken")
