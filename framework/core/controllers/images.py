"""Commands about the names of images, and about who may use them."""

from stower.common.docker.images import full_name
from stower.common.docker.names import image_owner
from stower.common.model.values import replace
from stower.framework.core.model.events import (
    HideImage,
    NoteDigest,
    NotePull,
    SetImageUsers,
    TagImage,
)
from stower.framework.core.model.images import Tag
from stower.framework.core.model.policy import EVERYONE
from stower.framework.core.model.spec import Spec
from stower.framework.core.state.cluster import ClusterState


def tag_image(state: ClusterState, command: TagImage) -> None:
    """A name that its owner has shared stays shared when it is given to a new image."""
    name, ids, before = command.name, command.ids, state.images.tag(command.name)
    tag = Tag(outdated=_outdated(state, name, ids))
    if ids:
        is_same_owner = before.owner == command.owner and not before.pulled
        # Nothing on a node tells whether a registry's digest still belongs to a private name.
        keeps_digest = ids == before.ids or not image_owner(name)[0]
        tag = replace(
            tag,
            owner=command.owner,
            ids=ids if command.owner else (),
            made=command.made,
            digest=before.digest if keeps_digest else "",
            users=before.users if is_same_owner else (),
        )
    state.set_tag(name, tag)


def note_pull(state: ClusterState, command: NotePull) -> None:
    """An image that needed credentials is for those who have pulled that very image.

    A public name has an owner, who may remove it, only for as long as nobody else has used it.
    """
    before, user = state.images.tag(command.name), command.user
    is_same = any(state.inventory.are_same(old, new) for old in before.ids for new in command.ids)
    users: tuple[str, ...]
    if command.is_public:
        is_alone = command.is_new or (before.owner == user and set(before.users) <= {EVERYONE})
        owner, users = (user, (EVERYONE,)) if is_alone else ("", ())
    elif before.pulled and is_same and not before.is_public:
        owner, users = before.owner, tuple(sorted({*before.users, user} - {before.owner}))
    else:
        owner, users = user, ()
    tag = Tag(
        outdated=_outdated(state, command.name, command.ids),
        owner=owner,
        ids=command.ids,
        pulled=True,
        digest=command.digest,
        users=users,
    )
    state.set_tag(command.name, tag)


def _outdated(state: ClusterState, name: str, ids: tuple[str, ...]) -> tuple[str, ...]:
    known = set(state.inventory.named.get(name, {}).values())
    if not state.ledger.complete or state.ledger.ready < state.ledger.count:
        known.update(state.images.tag(name).outdated)  # These may be on a node that is away.
    others = (old for old in known if not any(state.inventory.are_same(old, new) for new in ids))
    return tuple(sorted(others))


def note_digest(state: ClusterState, command: NoteDigest) -> None:
    state.set_tag(command.name, replace(state.images.tag(command.name), digest=command.digest))


def hide_image(state: ClusterState, command: HideImage) -> None:
    tag = state.images.tag(command.name)
    if not command.ids:
        is_named = state.images.is_current(command.name)
        # What a pull has brought without the framework's hearing of its end stays hidden.
        tag = tag if is_named else replace(tag, pending=not command.undo)
    elif command.undo:
        tag = replace(tag, outdated=tuple(each for each in tag.outdated if each not in command.ids))
    else:
        tag = replace(tag, outdated=tuple(sorted({*tag.outdated, *command.ids})))
    state.set_tag(command.name, tag)


def set_image_users(state: ClusterState, command: SetImageUsers) -> None:
    """An owner who leaves hands the name to the next user."""
    tag = state.images.tag(command.name)
    owner = tag.owner or image_owner(command.name)[0]
    ids = tuple(state.images.ids(command.name)) or tag.ids
    if EVERYONE in command.remove:
        users = []
    else:
        users = sorted(
            {*state.images.shared_with(command.name), *command.add} - {*command.remove, owner}
        )
    if owner in command.remove and tag.pulled and users:
        owner = users.pop(0)
    state.set_tag(command.name, replace(tag, owner=owner, ids=ids, users=tuple(users)))


def note_image_use(state: ClusterState, spec: Spec) -> None:
    """A public name that one user has pulled and another uses is no longer the first user's."""
    if state.images.tags:
        tag = state.images.tag(name := full_name(spec.image_reference))
        if tag.pulled and tag.is_public and tag.owner not in ("", spec.user):
            state.set_tag(name, replace(tag, owner="", users=()))
