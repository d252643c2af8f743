"""Which images the nodes have, and which one image each name means."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from stower.common.docker.images import full_name, split_name
from stower.common.model.protocol import IMAGE, Holding
from stower.common.model.values import replace
from stower.common.runtime.step import Context
from stower.framework.core.container import Tag
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect, NoteDigest, TagImage
from stower.framework.core.model.spec import Spec


class Images:
    """One image may have several ids, since each kind of image store computes its own."""

    def __init__(self, context: Context[Effect], ledger: Ledger, tags: Mapping[str, Tag]) -> None:
        self._context = context
        self._ledger = ledger
        self._tags = dict(tags)
        self.by_id: dict[str, dict[Account, Holding]] = {}
        self.named: dict[str, dict[Account, str]] = {}  # By name: the image's id on each node.
        self._ids_by_fingerprint: dict[str, Counter[str]] = {}

    # What the nodes report.

    def add(self, account: Account, image_id: str, holding: Holding) -> None:
        account.holdings[IMAGE, image_id] = holding
        self.by_id.setdefault(image_id, {})[account] = holding
        for name in holding.names:
            self.named.setdefault(name, {})[account] = image_id
        if holding.fingerprint:
            self._ids_by_fingerprint.setdefault(holding.fingerprint, Counter())[image_id] += 1
            account.image_ids.setdefault(holding.fingerprint, set()).add(image_id)

    def remove(self, account: Account, image_id: str) -> None:
        if (holding := account.holdings.pop((IMAGE, image_id), None)) is None:
            return
        del self.by_id[image_id][account]
        if not self.by_id[image_id]:
            del self.by_id[image_id]
        for name in holding.names:
            if self.named.get(name, {}).get(account) == image_id:
                del self.named[name][account]
                if not self.named[name]:
                    del self.named[name]
        if fingerprint := holding.fingerprint:
            self._ids_by_fingerprint[fingerprint] -= Counter([image_id])
            if not self._ids_by_fingerprint[fingerprint]:
                del self._ids_by_fingerprint[fingerprint]
            account.image_ids[fingerprint].remove(image_id)
            if not account.image_ids[fingerprint]:
                del account.image_ids[fingerprint]

    def clear(self) -> None:
        for account in self._ledger.accounts.values():
            account.image_ids.clear()
        self.by_id.clear()
        self.named.clear()
        self._ids_by_fingerprint.clear()

    # What names and ids mean.

    def ids(self, reference: str) -> list[str]:
        """Return the ids of the one image that a name, or the beginning of an id, means.

        Nodes may have been given different images under one name, directly on their engines. The
        name then means the image that was built last.
        """
        name = full_name(reference)
        if name not in self.named:
            prefix = "sha256:" + reference.removeprefix("sha256:")
            found = [image_id for image_id in self.by_id if image_id.startswith(prefix)]
            return found if len(found) == 1 and prefix != "sha256:" else []
        candidates = self._candidates(name)
        if len(candidates) <= 1:
            return candidates
        newest = max(candidates, key=lambda image_id: self._content(image_id).created)
        return [each for each in candidates if self._are_same(each, newest)]

    def rival_nodes(self, reference: str) -> list[str]:
        """Return the nodes on which a name means another image than it does in the cluster."""
        name = full_name(reference)
        rivals = set(self._candidates(name)) - set(self.ids(name))
        if not rivals:
            return []
        return sorted(node.name for node, each in self.named[name].items() if each in rivals)

    def _candidates(self, name: str) -> list[str]:
        outdated = self._tags.get(name, Tag()).outdated
        return sorted(set(self.named.get(name, {}).values()).difference(outdated))

    def _content(self, image_id: str) -> Holding:
        """Return what a node says of an image, preferring a node that knows its fingerprint."""
        holdings = self.by_id.get(image_id, {}).values()
        return next((each for each in holdings if each.fingerprint), Holding())

    def _are_same(self, one: str, other: str) -> bool:
        """One digest can stand for an image on each of several architectures."""
        fingerprint = self._content(one).fingerprint
        if one == other or (fingerprint and fingerprint == self._content(other).fingerprint):
            return True
        return any("@" in name for name in self.names([one]) & self.names([other]))

    def holders(self, ids: Iterable[str], fingerprint: str = "") -> list[Account]:
        return list(dict.fromkeys(self._each_holder(ids, fingerprint)))

    def is_reachable(self, ids: Iterable[str], fingerprint: str) -> bool:
        """Return whether an engine that answers has the image."""
        engines = self._ledger.engines
        return any(node.name in engines for node in self._each_holder(ids, fingerprint))

    def _each_holder(self, ids: Iterable[str], fingerprint: str) -> Iterator[Account]:
        for image_id in dict.fromkeys([*ids, *self._ids_by_fingerprint.get(fingerprint, ())]):
            yield from self.by_id.get(image_id, ())

    def ids_by_node(self, image_id: str) -> dict[str, str]:
        """Return the id that an image has on each node that has it."""
        fingerprint = self._content(image_id).fingerprint
        nodes = self._each_holder([image_id], fingerprint)
        return {node.name: node.held_image([image_id], fingerprint) or "" for node in nodes}

    def only_on(self, account: Account) -> list[str]:
        """Return the names of the images that users made, and that would be lost with a node."""
        names = []
        for (kind, image_id), holding in account.holdings.items():
            made = (name for name in holding.names if self._tags.get(name, Tag()).made)
            name = next((n for n in made if image_id in self.ids(n) and not self.digest_of(n)), "")
            others = self._each_holder([image_id], holding.fingerprint) if kind == IMAGE else ()
            if name and not any(n is not account and n.ready and not n.leaving for n in others):
                names.append(name)
        return names

    def names(self, ids: Iterable[str]) -> set[str]:
        holdings = (holding for each in ids for holding in self.by_id.get(each, {}).values())
        return {name for holding in holdings for name in holding.names}

    def digest_of(self, reference: str) -> str:
        """Return the name by which a node can pull the very image, if a registry has it."""
        ids, repository = self.ids(reference), split_name(reference)[0]
        digest = self._tags.get(full_name(reference), Tag()).digest
        # On the containerd store an image's id is its digest.
        if digest and (digest in ids or f"{repository}@{digest}" in self.names(ids)):
            return f"{repository}@{digest}"
        holdings = (holding for each in ids for holding in self.by_id[each].values())
        names = (name for holding in holdings if holding.in_registry for name in holding.names)
        return min((name for name in names if name.startswith(f"{repository}@")), default="")

    # The image of a container.

    def pinned(self, spec: Spec) -> Spec:
        """As in Docker, a container keeps the image that the name means now, whatever follows."""
        if not (ids := self.ids(spec.image)):
            return spec
        content = self._content(ids[0])
        return replace(
            spec,
            image_ids=tuple(ids),
            image_fingerprint=content.fingerprint,
            image_architecture=content.architecture,
            image_digest=self.digest_of(spec.image),
        )

    def reference_on(self, account: Account, spec: Spec) -> tuple[str, str]:
        """Return what a task on this node calls the image, and what to name it if it is pulled.

        A node pulls a name that it lacks, so an image that no registry has goes by its id.
        """
        if not spec.image_ids:
            return spec.image, ""
        if held := account.held_image(spec.image_ids, spec.image_fingerprint):
            return held, ""
        if not spec.image_digest:
            return spec.image_ids[0], ""
        return spec.image_digest, self.name_to_give(account, spec)

    def name_to_give(self, account: Account, spec: Spec) -> str:
        """Return the name for a container's image when it comes to a node, or "" for none.

        A name that somebody gave to another image on that engine stays, for it may be all that
        keeps that image from being pruned.
        """
        name = full_name(spec.image)
        if "@" in name or name not in self.named or set(spec.image_ids).isdisjoint(self.ids(name)):
            return ""
        there = self.named[name].get(account)
        return name if there is None or there in self._tags.get(name, Tag()).outdated else ""

    # The names that were given through Stower.

    def outdated_names(self) -> list[tuple[str, Account]]:
        return [
            (name, account)
            for name, tag in self._tags.items()
            for account, image_id in self.named.get(name, {}).items()
            if image_id in tag.outdated
        ]

    def giver(self, name: str) -> Tag:
        """Return who gave a name. It is nobody's once it has been changed on an engine."""
        tag, ids = self._tags.get(name, Tag()), self.ids(name)
        return tag if not ids or not set(ids).isdisjoint(tag.ids) else Tag()

    def note_use(self, spec: Spec) -> None:
        """A name that one user has pulled and another uses is no longer the first's to change."""
        tag = self._tags.get(name := full_name(spec.image)) if self._tags else None
        if tag and tag.pulled and tag.owner != spec.user:
            self.tag(TagImage(name, tag.ids))

    def tag(self, command: TagImage) -> None:
        name, ids = command.name, command.ids
        before = self._tags.get(name, Tag())
        known = set(self.named.get(name, {}).values())
        if not self._ledger.complete or any(not each.ready for _, each in self._ledger.nodes()):
            known.update(before.outdated)  # These may be on a node that is away.
        outdated = [old for old in known if not any(self._are_same(old, new) for new in ids)]
        owner = command.owner if ids else ""
        tag = Tag(
            outdated=tuple(sorted(outdated)),
            owner=owner,
            ids=ids if owner else (),
            pulled=command.pulled and bool(owner),
            digest=before.digest if ids else "",
            made=command.made and bool(ids),
        )
        self._store(name, tag)

    def note_digest(self, command: NoteDigest) -> None:
        tag = self._tags.get(command.name, Tag())
        self._store(command.name, replace(tag, digest=command.digest))

    def _store(self, name: str, tag: Tag) -> None:
        if tag == Tag():
            self._tags.pop(name, None)
        else:
            self._tags[name] = tag
        self._context.write("tags", name, self._tags.get(name))
