"""Makes the calls to the provider, one at a time, and draws the lessons from their failures."""

import math
from collections.abc import Callable

from stower.common.config.settings import PoolSettings
from stower.common.model.values import replace
from stower.common.runtime.step import Context, back_off
from stower.framework.core.autoscaler.limits import PoolLimits
from stower.framework.core.autoscaler.machine_lifecycle import MachineLifecycle
from stower.framework.core.autoscaler.machine_types import MachineTypes
from stower.framework.core.autoscaler.machines import Machine, Machines
from stower.framework.core.model import provider_calls
from stower.framework.core.model.events import Effect
from stower.framework.core.model.machines import Stage
from stower.framework.core.model.provider_calls import (
    CallFailed,
    Failure,
    ProviderAnswer,
    ProviderCall,
)

LONGEST_THROTTLE_SECONDS = 60.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 300.0  # These follow any other failure.
DESTROY_AGAIN_SECONDS = 10.0


class ProviderCallQueue:
    def __init__(
        self,
        context: Context[Effect],
        settings: PoolSettings,
        machines: Machines,
        types: MachineTypes,
        lifecycle: MachineLifecycle,
        limits: PoolLimits,
        on_refusal: Callable[[Machine, CallFailed], object],
    ) -> None:
        self._context = context
        self._settings = settings
        self._machines = machines
        self._types = types
        self._lifecycle = lifecycle
        self._limits = limits
        self._on_refusal = on_refusal
        self._call: ProviderCall | None = None
        self._zones: list[str] = []  # The zone that worked last is first. `Check` fills this.
        self._refusals: dict[str, CallFailed] = {}  # Each zone's answer to the order under way.
        self._throttle = self._throttled_until = self._list_at = 0.0
        self._pauses: dict[
            type, tuple[int, float]
        ] = {}  # For each kind of call: its failures in a row, and the pause's end.
        self.troubles: dict[type, str] = {}  # Each kind of call's last failure, until one works.
        self.has_listed = False

    def call(self, order: Callable[[str], Machine | None]) -> float:
        """Make the next call, if one is due. `order` stores a new machine. Return when to retry."""
        now = self._context.now
        if self._call is not None or self._throttled_until > now:
            return math.inf if self._call is not None else self._throttled_until
        if not self._zones:
            self._call = None if self._paused(provider_calls.Check) else provider_calls.Check()
        elif self._list_at <= now and not self._paused(provider_calls.List):
            self._call = provider_calls.List()
        elif self.has_listed:  # Before that, there may be machines that we do not know of.
            self._call = self._creation(order) or self._destruction()
        if self._call is not None:
            self._context.emit(self._call)
            return math.inf
        dues = [self._list_at, *(due for _, due in self._pauses.values())]
        dues += (each.destroy_at for each in self._machines if each.destroy_at)
        return min((due for due in dues if due > now), default=math.inf)

    def _paused(self, kind: type) -> bool:
        return self._pauses.get(kind, (0, 0.0))[1] > self._context.now

    def _creation(self, order: Callable[[str], Machine | None]) -> provider_calls.Create | None:
        if self._paused(provider_calls.Create):
            return None
        ordered = (
            each
            for each in self._machines
            if not each.record.id and each.record.stage is Stage.ORDERED
        )
        known = (each for each in ordered if each.record.type in self._types.by_name)
        if (machine := next(known, None)) is None:
            self._refusals, machine = {}, order(self._zones[0])
        if machine is None:
            return None
        return provider_calls.Create(
            machine.name, machine.record.type, machine.record.zone, machine.in_doubt
        )

    def _destruction(self) -> provider_calls.Destroy | None:
        now = self._context.now
        if self._paused(provider_calls.Destroy):
            return None
        doomed = [m for m in self._machines if m.record.stage is Stage.DESTROYING and m.record.id]
        due = (
            each
            for each in doomed
            if each.destroy_at <= now and not (each.destroyed and each.unlisted)
        )
        if machine := min(due, key=lambda each: each.destroy_at, default=None):
            machine.destroy_at = now + DESTROY_AGAIN_SECONDS
            return provider_calls.Destroy(machine.record.id)
        return (
            provider_calls.Destroy(self._lifecycle.strays.popitem()[0])
            if self._lifecycle.strays
            else None
        )

    def answered(self, answer: ProviderAnswer) -> None:
        call, self._call, now = self._call, None, self._context.now
        if isinstance(answer, CallFailed):
            self._failed(call, answer)
            return
        self._throttle = 0.0
        self._pauses.pop(type(call), None)
        self.troubles.pop(type(call), None)
        match answer, call:
            case provider_calls.Checked() as checked, _:
                self._zones = list(checked.zones) or [""]
                self._types.set_runtimes(checked.runtimes)
                for name, trouble in checked.bad_types.items():
                    self._types.take_out(name, trouble, math.inf)
            case provider_calls.Listed(instances=instances), _:
                self.has_listed, self._list_at = True, now + self._settings.list_interval
                self._lifecycle.listed(instances)
            case provider_calls.Created(id=id), provider_calls.Create(name=name, zone=zone):
                self._zones.sort(key=lambda each: each != zone)
                self._lifecycle.exists(self._machines.by_name[name], id)
            case provider_calls.Destroyed(), provider_calls.Destroy(id=id):
                for machine in (each for each in self._machines if each.record.id == id):
                    machine.destroyed = True
                    others = any(
                        m.record.stage is Stage.DESTROYING and not m.destroy_at and m.record.id
                        for m in self._machines
                    )
                    due = now + DESTROY_AGAIN_SECONDS if others else now
                    self._list_at = min(self._list_at, due)

    def _failed(self, call: ProviderCall | None, failed: CallFailed) -> None:
        now, kind = self._context.now, type(call)
        if failed.failure is Failure.THROTTLED:
            self._throttle = min(1.5 * self._throttle + 1, LONGEST_THROTTLE_SECONDS)
            self._throttled_until, self.troubles[kind] = now + self._throttle, failed.message
        elif isinstance(call, provider_calls.Create):
            self._creation_failed(self._machines.by_name[call.name], failed)
        else:
            self._pause(kind, failed.message)

    def _pause(self, kind: type, trouble: str) -> None:
        failures = self._pauses.get(kind, (0, 0.0))[0] + 1
        pause = back_off(failures, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._pauses[kind], self.troubles[kind] = (failures, self._context.now + pause), trouble

    def _creation_failed(self, machine: Machine, failed: CallFailed) -> None:
        """A machine that may exist stays in its zone: a provider knows a repeat only there."""
        record = machine.record
        if record.stage is not Stage.ORDERED:  # It has joined, or has been given up, meanwhile.
            return
        if failed.failure is Failure.UNKNOWN or (
            machine.in_doubt and failed.failure is Failure.REFUSED
        ):
            machine.in_doubt = True
            self._pause(provider_calls.Create, failed.message)
            return
        self._refusals[record.zone] = failed
        if failed.zonal and (untried := [z for z in self._zones if z not in self._refusals]):
            machine.in_doubt = False
            self._machines.update(replace(record, zone=untried[0]))
            return
        if failed.zonal:
            failed = min(
                self._refusals.values(), key=lambda each: each.failure is not Failure.CAPACITY
            )
        self._machines.remove(machine)
        self.troubles.pop(provider_calls.Create, None)
        if failed.failure is Failure.QUOTA:
            self._limits.refused(failed.message)
        elif failed.failure is Failure.CAPACITY:
            for name in (record.type, *failed.also):
                self._types.take_out(name, failed.message)
        elif failed.failure is Failure.BAD_TYPE:
            self._types.strike(record.type, failed.message)
        else:  # The refusal may be about this type alone, as a right to buy spot machines is.
            self._types.strike(
                record.type, failed.message, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS
            )
        self._on_refusal(machine, failed)
