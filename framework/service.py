"""The framework's shell: the Docker API and the driver around the core and its store."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stower.common.addresses import Endpoint
from stower.common.audit import Audit
from stower.common.daemon import Daemon
from stower.common.errors import StowerError
from stower.common.home import Home
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.http.server import Server
from stower.common.loop import Loop
from stower.common.settings import FrameworkSettings, PoolSettings
from stower.common.stores import Store
from stower.common.stores.opening import leading
from stower.framework.core.core import FrameworkCore, Saved
from stower.framework.core.events import Answer, Effect, Notice, Refreshed, Remember
from stower.framework.core.policy import Policy
from stower.framework.core.pool.calls import ProviderCall
from stower.framework.docker_api import metrics, routes
from stower.framework.docker_api.callers import Callers
from stower.framework.docker_api.door import Door
from stower.framework.docker_api.gateway import Gateway
from stower.framework.drivers import Kind, Wiring
from stower.framework.drivers.abilities import NATIVE
from stower.framework.providers.runner import Runner
from stower.framework.recording import Recorder

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    home: Home
    driver: Kind
    masters: list[str | Endpoint]  # For the pool's machines to join.
    listen: str
    record: Path | None
    settings: FrameworkSettings
    pool: PoolSettings
    executor_flags: list[str]  # For those machines, which then have these runtimes.
    runtimes: tuple[str, ...]


async def serve(daemon: Daemon, options: Options) -> None:
    """A standby says so on its socket, and does not listen on TCP, so that clients try the next."""
    state, name = "starting", f"framework/{options.settings.name}"

    async def stand_by(request: Request) -> Response:
        if request.path in ("/healthz", "/readyz"):
            return await daemon.health.serve(request)
        raise HttpError(503, state)

    def waiting(reason: str) -> None:
        nonlocal state
        state = reason
        if not ports:
            ports.append(server.listen(options.listen))

    runner, daemon.health.objection = _runner(daemon, options), lambda: state
    server, ports = Server(daemon.reactor, stand_by, routes.HEADERS), list[Any]()
    async with leading(daemon, options.home, name, waiting) as store:
        for port in ports:
            await port.stopListening()
        server.cut(lambda _: True)
        await _lead(daemon, options, store, runner)


def _runner(daemon: Daemon, options: Options) -> Runner | None:
    if not options.pool.types:
        return None
    return Runner(
        daemon.reactor,
        options.home,
        options.settings.name,
        options.masters,
        options.pool,
        options.executor_flags,
        options.runtimes,
    )


def _check_driver(saved: Saved, before: str, now: str) -> None:
    if saved.containers and before != now:
        raise StowerError(
            f"its containers were made with --driver {before}, not {now}: "
            "remove them first, or give another --dir"
        )


async def _lead(daemon: Daemon, options: Options, store: Store, runner: Runner | None) -> None:
    reactor, now = daemon.reactor, daemon.reactor.seconds()
    home, settings = options.home, options.settings
    saved = Saved.load(store)
    policy = replace(Policy.of(settings, options.pool), offer_seconds=options.driver.offer_seconds)
    notes = {key: note.text for key, note in saved.driver.items()}
    abilities = options.driver.abilities
    _check_driver(saved, notes.get("name", NATIVE.driver), abilities.driver)
    if saved.machines and runner is None:
        log.warning(
            "%d machines were bought, and no [pool] is there to release them", len(saved.machines)
        )
    core = FrameworkCore(now, saved, policy)

    def perform(effect: Effect) -> None:
        if isinstance(effect, Answer | Notice | Refreshed):
            gateway.perform(effect)
        elif isinstance(effect, ProviderCall):
            assert runner is not None
            runner.perform(effect, loop.submit)
        else:
            driver.send(effect)

    recorder = Recorder(options.record, now, saved, policy) if options.record else None
    loop = Loop(reactor, core, store, perform, recorder.observe if recorder else None, store.fence)
    del saved  # This function's variables live as long as the process.
    if notes.get("name", NATIVE.driver) != abilities.driver:
        loop.submit(Remember("name", abilities.driver))
    credentials = home.framework_credentials(settings.name)
    driver = options.driver.start(
        Wiring(
            reactor,
            settings.name,
            core.epoch,
            loop.submit,
            loop.congestion,
            notes,
            core.registry.by_key.values(),
        )
    )
    gateway = Gateway(
        reactor, core, driver, abilities, settings, loop.submit, store.trouble, home, daemon.health
    )
    callers = Callers(home, settings.operators, core.revoked, reactor.seconds)
    audit = Audit(home.folder, lambda write: reactor.callLater(0, write))
    door = Door(gateway, callers, audit, store.fence)
    server = Server(reactor, door, routes.HEADERS, callers.party)
    gateway.cut_revoked = lambda: server.cut(callers.is_revoked)
    daemon.end_with(loop.failed)

    def objection() -> str:
        if trouble := store.trouble():
            return trouble.message
        return "" if core.ledger.complete else core.ledger.trouble

    daemon.health.objection, daemon.health.measure = objection, lambda: metrics.measure(gateway)

    async def connect() -> None:
        await loop.settled()  # The master must not learn of an epoch that a crash could lose.
        await driver.run()

    ports = {options.listen: server.listen(options.listen)}
    if settings.public_socket:
        ports[settings.public_socket] = server.listen(settings.public_socket, 0o666)
    for interface in home.interfaces():
        assert credentials is not None
        endpoint = Endpoint(interface, home.settings.port)
        ports[str(endpoint)] = server.listen_securely(endpoint, credentials)
    log.info("framework serving the Docker API on %s", ", ".join(ports))
    daemon.end_with(connect())
    try:
        await daemon.ended
    finally:
        loop.stop()
        for port in ports.values():
            await port.stopListening()
