"""Who waits for their user's quota, or for a place among the supervisors."""

from typing import NamedTuple

from stower.common.model.resources import NOTHING, Resources
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.shares import Shares


class OverQuota(NamedTuple):
    line: Line  # Its own, or an earlier one of its user's that it must not starve.
    excess: Resources  # Nothing, if it is the limit on supervisors.


def asked_by(line: Line, shares: Shares) -> Resources:
    if line.gang is None and not line.need.all_gpus:
        return line.need.resources
    return sum(map(shares.least, line.front()), NOTHING)


class Quotas:
    """For one pass over the lines, in their order."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._waiting: dict[str, list[OverQuota]] = {}

    def stop(self, line: Line) -> OverQuota | None:
        asked = asked_by(line, self._shares)
        if excess := self._shares.over_quota(line.user, asked):
            over = OverQuota(line, excess)
            if not line.missing and not self._shares.exceeds_quota(line.user, asked):
                self._waiting.setdefault(line.user, []).append(over)
            return over
        for over in self._waiting.get(line.user, ()):
            if any(map(min, zip(over.excess.amounts(), asked.amounts(), strict=True))):
                return over
        if line.need.supervisor and not self._has_places(line):
            return OverQuota(line, NOTHING)
        return None

    def _has_places(self, line: Line) -> bool:
        places = self._shares.supervisor_places(line.need.resources)
        return places >= len(line.front()) or not self._shares.supervisors
