"""Recordings: the inputs of the framework's core as JSON lines, with what it decided.

docs/replay.md gives the format. Containers' configurations are left out, as they hold secrets.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stower.common.errors import StowerError
from stower.common.model import protocol
from stower.common.model.values import Value, payload_from_json
from stower.common.runtime.step import Step
from stower.common.stores.status_migration import typed_status
from stower.common.text.files import open_text
from stower.framework.core.model.events import Answer, Code, Effect, Event
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.saved import Saved

log = logging.getLogger(__name__)

FORMAT = 2
LONGEST_LINE = 256 << 20
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Decision(Value, frozen=True):
    action: str  # This is "accept", "decline", "kill", "remove" or "refuse".
    node: str = ""
    offers: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    container: str = ""
    request: int = 0

    def __str__(self) -> str:
        words = [self.action, " ".join(self.offers), self.container]
        words.append(f"request {self.request}" if self.request else "")
        words.append(f"on {self.node}" if self.node else "")
        return " ".join(filter(None, words)) + (f": {' '.join(self.tasks)}" if self.tasks else "")


class Header(Value, frozen=True):
    """A header begins a recording, and recurs whenever a framework goes on with the same file."""

    stower_recording: int
    at: Time = 0.0
    saved: Saved = Saved()
    policy: Policy = Policy()


class Entry(Value, frozen=True):
    at: Time
    events: tuple[Event, ...] = ()
    decisions: tuple[Decision, ...] | None = None  # None expects nothing in particular.


def decisions_in(effects: Iterable[Effect]) -> Iterator[tuple[Decision, str]]:
    """Yield each decision among the effects, with its explanation, if it has one."""
    for effect in effects:
        match effect:
            case protocol.Accept(node=node, offers=offers, tasks=tasks):
                yield Decision("accept", node, offers, tuple(task.id for task in tasks)), ""
            case protocol.Decline(offers=offers):
                yield Decision("decline", offers=offers), ""
            case protocol.Kill(node=node, task=task):
                yield Decision("kill", node, tasks=(task,)), ""
            case protocol.Remove(node=node, container=container):
                yield Decision("remove", node, container=container), ""
            case Answer(code=code) if code not in (Code.DONE, Code.UNCHANGED):
                yield Decision("refuse", request=effect.request), effect.message


class Recorder:
    """Appends to a file. If it cannot, it says so and stops: the cluster matters more."""

    def __init__(self, path: Path, now: float, saved: Saved, policy: Policy) -> None:
        self._path = path
        self._encode = msgspec.json.Encoder(enc_hook=lambda _payload: "").encode
        try:
            self._file: int | None = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            self._check_and_mend(self._file)
        except OSError as error:
            raise StowerError(f"cannot record to {path}: {error.strerror}") from None
        self._write(Header(FORMAT, now, saved, policy))

    def _check_and_mend(self, file: int) -> None:
        if not (size := os.fstat(file).st_size):
            return
        if b'"stower_recording"' not in os.pread(file, 64, 0):
            raise StowerError(f"cannot record to {self._path}: it holds something else")
        if os.pread(file, 1, size - 1) != b"\n":  # A crash cut its last line short.
            os.write(file, b"\n")

    def observe(self, now: float, events: Sequence[Event], step: Step[Effect]) -> None:
        decisions = tuple(decision for decision, _ in decisions_in(step.effects))
        self._write(Entry(now, tuple(events), decisions))

    def _write(self, line: Header | Entry) -> None:
        if self._file is not None:
            try:
                os.write(self._file, self._encode(line) + b"\n")
            except OSError as error:
                log.error("recording to %s has stopped: %s", self._path, error.strerror)
                self._file = None


def read(path: Path) -> Iterator[tuple[int, Header | Entry]]:
    """Yield each line with its number. Blank lines and those that begin with # are skipped."""
    latest: float | None = None
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if not text.strip() or text.lstrip().startswith("#"):
                continue
            try:
                line = _parse(text, latest)
            except (ValueError, RecursionError, StowerError) as error:
                cause = str(error).replace("`$.", "`").replace(" - at ", ", at ")
                raise StowerError(f"{path}, line {number}: {cause}") from None
            latest = line.at
            yield number, line
    if latest is None:
        raise StowerError(f"{path} is empty")


def _upgrade_statuses(header: dict[str, Any]) -> None:
    """A header of format 1 has the statuses of containers as the databases of its time had them."""
    saved = msgspec.convert(header.get("saved", {}), dict[str, Any])
    old = msgspec.convert(saved.get("statuses", {}), dict[str, dict[str, Any]])
    try:
        header["saved"] = saved | {
            "statuses": {key: typed_status(each) for key, each in old.items()}
        }
    except (TypeError, AttributeError) as error:
        raise StowerError(f"a status in `saved` is malformed: {error}") from None


def _upgrade_pulls(entry: dict[str, Any]) -> None:
    """In format 1, a pull is a TagImage with a flag."""
    for event in msgspec.convert(entry.get("events", []), list[Any]):
        if isinstance(event, dict) and event.get("type") == "tag_image" and event.pop("pulled", 0):
            user = event.pop("owner", "")
            event.update(type="note_pull", digest="", user=user, is_public=True, is_new=True)


def _parse(text: str, latest: float | None) -> Header | Entry:
    data = msgspec.json.decode(text, type=dict[str, Any])
    if "stower_recording" in data:
        if (version := data["stower_recording"]) not in range(1, FORMAT + 1):
            raise StowerError(f"this Stower reads formats 1 to {FORMAT}, not {version}")
        if version == 1:
            _upgrade_statuses(data)
        return msgspec.convert(data, Header, dec_hook=payload_from_json)
    if latest is None:
        raise StowerError(f'a recording begins with {{"stower_recording": {FORMAT}}}')
    _upgrade_pulls(data)
    entry = msgspec.convert(data, Entry, dec_hook=payload_from_json)
    if entry.at < latest:
        raise StowerError(f"`at` goes back from {latest} to {entry.at}")
    return entry
