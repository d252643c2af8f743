"""Revoked certificates. The framework enforces those of users, and the master all others.

Each of the two keeps all the lasting revocations, so either can remind the other after a restore.
"""

from collections.abc import Mapping

from stower.common.model.protocol import Revoke
from stower.common.runtime.step import Context
from stower.common.trust.revocations import Revocations
from stower.framework.core.model.events import Effect


class FrameworkRevocations(Revocations):
    def __init__(self, context: Context[Effect], saved: Mapping[str, Revoke]) -> None:
        super().__init__(context, saved)
        self._confirmed: set[Revoke] = set()  # The master has stored these.

    def revoke(self, revoke: Revoke) -> None:
        if self.add(revoke):
            self._context.emit(revoke)

    def confirm(self, revoke: Revoke) -> None:
        """The master has stored a revocation. It may be one that this framework has lost."""
        if revoke.expires:
            self.drop(revoke)
        else:
            self._confirmed.add(revoke)
            self.revoke(revoke)

    def master_changed(self) -> None:
        self._confirmed.clear()

    def unconfirmed(self) -> list[Revoke]:
        return [each for each in self if each not in self._confirmed]
