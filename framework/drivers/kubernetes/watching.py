"""Lists nodes and pods page by page, and then watches them from there."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from stower.common.http.exchange import HttpError
from stower.common.runtime.waiting import Reactor, sleep
from stower.framework.drivers.foreign.web import lines
from stower.framework.drivers.kubernetes.api import Api
from stower.framework.drivers.kubernetes.core.objects import Metadata, Timestamp

Found = TypeVar("Found")
Kept = TypeVar("Kept")

PAGE = 500
# The server ends a watch after this long, so a longer silence means that it is gone.
WATCH_SECONDS = 120
_LONGEST_EVENT = 16 << 20


class Expired(Exception):
    """The server no longer has the history that we need, so we must list again."""


class _Page(msgspec.Struct):
    metadata: Metadata
    items: list[msgspec.Raw] | None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _StatusOrBookmark(msgspec.Struct):
    metadata: Metadata = Metadata()
    code: int = 0
    message: str = ""


class Watcher(Generic[Found, Kept]):
    def __init__(
        self,
        reactor: Reactor,
        api: Api,
        path: str,
        kind: type[Found],
        convert: Callable[[Found], Kept],
        selector: str | None = None,
    ) -> None:
        self._reactor = reactor
        self._api = api
        self._path = path
        self._decode = msgspec.json.Decoder(kind, dec_hook=_decode_timestamp).decode
        self._convert = convert
        self._selector = selector
        self._version = ""

    async def list_all(self) -> tuple[Kept, ...]:
        kept: list[Kept] = []
        query: dict[str, object] = {"limit": PAGE, "fieldSelector": self._selector}
        while True:
            with _translated_errors():
                page = msgspec.json.decode(
                    await self._api.call("GET", self._path, None, **query), type=_Page
                )
                kept += (self._convert(self._decode(each)) for each in page.items or ())
            if not page.metadata.next_page:
                self._version = page.metadata.resource_version
                return tuple(kept)
            query["continue"] = page.metadata.next_page

    async def watch(
        self,
        on_change: Callable[[Kept, bool], None],
        wait_until_ready: Callable[[], Awaitable[None]],
    ) -> None:
        """Call `on_change` with each object and whether it was deleted. Ends only by raising."""
        while True:
            began = self._reactor.seconds()
            version = self._version
            with contextlib.ExitStack() as scope, _translated_errors():
                response = await self._api.stream(
                    scope,
                    self._path,
                    WATCH_SECONDS + 15,
                    watch=1,
                    resourceVersion=version,
                    allowWatchBookmarks="true",
                    timeoutSeconds=WATCH_SECONDS,
                    fieldSelector=self._selector,
                )
                # A broken watch is resumed. The connection counts as lost only if that fails.
                with contextlib.suppress(ConnectionError):
                    async for batch in lines(response.body, _LONGEST_EVENT):
                        for line in batch:
                            self._take(msgspec.json.decode(line, type=_Event), on_change)
                        await wait_until_ready()
            if version == self._version:
                await sleep(self._reactor, max(began + 1 - self._reactor.seconds(), 0))

    def _take(self, event: _Event, on_change: Callable[[Kept, bool], None]) -> None:
        if event.type in ("ERROR", "BOOKMARK"):
            found: Any = msgspec.json.decode(event.object, type=_StatusOrBookmark)
            if event.type == "ERROR":
                raise HttpError(found.code, found.message)
        else:
            found = self._decode(event.object)
            on_change(self._convert(found), event.type == "DELETED")
        self._version = found.metadata.resource_version


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except HttpError as error:
        if error.status == 410:
            raise Expired from None
        raise
    except (ValueError, RecursionError) as error:
        raise ConnectionError(f"its reply is malformed: {error}") from None


def _decode_timestamp(kind: type, text: str) -> Timestamp:
    return Timestamp(datetime.fromisoformat(text).timestamp())
