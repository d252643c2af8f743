"""What the three daemons do alike: the reactor, logging, signals and a clean exit."""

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
from typing import Any, NoReturn

from twisted.internet.defer import Deferred, ensureDeferred
from twisted.logger import LogLevel, STDLibLogObserver, globalLogBeginner
from twisted.python.failure import Failure

from stower.common.errors import StowerError
from stower.common.paths import hold_pid_file
from stower.common.reactor import install
from stower.common.units import printable
from stower.common.waiting import Reactor

log = logging.getLogger(__name__)

EXIT_MISCONFIGURED = 2  # Starting again cannot help. Any other failure exits with 1.
LARGEST_LOG = 16 << 20
# Nearly all that a daemon keeps is long-lived, and a search for cycles in all of it stops the loop.
_COLLECT_AFTER = (5000, 3, 1000)


class StartAfresh(Exception):
    """This process must forget all that it knows, and begin again."""


class Ended(Exception):
    """It was told to stop before it had begun to serve."""


class Daemon:
    """A running process, as its service sees it."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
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
    pid_file: Path, what: str, serve: Callable[[Daemon], Coroutine[Any, Any, None]]
) -> NoReturn:
    """Run `serve` until it returns, which it should do once `Daemon.ended` has fired."""
    hold_pid_file(pid_file, what)
    environment = dict(os.environ)
    _log_to_stderr()
    _keep_buffers()
    gc.set_threshold(*_COLLECT_AFTER)
    with contextlib.suppress(ValueError, OSError):  # Every attached client is an open file.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    reactor = install()

    async def main() -> None:
        daemon, status = Daemon(reactor), 0
        daemon.on_signal(signal.SIGTERM, daemon.end)
        daemon.on_signal(signal.SIGINT, daemon.end)
        if lifeline := os.environ.get("STOWER_LIFELINE"):
            # It closes when `stower up` is gone.
            asyncio.get_running_loop().add_reader(int(lifeline), daemon.end)
        try:
            await serve(daemon)
        except Ended:
            pass
        except StartAfresh as reason:
            log.warning("%s; starting afresh", reason)
            os.execve(sys.executable, sys.orig_argv, environment)
        except StowerError as error:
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


def _keep_buffers() -> None:
    """Have glibc reuse the large buffers of bulk data, instead of mapping each one anew."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 4 << 20)
        mallopt(trim_threshold, 16 << 20)


def _rotate(path: Path) -> bool:
    """Under `stower up`, standard error is this file. It and one before it are kept."""
    with contextlib.suppress(OSError):
        if os.fstat(2).st_size > LARGEST_LOG:
            path.replace(path.with_suffix(".log.1"))
            with path.open("ab") as fresh:
                os.dup2(fresh.fileno(), 1)
                os.dup2(fresh.fileno(), 2)
    return True


def _log_to_stderr() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # The log's disk may be the one that is full.
    if path := os.environ.pop("STOWER_LOG", None):
        logging.root.handlers[0].addFilter(lambda _record: _rotate(Path(path)))
    forward = STDLibLogObserver()

    def warnings_only(event: dict[str, Any]) -> None:
        if event["log_level"] not in (LogLevel.debug, LogLevel.info):
            forward(event)

    observers: list[Any] = [warnings_only]
    globalLogBeginner.beginLoggingTo(observers, redirectStandardIO=False)
