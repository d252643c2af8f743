"""The framework's shell: the Docker API and the driver around the core and its store."""

import logging
from dataclasses import dataclass
from pathlib import Path

from stower.common.daemon import Daemon
from stower.common.http.server import Server
from stower.common.loop import Loop
from stower.common.settings import FrameworkSettings
from stower.common.store import Store
from stower.framework.core.core import FrameworkCore, Saved
from stower.framework.core.events import Answer, Effect, Notice, Refreshed
from stower.framework.core.policy import Policy
from stower.framework.docker_api import routes
from stower.framework.docker_api.gateway import Gateway
from stower.framework.drivers.native import NativeDriver
from stower.framework.recording import Recorder

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    folder: Path
    master: str
    listen: str
    record: Path | None
    settings: FrameworkSettings


async def serve(daemon: Daemon, options: Options) -> None:
    reactor, now = daemon.reactor, daemon.reactor.seconds()
    store = Store(reactor, options.folder / "framework.db")
    saved = Saved.load(store)
    policy = Policy.of(options.settings)
    core = FrameworkCore(now, saved, policy)

    def perform(effect: Effect) -> None:
        if isinstance(effect, Answer | Notice | Refreshed):
            gateway.perform(effect)
        else:
            driver.send(effect)

    recorder = Recorder(options.record, now, saved, policy) if options.record else None
    loop = Loop(reactor, core, store, perform, recorder.observe if recorder else None)
    del saved  # This function's variables live as long as the process.
    driver = NativeDriver(
        reactor, options.master, options.settings.name, core.epoch, loop.submit, loop.congestion
    )
    gateway = Gateway(reactor, core, driver, options.settings, loop.submit, store.trouble)
    port = Server(reactor, routes.handler(gateway), routes.HEADERS).listen(options.listen)
    log.info("framework serving the Docker API on %s", options.listen)
    daemon.end_with(loop.failed)

    async def connect() -> None:
        await loop.settled()  # The master must not learn of an epoch that a crash could lose.
        await driver.run()

    daemon.end_with(connect())
    try:
        await daemon.ended
    finally:
        loop.stop()
        store.close()
        await port.stopListening()
