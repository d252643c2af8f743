"""Volumes that an engine made for a container. They are its user's by way of the container."""

from collections.abc import Iterator

from stower.common.model.protocol import VOLUME
from stower.common.model.values import Payload
from stower.framework.api.translate.views import volume_names
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import Notice
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.queries.shared import SharedQueries


def left_behind(shared: SharedQueries, removal: Notice) -> Iterator[SharedRecord]:
    """Yield the records by which the volumes stay an ordinary user's once the container is gone."""
    spec, status = removal.definition.spec, removal.status
    if not spec.confined or status.remove_volumes:
        return
    for name in sorted(volume_names(ContainerView(removal.definition, status))):
        if shared.copies((VOLUME, name)) and not shared.record((VOLUME, name)):
            place = (status.node, status.binding.instance)
            yield SharedRecord(VOLUME, name, name, removal.at, Payload(b"{}"), *place, spec.user)
