"""Images, networks and volumes: those that users made through us, and what each node holds."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from stower.common.model.protocol import (
    IMAGE,
    NETWORK,
    VOLUME,
    Holding,
    HoldingChanged,
    NodeChanged,
    Shared,
    runtime_for,
)
from stower.common.runtime.step import Context
from stower.framework.core.container import Container, Tag
from stower.framework.core.images import Images
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect, Outcome, Refusal
from stower.framework.core.model.shared import Abandoned, Key, SharedRecord, Terms
from stower.framework.core.model.spec import Spec


class Catalog:
    def __init__(
        self,
        context: Context[Effect],
        ledger: Ledger,
        shared: Mapping[str, SharedRecord],
        tags: Mapping[str, Tag],
        abandoned: Mapping[str, Abandoned],
    ) -> None:
        self._context = context
        self._ledger = ledger
        self.shared = {record.key: record for record in shared.values()}
        self.owned = Counter(record.owner for record in self.shared.values())
        self.holders: dict[Key, dict[Account, Holding]] = {}  # Of networks and volumes.
        self.images = Images(context, ledger, tags)
        self._bound: dict[str, dict[Key, None]] = {}  # By node.
        self._abandoned: dict[str, dict[str, None]] = {}  # Names, by node.
        # Told when a network or volume has changed, in its record or on a node.
        self.listeners: list[Callable[[Key], object]] = []
        for record in self.shared.values():
            self._bound.setdefault(record.node, {})[record.key] = None
        for each in abandoned.values():
            self._abandoned.setdefault(each.node, {})[each.name] = None

    # What nodes hold.

    def hold(self, change: HoldingChanged) -> None:
        account, key = self._ledger.account(change.node), (change.kind, change.id)
        if change.kind == IMAGE:
            self.images.remove(account, change.id)
            if change.holding is not None:
                self.images.add(account, change.id, change.holding)
            self._ledger.reopen(account)
            return
        self._drop(account, key)
        if change.holding is not None:
            account.holdings[key] = self.holders.setdefault(key, {})[account] = change.holding
        elif change.kind == NETWORK and key in self._bound.get(account.name, ()):
            self.remove(*key)  # Behind our back, or as the second half of a removal of ours.
        self._ledger.reopen(account)
        self._tell(key)

    def _tell(self, key: Key) -> None:
        for listener in self.listeners:
            listener(key)

    def _drop(self, account: Account, key: Key) -> None:
        if account.holdings.pop(key, None) is None:
            return
        del self.holders[key][account]
        if not self.holders[key]:
            del self.holders[key]

    def forget_holdings(self) -> None:
        for account in self._ledger.accounts.values():
            account.holdings.clear()
        self.holders.clear()
        self.images.clear()

    def node_changed(self, event: NodeChanged) -> None:
        """A network is no longer bound to a node that has lost its data, or is gone."""
        node = event.node
        for record in self.bound_to(node.name):
            if record.kind == NETWORK and (record.instance == node.instance) == event.forgotten:
                self.add(replace(record, node="", instance=""))
        for name in () if event.unreachable else self._abandoned.pop(node.name, ()):
            self._context.write("abandoned", f"{node.name}/{name}", None)
            self._tell((VOLUME, name))

    # Networks and volumes.

    def bound_to(self, node: str) -> list[SharedRecord]:
        return [self.shared[key] for key in self._bound.get(node, ())]

    def copies(self, key: Key) -> dict[Account, Holding]:
        """Of a network or volume, on whichever node, save those that were abandoned."""
        return {
            account: holding
            for account, holding in self.holders.get(key, {}).items()
            if key[0] != VOLUME or key[1] not in self._abandoned.get(account.name, ())
        }

    def abandon(self, name: str) -> None:
        """Overlook this volume on the nodes that are away, until they are back."""
        for account in self.holders.get((VOLUME, name), ()):
            if not account.ready:
                self._abandoned.setdefault(account.name, {})[name] = None
                self._context.write(
                    "abandoned", f"{account.name}/{name}", Abandoned(account.name, name)
                )

    def exists(self, key: Key) -> bool:
        return key in self.shared or bool(self.copies(key))

    @contextlib.contextmanager
    def supposing(self, records: Iterable[SharedRecord]) -> Iterator[None]:
        """As if these had been stored, for the checks that come before that."""
        supposed = {each.key: each for each in records}
        real = {key: self.shared[key] for key in supposed if key in self.shared}
        self.shared |= supposed
        try:
            yield
        finally:
            for key in supposed.keys() - real.keys():
                del self.shared[key]
            self.shared |= real

    def check_owner(self, key: Key, user: str) -> None:
        if (record := self.shared.get(key)) and record.owner != user:
            raise Refusal(Outcome.CONFLICT, f"the {key[0]} name {key[1]} is in use by another user")

    def check_new(self, record: SharedRecord, confined: bool) -> None:
        """One that names its node takes in what is there already."""
        if confined:
            self.check_owner(record.key, record.owner)
        if not self.exists(record.key) or (record.node and record.key not in self.shared):
            return
        if record.kind == NETWORK:
            raise Refusal(Outcome.CONFLICT, f"network with name {record.name} already exists")
        self.check_terms(record)
        raise Refusal(Outcome.UNCHANGED)

    def check_terms(self, asked: SharedRecord) -> None:
        terms = self.shared[asked.key].terms if asked.key in self.shared else Terms()
        if asked.terms not in (Terms(), terms):
            raise Refusal(
                Outcome.CONFLICT,
                f"volume {asked.name} exists with another size, constraint, access mode or "
                "sticky name, and these cannot be changed",
            )

    def add(self, record: SharedRecord) -> None:
        if old := self.shared.get(record.key):
            del self._bound[old.node][old.key]
        if old is None or (old.node, old.claim) != (record.node, record.claim):
            self._wake(old or record)
        self.owned[record.owner] += old is None
        self.shared[record.key] = record
        self._bound.setdefault(record.node, {})[record.key] = None
        self._context.write("shared", "/".join(record.key), record)
        self._tell(record.key)

    def remove(self, kind: str, name: str) -> None:
        if record := self.shared.pop((kind, name), None):
            del self._bound[record.node][record.key]
            self._wake(record)
            self.owned[record.owner] -= 1
            self._context.write("shared", f"{kind}/{name}", None)
            self._tell(record.key)

    def _wake(self, record: SharedRecord) -> None:
        """Its node may have gained disk, or a volume to claim."""
        if record.node:
            self._ledger.wake(self._ledger.account(record.node))

    def bind(self, container: Container, tentative: bool = False) -> None:
        """What it uses is where it is. A volume is so from the launch on, lest a twin be made."""
        status, runtime = container.status, runtime_for(container.spec.image)
        for record in filter(None, map(self.shared.get, container.uses)):
            bound = record
            if not record.node and (record.kind == VOLUME or not tentative):
                bound = replace(
                    record, node=status.node, instance=status.instance, tentative=tentative
                )
            if record.kind == VOLUME and bound.node == status.node:
                ran = {} if tentative else {"tentative": False, "used": True}
                bound = replace(bound, runtime=runtime, **ran)
            if bound != record:
                self.add(bound)

    def to_provide(self, container: Container) -> tuple[Shared, ...]:
        aliases = {(VOLUME, name): alias for alias, name in container.status.claimed}
        return tuple(
            Shared(
                each.kind,
                each.name,
                each.config,
                aliases.get(each.key, ""),
                each.used and each.made,
            )
            for each in filter(None, map(self.shared.get, container.uses))
        )

    def missing_network(self, spec: Spec) -> str | None:
        """One of its user's that was removed, and whose name another has taken, is missing too."""
        for key in (key for key in spec.uses if key[0] == NETWORK):
            record = self.shared.get(key)
            if spec.confined and not (record and record.owner == spec.user):
                return key[1]
            if self._ledger.complete and not self.exists(key):
                return key[1]
        return None
