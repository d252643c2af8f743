"""Commands about networks, volumes and the names of images."""

from stower.common.docker.images import full_name
from stower.common.model.values import replace
from stower.framework.core.lifecycle.volumes import abandon_volume
from stower.framework.core.model.events import CreateShared, NoteDigest, RemoveShared, TagImage
from stower.framework.core.model.images import Tag
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.admission import check_new_record, check_unused
from stower.framework.core.placement.volumes import place_volume
from stower.framework.core.state.cluster import ClusterState


def create_shared(state: ClusterState, command: CreateShared) -> None:
    check_new_record(state, command.record, command.confined)
    state.put_record(
        place_volume(state.ledger, command.record) if command.place else command.record
    )


def remove_shared(state: ClusterState, command: RemoveShared) -> None:
    key = (command.kind, command.name)
    check_unused(state, key, command.abandon)
    if command.abandon:
        abandon_volume(state, command.name)
    state.remove_record(key)


def tag_image(state: ClusterState, command: TagImage) -> None:
    ids, before = command.ids, state.images.tag(command.name)
    known = set(state.inventory.named.get(command.name, {}).values())
    if not state.ledger.complete or state.ledger.ready < state.ledger.count:
        known.update(before.outdated)  # These may be on a node that is away.
    outdated = [old for old in known if not any(state.inventory.are_same(old, new) for new in ids)]
    owner = command.owner if ids else ""
    tag = Tag(
        outdated=tuple(sorted(outdated)),
        owner=owner,
        ids=ids if owner else (),
        pulled=command.pulled and bool(owner),
        digest=before.digest if ids else "",
        made=command.made and bool(ids),
    )
    state.set_tag(command.name, tag)


def note_digest(state: ClusterState, command: NoteDigest) -> None:
    state.set_tag(command.name, replace(state.images.tag(command.name), digest=command.digest))


def note_image_use(state: ClusterState, spec: Spec) -> None:
    """A name that one user has pulled and another uses is no longer the first user's to change."""
    if state.images.tags:
        tag = state.images.tag(name := full_name(spec.image))
        if tag.pulled and tag.owner != spec.user:
            tag_image(state, TagImage(name, tag.ids))
