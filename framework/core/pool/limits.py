"""How many more machines the pool may have: by its maximum, its budget and the provider's quota."""

import math
from typing import NamedTuple

from stower.common.config.settings import PoolSettings
from stower.common.runtime.step import Context
from stower.common.text.units import plural, show_money
from stower.framework.core.model.events import Effect
from stower.framework.core.pool.machines import Machines

RETRY_SECONDS = 60.0  # After a quota error with no machines at all.
PROBE_SECONDS = 600.0  # After one with some, unless a machine has gone: it may have been raised.


class Allowance(NamedTuple):
    machines: int
    money: float  # For an hour.
    why_no_machine: str
    why_no_money: str


class Limits:
    def __init__(
        self, context: Context[Effect], settings: PoolSettings, machines: Machines
    ) -> None:
        self._context = context
        self._settings = settings
        self._machines = machines
        self._refused_at = 0  # How many there were.
        self.refused_until = 0.0
        self._refusal = ""
        if settings.quota_estimate != machines.books.estimate:
            machines.note(estimate=settings.quota_estimate, quota=settings.quota_estimate)

    @property
    def quota(self) -> int:
        """The most that are known to be allowed. 0 if there has been no sign of a quota."""
        return self._machines.books.quota

    def most(self, price: int) -> int:
        """Of machines at this price, whatever the quota, which may change."""
        return min(filter(None, (self._settings.max_machines, self._settings.budget // price)))

    def refused(self, message: str) -> None:
        self._refused_at, self._refusal = sum(bool(m.record.id) for m in self._machines), message
        self.refused_until = self._context.now + (
            PROBE_SECONDS if self._refused_at else RETRY_SECONDS
        )
        if self._refused_at:
            self._machines.note(quota=self._refused_at)

    def allowance(self, probes: int = 1) -> Allowance:
        """So many may be tried above the quota."""
        settings, count = self._settings, len(self._machines)
        if self.quota and (seen := sum(each.seen for each in self._machines)) > self.quota:
            self._machines.note(quota=seen)
        if count < self._refused_at:
            self.refused_until = 0.0
        most = settings.max_machines
        why = f"the pool is at its maximum of {plural(settings.max_machines, 'machine')}"
        if self.refused_until > self._context.now:
            most = 0
            level = plural(self._refused_at, "machine")
            why = f"the provider's quota is reached at {level} ({self._refusal})"
        elif self.quota and self.quota + probes < most:
            most = self.quota + probes
            why = f"the provider's quota allowed {self.quota}, so one more is tried at a time"
        money = settings.budget - self._machines.hourly if settings.budget else math.inf
        costly = f"the pool's budget of {show_money(settings.budget / 1e6)} an hour allows no more"
        return Allowance(max(most - count, 0), money, why, costly)
