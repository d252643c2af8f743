"""The master's shell: gRPC on one side, the core and its store on the other."""

import logging
from pathlib import Path

from stower.common import rpc, wire
from stower.common.daemon import Daemon
from stower.common.loop import Loop
from stower.common.protocol import OpenStream
from stower.common.settings import MasterSettings
from stower.common.step import Send
from stower.common.store import Store
from stower.master.core.core import MasterCore, Saved
from stower.master.relay import Relay

log = logging.getLogger(__name__)


async def serve(daemon: Daemon, folder: Path, listen: str, settings: MasterSettings) -> None:
    reactor = daemon.reactor
    store = Store(reactor, folder / "master.db")
    core = MasterCore(
        reactor.seconds(), Saved.load(store), settings.offer_timeout, settings.weights
    )

    def perform(send: Send) -> None:
        links.send(send)

    loop = Loop(reactor, core, store, perform)
    links = rpc.Links(reactor, loop.submit, loop.congestion)
    daemon.end_with(loop.failed)

    def invite(node: str, token: str) -> bool:
        member = core.cluster.members.get(node)
        if member is None or member.link is None:
            return False
        links.send(Send(member.link, OpenStream(token)))
        return True

    def control(method: wire.Method) -> rpc.Handler:
        return lambda stream: links.run(stream, method.up, method.down)

    relay = Relay(reactor, invite)
    handlers = {
        wire.FRAMEWORK.name: control(wire.FRAMEWORK),
        wire.EXECUTOR.name: control(wire.EXECUTOR),
        "Open": relay.open,
        "Serve": relay.serve,
    }
    stop = await rpc.listen(listen, handlers, settings.node_timeout)
    log.info("master listening on %s", listen)
    try:
        await daemon.ended
    finally:
        await stop()
        loop.stop()
        store.close()
