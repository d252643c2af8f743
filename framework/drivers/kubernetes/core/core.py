"""The state machine between the framework's core and an API server."""

from collections.abc import Iterable

from stower.common.model.protocol import Accept, Decline, Demand, Kill, Remove, Revoke, TaskState
from stower.common.model.values import Value
from stower.common.runtime.step import Core
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import ClusterLost
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Runs
from stower.framework.drivers.kubernetes.core import events
from stower.framework.drivers.kubernetes.core.nodes import Nodes
from stower.framework.drivers.kubernetes.core.objects import KubernetesNode, Pod
from stower.framework.drivers.kubernetes.core.offers import Offers
from stower.framework.drivers.kubernetes.core.pods import Pods


class KubernetesCore(Core[events.Event, Value]):
    def __init__(self, now: float, containers: Iterable[ContainerView]) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self._cache = ClusterCache(context)
        self._nodes = Nodes(context, self._cache)
        self._offers = Offers(context, self._cache)
        self.runs: Runs = Runs(context, self._cache, containers, lambda run: self.pods.review(run))
        self.pods = Pods(context, self._cache, self._nodes, self.runs)

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Watched(found=Pod() as pod, deleted=False):
                self.pods.seen(pod)
            case events.Watched(found=Pod() as pod):
                self.pods.deleted(pod)
            case events.Watched(found=KubernetesNode() as kube_node, deleted=False):
                self._nodes.describe(kube_node, self.runs)
            case events.Watched(found=KubernetesNode() as kube_node):
                self._nodes.remove(kube_node.node.name, self.runs)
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
                self._cache.lose(event.reason)
            case Revoke():
                self.context.emit(event)
            # A listing takes the place of reconciling, and the API refuses all other calls.
            case _:
                pass

    def _decide(self) -> None:
        self._offers.make()

    def _listed(self, listed: events.Listed) -> None:
        names = {each.node.name for each in listed.kube_nodes}
        for name in sorted(self._nodes.kube_nodes.keys() - names):
            self._nodes.remove(name, self.runs)
        for kube_node in listed.kube_nodes:
            self._nodes.describe(kube_node, self.runs)
        present = {(each.node.name, each.node.instance) for each in listed.kube_nodes}
        for name, instance in sorted(self.runs.places() - present):
            self.runs.lose_node(name, instance)
        self.pods.listed(listed.pods)
        self._cache.connect()

    def _accept(self, accept: Accept) -> None:
        node = accept.node
        node_resources = self._cache.resources[accept.node]
        kube_node = self._nodes.kube_nodes.get(node)
        is_open = self._offers.answered(accept)
        for task in accept.tasks:
            fits = node_resources.free.covers(
                task.claim.resources
            ) and not node_resources.taken_port(task.claim.ports)
            run = self.runs.launch(task, node, kube_node.node.instance if kube_node else "")
            if is_open and fits and self._cache.is_open(node):
                self.pods.launch(task, run)
            else:
                self.runs.end(run, TaskState.DROPPED, f"the room on {node} has just been taken")
