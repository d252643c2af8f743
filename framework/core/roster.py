"""Nodes that come, go, return or are drained, and what that means for the containers on them."""

from stower.common.model.protocol import (
    Drain,
    Forget,
    Kill,
    Node,
    NodeChanged,
    Reconcile,
    TaskState,
    Update,
)
from stower.common.runtime.step import Context
from stower.framework.core.container import Container, Phase, Removal, Status
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import (
    Answer,
    DrainNode,
    Effect,
    ForgetNode,
    Outcome,
    Refusal,
)
from stower.framework.core.placement.planner import Planner
from stower.framework.core.promises import Until
from stower.framework.core.registry import Registry
from stower.framework.core.reports import Reports

_SHORTEST_WAIT_SECONDS = 0.01  # The parts of a shorter wait could be lost in rounding.


class Roster:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        lifecycle: Lifecycle,
        reports: Reports,
        planner: Planner,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._lifecycle = lifecycle
        self._reports = reports
        self._away_since: dict[Account, float] = {}  # By the master's word. Not while we lack one.
        self._to_check: dict[Container, None] = {}
        self._stranded: dict[Container, None] = {}  # On a drained node, and no other would do.
        self._planner = planner
        registry.listeners.append(self._check_later)

    def command(self, command: ForgetNode | DrainNode) -> None:
        """The answer says only that the master is being asked. A NodeChanged follows."""
        account = self._ledger.accounts.get(command.name)
        if not self._ledger.complete:
            raise Refusal(Outcome.FAILED, self._ledger.trouble)
        instances = {each.status.instance for each in self._registry.on_node(command.name)}
        if account is not None and account.node is not None:
            instances = {account.node.instance}
        elif isinstance(command, DrainNode) or not instances:
            raise Refusal(Outcome.NOT_FOUND, f"No such node: {command.name}")
        if isinstance(command, DrainNode):
            self._context.emit(Drain(command.name, command.undo))
        elif account is not None and account.ready:
            raise Refusal(Outcome.CONFLICT, f"{command.name} is reachable; stop its executor first")
        else:
            for instance in sorted(instances):
                self._context.emit(Forget(command.name, instance))
        self._context.emit(Answer(command.request))

    def synced(self) -> None:
        """A node that the master has not told of is away: the master may have lost its disk."""
        for name in self._registry.nodes():
            if not (account := self._ledger.account(name)).ready:
                self._away_since.setdefault(account, self._context.now)
                self._check_all_on(account)

    def move_off(self) -> None:
        """Replace the containers that asked for it, if their node is drained or long away."""
        containers, self._to_check = self._to_check, {}
        for container in containers:
            status, patience = container.status, container.spec.reschedule_after
            if patience is None or not (container.movable and status.node):
                continue
            account = self._ledger.account(status.node)
            if account in self._away_since:
                self._replace_after(container, self._away_since[account] + patience)
            elif not account.draining or not self._has_somewhere_to_go(container):
                continue
            elif not status.task:
                self._lifecycle.replace_elsewhere(container)
            elif account.ready and not status.moving:  # Never two at once.
                self._registry.move_off(container)

    def _has_somewhere_to_go(self, container: Container) -> bool:
        """One with a sticky volume stops all the same, and waits for its node."""
        moved = Container(container.definition, Status())
        if container.status.claimed or self._planner.has_other_node(moved):
            return True
        self._stranded[container] = None
        return False

    def _check_all_on(self, account: Account) -> None:
        movers = (each for each in account.residents if each.spec.reschedule_after is not None)
        self._to_check |= dict.fromkeys(movers)

    def _replace_after(self, container: Container, due: float) -> None:
        if due <= self._context.now:
            self._lifecycle.replace_elsewhere(container)
        else:
            # After a pause of our own, the node's return may be among the events yet to be read.
            seconds = max(due - self._context.now, _SHORTEST_WAIT_SECONDS)
            self._context.time_out(
                seconds, ("move", container), lambda: self._check_later(container)
            )

    def _check_later(self, container: Container) -> None:
        if container.spec.reschedule_after is not None:
            self._to_check[container] = None

    def node_changed(self, event: NodeChanged) -> None:
        account = self._ledger.account(event.node.name)
        if event.forgotten:
            self._forget(event.node, account)
            return
        if event.unreachable:
            self._away_since.setdefault(account, self._context.now)
        else:
            self._away_since.pop(account, None)
        account.draining = event.draining
        self._describe(account, event.node, ready=not event.unreachable)
        if event.unreachable or event.draining:
            self._check_all_on(account)
        else:
            self._to_check, self._stranded = self._to_check | self._stranded, {}

    def _describe(self, account: Account, node: Node, ready: bool) -> None:
        was_ready = account.ready
        policy = self._planner.policy
        self._ledger.describe(policy.with_site(node), ready, policy.region(node.site))
        if ready and not was_ready:
            self._welcome(node)
        elif was_ready and not ready:
            self._stop_waiting_for(self._registry.on_node(account.name))

    def _forget(self, node: Node, account: Account) -> None:
        if account.node is not None and account.node.instance == node.instance:
            self._ledger.forget(account)
        account.gone = account.node is None
        for container in self._registry.on_node(node.name):
            if container.status.instance == node.instance:
                self._lose_files(container, f"{node.name} was declared gone")

    def cluster_lost(self) -> None:
        self._away_since.clear()
        for account in [each for each in self._ledger.accounts.values() if each.others]:
            for key in sorted(account.others):
                self._ledger.set_other(account.name, key, None)  # We are told of them again.
        if self._ledger.ready:
            self._ledger.lose_touch()
            self._stop_waiting_for(self._lifecycle.promises.awaited() + self._registry.leaving())

    def _stop_waiting_for(self, containers: list[Container]) -> None:
        """Their nodes are away. Orders are stored, and users need not wait for the return."""
        for container in containers:
            if not (node := container.status.node):
                continue
            if container.status.removal is Removal.ASKED:
                self._lifecycle.hide(container)
            self._lifecycle.promises.settle(container, Until.ENDED)
            for until in (Until.INSTALLED, Until.RESERVED):
                message = f"node {node} is unreachable"
                self._lifecycle.promises.settle(container, until, Outcome.FAILED, message)

    def _welcome(self, node: Node) -> None:
        """Say again all that the node may have missed, and ask what became of its tasks."""
        doubtful = []
        for container in self._registry.on_node(node.name):
            status = container.status
            if not status.instance:  # It was adopted before we had been told of its node.
                self._registry.change(container, instance=node.instance)
            elif status.instance != node.instance:
                self._lose_files(container, f"{node.name} came back without its data")
                continue
            if status.task:
                doubtful.append(status.task)
            if status.removal is not Removal.NONE:
                self._lifecycle.send_remove(container)
                continue
            for signal in status.signals:
                self._context.emit(Kill(node.name, status.task, signal))
            self._registry.change(container, signals=())
            if status.kill is not None:
                self._context.emit(status.kill)
        if doubtful:
            self._context.emit(Reconcile(node.name, node.instance, tuple(doubtful)))

    def _lose_files(self, container: Container, message: str) -> None:
        queued = container.status.phase is Phase.QUEUED
        if queued:
            self._lifecycle.halt(container)
        self._registry.change(container, on_node=False)
        if task := container.status.task:
            self._reports.update(
                Update(task, container.status.node, TaskState.LOST, message=message)
            )
        if container.status.removal is Removal.NONE:
            self._registry.change(container, node="", instance="")
            if queued:
                self._lifecycle.requeue(container)
        elif container.definition.key in self._registry.by_key:
            self._lifecycle.gone(container)
