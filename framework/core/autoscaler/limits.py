"""How many more machines the pool may have: by its maximum, its budget and the provider's quota."""

import math
from typing import NamedTuple

from stower.common.config.settings import PoolSettings
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.common.text.units import plural, show_money
from stower.framework.core.autoscaler.machines import Machines
from stower.framework.core.model.events import Effect

RETRY_SECONDS = 60.0  # The pool waits so long after a quota error if it has no machine at all.
# Otherwise it waits this long, or until a machine has gone. The quota may have been raised by then.
PROBE_SECONDS = 600.0


class Allowance(NamedTuple):
    machines: int
    money: float  # So much more may be spent in an hour.
    why_no_machine: str
    why_no_money: str


class PoolLimits:
    def __init__(
        self, context: Context[Effect], settings: PoolSettings, machines: Machines
    ) -> None:
        self._context = context
        self._settings = settings
        self._machines = machines
        self._refused_at = 0  # The pool had so many machines when one was last refused.
        self.refused_until = 0.0
        self._refusal = ""
        if settings.quota_estimate != machines.totals.estimate:
            estimate = settings.quota_estimate
            machines.set_totals(replace(machines.totals, estimate=estimate, quota=estimate))

    @property
    def quota(self) -> int:
        """The most machines that are known to be allowed, or 0 with no sign of a quota."""
        return self._machines.totals.quota

    def most(self, price: int) -> int:
        """Return the most machines at this price. The quota does not count, as it may change."""
        return min(filter(None, (self._settings.max_machines, self._settings.budget // price)))

    def refused(self, message: str) -> None:
        self._refused_at, self._refusal = sum(bool(m.record.id) for m in self._machines), message
        self.refused_until = self._context.now + (
            PROBE_SECONDS if self._refused_at else RETRY_SECONDS
        )
        if self._refused_at:
            self._learn_quota(self._refused_at)

    def _learn_quota(self, quota: int) -> None:
        self._machines.set_totals(replace(self._machines.totals, quota=quota))

    def allowance(self, probes: int = 1) -> Allowance:
        """`probes` says how many machines may be tried above the quota."""
        settings, count = self._settings, len(self._machines)
        if self.quota and (seen := sum(each.seen for each in self._machines)) > self.quota:
            self._learn_quota(seen)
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
