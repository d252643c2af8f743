"""Notices the exceptions that code in the tests' own process catches and only logs."""

import contextlib
import logging

from twisted.logger import globalLogPublisher


class _Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        text = self.format(record)  # With the traceback, if the record has one.
        if record.levelno >= logging.WARNING and (record.exc_info or "Traceback" in text):
            self.found.append(text)

    def observe_twisted(self, event):
        """Twisted has a log of its own, for failed callbacks and unhandled Deferreds."""
        if failure := event.get("log_failure"):
            self.found.append(failure.getTraceback())


@contextlib.contextmanager
def logged_exceptions():
    """Yield a list that gets the text of each exception that is logged meanwhile."""
    collector = _Collector()
    logging.root.addHandler(collector)
    globalLogPublisher.addObserver(collector.observe_twisted)
    try:
        yield collector.found
    finally:
        globalLogPublisher.removeObserver(collector.observe_twisted)
        logging.root.removeHandler(collector)
