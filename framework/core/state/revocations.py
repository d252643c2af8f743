"""Revoked certificates. The framework enforces those of users, and the master all others."""

from collections.abc import Mapping

from stower.common.model.protocol import Revoke
from stower.common.runtime.step import Context
from stower.common.trust.revocations import Revocations
from stower.framework.core.model.events import Effect


class FrameworkRevocations(Revocations):
    def __init__(self, context: Context[Effect], saved: Mapping[str, Revoke]) -> None:
        super().__init__(context, saved)
        self.confirmed: set[Revoke] = set()  # The master has stored these.

    def for_master(self) -> list[Revoke]:
        return [each for each in self if each.kind != "user"]

    def unconfirmed(self) -> list[Revoke]:
        return [each for each in self.for_master() if each not in self.confirmed]
