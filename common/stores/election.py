"""Leader election on PostgreSQL: a daemon stands by until it has the lease, and then leads."""

import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable

import psycopg
from twisted.internet.defer import Deferred

from stower.common.errors import StowerError
from stower.common.runtime.waiting import Worker, sleep
from stower.common.service.daemon import Daemon, StoppedEarly
from stower.common.service.home import Home
from stower.common.stores import Store, schema
from stower.common.stores.lease import Lease
from stower.common.stores.postgres import PostgresStore

log = logging.getLogger(__name__)

# A thread renews the lease, so that one long step does not lose it. The thread stops renewing if
# the reactor hangs for this long.
LONGEST_STALL_SECONDS = 60


@contextlib.asynccontextmanager
async def elected(
    daemon: Daemon, home: Home, name: str, waiting: Callable[[str], object]
) -> AsyncIterator[Store]:
    reactor, settings = daemon.reactor, home.settings
    lease = Lease(settings.store, name, settings.lease, home.folder, reactor.seconds)
    await _stand_by(daemon, lease, waiting)
    log.info("leading, in epoch %d", lease.epoch)
    seen_at = reactor.seconds()

    async def watch() -> None:
        nonlocal seen_at
        while True:
            lease.fence()
            seen_at = reactor.seconds()
            await sleep(reactor, min(lease.good_until - seen_at, lease.seconds / 4) + 0.001)

    def alive() -> bool:
        return reactor.seconds() < seen_at + lease.seconds + LONGEST_STALL_SECONDS

    keeper = threading.Thread(target=lease.keep, args=(alive,), daemon=True)
    keeper.start()
    daemon.end_with(watching := Deferred.fromCoroutine(watch()))
    store = PostgresStore(reactor, lease)
    try:
        yield store
    except StowerError:
        # If the lease was lost, start afresh as a standby instead of exiting with the error.
        lease.fence()
        raise
    finally:
        watching.cancel()
        store.close()
        keeper.join(lease.seconds / 20)  # The thread gives the lease back, if the database answers.


async def _stand_by(daemon: Daemon, lease: Lease, waiting: Callable[[str], object]) -> None:
    worker = Worker(daemon.reactor)
    logged = ""
    place = schema.describe(lease.url)
    while not daemon.ended.called:
        try:
            if (leader := await worker.run(lease.take)) is None:
                return
            state = f"standby: the leader is on {leader}"
        except psycopg.Error as error:
            if schema.is_hopeless(error):
                raise StowerError(f"cannot use {place}: {schema.cause(error)}") from None
            state = f"waiting for {place}: {schema.cause(error)}"
        if state != logged:
            logged = state
            log.info("%s", state)
            waiting(state)
        await sleep(daemon.reactor, min(lease.seconds / 10, 0.5))
    raise StoppedEarly
