"""The master's shell: gRPC on one side, the core and its store on the other."""

import functools
import logging

from stower.common.config.addresses import Endpoint
from stower.common.config.settings import MasterSettings
from stower.common.model.protocol import OpenStream, Registered, Revoke, SignedRevocations
from stower.common.rpc import wire
from stower.common.rpc.links import Links
from stower.common.rpc.stream import Stream
from stower.common.runtime.loop import Loop
from stower.common.runtime.step import Send
from stower.common.service.daemon import Daemon
from stower.common.service.health import Metric
from stower.common.service.home import Home
from stower.common.stores import Store
from stower.common.stores.opening import leading
from stower.common.trust.identity import MASTER_NAME, Identity, Role
from stower.master.authorizer import Authorizer, Method, check_message
from stower.master.core.admission import KeyReplaced
from stower.master.core.core import MasterCore, Saved
from stower.master.listener import Listener
from stower.master.relay import Relay
from stower.master.rotation import RotationNotices

log = logging.getLogger(__name__)


async def serve(daemon: Daemon, home: Home, listen: str, settings: MasterSettings) -> None:
    def waiting(reason: str) -> None:
        daemon.health.why_not_ready = lambda: reason

    async with leading(daemon, home, "master", waiting) as store:
        await _lead(daemon, home, listen, settings, store)


async def _lead(
    daemon: Daemon, home: Home, listen: str, settings: MasterSettings, store: Store
) -> None:
    reactor = daemon.reactor
    core = MasterCore(
        reactor.seconds(),
        Saved.load(store),
        settings.offer_timeout,
        settings.weights,
        _Signer(home) if home.secured else None,
        home.settings.certificate_life if home.secured else 0.0,
    )

    def perform(send: Send) -> None:
        links.send(send)
        if type(send.message) is Registered:
            notices.registered(send.link)
        elif type(send.message) in (Revoke, SignedRevocations):
            authorizer.end_refused_calls()

    def authority_changed() -> None:
        loop.submit(KeyReplaced())
        authorizer.end_refused_calls()

    loop = Loop(reactor, core, store, perform, fence=store.fence)
    links = Links(reactor, loop.submit, loop.congestion)
    authorizer = Authorizer(reactor, home, core.admission, loop)
    notices = RotationNotices(reactor, home, links.send)
    daemon.end_with(loop.failed)
    if home.secured:
        daemon.end_with(notices.follow(authority_changed))

    def ask_to_dial(node_name: str, token: str) -> bool:
        node = core.cluster.nodes.get(node_name)
        if node is None or node.link is None:
            return False
        links.send(Send(node.link, OpenStream(token)))
        return True

    async def control(method: wire.Method, stream: Stream, caller: Identity | None) -> None:
        check = functools.partial(check_message, caller) if caller else None
        link = links.new_link()
        if caller and not caller.serves:
            notices.opened(link)
        try:
            await links.run(stream, method.up, method.down, check, link)
        finally:
            notices.closed(link)

    relay = Relay(reactor, ask_to_dial)
    methods: dict[str, Method] = {
        wire.FRAMEWORK.name: functools.partial(control, wire.FRAMEWORK),
        wire.EXECUTOR.name: functools.partial(control, wire.EXECUTOR),
        "Open": relay.open,
        "Serve": relay.serve,
        "Certify": authorizer.certify,
    }
    handlers = {name: authorizer.guard(name, method) for name, method in methods.items()}
    listener = Listener(handlers, settings.node_timeout)
    listener.add_socket(listen)
    ports = [Endpoint(each, home.settings.master_port) for each in home.interfaces()]
    for port in ports:
        listener.add_port(port, home.credentials(Role.MASTER, "master", MASTER_NAME))
    await listener.start()

    async def measure() -> list[Metric]:
        return _metrics(core)

    daemon.health.why_not_ready = lambda: trouble.message if (trouble := store.trouble()) else ""
    daemon.health.measure = measure
    log.info("master listening on %s", ", ".join(map(str, [listen, *ports])))
    try:
        await daemon.ended
    finally:
        loop.stop()
        await listener.stop()


class _Signer:
    """Signs with whichever key the authority has at the time."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def sign(self, data: bytes) -> bytes:
        return self._home.authority.sign(data)

    def has_signed(self, data: bytes, signature: bytes) -> bool:
        return self._home.authority.has_signed(data, signature)


def _metrics(core: MasterCore) -> list[Metric]:
    nodes = core.cluster.nodes.values()
    frameworks = core.cluster.frameworks.values()
    away = sum(each.link is None for each in nodes)
    counts = {"connected": len(nodes) - away, "unreachable": away}
    return [
        Metric("master_nodes", "Nodes that the master knows.", counts, "state"),
        Metric("master_frameworks", "Connected ones.", sum(t.link is not None for t in frameworks)),
        Metric("master_offers", "Open offers.", sum(len(each.offers) for each in frameworks)),
        Metric("master_tasks", "Tasks whose end is not acknowledged.", len(core.cluster.tasks)),
    ]
