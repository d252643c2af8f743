"""Notices the exceptions that code in the tests' own process catches and only logs."""

import contextlib
import gc
import logging

from twisted.logger import globalLogPublisher


class _Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.found = []
        self._in_garbage_collection = False

    def observe_gc(self, phase, _details):
        self._in_garbage_collection = phase == "start"

    def emit(self, record):
        # A simulated process that crashes leaves its coroutines suspended. The collector closes
        # them later, in any order, and one may then wake another that is closed already.
        if self._in_garbage_collection:
            return
        text = self.format(record)  # With the traceback, if the record has one.
        if record.levelno >= logging.WARNING and (record.exc_info or "Traceback" in text):
            self.found.append(text)

    def observe_twisted(self, event):
        """Twisted has a log of its own, for failed callbacks and unhandled Deferreds."""
        if (failure := event.get("log_failure")) is None:
            return
        if not (self._in_garbage_collection and "coroutine" in failure.getErrorMessage()):
            self.found.append(failure.getTraceback())


@contextlib.contextmanager
def logged_exceptions():
    """Yield a list that gets the text of each exception that is logged meanwhile."""
    collector = _Collector()
    logging.root.addHandler(collector)
    globalLogPublisher.addObserver(collector.observe_twisted)
    gc.callbacks.append(collector.observe_gc)
    try:
        yield collector.found
    finally:
        gc.callbacks.remove(collector.observe_gc)
        globalLogPublisher.removeObserver(collector.observe_twisted)
        logging.root.removeHandler(collector)
