"""Volumes that an engine made for a container. They are its user's by way of the container."""

from collections.abc import Iterator

from stower.common.model.protocol import VOLUME
from stower.common.model.values import Payload
from stower.framework.api.translate.views import volume_names
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container
from stower.framework.core.model.events import Notice
from stower.framework.core.model.shared import SharedRecord


def left_behind(catalog: Catalog, removal: Notice) -> Iterator[SharedRecord]:
    """The records by which they stay an ordinary user's once the container is gone."""
    spec, status = removal.definition.spec, removal.status
    if not spec.confined or status.remove_volumes:
        return
    for name in sorted(volume_names(Container(removal.definition, status))):
        if (VOLUME, name) in catalog.holders and (VOLUME, name) not in catalog.shared:
            place = (status.node, status.instance)
            yield SharedRecord(VOLUME, name, name, removal.at, Payload(b"{}"), *place, spec.user)
