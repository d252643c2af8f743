"""The images as one user sees them: their own names first, and then those that they may use."""

import functools
from collections.abc import Collection, Iterable

from stower.common.docker.images import full_name
from stower.common.docker.names import image_owner, private_image
from stower.common.model.values import replace
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.spec import Spec
from stower.framework.core.model.viewer import Viewer
from stower.framework.core.state.image_inventory import ImageInventory
from stower.framework.core.state.image_names import ImageNames


class ImageView:
    def __init__(
        self,
        names: ImageNames,
        inventory: ImageInventory,
        viewer: Viewer,
        containers: Collection[ContainerView],
    ) -> None:
        self._names = names
        self._inventory = inventory
        self._viewer = viewer
        self._containers = containers  # These are the viewer's own.

    def resolve(self, reference: str) -> str | None:
        """Return the name on engines, or the whole id, that a reference means to the viewer."""
        name = full_name(reference)
        for each in (private_image(self._viewer.name, name), name):
            if self._names.is_current(each) and self.may_use(each):
                return each
        prefix = "sha256:" + reference.removeprefix("sha256:")
        if prefix == "sha256:":
            return None
        ids = [
            each for each in self._inventory.by_id if each.startswith(prefix) and self.sees(each)
        ]
        return ids[0] if len(ids) == 1 else None

    def may_use(self, name: str) -> bool:
        """Return whether the viewer may use a name on engines, whether or not a node has it."""
        if self._viewer.is_operator or self._names.admits(name, self._viewer.name):
            return True
        is_unrecorded_digest = "@" in name and not self._names.tag(name).pulled
        return is_unrecorded_digest and self._has_usable_tag(name)

    def sees(self, image_id: str) -> bool:
        user = self._viewer.name
        if self._viewer.is_operator or self._names.tag(image_id).owner == user:
            return True
        names = self._names.current_names([image_id])
        return any(self._names.admits(name, user) for name in names) or image_id in self._in_use

    def is_listed(self, image_id: str) -> bool:
        """An image is left out of lists if the viewer's own images have taken all of its tags."""
        tags = [
            n for n in self._names.current_names([image_id]) if "@" not in n and self.may_use(n)
        ]
        return any(map(self.shown, tags)) if tags else self.sees(image_id)

    def shown(self, name: str) -> str | None:
        """Return a name on engines as the viewer writes it, or None if it means nothing to them."""
        owner, given = image_owner(name)
        if owner == self._viewer.name:
            return given
        is_shadowed = self._names.is_current(private_image(self._viewer.name, name))
        return name if self.may_use(name) and not is_shadowed else None

    def names_of(self, ids: Iterable[str]) -> list[str]:
        """Return the viewer's tags and digests for one image."""
        names = self._names.current_names(ids)
        own = (name for name in names if image_owner(name)[0] == self._viewer.name)
        pushed = [self._names.digest_of(name) for name in own]
        return sorted(set(filter(None, [*map(self.shown, names), *pushed])))

    def all_tags(self) -> dict[str, str]:
        """Return the name on engines for each tag that the viewer can write."""
        tags = (n for n in self._inventory.named if "@" not in n and self._names.is_current(n))
        return {shown: name for name in tags if (shown := self.shown(name))}

    def own_tags(self, ids: Iterable[str]) -> list[str]:
        """Return the names on engines of one image that the viewer has given or pulled."""
        return sorted(filter(self._is_own, self._names.current_names(ids)))

    def _is_own(self, name: str) -> bool:
        user, tag = self._viewer.name, self._names.tag(name)
        if tag.pulled:
            return user == tag.owner or user in tag.users
        return "@" not in name and self._names.owner(name) == user

    def pinned(self, spec: Spec) -> Spec | None:
        """Give a container the image that its name means now. Return None if there is none."""
        if (reference := self.resolve(spec.image)) is None:
            return None
        return self._names.pinned(_called(spec, reference))

    def unpinned(self, spec: Spec) -> Spec:
        """Say what to look for later, when no node can tell yet what a container's image is."""
        name = full_name(spec.image)
        own = private_image(self._viewer.name, name)
        could_be_id = spec.image.removeprefix("sha256:").strip("0123456789abcdef") == ""
        is_barred = not self._viewer.is_operator and (could_be_id or not self._admits_plain(name))
        return _called(spec, own) if self._names.tag(own).ids or is_barred else spec

    def _admits_plain(self, name: str) -> bool:
        """A digest that has no record is the registry's to refuse."""
        if image_owner(name)[0]:
            return self._names.admits(name, self._viewer.name)
        return self._names.tag(name).admits(self._viewer.name)

    def _has_usable_tag(self, digest: str) -> bool:
        """An engine adds a digest to the image that a tag has brought. It goes with that tag."""
        repository = digest.partition("@")[0]
        names = self._names.current_names(self._names.ids(digest))
        tags = (name for name in names if name.startswith(f"{repository}:"))
        return any(self._names.admits(name, self._viewer.name) for name in tags)

    @functools.cached_property
    def _in_use(self) -> set[str]:
        """An image that has lost its name is still seen by those who have containers of it."""
        return {each for container in self._containers for each in container.spec.image_ids}


def _called(spec: Spec, reference: str) -> Spec:
    return spec if reference == full_name(spec.image) else replace(spec, image_on_engines=reference)
