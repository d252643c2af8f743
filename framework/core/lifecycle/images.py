"""Gives an image to a container that was created while no node could say what its name meant.

Otherwise a node would look for a private name in a registry.
"""

from stower.common.docker.images import full_name
from stower.common.docker.names import private_image
from stower.common.model.protocol import DOCKER, HOST
from stower.common.model.values import replace
from stower.framework.core.state.cluster import ClusterState
from stower.framework.core.state.container import Container


def pin_image(state: ClusterState, container: Container) -> None:
    spec = container.spec
    if spec.image_ids or spec.image == HOST or container.status.has_files:
        return
    name, images = full_name(spec.image_reference), state.images
    if not images.is_current(name):
        return
    if spec.confined and not images.admits(name, spec.user):
        # Another user has brought a private image by that name, which a node must not run.
        state.set_spec(container, replace(spec, image_on_engines=private_image(spec.user, name)))
    else:
        state.set_spec(container, images.pinned(spec))


def pin_waiting_images(state: ClusterState) -> None:
    """A node may have reported the image that a waiting container names."""
    if not state.changes.images.read(pin_waiting_images):
        return
    for eq_class in list(state.queue):
        need = eq_class.need
        if need.runtime == DOCKER and not (need.image_ids or need.node):
            for container in list(eq_class):
                pin_image(state, container)
