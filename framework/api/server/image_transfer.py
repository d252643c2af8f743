"""Streams images from one node's engine into another's."""

import logging
from collections.abc import AsyncIterator

from twisted.internet.defer import Deferred

from stower.common.docker.images import split_name
from stower.common.errors import StowerError
from stower.common.http.exchange import Body, HttpError, Request, chunks, json_lines
from stower.common.runtime.waiting import Reactor, first_of, sleep
from stower.framework.api.server.nodes import NodeClient
from stower.framework.core.model.events import CopyImage, ImageCopied
from stower.framework.core.queries.queries import Queries

log = logging.getLogger(__name__)

# An engine is silent for minutes while it packs or unpacks a large image.
STALL_SECONDS = 900.0


async def copy_images(
    reactor: Reactor, nodes: NodeClient, references: list[str], source: str, target: str
) -> None:
    last_progress = reactor.seconds()
    source_failed: Deferred[None] = Deferred()

    async def watched(archive: Body) -> AsyncIterator[bytes]:
        nonlocal last_progress
        try:
            async for chunk in chunks(archive):
                last_progress = reactor.seconds()
                yield chunk
        except ConnectionError as error:  # The target would wait for the rest for ever.
            source_failed.errback(ConnectionError(f"{source} stopped sending the image: {error}"))
            raise

    async def transfer() -> None:
        save = Request("GET", "/images/get", {"names": references})
        with save.scope:
            saved = await (await nodes.relay(source, save)).checked()
            load = Request(
                "POST", "/images/load", {"quiet": ["1"]}, body=watched(saved.body), scope=save.scope
            )
            loaded = await (await nodes.relay(target, load)).checked()
            async for message in json_lines(loaded.body):
                if "error" in message:
                    raise HttpError(500, f"cannot copy to {target}: {message['error']}")

    async def fail_with_source() -> None:
        await source_failed

    async def fail_on_stall() -> None:
        while (left := last_progress + STALL_SECONDS - reactor.seconds()) > 0:
            await sleep(reactor, left)
        raise HttpError(503, f"the copy to {target} made no progress for {STALL_SECONDS:g} s")

    await first_of(fail_with_source(), transfer(), fail_on_stall())
    await nodes.refresh(target)


async def carry_out(
    reactor: Reactor, nodes: NodeClient, queries: Queries, order: CopyImage
) -> ImageCopied:
    """Make the copy that the core has ordered, and return the answer for the core."""
    log.info("copying %s from %s to %s", order.spec.image, order.source, order.target)
    try:
        # The image goes by its id, since its name may pass to another image meanwhile.
        await copy_images(reactor, nodes, [order.image_id], order.source, order.target)
        await _give_name(nodes, queries, order)
    except (OSError, ValueError, StowerError) as error:
        log.warning("cannot copy %s to %s: %s", order.spec.image, order.target, error)
        return ImageCopied(order.key, order.target, str(error))
    return ImageCopied(order.key, order.target)


async def _give_name(nodes: NodeClient, queries: Queries, order: CopyImage) -> None:
    """With its name, the copy is removed by `docker rmi` and spared by `docker image prune`."""
    image_id, name = queries.images.copy_to_name(order.target, order.spec)
    if image_id and name:
        repository, tag = split_name(name)
        request = Request.of("POST", f"/images/{image_id}/tag", repo=repository, tag=tag[1:])
        await nodes.call(order.target, request)
        await nodes.refresh(order.target)
