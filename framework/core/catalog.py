"""Images, networks and volumes: those that users made through us, and what each node holds."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from stower.common.images import full_name, split_name
from stower.common.protocol import IMAGE, NETWORK, Holding, HoldingChanged, NodeChanged, Shared
from stower.common.step import Context
from stower.framework.core.container import Container, SharedRecord, Spec, Tag
from stower.framework.core.events import Effect, Outcome, Refusal, TagImage
from stower.framework.core.ledger import Account, Ledger

Key = tuple[str, str]  # A kind, and an id or name.


class Catalog:
    def __init__(
        self,
        context: Context[Effect],
        ledger: Ledger,
        shared: Mapping[str, SharedRecord],
        tags: Mapping[str, Tag],
    ) -> None:
        self._context = context
        self._ledger = ledger
        self.shared = {record.key: record for record in shared.values()}
        self.owned = Counter(record.owner for record in self.shared.values())
        self.holders: dict[Key, dict[Account, Holding]] = {}
        self.named: dict[str, dict[Account, str]] = {}  # By an image's name: its id on each node.
        self._tags = dict(tags)
        self._instances: dict[str, str] = {}
        self.changed = False  # Whether a network or volume has moved, come or gone.

    # What nodes hold.

    def hold(self, change: HoldingChanged) -> None:
        account, key = self._ledger.account(change.node), (change.kind, change.id)
        was_there = self._drop(account, key)
        if change.holding is not None:
            account.holdings[key] = self.holders.setdefault(key, {})[account] = change.holding
            for name in change.holding.names:
                self.named.setdefault(name, {})[account] = change.id
            self._ledger.reopen(account)
        elif was_there and (record := self.shared.get(key)) and record.node == account.name:
            self.remove(*key)  # Behind our back, or as the second half of a removal of ours.
        self.changed |= change.kind != IMAGE

    def _drop(self, account: Account, key: Key) -> bool:
        if (old := account.holdings.pop(key, None)) is None:
            return False
        del self.holders[key][account]
        if not self.holders[key]:
            del self.holders[key]
        for name in old.names:
            if self.named.get(name, {}).get(account) == key[1]:
                del self.named[name][account]
                if not self.named[name]:
                    del self.named[name]
        return True

    def forget_holdings(self) -> None:
        for account in self._ledger.accounts.values():
            account.holdings.clear()
        self.holders.clear()
        self.named.clear()

    def node_changed(self, event: NodeChanged) -> None:
        """What was on a node that has lost its data, or is gone, is no longer bound to it."""
        node = event.node
        if event.forgotten or self._instances.get(node.name) != node.instance:
            self._instances[node.name] = node.instance
            for record in list(self.shared.values()):
                if (
                    record.node == node.name
                    and (record.instance == node.instance) == event.forgotten
                ):
                    self.add(replace(record, node="", instance=""))

    # Images.

    def image_ids(self, reference: str) -> list[str]:
        """What a name or an id's beginning stands for. Nodes may have different images by it."""
        name = full_name(reference)
        if name in self.named:
            return sorted(set(self.named[name].values()) - {*self._tags.get(name, Tag()).outdated})
        prefix = "sha256:" + reference.removeprefix("sha256:")
        found = [id for kind, id in self.holders if kind == IMAGE and id.startswith(prefix)]
        return found if len(found) == 1 and prefix != "sha256:" else []

    def image_holders(self, ids: Iterable[str]) -> list[Account]:
        return list({each: None for id in ids for each in self.holders.get((IMAGE, id), ())})

    def image_names(self, ids: Iterable[str]) -> set[str]:
        holdings = (each for id in ids for each in self.holders.get((IMAGE, id), {}).values())
        return {name for holding in holdings for name in holding.names}

    def outdated_names(self) -> list[tuple[str, Account]]:
        return [
            (name, account)
            for name, tag in self._tags.items()
            for account, id in self.named.get(name, {}).items()
            if id in tag.outdated
        ]

    def digest_of(self, reference: str) -> str:
        """An image has a digest for each repository that it was pulled from or pushed to."""
        names, repository = self.image_names(self.image_ids(reference)), split_name(reference)[0]
        return min((name for name in names if name.startswith(f"{repository}@")), default="")

    def image_on(self, account: Account, spec: Spec) -> tuple[str, str]:
        """What to call a container's image on this node, and what to name it if it is pulled.

        As in Docker, it keeps the image that it was created from, even if the name has moved on.
        """
        name = full_name(spec.image)
        if not spec.image_ids or self.named.get(name, {}).get(account) in spec.image_ids:
            return spec.image, ""
        if held := next((id for id in spec.image_ids if (IMAGE, id) in account.holdings), None):
            return held, ""
        current = "@" not in name and not set(spec.image_ids).isdisjoint(self.image_ids(name))
        return spec.image_digest or spec.image, name if current else ""

    def giver(self, name: str) -> Tag:
        """Who gave a name that is in use. Nobody, if it has since been changed on an engine."""
        tag = self._tags.get(name, Tag())
        return tag if set(self.image_ids(name)) <= set(tag.ids) else Tag()

    def note_use(self, spec: Spec) -> None:
        """A name that one user has pulled and another uses is no longer the first's to change."""
        tag = self._tags.get(name := full_name(spec.image)) if self._tags else None
        if tag and tag.pulled and tag.owner != spec.user:
            self.tag(TagImage(name, tag.ids))

    def tag(self, command: TagImage) -> None:
        name, ids = command.name, command.ids
        known = {*self.named.get(name, {}).values()}
        if not self._ledger.complete or any(not each.ready for _, each in self._ledger.nodes()):
            known.update(
                self._tags.get(name, Tag()).outdated
            )  # They may be on a node that is away.
        owner = command.owner if ids else ""
        outdated = tuple(sorted(known - {*ids}))
        self._tags[name] = Tag(
            outdated, owner, ids if owner else (), command.pulled and bool(owner)
        )
        if self._tags[name] == Tag():
            del self._tags[name]
        self._context.write("tags", name, self._tags.get(name))

    # Networks and volumes.

    def exists(self, key: Key) -> bool:
        return key in self.shared or key in self.holders

    def check_owner(self, key: Key, user: str) -> None:
        if (record := self.shared.get(key)) and record.owner != user:
            raise Refusal(Outcome.CONFLICT, f"the {key[0]} name {key[1]} is in use by another user")

    def create(self, record: SharedRecord, confined: bool) -> None:
        if confined:
            self.check_owner(record.key, record.owner)
        if not self.exists(record.key) or (record.node and record.key not in self.shared):
            self.add(record)
        elif record.kind == NETWORK:
            raise Refusal(Outcome.CONFLICT, f"network with name {record.name} already exists")
        else:
            raise Refusal(Outcome.UNCHANGED)

    def add(self, record: SharedRecord) -> None:
        self.owned[record.owner] += record.key not in self.shared
        self.shared[record.key] = record
        self._context.write("shared", "/".join(record.key), record)
        self.changed = True

    def remove(self, kind: str, name: str) -> None:
        if record := self.shared.pop((kind, name), None):
            self.owned[record.owner] -= 1
            self._context.write("shared", f"{kind}/{name}", None)
            self.changed = True

    def bind(self, container: Container) -> None:
        status = container.status
        for key in container.spec.uses:
            if (record := self.shared.get(key)) and not record.node:
                self.add(replace(record, node=status.node, instance=status.instance))

    def to_provide(self, spec: Spec) -> tuple[Shared, ...]:
        records = filter(None, map(self.shared.get, spec.uses))
        return tuple(Shared(each.kind, each.name, each.config) for each in records)

    def missing_network(self, spec: Spec) -> str | None:
        """One of its user's that was removed, and whose name another has taken, is missing too."""
        for key in (key for key in spec.uses if key[0] == NETWORK):
            record = self.shared.get(key)
            if spec.confined and not (record and record.owner == spec.user):
                return key[1]
            if self._ledger.complete and not self.exists(key):
                return key[1]
        return None
