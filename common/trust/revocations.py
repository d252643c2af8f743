"""The list of revoked certificates. The master and the framework each store their own."""

from collections.abc import Iterator, Mapping
from typing import Any

from stower.common.model.protocol import Revoke
from stower.common.runtime.step import Context
from stower.common.trust.identity import Identity


class Revocations:
    def __init__(self, context: Context[Any], saved: Mapping[str, Revoke]) -> None:
        self._context = context
        self._latest = {(each.kind, each.name): each for each in saved.values()}

    def __iter__(self) -> Iterator[Revoke]:
        return iter(self._latest.values())

    def lasting(self) -> list[Revoke]:
        return [each for each in self if not each.expires]

    def time_of(self, kind: str, name: str) -> float:
        return found.at if (found := self._latest.get((kind, name))) else 0.0

    def covers(self, identity: Identity) -> bool:
        return identity.since <= self.time_of(*identity.revocable_as)

    def add(self, revoke: Revoke) -> bool:
        """Record a revocation, and return whether it is later than any known for that name."""
        if news := revoke.at > self.time_of(revoke.kind, revoke.name):
            self._latest[revoke.kind, revoke.name] = revoke
            self._context.write("revocations", f"{revoke.kind}/{revoke.name}", revoke)
        return news

    def drop(self, revoke: Revoke) -> None:
        """Forget a revocation, unless a later one has replaced it."""
        if self._latest.get((revoke.kind, revoke.name)) == revoke:
            del self._latest[revoke.kind, revoke.name]
            self._context.write("revocations", f"{revoke.kind}/{revoke.name}", None)
