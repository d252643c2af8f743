"""A daemon's log: lines of text or of JSON, on standard error."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from twisted.logger import LogLevel, STDLibLogObserver, globalLogBeginner

from stower.common.docker.times import show_time

LARGEST_LOG = 16 << 20


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "format": 1,
            "time": show_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def begin(as_json: bool) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # The log's disk may be the one that is full.
    [handler] = logging.root.handlers
    if as_json:
        handler.setFormatter(_Json())
    if path := os.environ.pop("STOWER_LOG", None):
        handler.addFilter(lambda _record: _rotate(Path(path)))
    forward = STDLibLogObserver()

    def warnings_only(event: dict[str, Any]) -> None:
        if event["log_level"] not in (LogLevel.debug, LogLevel.info):
            forward(event)

    observers: list[Any] = [warnings_only]
    globalLogBeginner.beginLoggingTo(observers, redirectStandardIO=False)


def _rotate(path: Path) -> bool:
    """Rotate the file that `stower up` has made standard error. One older file is kept."""
    with contextlib.suppress(OSError):
        if os.fstat(2).st_size > LARGEST_LOG:
            path.replace(path.with_suffix(".log.1"))
            with path.open("ab") as fresh:
                os.dup2(fresh.fileno(), 1)
                os.dup2(fresh.fileno(), 2)
    return True
