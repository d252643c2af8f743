"""Looks into an archive before an engine gets it: for a build's bases, or the names to load."""

import json
import posixpath
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import IO, Any, TypeVar

from stower.common.errors import StowerError
from stower.common.http.connection import CHUNK
from stower.common.http.exchange import HttpError, Request, chunks
from stower.common.runtime.waiting import Reactor, in_thread
from stower.framework.api.translate.dockerfile import base_images

T = TypeVar("T")
_LARGEST_TEXT = 1 << 20
_LISTS = ("manifest.json", "repositories", "index.json")


async def _spool(reactor: Reactor, request: Request, read: Callable[[IO[bytes]], T]) -> T:
    """Keep the request's body in a temporary file, to be read here and sent on from there."""
    file = request.scope.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    try:
        async for chunk in chunks(request.body):
            await in_thread(reactor, file.write, chunk)
        file.seek(0)
        found = await in_thread(reactor, read, file)
    except ConnectionError:
        raise
    except OSError as error:
        raise HttpError(507, f"cannot keep the archive: {error.strerror}") from None

    async def again() -> AsyncIterator[bytes]:
        file.seek(0)
        while chunk := await in_thread(reactor, file.read, CHUNK):
            yield chunk

    request.body = again()
    return found


async def names_to_load(reactor: Reactor, request: Request) -> list[str]:
    return sorted(await _spool(reactor, request, _names))


def _names(file: IO[bytes]) -> set[str]:
    """Return every name in every list of images, since a link could make any list count."""
    names, lists = set[str](), 0

    def note(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, value in pairs:
            if key.casefold() == "repotags":
                names.update(value or ())
            elif key == "io.containerd.image.name":
                names.add(value)
        return dict(pairs)

    try:
        with tarfile.open(fileobj=file, ignore_zeros=True) as archive:
            for member in archive:
                if (base := posixpath.basename(posixpath.normpath(member.name))) in _LISTS:
                    if not member.isreg() or member.size > _LARGEST_TEXT:
                        raise ValueError(f"its {base} is not a plain file of up to 1 MiB")
                    content = (archive.extractfile(member) or file).read()
                    listed = json.loads(content, object_pairs_hook=note)
                    if base == "repositories":
                        names.update(f"{repo}:{tag}" for repo in listed for tag in listed[repo])
                    lists += 1
        if not lists:
            raise ValueError("it lists no images")
        return {name.strip() for name in names}
    except (
        tarfile.TarError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise StowerError(f"it is not an archive that `docker save` wrote: {error}") from None


async def bases_of_build(reactor: Reactor, request: Request) -> list[str]:
    text = await _spool(
        reactor, request, lambda file: _dockerfile(file, request.text("dockerfile"))
    )
    try:
        arguments = {k: v for k, v in json.loads(request.text("buildargs")).items() if v}
    except (ValueError, AttributeError):
        arguments = {}
    return base_images(text, arguments)


def _dockerfile(file: IO[bytes], name: str) -> str:
    """Return "" if there is no Dockerfile. The engine will say what is wrong, if anything is."""
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                wanted = posixpath.normpath(member.name) == posixpath.normpath(name or "Dockerfile")
                if wanted and member.isfile() and (content := archive.extractfile(member)):
                    return content.read(_LARGEST_TEXT).decode("utf-8-sig", "replace")
    except (tarfile.TarError, EOFError):
        pass
    return ""
