"""Revocations. We enforce those of users, and the master all others."""

from collections.abc import Mapping

from stower.common.model.protocol import Revoke
from stower.common.runtime.step import Context
from stower.common.trust.revocations import Revocations
from stower.framework.core.model.events import Answer, Effect, RevokeCertificates


class Revoked(Revocations):
    def __init__(self, context: Context[Effect], saved: Mapping[str, Revoke]) -> None:
        super().__init__(context, saved)
        self.confirmed: set[Revoke] = set()  # The master has stored these.

    def revoke(self, command: RevokeCertificates) -> None:
        self.add(Revoke(command.kind, command.name, self._context.now))
        self.tell_master([each for each in self if each not in self.confirmed])
        self._context.emit(Answer(command.request))

    def tell_master(self, revocations: list[Revoke] | None = None) -> None:
        for each in self if revocations is None else revocations:
            if each.kind != "user":
                self._context.emit(each)

    def is_pending(self) -> bool:
        return any(each.kind != "user" and each not in self.confirmed for each in self)
