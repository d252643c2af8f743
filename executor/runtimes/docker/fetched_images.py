"""The images that Stower has pulled or loaded onto an engine.

Only these are ever removed to free disk. An image that was there before belongs to the machine's
owner, and one that was built there is the original.

The names that came with credentials are kept too, so that they do not become everyone's when a
restore takes away the framework's record of who has pulled them.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Collection
from pathlib import Path

import msgspec

from stower.common.http.exchange import HttpError, Request, Response, json_line, json_lines
from stower.executor.runtimes.docker.engine import Engine

_LOADED = re.compile(r"^Loaded image(?: ID)?: (\S+)", re.MULTILINE)


class _Saved(msgspec.Struct):
    ids: list[str]
    restricted_names: list[str] = []
    format: int = 1


class FetchedImages:
    def __init__(self, engine: Engine, path: Path) -> None:
        self._engine = engine
        self._path = path
        self.ids: frozenset[str] = frozenset()
        self.restricted_names: frozenset[str] = frozenset()
        with contextlib.suppress(OSError, msgspec.DecodeError):  # Then no image is removed.
            saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
            self.ids, self.restricted_names = (
                frozenset(saved.ids),
                frozenset(saved.restricted_names),
            )

    async def present(self) -> set[str]:
        return {image["Id"] for image in await self._engine.call("GET", "/images/json", all=1)}

    async def note(self, reference: str, present_before: Collection[str]) -> None:
        with contextlib.suppress(HttpError):
            found = await self._engine.call("GET", f"/images/{reference}/json")
            if found["Id"] not in present_before:
                self._save(self.ids | {found["Id"]}, self.restricted_names)

    def note_credentials(self, name: str) -> None:
        self._save(self.ids, self.restricted_names | {name})

    def forget(self, ids: Collection[str], names: Collection[str] = ()) -> None:
        """If the machine's owner pulls one of these images again, it is the owner's."""
        self._save(self.ids.difference(ids), self.restricted_names.difference(names))

    def _save(self, ids: frozenset[str], names: frozenset[str]) -> None:
        if (ids, names) != (self.ids, self.restricted_names):
            self.ids, self.restricted_names = ids, names
            with contextlib.suppress(OSError):  # The disk may be full.
                draft = self._path.with_suffix(".draft")
                draft.write_bytes(msgspec.json.encode(_Saved(sorted(ids), sorted(names))))
                draft.replace(self._path)

    async def serve_load(self, request: Request) -> Response:
        before = await self.present()
        response = await (await self._engine.request(request)).checked()

        async def lines() -> AsyncIterator[bytes]:
            async for message in json_lines(response.body):
                for reference in _LOADED.findall(message.get("stream", "")):
                    await self.note(reference, before)
                yield json_line(message)

        return Response(200, lines(), {"content-type": "application/json"})

    async def serve_unused(self, request: Request) -> Response:
        return Response.of(await self._unused())

    async def serve_removal(self, request: Request, image_id: str) -> Response:
        if image_id not in await self._unused():
            raise HttpError(409, "the image is in use, or was not fetched by Stower")
        # Without force, an engine keeps an image that has names in several repositories.
        await self._engine.call("DELETE", f"/images/{image_id}", force=1, noprune=1)
        self.forget([image_id])
        return Response(204)

    async def _unused(self) -> list[str]:
        containers = await self._engine.call("GET", "/containers/json", all=1)
        return sorted(self.ids - {container["ImageID"] for container in containers})
