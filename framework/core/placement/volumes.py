"""What volumes ask of a container's node, and which node a new volume gets."""

from collections import Counter
from collections.abc import Iterable, Iterator

from stower.common.model.protocol import DOCKER, HOST, VOLUME, runtime_for
from stower.common.model.values import replace
from stower.common.text.units import plural, show_bytes
from stower.framework.core.model.events import Code, Refusal
from stower.framework.core.model.shared import Access, Key, SharedRecord, VolumeState
from stower.framework.core.placement.overlay import Overlay
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.ledger import NO_MASTER, Ledger
from stower.framework.core.state.node import NodeState
from stower.framework.core.state.requirements import Requirements

_USERS_OF = {HOST: "host processes", DOCKER: "containers of an engine"}


def with_volumes(view: Overlay, need: Requirements) -> Requirements:
    """Add what the container's volumes ask of a node, or else say which one it has to wait for."""
    for record in _volumes(view, need.uses):
        if waits := _why_unusable(view, record, need):
            return replace(need, waits=waits)
        terms = record.terms
        if (terms.size or terms.constraints) and not view.location(record.key):
            constraints = (*need.constraints, *terms.constraints)
            need = replace(need, disk=need.disk + terms.size, constraints=constraints)
    return need


def _volumes(view: Overlay, keys: Iterable[Key]) -> Iterator[SharedRecord]:
    return (record for key in keys if key[0] == VOLUME and (record := view.record(key)))


def _why_unusable(view: Overlay, record: SharedRecord, need: Requirements) -> str:
    name, node = record.given_name, view.node(record.node)
    if view.state.catalog.volume_state(record) is VolumeState.LOST:
        return (
            f"its volume {name} is lost: {node.name} "
            f"{'was declared gone' if node.gone else 'no longer has it'}; "
            f"`stower volumes release {name}` gives it an empty one"
        )
    one_writer = record.access is Access.SINGLE_WRITER
    if one_writer and record.name in need.writes and (writers := view.writers(record.key)):
        other = writers[0]
        if other.status.hidden:
            away = "" if node.ready else ", which is unreachable"
            return f"its volume {name} is on {node.name}{away}, and an earlier writer may still run"
        who = "another container" if need.confined and not other.spec.confined else other.name
        return f"its volume {name} takes one writer at a time, and {who} has it"
    return ""


def check_mounts(view: Overlay, container: Container) -> None:
    """Refuse a use of a volume that waiting would not make possible."""
    runtime = runtime_for(container.spec.image)
    for record in _volumes(view, container.uses):
        if record.terms.access is Access.READ_ONLY and record.name in container.writes:
            raise Refusal(
                Code.INVALID, f"volume {record.given_name} is read-only: mount it with :ro"
            )
        users = (runtime_for(each.spec.image) for each in view.state.colocation.users(record.key))
        if (theirs := record.runtime or next(users, runtime)) != runtime:
            raise Refusal(
                Code.INVALID,
                f"volume {record.given_name} is for {_USERS_OF[theirs]}, "
                f"and {_USERS_OF[runtime]} cannot reach its files",
            )


def check_gang_mounts(view: Overlay, gang: list[Container]) -> None:
    for name, count in Counter(name for each in gang for name in each.writes).items():
        record = view.record((VOLUME, name))
        if count > 1 and record and record.access is Access.SINGLE_WRITER:
            message = (
                f"the gang can never start: volume {record.given_name} takes one writer at a time"
            )
            raise Refusal(Code.INVALID, message)


def movable_volumes(state: ClusterState, container: Container) -> list[SharedRecord]:
    """Return, without their node, the container's volumes that have nothing on that node yet."""
    return [
        replace(each, node="")
        for each in state.catalog.used_by(container)
        if each.kind == VOLUME and each.node and not (each.made or state.colocation.users(each.key))
    ]


def place_volume(ledger: Ledger, record: SharedRecord) -> SharedRecord:
    """Choose the node with most free disk. Volumes of one family go to different nodes first."""
    if not ledger.complete:
        raise Refusal(Code.FAILED, NO_MASTER)
    causes, able = Counter[str](), []
    for info, node in ledger.described():
        if node.is_bought:  # The volume would keep that machine for a container that may not come.
            continue
        if cause := _rules_out(record, node):
            causes[cause] += 1
        else:
            preferences = sum(rule.admits(info) for rule in record.terms.constraints)
            spares = len(node.spares.get(record.family, ()))
            able.append(
                (-preferences, DOCKER not in info.runtimes, spares, -node.free_disk, node.name)
            )
    if able:
        return replace(record, node=min(able)[-1])
    of_types = [_rules_out(record, each) for each in ledger.for_sale]
    if not all(of_types) or not (causes or of_types):
        return record  # The volume comes to a node with its first container.
    reasons = [f"{plural(count, 'node')}: {cause}" for cause, count in causes.items()]
    reasons += (f"a type: {cause}" for cause in dict.fromkeys(of_types))
    raise Refusal(
        Code.INVALID, f"no node can take volume {record.given_name}: {'; '.join(reasons)}"
    )


def _rules_out(record: SharedRecord, node: NodeState) -> str:
    if rule := node.broken_constraint(record.terms.constraints):
        return f"the constraint {rule} is not met"
    if not node.ready or node.draining:
        return "drained" if node.ready else "unreachable"
    if node.disk_pressure:
        return "short of disk"
    if node.free_disk < record.terms.size:
        return f"less than {show_bytes(record.terms.size)} of disk is free"
    return ""
