"""Pulls on one engine. Callers that ask for the same image at the same time share one pull."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

from stower.common.docker.images import full_name, split_name
from stower.common.docker.registry_auth import has_credentials
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, json_lines
from stower.common.runtime.waiting import Reactor, Signal, spawn, within
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.docker.fetched_images import FetchedImages

Message = dict[str, Any]


class _Pull:
    """Keeps the latest message of each layer and step, so a slow reader skips some progress."""

    def __init__(self) -> None:
        self.messages: dict[tuple[str, str], tuple[int, Message]] = {}
        self.changed = Signal()
        self.refusal: Exception | None = None
        self.done = False
        self.readers = 0
        self._numbers = itertools.count()

    def add(self, message: Message) -> None:
        key = (message.get("id", ""), message.get("status", ""))
        self.messages.pop(key, None)
        self.messages[key] = (next(self._numbers), message)
        self.changed.wake()

    async def read(self) -> AsyncIterator[Message]:
        last = -1
        while (unread := [m for m in self.messages.values() if m[0] > last]) or not self.done:
            if not unread:
                await self.changed.wait()
            for number, message in unread:
                last = number
                yield message


class Pulls:
    def __init__(
        self, reactor: Reactor, engine: Engine, fetched: FetchedImages, stall_seconds: float
    ) -> None:
        self._fetched = fetched
        self._reactor = reactor
        self._engine = engine
        self._stall_seconds = stall_seconds
        self._running: dict[tuple[str, ...], tuple[_Pull, Any]] = {}

    async def join(self, request: Request) -> AsyncIterator[Message]:
        """Return a pull's progress. It is cancelled once all its callers' scopes have closed."""
        name = request.text("fromImage")
        tag = request.text("tag")
        # Without a tag, the engine pulls all tags of the image.
        image = full_name(name, tag) if tag or split_name(name)[1] else name
        key = (image, request.text("platform"), request.headers.get("x-registry-auth", ""))
        if key not in self._running or self._running[key][0].done:
            own = Request(
                "POST", request.path, request.query, request.headers, b"", request.version
            )
            own.headers.pop("content-length", None)
            pull = _Pull()
            self._running[key] = (pull, spawn(self._run(own, image, pull)))
        pull, work = self._running[key]
        pull.readers += 1

        @request.scope.callback
        def leave() -> None:
            pull.readers -= 1
            if not pull.readers:
                work.cancel()
                if self._running.get(key) == (pull, work):
                    del self._running[key]

        while not pull.messages and not pull.done:
            await pull.changed.wait()
        if pull.refusal is not None:
            raise pull.refusal
        return pull.read()

    async def _run(self, request: Request, image: str, pull: _Pull) -> None:
        async def begin() -> AsyncIterator[Message]:
            return json_lines((await (await self._engine.request(request)).checked()).body)

        async def advance(messages: AsyncIterator[Message]) -> Message | None:
            async for message in messages:
                # A retry does not count as progress.
                if not message.get("status", "").startswith("Retrying"):
                    return message
            return None

        try:
            with_credentials = has_credentials(request.headers)
            before = await self._fetched.present()
            with request.scope:
                messages = await within(self._reactor, self._stall_seconds, begin())
                while message := await within(
                    self._reactor, self._stall_seconds, advance(messages)
                ):
                    pull.add(message)
            await self._fetched.note(image, before)
            if with_credentials and not any("error" in each for _, each in pull.messages.values()):
                self._fetched.note_credentials(image)
        except (OSError, ValueError, StowerError) as error:
            stalled = HttpError(500, f"the pull made no progress for {self._stall_seconds:g} s")
            failure = stalled if isinstance(error, TimeoutError) else error
            if pull.messages:
                pull.add({"error": str(failure), "errorDetail": {"message": str(failure)}})
            else:
                pull.refusal = failure
        finally:
            pull.done = True
            pull.changed.wake()
