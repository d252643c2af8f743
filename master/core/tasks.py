"""Tasks and claims as the master keeps them, between frameworks and executors."""

from collections.abc import Iterable

from msgspec.structs import replace

from stower.common.model.protocol import (
    Accept,
    Acknowledge,
    ClaimChanged,
    Fault,
    Kill,
    Launch,
    Proceed,
    Reconcile,
    Removed,
    Reserve,
    Reserved,
    Task,
    TaskState,
    Update,
)
from stower.common.model.resources import NOTHING, Claim
from stower.master.core.allocator import Allocator
from stower.master.core.checks import check_accept
from stower.master.core.cluster import Cluster, Loan, Member, TaskEntry, Tenant

CONFIRM_SECONDS = 10.0  # An executor answers a launch before it does anything slow.


class Tasks:
    def __init__(self, cluster: Cluster, allocator: Allocator) -> None:
        self._cluster = cluster
        self._context = cluster.context
        self._allocator = allocator

    # What frameworks ask.

    def accept(self, tenant: Tenant, accept: Accept) -> None:
        loans = self.answered(tenant, accept.offers, accept.refuse_seconds)
        member = self._cluster.members.get(accept.node)
        rejection = check_accept(accept, member, loans)
        for task in accept.tasks:
            update = Update(
                task.id, accept.node, TaskState.STARTING, tenant.name, task.container, task.claim
            )
            if rejection is None:
                self._launch(self._cluster.members[accept.node], task, update)
            else:
                update = replace(update, state=rejection.state, message=rejection.message)
                self._cluster.send(tenant, update)

    def answered(self, tenant: Tenant, offers: Iterable[str], refuse_seconds: float) -> list[Loan]:
        """End and return those of these offers that the framework still holds."""
        loans = []
        for offer in offers:
            if (loan := tenant.offers.get(offer)) is not None:
                loans.append(loan)
                tenant.unresponsive = False
                self._allocator.end(loan, refuse_seconds)
        return loans

    def _launch(self, member: Member, task: Task, update: Update) -> None:
        entry = self._record(member, update)
        entry.may_start, entry.gated = False, task.gated
        entry.awaited = task.gated or task.attachments > 0
        self._cluster.send(member, Launch(update.framework, task))
        message = f"{member.name} did not answer the launch in {CONFIRM_SECONDS:g} s"
        self._context.time_out(
            CONFIRM_SECONDS,
            entry,
            lambda: self._end(member, entry, TaskState.DROPPED, message, Fault.NODE),
        )

    def proceed(self, tenant: Tenant, order: Proceed) -> None:
        entry = self._owned(tenant, order.task)
        if entry and entry.gated and not entry.update.state.final:
            entry.may_start, entry.gated = True, False
            self._cluster.send(self._cluster.members[entry.update.node], order)

    def kill(self, tenant: Tenant, kill: Kill) -> None:
        if (entry := self._owned(tenant, kill.task)) and not entry.update.state.final:
            self._cluster.send(self._cluster.members[entry.update.node], kill)

    def reserve(self, tenant: Tenant, request: Reserve) -> None:
        entry, granted = self._owned(tenant, request.task), False
        if entry is not None and entry.update.state is TaskState.RUNNING:
            member = self._cluster.members[entry.update.node]
            growth = request.resources.beyond(member.book.claims[request.task].resources)
            if granted := member.book.free.covers(growth):  # Offers of that room are rescinded.
                entry.reserved = request.resources
                self._record(member, entry.update)
        if request.resources:
            self._cluster.send(tenant, Reserved(request.task, granted))

    def end_reservations(self, tenant: Tenant) -> None:
        for task, entry in self._cluster.tasks.items():
            if entry.reserved:
                self.reserve(tenant, Reserve(entry.update.node, task, NOTHING))

    def acknowledge(self, tenant: Tenant, ack: Acknowledge) -> None:
        if (member := self._cluster.members.get(ack.node)) is None:
            return
        entry = self._owned(tenant, ack.task)
        if entry and entry.update.state.final and ack.task in member.tasks:
            del member.tasks[ack.task], self._cluster.tasks[ack.task]
            self._cluster.send(member, Acknowledge(member.name, task=ack.task))
        removed = member.removals.get(ack.container)
        if removed and removed.framework == tenant.name:
            del member.removals[ack.container]
            self._cluster.send(member, Acknowledge(member.name, container=ack.container))

    def reconcile(self, tenant: Tenant, question: Reconcile) -> None:
        member = self._cluster.members.get(question.node)
        for task in question.tasks:
            if entry := self._owned(tenant, task):
                self._cluster.send(tenant, entry.update)
            elif member is not None and member.link is not None:
                state, message = _verdict(member, question.instance)
                update = Update(task, member.name, state, tenant.name, message=message)
                self._cluster.send(tenant, update)

    def _owned(self, tenant: Tenant, task: str) -> TaskEntry | None:
        entry = self._cluster.tasks.get(task)
        return entry if entry and entry.update.framework == tenant.name else None

    # What executors report.

    def report(self, member: Member, update: Update) -> None:
        entry = member.tasks.get(update.task)
        if update.state is TaskState.STARTING and member.link is not None:
            if entry is None or entry.update.state.final:  # We have given up on this launch.
                self._cluster.send(member, Kill(member.name, update.task))
                return
            if not entry.may_start and not entry.gated:
                self._cluster.send(member, Proceed(update.task))
        if entry is None and update.task in self._cluster.tasks:
            return  # The id is in use on another node.
        if entry is None or not entry.update.state.final:
            entry = self._record(member, replace(update, node=member.name))
            entry.may_start = not (entry.gated and update.state is TaskState.STARTING)
            if entry.awaited or update.state is not TaskState.STARTING:
                self._cluster.send(self._cluster.tenant(update.framework), entry.update)

    def removed(self, member: Member, removed: Removed) -> None:
        removed = member.removals[removed.container] = replace(removed, node=member.name)
        self._cluster.send(self._cluster.tenant(removed.framework), removed)

    def outside_claim(self, member: Member, name: str, claim: Claim | None) -> None:
        member.outside[name] = None
        if claim is None:
            del member.outside[name]
        self._set_claim(member, f"outside:{name}", claim, owner=None)  # No task id has a colon.

    def drop_unconfirmed(self, member: Member) -> None:
        """The node's link is gone, and with it any Proceed that could start these."""
        for entry in member.tasks.values():
            if not entry.may_start and not entry.update.state.final:
                self._end(member, entry, TaskState.DROPPED, f"{member.name} became unreachable")

    def end_forgotten(self, member: Member, instance: str, reported: set[str]) -> None:
        """End the tasks, launched on `instance`, that a returning node does not know."""
        for task, entry in member.tasks.items():
            if task not in reported and not entry.update.state.final:
                state, message = _verdict(member, instance)
                if state is TaskState.DROPPED and entry.update.state is TaskState.RUNNING:
                    state, message = TaskState.LOST, f"{member.name} no longer knows it"
                self._end(member, entry, state, message)

    def end_all(self, member: Member, message: str) -> None:
        """The node is leaving our books. Its tasks' ends are told once, and are not kept."""
        for task, entry in member.tasks.items():
            if not entry.update.state.final:
                self._end(member, entry, TaskState.LOST, message)
            del self._cluster.tasks[task]
        for name in list(member.outside):
            self.outside_claim(member, name, None)

    def _end(
        self,
        member: Member,
        entry: TaskEntry,
        state: TaskState,
        message: str,
        fault: Fault = Fault.NONE,
    ) -> None:
        self._record(member, replace(entry.update, state=state, message=message, fault=fault))
        self._cluster.send(self._cluster.tenant(entry.update.framework), entry.update)

    def _record(self, member: Member, update: Update) -> TaskEntry:
        entry = member.tasks.get(update.task) or TaskEntry(update)
        member.tasks[update.task] = self._cluster.tasks[update.task] = entry
        entry.update = update
        self._context.timers.cancel(entry)
        claim = None if update.state.final else update.claim.at_least(entry.reserved)
        self._set_claim(member, update.task, claim, self._cluster.tenant(update.framework))
        return entry

    def _set_claim(
        self, member: Member, key: str, claim: Claim | None, owner: Tenant | None
    ) -> None:
        old = member.book.claims.get(key)
        if old == claim:
            return
        if owner is not None:
            owner.held += claim.resources if claim else NOTHING
            owner.held -= old.resources if old else NOTHING
        freed = member.book.set(key, claim)
        self._cluster.tell_followers(ClaimChanged(member.name, key, claim), but=owner)
        self._allocator.room_changed(member, freed=freed)


def _verdict(member: Member, instance: str) -> tuple[TaskState, str]:
    """What became of a task that a node does not know. It stores each one before starting it."""
    if instance == member.node.instance:
        return TaskState.DROPPED, f"the launch never reached {member.name}"
    return TaskState.LOST, f"{member.name} came back without its data"
