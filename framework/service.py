"""The framework's shell: the Docker API and the driver around the core and its store."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stower.common.config.addresses import Endpoint
from stower.common.config.changes import Reading
from stower.common.config.paths import login_name
from stower.common.config.settings import FrameworkSettings, PoolSettings
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Peer, Request, Response
from stower.common.http.server import Server
from stower.common.model.protocol import Revoke
from stower.common.runtime.loop import Loop
from stower.common.service.audit import Audit
from stower.common.service.daemon import Daemon, keep_collecting_young_objects
from stower.common.service.home import Home
from stower.common.stores import Store
from stower.common.stores.opening import blob_table, leading
from stower.common.stores.upload_store import UploadStore
from stower.framework.api import routes
from stower.framework.api.dispatcher import Dispatcher
from stower.framework.api.server import image_cleanup, metrics
from stower.framework.api.server.app_state import AppState
from stower.framework.api.server.callers import Callers
from stower.framework.api.server.container_cleanup import keep_removing_ended
from stower.framework.api.server.history import History
from stower.framework.api.server.history_cleanup import keep_pruning
from stower.framework.api.server.live_settings import LiveSettings
from stower.framework.api.server.log_tails import LogTails
from stower.framework.api.server.upload_delivery import keep_sweeping
from stower.framework.core.core import FrameworkCore
from stower.framework.core.model.events import (
    Answer,
    CopyImage,
    Effect,
    Notice,
    Refreshed,
    Remember,
    SendUpload,
)
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.provider_calls import ProviderCall
from stower.framework.core.model.saved import Saved
from stower.framework.drivers import DriverContext, DriverFactory
from stower.framework.drivers.abilities import NATIVE
from stower.framework.providers.runner import ProviderRunner
from stower.framework.recording import Recorder
from stower.framework.trust_keeper import TrustKeeper

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 1.0  # An operator who gives up that role by a reload still gets the answer.


@dataclass(frozen=True, slots=True)
class Options:
    home: Home
    driver: DriverFactory
    masters: list[str | Endpoint]  # The pool's machines join these.
    listen: str
    record: Path | None
    reading: Reading
    read_again: Callable[[], Reading]  # This blocks, and raises StowerError if a file is bad.
    pool: PoolSettings
    executor_flags: list[str]  # Those machines get these flags, and then have these runtimes.
    runtimes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.reading.framework.name


async def serve(daemon: Daemon, options: Options) -> None:
    """A standby says so on its socket, and does not listen on TCP, so that clients try the next."""
    state, name = "starting", f"framework/{options.name}"

    async def stand_by(request: Request) -> Response:
        if request.path in ("/healthz", "/readyz"):
            return await daemon.health.serve(request)
        raise HttpError(503, state)

    def waiting(reason: str) -> None:
        nonlocal state
        state = reason
        if not ports:
            ports.append(server.listen(options.listen))

    runner, daemon.health.why_not_ready = _runner(daemon, options), lambda: state
    server, ports = Server(daemon.reactor, stand_by, routes.HEADERS), list[Any]()
    async with leading(daemon, options.home, name, waiting) as store:
        for port in ports:
            await port.stopListening()
        server.cut(lambda _: True)
        await _lead(daemon, options, store, runner)


def _runner(daemon: Daemon, options: Options) -> ProviderRunner | None:
    if not options.pool.types:
        return None
    return ProviderRunner(
        daemon.reactor,
        options.home,
        options.name,
        options.masters,
        options.pool,
        options.executor_flags,
        options.runtimes,
    )


async def _lead(
    daemon: Daemon, options: Options, store: Store, runner: ProviderRunner | None
) -> None:
    live = _live_settings(daemon, options)
    reactor, now, settings = daemon.reactor, daemon.reactor.seconds(), live.current
    saved, abilities = Saved.load(store), options.driver.abilities
    notes = {key: note.text for key, note in saved.driver.items()}
    _check_fit(saved, notes.get("name", NATIVE.driver), options)
    if abilities.driver != NATIVE.driver:  # Only Stower's own nodes remember what they have run.
        saved = replace(saved, restore=None)
    policy = replace(Policy.of(settings, options.pool), offer_seconds=options.driver.offer_seconds)
    core = FrameworkCore(now, saved, policy)

    def perform(effect: Effect) -> None:
        if isinstance(effect, Answer | Notice | Refreshed | CopyImage | SendUpload):
            app.perform(effect)
        elif isinstance(effect, ProviderCall):
            assert runner is not None
            runner.perform(effect, loop.submit)
        else:
            driver.send(effect)
            if type(effect) is Revoke and not effect.expires:
                trust.revoked()

    async def connect() -> None:
        await loop.settled()  # The master must not learn of an epoch that a crash could lose.
        await driver.run()

    recorder = Recorder(options.record, now, saved, policy) if options.record else None
    loop = Loop(reactor, core, store, perform, recorder.observe if recorder else None, store.fence)
    del saved  # This function's variables live as long as the process.
    if notes.get("name", NATIVE.driver) != abilities.driver:
        loop.submit(Remember("name", abilities.driver))
    containers = core.state.containers.by_key.values()
    driver = options.driver.start(
        DriverContext(
            reactor, settings.name, core.epoch, loop.submit, loop.congestion, notes, containers
        )
    )

    def uploads_in_use(owner: str) -> set[str]:
        store.fence()  # What a former leader takes for unused may be needed by now.
        return core.queries.containers.uploads_in_use(owner)

    home = options.home
    blobs = blob_table(home.settings.store, home.folder, f"framework/{settings.name}")
    uploads = UploadStore(reactor, blobs, uploads_in_use, settings.max_uploads)
    live.listeners.append(lambda _, new: uploads.set_limit(new.max_uploads))
    app = AppState(
        reactor,
        core.queries,
        core.epoch,
        driver,
        abilities,
        live,
        loop.submit,
        store,
        options.home,
        daemon.health,
        History(store),
        LogTails(reactor, store),
        uploads,
    )
    loop.on_write_refused = app.write_refused
    daemon.health.why_not_ready = lambda: _objection(store, core)
    daemon.health.measure = lambda: metrics.measure(app)
    trust = TrustKeeper(reactor, options.home, core.revocations, loop.submit)
    ports = _listen(app, options.listen, store.fence, trust, lambda: core.restore.is_gathering)
    if options.home.secured:
        daemon.end_with(trust.follow())
    keep_collecting_young_objects(reactor)
    daemon.end_with(loop.failed)
    daemon.end_with(connect())
    daemon.end_with(image_cleanup.keep_freeing_disk(reactor, app.nodes, core.queries.nodes))
    daemon.end_with(keep_pruning(reactor, app.history, core.queries.containers, live))
    daemon.end_with(app.log_tails.keep_pruning(live))
    daemon.end_with(keep_sweeping(uploads, live))
    daemon.end_with(keep_removing_ended(app))
    try:
        await daemon.ended
    finally:
        loop.stop()
        for port in ports:
            await port.stopListening()


def _live_settings(daemon: Daemon, options: Options) -> LiveSettings:
    """A standby may have waited for weeks, so it reads its files again when it takes over."""
    live = LiveSettings(daemon.reactor, options.reading, options.read_again)
    if options.home.has_standbys:
        try:
            live.adopt(live.read())
        except StowerError as error:
            log.error("%s; going on with the settings that were read at the start", error)
        for key in live.awaiting_restart():
            log.warning("%s has changed, which needs a restart of %s", key, key.readers)
    return live


def _check_fit(saved: Saved, last_driver: str, options: Options) -> None:
    """Raise unless what was stored goes with the options of this start."""
    if saved.containers and last_driver != (driver := options.driver.abilities.driver):
        raise StowerError(
            f"its containers were made with --driver {last_driver}, not {driver}: "
            "remove them first, or give another --dir"
        )
    if (count := len(saved.machines)) and not options.pool.types:
        log.warning("%d machines were bought, and no [pool] is there to release them", count)


def _objection(store: Store, core: FrameworkCore) -> str:
    if trouble := store.trouble():
        return trouble.message
    cluster = core.queries.nodes.cluster()
    return "" if cluster.complete else cluster.trouble


def _listen(
    app: AppState,
    socket: str,
    fence: Callable[[], object],
    trust: TrustKeeper,
    is_restoring: Callable[[], bool],
) -> list[Any]:
    """Return the ports that it listens on."""
    reactor, home, settings = app.reactor, app.home, app.settings
    callers = Callers(
        home, lambda: app.settings.operators, app.queries.is_revoked, reactor.seconds, is_restoring
    )
    audit = Audit(home.folder, lambda write: reactor.callLater(0, write))
    trust.headers.update(routes.HEADERS)
    server = Server(reactor, Dispatcher(app, callers, audit, fence), trust.headers, callers.party)
    trust.cut_refused = lambda: server.cut(callers.is_shut_out)

    def cut_former_operators(before: FrameworkSettings, after: FrameworkSettings) -> None:
        """Their open streams would go on showing them all users' containers."""

        def is_former(peer: Peer) -> bool:
            was_named = isinstance(peer, int) and login_name(peer) in before.operators
            return was_named and not callers.identify(peer).operator

        if before.operators - after.operators:
            reactor.callLater(_ANSWER_SECONDS, server.cut, is_former)

    app.live_settings.listeners.append(cut_former_operators)
    ports = {socket: server.listen(socket)}
    if settings.public_socket:
        ports[settings.public_socket] = server.listen(settings.public_socket, 0o666)
    if credentials := home.framework_credentials(settings.name):
        for endpoint in (Endpoint(each, home.settings.port) for each in home.interfaces()):
            ports[str(endpoint)] = server.listen_securely(endpoint, credentials)
    log.info("framework serving the Docker API on %s", ", ".join(ports))
    return list(ports.values())
