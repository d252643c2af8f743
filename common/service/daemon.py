"""What the three daemons do alike: the reactor, signals, monitoring and a clean exit."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from twisted.internet.defer import Deferred, ensureDeferred
from twisted.python.failure import Failure

from stower.common.config.addresses import Endpoint
from stower.common.config.paths import hold_pid_file
from stower.common.errors import StowerError
from stower.common.http.server import Server
from stower.common.runtime.reactor import install
from stower.common.runtime.waiting import Reactor
from stower.common.service import logs
from stower.common.service.health import Health
from stower.common.text.units import printable

log = logging.getLogger(__name__)

# This status says that a restart cannot help. Any other failure exits with 1.
EXIT_MISCONFIGURED = 2
# The garbage collector runs seldom: nearly all of a daemon's objects are long-lived, and a full
# collection stalls the loop.
_COLLECT_AFTER = (5000, 3, 1000)
_COLLECT_SECONDS = 0.5


class StartAfresh(Exception):
    """The process must drop all of its state, and execute itself again."""


class StoppedEarly(Exception):
    """The process was told to stop before it had begun to serve."""


class MonitoringOptions(NamedTuple):
    json_logs: bool = False
    monitor: Endpoint | None = None  # Metrics, health and readiness are served here, to anyone.


class Daemon:
    """A running process, as its service sees it."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.health = Health()
        self.ended: Deferred[None] = Deferred()

    def end(self, failure: Failure | None = None) -> None:
        if self.ended.called:
            return
        if failure is None:
            self.ended.callback(None)
        else:
            self.ended.errback(failure)

    def end_with(self, work: Deferred[Any] | Coroutine[Any, Any, object]) -> None:
        """End the process when `work` ends or fails."""
        ensureDeferred(work).addCallbacks(lambda _: self.end(), self.end)

    def on_signal(self, number: int, call: Callable[[], object]) -> None:
        asyncio.get_running_loop().add_signal_handler(number, call)


def run(
    pid_file: Path,
    what: str,
    serve: Callable[[Daemon], Coroutine[Any, Any, None]],
    monitoring: MonitoringOptions,
) -> NoReturn:
    """Run `serve` until it returns, which it should do once `Daemon.ended` has fired."""
    hold_pid_file(pid_file, what)
    environment = dict(os.environ)
    logs.begin(monitoring.json_logs)
    _keep_buffers()
    gc.set_threshold(*_COLLECT_AFTER)
    with contextlib.suppress(ValueError, OSError):  # Every attached client is an open file.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    reactor = install()

    async def main() -> None:
        daemon = Daemon(reactor)
        status = 0
        daemon.on_signal(signal.SIGTERM, daemon.end)
        daemon.on_signal(signal.SIGINT, daemon.end)
        if lifeline := os.environ.get("STOWER_LIFELINE"):
            # The lifeline is a pipe that closes when `stower up` is gone.
            asyncio.get_running_loop().add_reader(int(lifeline), daemon.end)
        try:
            if monitoring.monitor:
                Server(reactor, daemon.health.serve, {}).listen_plainly(monitoring.monitor)
            await serve(daemon)
        except StoppedEarly:
            pass
        except StartAfresh as reason:
            log.warning("%s; starting afresh", reason)
            os.execve(sys.executable, sys.orig_argv, environment)
        except StowerError as error:
            if monitoring.json_logs:
                log.error("%s", error)
            else:
                print(f"stower: {printable(str(error))}", file=sys.stderr)
            status = EXIT_MISCONFIGURED
        except Exception:
            log.exception("stopping after an internal error")
            status = 1
        with contextlib.suppress(OSError):
            pid_file.unlink()
        # All that matters is committed. Unwinding gRPC's threads would only add ways to hang.
        sys.stderr.flush()
        os._exit(status)

    reactor.callLater(0, lambda: Deferred.fromCoroutine(main()))
    reactor.run(installSignalHandlers=False)
    raise AssertionError("the reactor stopped")


def keep_collecting_young_objects(reactor: Reactor) -> None:
    """Keep young objects from piling up into one long pause, in a daemon with many records.

    Python counts new objects less freed ones, so it never collects while records replace others.
    """
    gc.collect(generation=1)
    reactor.callLater(_COLLECT_SECONDS, keep_collecting_young_objects, reactor)


def _keep_buffers() -> None:
    """Have glibc reuse the large buffers of bulk data, instead of mapping each one anew."""
    trim_threshold = -1
    mmap_threshold = -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 4 << 20)
        mallopt(trim_threshold, 16 << 20)
