"""Each machine's way from its order to its end, judged by its node and by the provider's list."""

import math
from collections.abc import Collection

from stower.common.config.settings import PoolSettings
from stower.common.model.protocol import VOLUME, Drain, Forget
from stower.common.runtime.step import Context
from stower.common.text.units import show_seconds
from stower.framework.core.catalog import Catalog
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.model.provider_calls import Instance
from stower.framework.core.placement.image_copies import ImageCopies
from stower.framework.core.pool.machines import Machine, MachineRecord, Machines, Stage
from stower.framework.core.pool.types import Types
from stower.framework.core.registry import Registry

REPEAT_SECONDS = 5.0  # An order to the master is lost if the connection breaks.
MOST_ENDED = 10_000
IDLE = "it was idle"


class Fleet:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        catalog: Catalog,
        settings: PoolSettings,
        machines: Machines,
        types: Types,
        copies: ImageCopies,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._catalog = catalog
        self._settings = settings
        self._machines = machines
        self._types = types
        self._copies = copies
        self._ended: dict[str, None] = {}  # Names, which a late listing may show again.
        self.strays: dict[str, None] = {}  # The ids of those, and of second machines of one name.
        self._told: dict[str, tuple[Drain | Forget, float]] = {}

    def listed(self, instances: Collection[Instance]) -> None:
        now, ids = self._context.now, {each.id for each in instances}
        for each in instances:
            machine = self._machines.by_name.get(each.name)
            if each.name in self._ended or (machine and machine.record.id not in ("", each.id)):
                self.strays[each.id] = None
                continue
            if machine is None:
                price = kind.price if (kind := self._types.by_name.get(each.type)) else 0
                machine = self._machines.add(MachineRecord(each.name, each.type, price, now))
            self.exists(machine, each.id)
            machine.seen = machine.listed = True
            if each.doomed:
                self._machines.change(machine, doomed=True)
        for machine in self._machines:
            overdue = now > machine.record.since + self._settings.boot_timeout
            expected = machine.listed or overdue or machine.record.stage is Stage.DESTROYING
            machine.unlisted = expected and machine.record.id not in ids

    def exists(self, machine: Machine, id: str) -> None:
        stage = machine.record.stage
        self._machines.change(
            machine, id=id, stage=Stage.BOOTING if stage is Stage.ORDERED else stage
        )

    def volumes(self, machine: Machine) -> list[str]:
        """Its node's word counts too, since the framework's records may be from a backup."""
        keys = [key for key, holding in self.account(machine).holdings.items() if holding.own]
        keys += (each.key for each in self._catalog.bound_to(machine.name))
        return [name for kind, name in keys if kind == VOLUME]

    def images(self, machine: Machine) -> list[str]:
        """Return the names of the images of which the machine has the only copy."""
        return self._catalog.images.only_on(self.account(machine))

    def has_data(self, machine: Machine) -> bool:
        return bool(self.volumes(machine) or self.images(machine))

    def account(self, machine: Machine) -> Account:
        """A blank one, if it has not joined."""
        return self._ledger.accounts.get(machine.name) or Account(machine.name)

    def review(self, wanted: Collection[Account], evicted: Collection[Machine]) -> float:
        """`evicted` stand in the way of another type. Return when to look again at the latest."""
        dues = [math.inf]
        for machine in self._machines:
            account = self.account(machine)
            if machine.record.stage is Stage.DESTROYING:
                dues.append(self._wind_up(machine, account))
            elif not account.ready:
                dues.append(self._await(machine, account, machine in evicted))
            else:
                dues.append(self._run(machine, account, account in wanted, machine in evicted))
            closed = machine.is_going or machine.record.held or machine in evicted
            if account.node and account.leaving != closed:
                account.leaving = closed
                self._ledger.standing_changed(account)
        return min(dues)

    def pause(self) -> None:
        """Without the master, nothing can be told from a node's silence."""
        for machine in self._machines:
            machine.away_since = machine.idle_since = None

    def _await(self, machine: Machine, account: Account, evicted: bool) -> float:
        record, settings, now = machine.record, self._settings, self._context.now
        machine.idle_since = None
        machine.away_since = now if machine.away_since is None else machine.away_since
        limit = settings.boot_timeout if machine.is_coming else settings.silence_timeout
        if account.gone:
            self._destroy(machine, "it was declared gone")
        elif (record.held or self.volumes(machine)) and not (record.doomed and machine.unlisted):
            return math.inf
        elif machine.unlisted and record.id:
            self._destroy(machine, "its provider no longer lists it")
        elif evicted and not account.book.claims:
            self._destroy(machine, "its place was needed")
        elif now < machine.away_since + limit:
            return machine.away_since + limit
        elif machine.is_coming:
            cause = f"did not join in {show_seconds(limit)}"
            if record.id:
                self._types.strike(record.type, f"{record.name} {cause}")
            self._destroy(machine, f"it {cause}")
        else:
            self._destroy(machine, f"it was silent for {show_seconds(limit)}")
        return now

    def _run(self, machine: Machine, account: Account, wanted: bool, evicted: bool) -> float:
        record, now = machine.record, self._context.now
        machine.away_since = None
        busy = bool(account.book.claims) or any(each.status.task for each in account.residents)
        images = self.images(machine)
        kept = record.held or bool(images or self.volumes(machine))
        for name in images:
            self._copies.replicate(name)
        if busy or wanted or kept:
            machine.idle_since = None
        elif machine.idle_since is None:
            machine.idle_since = now
        if record.doomed:
            self._move_off(machine)
        if record.stage is Stage.LEAVING:
            return self._leave(machine, account, busy, kept)
        due = (
            math.inf
            if machine.idle_since is None
            else machine.idle_since + self._settings.idle_limit
        )
        if record.doomed:
            cause = "its provider has given notice"
        elif kept:
            return math.inf
        elif record.type not in self._types.by_name:
            cause = "its type is no longer configured"
        elif not busy and (account.draining or evicted):
            cause = "its place was needed" if evicted else "it was drained"
        elif due > now:
            return due
        elif sum(not each.is_going for each in self._machines) > self._settings.min_machines:
            cause = IDLE
        else:
            return math.inf
        self._machines.change(machine, stage=Stage.LEAVING, cause=cause)
        return self._leave(machine, account, busy, kept)

    def _leave(self, machine: Machine, account: Account, busy: bool, kept: bool) -> float:
        """Only the master's word that it is drained rules out a task that is on its way."""
        if not account.draining:
            return self._tell(Drain(machine.name))
        if kept and machine.record.cause == IDLE:
            self._machines.change(machine, stage=Stage.RUNNING, cause="")
            self._context.emit(Drain(machine.name, undo=True))
        elif not (busy or kept):
            self._destroy(machine, machine.record.cause)
        return math.inf

    def _move_off(self, machine: Machine) -> None:
        for each in self._registry.on_node(machine.name):
            if (
                each.wanted
                and each.status.task
                and each.spec.interruptible
                and not each.status.moving
            ):
                self._registry.move_off(each)

    def _destroy(self, machine: Machine, cause: str) -> None:
        machine.unlisted = False
        self._machines.change(machine, stage=Stage.DESTROYING, cause=cause, meant=())

    def _wind_up(self, machine: Machine, account: Account) -> float:
        """Its containers are lost only once the provider has agreed, and lists it no more."""
        if not machine.unlisted or (machine.record.id and not machine.destroyed) or account.ready:
            return math.inf
        instances = [each.status.instance for each in account.residents]
        if account.node or instances:
            instance = account.node.instance if account.node else instances[0]
            return self._tell(Forget(machine.name, instance, destroyed=True))
        self._machines.remove(machine)
        self._told.pop(machine.name, None)
        self._ended[machine.name] = None
        if len(self._ended) > MOST_ENDED:
            del self._ended[next(iter(self._ended))]
        if not self.volumes(machine):
            self._ledger.discard(account)
        return self._context.now

    def _tell(self, order: Drain | Forget) -> float:
        last, due = self._told.get(order.node, (None, 0.0))
        if order != last or due <= self._context.now:
            self._context.emit(order)
            self._told[order.node] = (order, due := self._context.now + REPEAT_SECONDS)
        return due
