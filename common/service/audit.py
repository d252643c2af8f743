"""The audit log: one line of JSON for each action, in a file in the cluster's folder."""

import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from stower.common.docker.times import show_time

log = logging.getLogger(__name__)

FORMAT = 1
LARGEST, KEPT = 64 << 20, 8


class Audit:
    """Several processes may append. If the disk is full, an error is logged and work goes on."""

    def __init__(
        self, folder: Path, soon: Callable[[Callable[[], None]], object] = lambda write: write()
    ) -> None:
        """`soon` may defer a write to the end of the reactor's turn, so that lines are batched."""
        self._soon = soon
        self._lines: list[bytes] = []
        self._path = str(folder / "audit.log")
        self._failing = False

    def record(self, at: float, user: str, role: str, action: str, **details: object) -> None:
        entry = {"format": FORMAT, "time": show_time(at), "user": user, "role": role}
        self._lines.append(msgspec.json.encode(entry | {"action": action} | details) + b"\n")
        if len(self._lines) == 1:
            self._soon(self._write)

    def _write(self) -> None:
        lines, self._lines = self._lines, []
        try:
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(file, b"".join(lines))
                if os.lseek(file, 0, os.SEEK_CUR) > LARGEST:
                    self._rotate()
            finally:
                os.close(file)
        except OSError as error:
            if not self._failing:
                log.error("cannot write %s: %s", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def _rotate(self) -> None:
        names = [self._path, *(f"{self._path}.{number}" for number in range(1, KEPT))]
        for newer, older in reversed(list(itertools.pairwise(names))):
            if os.path.exists(newer):
                os.replace(newer, older)
