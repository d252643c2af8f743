"""Keeps containers that share a network, a volume or a namespace on one node.

A network or volume is where its record says, or else where its users are or are planned to be.
If it is nowhere yet, it goes where the other things of its users are: two services with a network
each must not be parted if a third service will join both.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stower.common.model.node_resources import NodeResources
from stower.common.model.resources import Claim, tightest_devices
from stower.common.model.values import replace
from stower.framework.core.model.shared import Key
from stower.framework.core.model.spec import CONTAINER
from stower.framework.core.placement.filters import Obstacle, never
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.placement.projection import repels
from stower.framework.core.state.container import Container
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import Requirements

_MOST_COMPANIONS = 100
Member = tuple[Container, Requirements]


def with_location(view: Overlay, need: Requirements) -> Requirements:
    if waits := conflict(view, need):
        return replace(need, waits=waits)
    unlocated = (key for key in need.uses if not view.location(key))
    need = replace(need, must_hold=tuple(filter(view.state.catalog.copies, unlocated)))
    if need.node:
        return need
    for key in view.state.colocation.connected(need.uses):
        is_own = key in need.uses
        if (node := view.location(key)) and (is_own or not need.must_hold):
            owner = "its" if is_own else "its companions'"
            return replace(need, node=node, tied_by=f"{owner} {show_key(view, key)} is")
    return need


def conflict(view: Overlay, need: Requirements) -> str:
    """Say so if the things that a container uses are on different nodes."""
    places = {need.node: "its files are"} if need.node else {}
    for key in need.uses:
        if node := view.location(key):
            places.setdefault(node, f"its {show_key(view, key)} is")
    if len(places) < 2:
        return ""
    return " and ".join(f"{what} on {node}" for node, what in places.items()) + ": no node has all"


def companions(view: Overlay, need: Requirements) -> list[Container]:
    """Return some of the containers that must be on the same node, the nearest first."""
    index = view.state.colocation
    users = (each for key in index.connected(need.uses) for each in index.users(key))
    visible = (each for each in users if not each.status.hidden)
    return list(dict.fromkeys(itertools.islice(visible, _MOST_COMPANIONS)))


def tied_members(view: Overlay, members: Sequence[Member]) -> dict[Container, list[Member]]:
    """Map each member that must share a node with other members to the list of them all."""
    leaders: dict[Key, Key] = {}

    def leader(key: Key) -> Key:
        while leaders.setdefault(key, key) != key:
            key = leaders[key]
        return key

    for uses in dict.fromkeys(need.uses for _, need in members if need.uses):
        for key in view.state.colocation.connected(uses):
            leaders[leader(key)] = leader(uses[0])
    groups: defaultdict[Key, list[Member]] = defaultdict(list)
    for member in members:
        if uses := member[1].uses:
            groups[leader(uses[0])].append(member)
    return {each: group for group in groups.values() if len(group) > 1 for each, _ in group}


def fit_together(members: Sequence[Member], node: NodeState) -> bool:
    """Return whether the node could hold all of these at once, if it were empty."""
    room = NodeResources(node.resources.capacity)
    # No machine with GPUs is bought for a container without, unless it comes along with others.
    allowed: list[Obstacle | None] = [None]
    if any(need.resources.milli_gpus for _, need in members):
        allowed = [None, Obstacle.HAS_GPUS]
    for container, need in members:
        size = need.on(node).resources
        is_suited = need.node in ("", node.name) and never(need, node) in allowed
        if not (is_suited and room.fits(size)):
            return False
        room.set(container, Claim(size, (), tightest_devices(size.milli_gpus, room.gaps)))
    choosy = [member for member in members if member[1].ports or member[1].affinities]
    pairs = ((need, other) for one, need in choosy for other, _ in members if other is not one)
    return not any(itertools.starmap(repels, pairs))


def stack_of(container: Container, others: Iterable[Container]) -> list[Container]:
    """Return the container and one replica of each other service of its Compose project."""
    services = {container.service: container}
    for other in others:
        if other.project == container.project:
            services.setdefault(other.service, other)
    return list(services.values())


def show_key(view: Overlay, key: Key) -> str:
    kind, name = key
    if kind == CONTAINER and (other := view.state.containers.by_id.get(name)):
        name = other.name
    elif record := view.record(key):
        name = record.given_name
    return f"{kind} {name}"
