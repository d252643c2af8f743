"""Nodes that come, go or return, and what that means for the containers on them."""

from stower.common.model.protocol import (
    Drain,
    Forget,
    NodeChanged,
    Reconcile,
    TaskState,
    Update,
)
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.lifecycle.images import pin_image
from stower.framework.core.lifecycle.replies import Until
from stower.framework.core.lifecycle.reports import Reports
from stower.framework.core.lifecycle.runs import Lifecycle
from stower.framework.core.lifecycle.volumes import (
    unbind_from_changed_node,
    unplace_from_gone_node,
    with_slot,
)
from stower.framework.core.model.events import Code, DrainNode, Effect, NodeClosed, Refusal
from stower.framework.core.model.status import Binding, Desired, Running
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container
from stower.framework.core.state.ledger import NO_MASTER
from stower.framework.core.state.node import NodeState


class NodeLifecycle:
    def __init__(
        self, context: Context[Effect], state: ClusterState, lifecycle: Lifecycle, reports: Reports
    ) -> None:
        self._context = context
        self._state = state
        self._ledger = state.ledger
        self._lifecycle = lifecycle
        self._reports = reports

    # An operator's commands. Each only asks the master, and a NodeChanged follows.

    def drain(self, command: DrainNode) -> None:
        self._require_master()
        if self._ledger.node(command.name).info is None:
            raise Refusal(Code.NOT_FOUND, f"No such node: {command.name}")
        self._context.emit(Drain(command.name, command.undo))

    def declare_gone(self, name: str) -> None:
        self._require_master()
        node = self._ledger.node(name)
        if node.ready:
            raise Refusal(Code.CONFLICT, f"{name} is reachable; stop its executor first")
        instances = {each.status.binding.instance for each in node.containers}
        if node.info is not None:
            instances = {node.info.instance}
        if not instances:
            raise Refusal(Code.NOT_FOUND, f"No such node: {name}")
        for instance in sorted(instances):
            self._context.emit(Forget(name, instance))

    def _require_master(self) -> None:
        if not self._ledger.complete:
            raise Refusal(Code.FAILED, self._ledger.trouble)

    # What the cluster says.

    def connection_changed(self, connected: bool, trouble: str = "") -> None:
        """Every node is out of reach until a master tells of it again."""
        ledger = self._ledger
        ledger.connected = connected
        ledger.complete = False
        if not connected:
            ledger.trouble = trouble or NO_MASTER
        for node in ledger.nodes.values():
            node.away_since = None  # Without a master, nothing can be told from a node's silence.
            for key in sorted(node.others):
                ledger.set_other_claim(node.name, key, None)
        if ledger.ready:
            ledger.mark_all_unreachable()
            self._stop_waiting_for(self._lifecycle.replies.containers() + list(self._state.leaving))
        if connected:
            self._state.clear_inventories()

    def synced(self) -> None:
        """A node that the master has not told of is away: the master may have lost its disk."""
        self._ledger.connected = self._ledger.complete = True
        for node in self._ledger.nodes.values():
            if node.containers and not node.ready and node.away_since is None:
                node.away_since = self._context.now
                self._ledger.standing_changed(node)

    def closed(self, event: NodeClosed) -> None:
        node = self._ledger.ensure(event.node)
        node.closed = event.reason
        self._ledger.standing_changed(node)

    def changed(self, event: NodeChanged) -> None:
        self._ledger.connected = True
        unbind_from_changed_node(self._state, event)
        node = self._ledger.ensure(event.node.name)
        if event.forgotten:
            self._forget(node, event.node.instance)
            return
        if not event.unreachable:
            node.away_since = None
        elif node.away_since is None:
            node.away_since = self._context.now
        node.draining = event.draining
        was_ready, policy = node.ready, self._state.policy
        info = policy.with_site(event.node)
        self._ledger.describe(info, not event.unreachable, policy.region(info.site))
        if node.ready and not was_ready:
            self._welcome(node, info.instance)
        elif was_ready and not node.ready:
            self._stop_waiting_for(list(node.containers))

    def prune(self) -> None:
        """Take a node out of the ledger once it is not described and nothing refers to it."""
        for node in self._state.changes.undescribed_nodes.read(self):
            if node.info is None and self._is_unused(node):
                self._ledger.remove(node)

    def _is_unused(self, node: NodeState) -> bool:
        has_claims = node.containers or node.resources.claims or node.volumes
        is_yet_to_be_described = (node.closed or node.inventory) and not node.gone
        if has_claims or is_yet_to_be_described or self._state.catalog.has_records_on(node.name):
            return False
        return self._ledger.nodes.get(node.name) is node and not node.inventory

    def _forget(self, node: NodeState, instance: str) -> None:
        if node.info is not None and node.info.instance == instance:
            self._ledger.undescribe(node)
        node.gone = node.info is None
        self._ledger.standing_changed(node)
        for container in list(node.containers):
            if container.status.binding.instance == instance:
                self._lose_files(container, f"{node.name} was declared gone")
        if node.gone:
            unplace_from_gone_node(self._state, node.name)

    def _stop_waiting_for(self, containers: list[Container]) -> None:
        """Their nodes are away. The orders are stored, so users need not wait for the return."""
        replies = self._lifecycle.replies
        for container in containers:
            if not (node := container.status.node):
                continue
            if container.status.desired is Desired.REMOVE:
                self._lifecycle.removals.hide(container)
            replies.settle(container, Until.ENDED)
            for until in (Until.INSTALLED, Until.RESERVED):
                replies.settle(container, until, Code.FAILED, f"node {node} is unreachable")

    def _welcome(self, node: NodeState, instance: str) -> None:
        """Say again all that the node may have missed, and ask what became of its tasks."""
        tasks = []
        for container in list(node.containers):
            status = container.status
            if not status.binding.instance:  # It was adopted before we were told of its node.
                binding = replace(status.binding, instance=instance)
                self._state.set_status(container, replace(status, binding=binding))
            elif status.binding.instance != instance:
                self._lose_files(container, f"{node.name} came back without its data")
                continue
            if status.task and not status.unverified:  # A restore asks in its own way.
                tasks.append(status.task)
            self._repeat_orders(container)
        if tasks:
            self._context.emit(Reconcile(node.name, instance, tuple(tasks)))

    def _repeat_orders(self, container: Container) -> None:
        status = container.status
        if status.desired is Desired.REMOVE:
            self._lifecycle.removals.send_remove(container)
            return
        if isinstance(run := status.run, Running) and run.signals:
            for signal in run.signals:
                self._lifecycle.stops.send_signal(container, signal)
            self._state.set_status(container, replace(status, run=replace(run, signals=())))
        self._lifecycle.suspensions.send_order(container)
        if stop := status.first_stop:
            self._lifecycle.stops.send_stop(container, stop.signal, stop.grace)

    def _lose_files(self, container: Container, message: str) -> None:
        state, status = self._state, container.status
        if container not in state.containers:  # The loss of another container has removed it.
            return
        if status.recovered:
            cause = f"only {status.node} had its configuration, and {message}"
            status = replace(status, broken_link=cause)
        state.set_status(
            container, replace(status, binding=replace(status.binding, has_files=False))
        )
        if status.task:
            self._reports.update(Update(status.task, status.node, TaskState.LOST, message=message))
        if status.recovered:
            self._lifecycle.abort(container, status.broken_link)
        if container.status.desired is not Desired.REMOVE:
            status = replace(container.status, binding=Binding())
            state.set_status(
                container, with_slot(state, container, status) if status.is_waiting else status
            )
            if status.is_waiting:
                pin_image(state, container)
        elif container in state.containers:
            self._lifecycle.removals.forget(container)
