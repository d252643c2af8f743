"""Nodes and sites."""

from collections.abc import Iterable, Iterator, Mapping

from stower.common.model.gpus import SICK_GPU_PREFIX
from stower.common.model.protocol import DOCKER, Node
from stower.common.model.resources import NOTHING, Resources
from stower.common.model.values import replace
from stower.framework.core.model.answers import ClusterStatus, NodeOpening, NodeStatus
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.filters import never, places, unsuited
from stower.framework.core.placement.overlay import Caches, Overlay
from stower.framework.core.placement.resolve import requirements_of
from stower.framework.core.placement.spare_images import spare_images
from stower.framework.core.queries.stored import StoredRecords
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.node import OUTSIDE_KEY, NodeState
from stower.framework.core.state.requirements import Requirements


class NodeQueries:
    def __init__(self, state: ClusterState, stored: StoredRecords, caches: Caches) -> None:
        self._state = state
        self._ledger = state.ledger
        self._stored = stored
        self._caches = caches

    def cluster(self) -> ClusterStatus:
        ledger = self._ledger
        return ClusterStatus(
            ledger.connected,
            ledger.complete,
            ledger.trouble,
            ledger.capacity,
            ledger.count,
            ledger.ready,
        )

    def revision(self) -> int:
        """This number grows whenever the status of a node may have changed."""
        return self._ledger.revision + self._stored.commits

    def names(self) -> Iterator[str]:
        return (name for name, node in self._ledger.nodes.items() if node.info)

    def info(self, name: str) -> Node | None:
        node = self._ledger.nodes.get(name)
        return node.info if node else None

    def is_ready(self, name: str) -> bool:
        return name in self._ledger.nodes and self._ledger.nodes[name].ready

    def may_gain_nodes(self) -> bool:
        """Return whether a node is away or has yet to be heard of, or the pool could buy one."""
        ledger = self._ledger
        return not ledger.complete or ledger.ready < ledger.count or bool(ledger.for_sale)

    def mounts_data(self, name: str) -> bool:
        return bool((info := self.info(name)) and info.mounts_data)

    def status(self, name: str) -> NodeStatus | None:
        node = self._ledger.nodes.get(name)
        if node is None or node.info is None:
            return None
        others = (node.resources.claims["other", key].resources for key in node.others)
        used = sum(others, self._stored.claimed_on.get(name, NOTHING))
        overuse, unusable = node.overuse(), node.unusable_gpus()
        if unusable:  # A job's GPU may be claimed a second time, as when it is sick.
            used = replace(used, milli_gpus=min(used.milli_gpus, node.resources.taken.milli_gpus))
        state, note = _state_of(node, node.info, used)
        return NodeStatus(
            node.info,
            state,
            note,
            node.draining,
            used,
            node.disk_used,
            other_claims=len(node.others) - len(overuse) - len(unusable),
            overuse=sum(overuse.values()),
            unusable_gpus=unusable,
            sick_gpus=frozenset(
                each for each in unusable if f"{OUTSIDE_KEY}{SICK_GPU_PREFIX}{each}" in node.others
            ),
        )

    def gpus_taken_by_others(self, name: str) -> set[int]:
        """Return the devices of other frameworks' tasks, and of containers that are not ours."""
        node = self._ledger.node(name)
        claims = (node.resources.claims["other", key] for key in node.others)
        return {device for each in claims if not each.reason for device in each.devices}

    # Engines.

    def engines(self) -> list[str]:
        """Return the nodes whose engines answer."""
        return sorted(self._ledger.engines)

    def has_engine(self, name: str | None = None) -> bool:
        """Return whether this node's engine answers, or with None any node's."""
        return bool(self._ledger.engines) if name is None else name in self._ledger.engines

    def lasting_engine(self) -> str | None:
        """Return a node with an engine. The best has disk left, and outlasts a pool's machines."""
        nodes = (self._ledger.nodes[name] for name in self.engines())
        best = min(nodes, key=lambda node: (bool(node.disk_pressure), node.is_bought), default=None)
        return best.name if best else None

    def short_of_disk(self) -> list[str]:
        return [node.name for node in self._ledger.short_of_disk]

    def spare_images(self, name: str, candidates: Iterable[str]) -> list[str]:
        return spare_images(self._state, self._ledger.node(name), candidates)

    def api_versions(self) -> list[str]:
        return list(filter(None, self._ledger.api_versions))

    def engines_lacking(self, ability: str) -> list[str]:
        return sorted(self._ledger.engines_lacking.get(ability, ()))

    # Sizes.

    def largest_memory(self) -> int:
        return max((each.resources.capacity.memory for each in self._ledger.possible()), default=0)

    def most_memory_for(self, spec: Spec, enough: int) -> int:
        """Return the most memory that a container could ever be given, or at least `enough`."""
        view = Overlay(self._state, self._caches, now=0.0)
        need = requirements_of(view, Container.draft(spec))
        most = 0
        for node in self._ledger.possible():
            if not never(need, node):
                most = max(most, node.resources.capacity.memory)
                if most >= enough:
                    break
        quota = self._state.policy.quota(spec.user)
        return min(most or enough, enough if quota is None else quota.memory or enough)

    # Sites.

    def sites(self) -> list[str]:
        """The nodes that name no site are in the site ""."""
        return list(self._ledger.sites)

    def sites_for_sale(self) -> list[str]:
        return [each.info.site for each in self._ledger.for_sale if each.info]

    def in_site(self, site: str) -> list[Node]:
        return [node.info for node in self._ledger.sites.get(site, ()) if node.info]

    def opening(self, name: str, flavors: Mapping[str, Resources]) -> NodeOpening | None:
        """Return None if the node takes no new container at present."""
        node = self._ledger.node(name)
        runtime = next(iter(node.info.runtimes if node.info else ()), DOCKER)
        if unsuited(Requirements(runtime, NOTHING), node):
            return None
        held = sum((hold.need.resources for hold in self._state.holds.on(node)), NOTHING)
        free = node.resources.free.beyond(held)
        counts = {
            flavor: free.holds(size, places(Requirements(runtime, size), node))
            for flavor, size in flavors.items()
        }
        disk = node.free_disk
        if node.info and node.info.disk_free is not None:
            disk = min(disk, node.info.disk_free)
        return NodeOpening(free, disk, counts)


def _state_of(node: NodeState, info: Node, used: Resources) -> tuple[str, str]:
    if not node.ready:
        return "unreachable", "it is drained" if node.draining else ""
    if node.draining or node.leaving:
        return ("draining" if used or node.resources.claims else "drained"), ""
    if info.disk_pressure:
        return "disk-pressure", info.disk_pressure
    if excess := used.beyond(info.capacity):
        return "overcommitted", f"by {excess}"
    if node.closed:
        return "closed", node.closed
    if info.runtimes_down:
        return "degraded", f"its engine is down: {info.trouble}"
    if node.failures:
        return "degraded", f"it is failing launches: {node.last_failure}"
    return "ready", ""
