"""Which nodes take pods, and why the others do not."""

from collections import Counter, defaultdict

from stower.common.model.values import Value
from stower.common.runtime.step import Context, back_off
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Runs
from stower.framework.drivers.kubernetes.core.objects import KubernetesNode

ALL = ""  # This name stands for every node.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0


class Nodes:
    def __init__(self, context: Context[Value], cache: ClusterCache) -> None:
        self._context = context
        self._cache = cache
        self.kube_nodes: dict[str, KubernetesNode] = {}
        # The pods that count against each node's limit.
        self._pods: defaultdict[str, set[str]] = defaultdict(set)
        self._pauses: dict[str, str] = {}
        self._refusals: Counter[str] = Counter()

    def describe(self, kube_node: KubernetesNode, runs: Runs) -> None:
        old = self.kube_nodes.get(name := kube_node.node.name)
        if old and old.node.instance != kube_node.node.instance:
            self.remove(name, runs)
        self.kube_nodes[name] = kube_node
        self._publish(name)

    def remove(self, name: str, runs: Runs) -> None:
        if kube_node := self.kube_nodes.pop(name, None):
            runs.lose_node(name, kube_node.node.instance)

    def count(self, node: str, pod: str, counts: bool) -> None:
        was_full = not self.slots(node)
        if counts:
            self._pods[node].add(pod)
        else:
            self._pods[node].discard(pod)
        if was_full != (not self.slots(node)):
            self._publish(node)

    def slots(self, node: str) -> int:
        most = self.kube_nodes[node].most_pods if node in self.kube_nodes else 0
        return max(most - len(self._pods[node]), 0)

    def pause(self, node: str, reason: str) -> None:
        """Close a node for a while after an unexplained refusal. Refusals meanwhile are ignored."""
        if node not in self._pauses:
            self._refusals[node] += 1
            self._pauses[node] = reason
            seconds = back_off(self._refusals[node], FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._context.after(seconds, ("pause", node), lambda: self.resume(node))
            self._publish(node)

    def resume(self, node: str) -> None:
        if self._pauses.pop(node, None):
            self._context.timers.cancel(("pause", node))
            self._publish(node)

    def reset_backoff(self, node: str) -> None:
        del self._refusals[node]

    def _publish(self, name: str) -> None:
        names = self.kube_nodes if name == ALL else {name} & self.kube_nodes.keys()
        for each in names:
            kube_node = self.kube_nodes[each]
            full = "" if self.slots(each) else f"it has its limit of {kube_node.most_pods} pods"
            paused = self._pauses.get(each) or self._pauses.get(ALL, "")
            self._cache.describe(
                kube_node.node, kube_node.ready, kube_node.closed or full or paused
            )
