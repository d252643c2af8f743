"""Removes images from the nodes that are short of disk, until they have enough again."""

import logging

from stower.common.http.exchange import HttpError, Request
from stower.common.runtime.waiting import Reactor, sleep
from stower.framework.api.server.nodes import NodeClient
from stower.framework.core.queries.nodes import NodeQueries

log = logging.getLogger(__name__)

_CHECK_SECONDS = 3.0
_RETRY_SECONDS = 10.0  # A node that has given up all that it could is left alone for this long.
_PATH = "/stower/unused-images"


async def keep_freeing_disk(reactor: Reactor, client: NodeClient, nodes: NodeQueries) -> None:
    """The nodes take turns, so that two of them never remove the last two copies of an image."""
    next_try: dict[str, float] = {}
    while True:
        await sleep(reactor, _CHECK_SECONDS)
        next_try = {name: next_try.get(name, 0.0) for name in nodes.short_of_disk()}
        for name, due in next_try.items():
            if due <= reactor.seconds() and nodes.has_engine(name):
                try:
                    await _free_disk(client, nodes, name)
                except (HttpError, ConnectionError) as error:
                    log.info("no more images are removed from %s: %s", name, error)
                next_try[name] = reactor.seconds() + _RETRY_SECONDS


async def _free_disk(client: NodeClient, nodes: NodeQueries, name: str) -> None:
    """The node lists the images that Stower brought to it, and that none of its containers uses."""
    unused = set(await client.call(name, Request.of("GET", _PATH)))
    while name in nodes.short_of_disk() and (spare := nodes.spare_images(name, unused)):
        unused.remove(image_id := spare[0])
        try:
            await client.call(name, Request.of("DELETE", f"{_PATH}/{image_id}"))
        except HttpError as error:
            if error.status != 409:  # With 409, the image is in use, or is another's base.
                raise
        else:
            log.info("removed the image %.19s from %s, which is short of disk", image_id, name)
        await client.refresh(name)
