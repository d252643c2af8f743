"""Everyone may use any image. A name may be moved or removed only by the user who gave it."""

from stower.common.docker.images import full_name, split_name
from stower.common.http.exchange import HttpError, Request
from stower.common.text.units import some
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.model.events import TagImage
from stower.framework.core.model.images import Tag


def claim(context: RequestContext, request: Request, name: str) -> None:
    """Raise unless the caller may have this name stand for a new image."""
    if (user := context.user) is None:
        return
    _check_own(context, name)
    _check_unshared(context, name, {name}, set())
    if set(claimants := context.app.naming.setdefault(name, [])) - {user}:
        raise HttpError(409, f"another user is making an image named {name}")
    claimants.append(user)

    def release() -> None:
        claimants.remove(user)
        if not claimants:
            del context.app.naming[name]

    request.scope.callback(release)


def check_pull(context: RequestContext, name: str, every_tag: bool = False) -> None:
    """Anyone may bring a name back to what its registry has, unless that takes an image away."""
    if context.user is None:
        return
    catalog, repository = context.queries.images, split_name(name)[0]
    names = (
        [n for n in catalog.all_names() if split_name(n)[0] == repository] if every_tag else [name]
    )
    for each in names:
        if "@" not in each and catalog.has_name(each) and not catalog.digest_of(each):
            if not catalog.giver(each).owner:  # An operator made the image.
                _check_own(context, each)
            _check_unshared(context, each, {each}, set())


def after_pull(context: RequestContext, name: str, before: Tag | None, ids: list[str]) -> TagImage:
    """`before` is None for a new name. A name that two users have pulled belongs to neither."""
    if before and before.owner and not before.pulled and set(ids) <= set(before.ids):
        return TagImage(name, tuple(ids), before.owner)  # Its maker has pushed this image.
    alone = before is None or before.owner == context.user
    return TagImage(name, tuple(ids), (context.user or "") if alone else "", pulled=True)


def check_removal(context: RequestContext, reference: str) -> None:
    if context.user is None:
        return
    catalog = context.queries.images
    ids = set(catalog.ids(reference))
    tags = {name for name in catalog.names(ids) if "@" not in name}
    going = {full_name(reference)} & tags or tags
    if not going and any(catalog.giver(each).owner != context.user for each in ids):
        raise HttpError(403, f"the image {reference} is not yours to remove")
    for name in sorted(going):
        _check_own(context, name)
    _check_unshared(context, reference, going, ids if going == tags else set())


def unnamed(context: RequestContext, and_named: bool) -> list[str]:
    """Return what the caller's prune may take: the images without a name that the caller made."""
    catalog = context.queries.images
    ids = [id for id in catalog.all_ids() if not catalog.names([id])]
    references = [*(catalog.all_names() if and_named else ()), *ids]
    return [each for each in references if catalog.giver(each).owner == context.user]


def warnings(context: RequestContext, image: str) -> list[str]:
    images, name, found = context.queries.images, full_name(image), []
    tag = images.giver(name)
    if tag.owner not in ("", context.caller.name) and not tag.pulled:
        found.append(f"the image {name} was made by the user {tag.owner}")
    if rivals := images.rival_nodes(name):
        found.append(
            f"{name} means another image on {some(rivals)}; "
            f"this uses the one that was built last, {images.ids(name)[0][7:19]}, on every node"
        )
    return found


def _check_own(context: RequestContext, name: str) -> None:
    catalog, cluster = context.queries.images, context.queries.nodes.cluster()
    if not cluster.complete:
        raise HttpError(503, "the master is unreachable, so the names of images are not known")
    owner, all_here = catalog.giver(name).owner, cluster.ready_nodes == cluster.nodes
    taken = catalog.has_name(name) or (owner and not all_here)
    if taken and owner != context.user:
        raise HttpError(403, f"the image {name} is not yours to replace or remove")


def _check_unshared(
    context: RequestContext, reference: str, names: set[str], ids: set[str]
) -> None:
    containers = context.queries.containers.all_accepted()
    used = {(c.spec.image, c.spec.image_ids) for c in containers if c.spec.user != context.user}
    if any(full_name(image) in names or not ids.isdisjoint(held) for image, held in used):
        raise HttpError(
            403,
            f"another user's container relies on the image {reference}; use another tag, or ask "
            "an operator",
        )
