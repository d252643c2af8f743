"""Which one image each name means, and what a container's image is called on a node."""

from collections.abc import Iterable

from stower.common.docker.images import full_name, split_name
from stower.common.docker.names import image_owner
from stower.common.model.protocol import IMAGE
from stower.common.model.values import replace
from stower.framework.core.model.images import Tag
from stower.framework.core.model.policy import EVERYONE
from stower.framework.core.model.spec import Spec
from stower.framework.core.state.image_inventory import ImageInventory
from stower.framework.core.state.node import NodeState

_NO_TAG = Tag()


class ImageNames:
    def __init__(self, inventory: ImageInventory, tags: dict[str, Tag]) -> None:
        self._inventory = inventory
        self.tags = tags

    def tag(self, name: str) -> Tag:
        return self.tags.get(name, _NO_TAG)

    def ids(self, reference: str) -> list[str]:
        """Return the ids of the one image that a name, or the beginning of an id, means.

        Nodes may have been given different images under one name, directly on their engines. The
        name then means the image that was built last.
        """
        name = full_name(reference)
        if name not in self._inventory.named:
            prefix = "sha256:" + reference.removeprefix("sha256:")
            found = [image_id for image_id in self._inventory.by_id if image_id.startswith(prefix)]
            return found if len(found) == 1 and prefix != "sha256:" else []
        candidates = self._candidates(name)
        if len(candidates) <= 1:
            return candidates
        newest = max(candidates, key=lambda image_id: self._inventory.content(image_id).created)
        return [each for each in candidates if self._inventory.are_same(each, newest)]

    def is_current(self, name: str) -> bool:
        """Return whether a name on engines stands for any image that is not outdated."""
        return name in self._inventory.named and bool(self._candidates(name))

    def current_names(self, ids: Iterable[str]) -> set[str]:
        """Return the names that mean an image in the cluster, and not only on some node."""
        wanted = set(ids)
        names = self._inventory.names(wanted)
        return {name for name in names if not wanted.isdisjoint(self.ids(name))}

    def owner(self, name: str) -> str:
        """A private name tells its owner even if a restore has taken away its record."""
        return image_owner(name)[0] or self.tag(name).owner

    def admits(self, name: str, user: str) -> bool:
        """Return whether an ordinary user may use a name on engines.

        A digest counts only if it was pulled as such, since a node may have it for any reason.
        """
        tag, owner = self.tag(name), image_owner(name)[0]
        if owner:
            return user == owner or not {user, EVERYONE}.isdisjoint(self.shared_with(name))
        if tag.pulled and not tag.is_public and self._has_changed(name):
            return False  # Somebody else's pull has brought another image, whose users are unknown.
        is_recorded = tag.pulled or tag.made or bool(tag.owner)
        return tag.admits(user) and (is_recorded or not ("@" in name or self._is_restricted(name)))

    def shared_with(self, name: str) -> tuple[str, ...]:
        """A record that a restore has brought back does not share a later image of its name."""
        tag = self.tag(name)
        return () if tag.users and not tag.pulled and self._has_changed(name) else tag.users

    def _has_changed(self, name: str) -> bool:
        """Return whether a name means another image than its record says."""
        return self.is_current(name) and set(self.tag(name).ids).isdisjoint(self.ids(name))

    def _is_restricted(self, name: str) -> bool:
        """Return whether a node says that the name came with credentials."""
        holders = self._inventory.named.get(name, {}).items()
        return any(name in node.inventory[IMAGE, each].restricted_names for node, each in holders)

    def rival_nodes(self, reference: str) -> list[str]:
        """Return the nodes on which a name means another image than it does in the cluster."""
        name = full_name(reference)
        rivals = set(self._candidates(name)) - set(self.ids(name))
        if not rivals:
            return []
        return sorted(
            node.name for node, each in self._inventory.named[name].items() if each in rivals
        )

    def _candidates(self, name: str) -> list[str]:
        outdated = self.tag(name).outdated
        return sorted(set(self._inventory.named.get(name, {}).values()).difference(outdated))

    def only_on(self, node: NodeState) -> list[str]:
        """Return the names of the images that users made, and that would be lost with a node."""
        names = []
        for (kind, image_id), holding in node.inventory.items():
            made = (name for name in holding.names if self.tag(name).made)
            name = next((n for n in made if image_id in self.ids(n) and not self.digest_of(n)), "")
            others = (
                self._inventory.each_holder([image_id], holding.fingerprint)
                if kind == IMAGE
                else ()
            )
            if name and not any(n is not node and n.ready and not n.leaving for n in others):
                names.append(name)
        return names

    def digest_of(self, reference: str) -> str:
        """Return the name by which a node can pull the very image, if a registry has it."""
        ids, repository = self.ids(reference), split_name(reference)[0]
        digest = self.tag(full_name(reference)).digest
        if image_owner(repository)[0]:  # Only a push brings a user's own image to a registry.
            return f"{image_owner(repository)[1]}@{digest}" if digest else ""
        # On the containerd store an image's id is its digest.
        if digest and (digest in ids or f"{repository}@{digest}" in self._inventory.names(ids)):
            return f"{repository}@{digest}"
        holdings = (holding for each in ids for holding in self._inventory.by_id[each].values())
        names = (name for holding in holdings if holding.in_registry for name in holding.names)
        return min((name for name in names if name.startswith(f"{repository}@")), default="")

    # The image of a container.

    def pinned(self, spec: Spec) -> Spec:
        """As in Docker, a container keeps the image that the name means now, whatever follows."""
        if not (ids := self.ids(spec.image_reference)):
            return spec
        content = self._inventory.content(ids[0])
        return replace(
            spec,
            image_ids=tuple(ids),
            image_fingerprint=content.fingerprint,
            image_architecture=content.architecture,
            image_digest=self.digest_of(spec.image_reference),
        )

    def reference_on(self, node: NodeState, spec: Spec) -> tuple[str, str]:
        """Return what a task on this node calls the image, and what to name it if it is pulled.

        A node pulls a name that it lacks, so an image that no registry has goes by its id.
        """
        if not spec.image_ids:
            return spec.image_reference, ""
        if held := node.held_image(spec.image_ids, spec.image_fingerprint):
            return held, ""
        if not spec.image_digest:
            return spec.image_ids[0], ""
        return spec.image_digest, self.name_to_give(node, spec)

    def name_to_give(self, node: NodeState, spec: Spec) -> str:
        """Return the name for a container's image when it comes to a node, or "" for none.

        A name that somebody gave to another image on that engine stays, for it may be all that
        keeps that image from being pruned.
        """
        name = full_name(spec.image_reference)
        if (
            "@" in name
            or name not in self._inventory.named
            or set(spec.image_ids).isdisjoint(self.ids(name))
        ):
            return ""
        there = self._inventory.named[name].get(node)
        return name if there is None or there in self.tag(name).outdated else ""

    # The names that were given through Stower.

    def outdated_names(self) -> list[tuple[str, str]]:
        """Return each name that still means an outdated image on a node, with that node."""
        return [
            (name, node.name)
            for name, tag in self.tags.items()
            for node, image_id in self._inventory.named.get(name, {}).items()
            if image_id in tag.outdated
        ]
