"""`docker events` for the whole cluster."""

from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

from stower.common.docker.labels import USER
from stower.common.docker.times import read_timestamp
from stower.common.http.exchange import Request, Response, json_line
from stower.common.runtime.waiting import Pipe, Reactor
from stower.common.text.units import harmless
from stower.framework.api.translate.filters import Filters
from stower.framework.core.model.events import DROPPED, START_FAILED, STARTING, Notice
from stower.framework.core.model.viewer import Viewer

HISTORY = 1024
MOST_UNREAD = 100_000  # A reader this far behind is cut off, so it knows that it has missed some.
_TYPES = ("container", "image", "network", "volume", "daemon", "plugin", "node", "service")
_FILTERS = ("event", "label", "type", "scope", "secret", "config", *_TYPES)

Event = dict[str, Any]


class EventLog:
    def __init__(self) -> None:
        self._history: deque[tuple[str, Event | Notice]] = deque(maxlen=HISTORY)
        self._readers: dict[Pipe[Event], tuple[Viewer, Filters]] = {}

    def add_notice(self, notice: Notice) -> None:
        if notice.action not in (STARTING, DROPPED, START_FAILED):
            self._add(notice.definition.spec.user, notice)

    def add(
        self,
        owner: str,
        kind: str,
        action: str,
        actor: str,
        attributes: Mapping[str, str],
        at: float,
    ) -> None:
        self._add(owner, _event(kind, action, actor, attributes, at))

    def _add(self, owner: str, entry: Event | Notice) -> None:
        """A notice is made an event only if somebody reads it."""
        self._history.append((owner, entry))
        if not self._readers:
            return
        event = _as_event(entry)
        for reader, (viewer, filters) in list(self._readers.items()):
            if len(reader) > MOST_UNREAD:
                reader.end(ConnectionError("the reader is too far behind"))
            elif shown := _for_reader(event, owner, viewer, filters):
                reader.put(shown)

    def about(self, container_id: str) -> list[Notice]:
        """Return those notices about a container that are still remembered."""
        notices = (entry for _, entry in self._history if isinstance(entry, Notice))
        return [each for each in notices if each.definition.id == container_id]

    def stream(self, reactor: Reactor, request: Request, viewer: Viewer) -> Response:
        """Stream the events of the things that a viewer may see."""
        filters = Filters(request, _FILTERS)
        since = read_timestamp("since", request.text("since"))
        until = read_timestamp("until", request.text("until"))
        reader: Pipe[Event] = Pipe()
        history = self._history if since or until else ()
        for owner, entry in history:
            if event := _for_reader(_as_event(entry), owner, viewer, filters):
                at = event["timeNano"] / 1e9
                if since <= at <= (until or at):
                    reader.put(event)
        self._readers[reader] = (viewer, filters)
        request.scope.callback(self._readers.pop, reader)
        if until:
            timer = reactor.callLater(max(until - reactor.seconds(), 0), reader.end)
            request.scope.callback(lambda: timer.active() and timer.cancel())

        async def body() -> AsyncIterator[bytes]:
            async for event in reader:
                yield json_line(event)

        return Response(200, body(), {"content-type": "application/json"})


def _for_reader(event: Event, owner: str, viewer: Viewer, filters: Filters) -> Event | None:
    """An operator is told whose thing it is. A Compose project is only ever the reader's own."""
    if owner == viewer.name:
        return event if _matches(event, filters, owner) else None
    attributes = event["Actor"]["Attributes"]
    if not viewer.is_operator or (filters.names_project and USER not in attributes):
        return None
    actor = event["Actor"] | {"Attributes": attributes | {"owner": owner}}
    return event | {"Actor": actor} if _matches(event, filters, owner) else None


def _as_event(entry: Event | Notice) -> Event:
    if not isinstance(entry, Notice):
        return entry
    definition = entry.definition
    attributes = {**definition.spec.labels, **entry.attributes}
    attributes |= {"image": definition.spec.image, "name": definition.name}
    if entry.status.node:
        attributes["node.name"] = entry.status.node
    return _event("container", entry.action, definition.id, attributes, entry.at)


def _event(kind: str, action: str, actor: str, attributes: Mapping[str, str], at: float) -> Event:
    # Some of this comes from commands and images, and `docker events` prints it as it is.
    action, attributes = harmless(action), {k: harmless(v) for k, v in attributes.items()}
    event: Event = {}
    if kind in ("container", "image"):
        event = {"status": action, "id": actor}
    if kind == "container":
        event["from"] = attributes["image"]
    return event | {
        "Type": kind,
        "Action": action,
        "Actor": {"ID": actor, "Attributes": attributes},
        "scope": "local",
        "time": int(at),
        "timeNano": int(at * 1e9),
    }


def _matches(event: Event, filters: Filters, owner: str) -> bool:
    kind, action = event["Type"], event["Action"]
    actor, attributes = event["Actor"]["ID"], event["Actor"]["Attributes"]
    name = attributes.get("name", "")
    image = attributes.get("image" if kind == "container" else "name", "")
    untagged = image.rpartition(":")[0] if ":" in image.rpartition("/")[2] else image

    def is_actor(wanted: str) -> bool:
        own = wanted.removeprefix(f"{owner}/")
        return bool(actor.startswith(own) or name.startswith(own))

    return (
        filters.among("event", (action, action.partition(":")[0]))
        and filters.among("type", (kind,))
        and filters.among("scope", (event["scope"],))
        and filters.among("image", (actor, image, untagged))
        and filters.among("node", (attributes.get("node.name", ""),))
        and filters.has_labels(attributes)
        and all(
            filters.allows(each, is_actor)
            for each in (
                "container",
                "network",
                "volume",
                "daemon",
                "plugin",
                "service",
                "secret",
                "config",
            )
        )
    )
