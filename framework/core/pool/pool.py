"""The pool as the rest of the core sees it. A pass looks at the queue and at every machine."""

import math
from collections.abc import Callable, Mapping

from stower.common.config.settings import PoolSettings
from stower.common.model.protocol import NodeChanged
from stower.common.runtime.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container
from stower.framework.core.ledger import Ledger
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model import provider_calls
from stower.framework.core.model.events import Effect, Outcome, Refusal
from stower.framework.core.model.spec import Restart
from stower.framework.core.placement.filters import COUNTLESS, never, places
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line
from stower.framework.core.pool.buyer import Buyer, Outlook
from stower.framework.core.pool.desk import Desk
from stower.framework.core.pool.fleet import Fleet
from stower.framework.core.pool.limits import Allowance, Limits
from stower.framework.core.pool.machines import Machine, MachineRecord, Machines, PoolRecord, Stage
from stower.framework.core.pool.packing import Draft, Packer, Wish
from stower.framework.core.pool.patience import Patience
from stower.framework.core.pool.types import Types
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties

GATHER_SECONDS = 0.2  # Between two passes, unless a machine has joined or been refused.
DOUBT_SECONDS = 1800.0  # No machine makes way for a type that was refused so lately.
WIDEN_SECONDS = 600.0  # One more machine is emptied for the next in line after so long.


class Pool:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        catalog: Catalog,
        ties: Ties,
        planner: Planner,
        lifecycle: Lifecycle,
        saved: Mapping[str, MachineRecord],
        books: PoolRecord,
        epoch: int,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._planner = planner
        self._epoch, self._ordered = epoch, 0
        self.settings = settings = planner.policy.pool or PoolSettings()
        self.machines = machines = Machines(context, saved, books)
        self.types = types = Types(context, planner.policy)
        self.limits = Limits(context, settings, machines)
        self.fleet = Fleet(
            context, registry, ledger, catalog, settings, machines, types, planner.copies
        )
        self.desk = Desk(context, settings, machines, types, self.fleet, self.limits, self._refused)
        self._packer = Packer(types.is_out, settings.price_factor)
        self._buyer = Buyer(registry, ties, planner, machines, types, self._packer)
        self._outlook = Outlook()
        self._drafts: list[Draft] = []  # Yet to be ordered.
        self._seats: dict[Container, Machine | Draft] = {}
        self._patience = Patience(context, lifecycle, self._could_run)
        self._passed_at = -math.inf
        self._arrivals: list[tuple[Machine, tuple[str, ...]]] = []
        self._next_in_line: tuple[Line | None, float] = (None, 0.0)  # And since when.
        self._passes = False
        self.is_due = True
        if settings.types:
            registry.listeners.append(self._note_use)
            self._offer_types()

    def says(self, container: Container) -> str:
        """The machine or the limit that it waits for."""
        seat, line = self._seats.get(container), self._planner.queue.line_of.get(container)
        trouble = next(
            (t for k, t in self.desk.troubles.items() if k is not provider_calls.Destroy), ""
        )
        if isinstance(seat, Machine) and seat.record.id:
            return f"its machine {seat.name} is booting"
        if seat is not None:
            kind = seat.record.type if isinstance(seat, Machine) else seat.type.name
            failing = f", but the provider fails: {trouble}" * bool(trouble)
            return f"a machine of the type {kind} is being ordered{failing}"
        return self._outlook.waits.get(line, "") if line else ""

    def hold(self, name: str, held: bool) -> None:
        machine = self.machines.by_name.get(name)
        if machine is None:
            raise Refusal(Outcome.NOT_FOUND, f"No such machine: {name[:300]}")
        if machine.record.stage is Stage.DESTROYING:
            raise Refusal(Outcome.CONFLICT, f"{name} is being destroyed")
        self.machines.change(machine, held=held)
        self._passes = True

    def answered(self, answer: provider_calls.ProviderAnswer) -> None:
        self.desk.answered(answer)
        if isinstance(
            answer, provider_calls.CallFailed
        ):  # What was chosen may no longer be the best.
            self._drafts, self._passes = [], True

    def node_changed(self, event: NodeChanged) -> None:
        if (machine := self.machines.by_name.get(event.node.name)) and not event.unreachable:
            machine.seen = True
            if machine.is_coming:
                self._arrivals.append((machine, machine.record.meant))
                self.machines.change(machine, stage=Stage.RUNNING, meant=())
            self.types.joined(machine.record.type, self._planner.policy.with_site(event.node))

    def seat_arrivals(self) -> None:
        while self._arrivals:
            machine, meant = self._arrivals.pop()
            account, queue = self._ledger.account(machine.name), self._planner.queue
            waiting = [c for c in map(self._registry.by_id.get, meant) if c and c in queue]
            if account.ready and not (machine.record.held or machine.record.doomed):
                self.types.judge(machine.record.type, account, map(self._planner.need, waiting))
                self._planner.serve_on(account, waiting)
            self._passes = True

    def _note_use(self, container: Container) -> None:
        if container.status.task and (machine := self.machines.by_name.get(container.status.node)):
            machine.idle_since = None  # It may be over before the next pass.

    def advance(self) -> bool:
        """After the planner's turn. Return whether there was a pass, which may open nodes."""
        if not self.settings.types:
            return False
        timers, due = self._context.timers, self._passed_at + GATHER_SECONDS
        if passes := self._passes or (self.is_due and due <= self._context.now):
            self._passes = self.is_due = False
            self._passed_at = self._context.now
            timers.cancel("pool")
            self._wake("pool's review", self._pass(), self._pass_now)
        elif self.is_due and "pool" not in timers:
            timers.set("pool", due, self._pass_now)
        self._wake("pool's call", self.desk.call(self._order), lambda: None)
        return passes

    def _pass_now(self) -> None:
        self._passes = True

    def _wake(self, key: str, due: float, call: Callable[[], None]) -> None:
        if due < math.inf:
            self._context.timers.set(key, max(due, self._context.now + 1e-3), call)

    def _pass(self) -> float:
        """Return when the next is due, if nothing happens before."""
        now = self._context.now
        if not self._ledger.complete:
            self._drafts = []
            self.fleet.pause()
            return math.inf
        if self._planner.is_behind:
            return now + GATHER_SECONDS
        allowance, outlook = self._look()
        self._outlook = outlook
        self._offer_types()
        self._drafts = outlook.purchase.drafts + self._for_minimum(allowance, outlook)
        self._seats = {w.container: draft for draft in self._drafts for w in draft.wishes}
        for machine, draft in outlook.coming.items():
            self._mean(machine, draft)
        dues = [
            self.fleet.review(outlook.wanted, self._evicted(outlook.purchase.stopped, allowance))
        ]
        ends = [
            self.limits.refused_until,
            *(each.out_until for each in self.types.by_name.values()),
        ]
        ends += self._patience.ends()
        return min(dues + [each for each in ends if each > now])

    def _look(self) -> tuple[Allowance, Outlook]:
        allowance = self.limits.allowance()
        outlook = self._buyer.look(allowance, self._patience)
        if not (stopped := outlook.purchase.stopped) or not stopped.line.gang:
            stuck = []
        else:  # One more machine at a time would never tell whether the quota has room for it.
            allowance = self.limits.allowance(probes=stopped.line.gang.size)
            outlook = self._buyer.look(allowance, self._patience)
            nothing_to_wait_for = not (len(self.machines) or outlook.purchase.drafts)
            stuck = [stopped.line] * (nothing_to_wait_for and stopped.line in outlook.waits)
        return self._look() if self._patience.rest(outlook.waits, stuck) else (allowance, outlook)

    def _offer_types(self) -> None:
        """A bad type is no reason to refuse a container: it waits, and is told of that."""
        types = self.types.by_name.values()
        for_sale = {each.real: self.limits.most(each.price) for each in types}
        shares, quota = self._planner.shares, self.limits.quota or COUNTLESS
        shares.eased |= (for_sale, quota) != (self._ledger.for_sale, shares.pool_quota)
        self._ledger.for_sale, shares.pool_quota = for_sale, quota

    def _mean(self, machine: Machine, draft: Draft) -> None:
        self.machines.change(machine, meant=tuple(each.container.id for each in draft.wishes))
        self._seats |= {each.container: machine for each in draft.wishes}

    def _for_minimum(self, allowance: Allowance, outlook: Outlook) -> list[Draft]:
        drafts = outlook.purchase.drafts
        staying = sum(not each.is_going for each in self.machines)
        types = sorted(self.types.by_name.values(), key=lambda each: each.real.spot)
        kind = next((each for each in types if not self.types.is_out(each)), None)
        money = allowance.money - sum(each.type.price for each in drafts)
        if kind is None or kind.price > money or outlook.purchase.stopped:
            return []
        lacking = min(self.settings.min_machines - staying, allowance.machines) - len(drafts)
        return [Draft(kind)] * (lacking > 0)

    def _order(self, zone: str) -> Machine | None:
        if not self._drafts:
            return None
        draft, queue = self._drafts.pop(0), self._planner.queue
        if not all(each.container in queue for each in draft.wishes):
            self._drafts = []  # The pass that is due will choose again.
            return None
        self._ordered += 1
        name = f"{draft.type.name}-{self._epoch % 16**9:09x}-{self._ordered}"
        record = MachineRecord(
            name, draft.type.name, draft.type.price, self._context.now, zone=zone
        )
        self._mean(machine := self.machines.add(record), draft)
        return machine

    def _refused(self, machine: Machine, failed: provider_calls.CallFailed) -> None:
        meant = filter(None, map(self._registry.by_id.get, machine.record.meant))
        at_work = any(self.fleet.account(each).book.claims for each in self.machines)
        for line in dict.fromkeys(filter(None, map(self._planner.queue.line_of.get, meant))):
            alone = not at_work if line.gang else not len(self.machines)
            hopeless = alone and failed.failure is provider_calls.Failure.QUOTA
            self._patience.refused(line, failed.message, hopeless)

    def _could_run(self, line: Line) -> bool:
        """On the machines and nodes that there are, once they have room."""
        need = self._planner.need(line.containers[0])
        accounts = [
            each for each in self._ledger.accounts.values() if each.ready and not each.draining
        ]
        accounts += (draft.account for draft in self._outlook.coming.values())
        return sum(places(need, each, empty=True) for each in accounts) >= len(line.front())

    def _evicted(self, stopped: Wish | None, allowance: Allowance) -> list[Machine]:
        """The machines that must go so that the next in line can have one that suits it.

        Idle ones go first. A busy one is emptied only if it could run on none of those there are.
        """
        now, line = self._context.now, stopped.line if stopped else None
        if line is not self._next_in_line[0]:
            self._next_in_line = (line, now)
        types = stopped.types if stopped else ()
        prices = [
            each.price
            for each in types
            if each.refused_at < now - DOUBT_SECONDS and not self.types.is_out(each)
        ]
        if stopped is None or self._drafts or not prices:
            return []
        going = [each for each in self.machines if each.is_going and not self.fleet.has_data(each)]
        loads = {m: load for m in self.machines if (load := self._load(m, stopped)) is not None}
        able = sorted(loads, key=loads.__getitem__)
        if self._could_run(stopped.line):
            able = [each for each in able if not loads[each][0]]
        extra = int((now - self._next_in_line[1]) / WIDEN_SECONDS)
        for count in range(len(able) + 1):
            freed = [*going, *able[:count]]
            money = allowance.money + sum(each.record.price for each in freed)
            if freed and money >= min(prices):
                return able[: count + extra]
        return []

    def _load(self, machine: Machine, wish: Wish) -> tuple[bool, bool, int] | None:
        """Less is sooner gone. None for one that is to stay, or is of use to it."""
        coming, real = self._outlook.coming.get(machine), self.fleet.account(machine)
        account = coming.account if coming else real
        stays = machine.record.held or self.fleet.has_data(machine) or (coming and coming.wishes)
        if stays or machine.is_going or not (account.node and never(wish.need, account)):
            return None
        restarts = (each.spec.restart for each in real.residents if each.status.task)
        if any(each in (Restart.ALWAYS, Restart.UNLESS_STOPPED) for each in restarts):
            return None  # It will never be empty.
        return (bool(real.book.claims), not real.leaving, len(real.book.claims))
