"""Reads and changes archives on their way: a build's Dockerfile, and the names of saved images."""

import contextlib
import copy
import json
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from lzma import LZMAError
from typing import IO, Any

from stower.common.errors import StowerError
from stower.common.http.connection import CHUNK
from stower.common.http.exchange import Body, HttpError, Request, chunks
from stower.common.runtime.waiting import Reactor, in_thread

_LARGEST_TEXT = 1 << 20
_LISTS = ("manifest.json", "repositories", "index.json")
_IMAGE_NAME, _OCI_NAME = "io.containerd.image.name", "org.opencontainers.image.ref.name"
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, LZMAError, OSError, RecursionError)


class _TarFile(tarfile.TarFile):
    def next(self) -> tarfile.TarInfo | None:
        """Docker's CLI leaves out the padding after a Dockerfile that it has added to a context.

        A member whose own data is cut short still fails, when it is read.
        """
        try:
            return super().next()
        except tarfile.ReadError as error:
            if str(error) != "unexpected end of data":
                raise
            return None


class Archive:
    """An archive in a temporary file, which lasts as long as its request."""

    def __init__(self, reactor: Reactor, file: IO[bytes]) -> None:
        self._reactor = reactor
        self._file = file

    @classmethod
    async def receive(cls, reactor: Reactor, request: Request, body: Body) -> "Archive":
        file = request.scope.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            async for chunk in chunks(body):
                await in_thread(reactor, file.write, chunk)
        except ConnectionError:
            raise
        except OSError as error:
            raise HttpError(507, f"cannot keep the archive: {error.strerror}") from None
        return cls(reactor, file)

    async def unchanged(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while chunk := await in_thread(self._reactor, self._file.read, CHUNK):
            yield chunk

    async def dockerfile(self, path: str) -> tuple[str, str]:
        """Return the Dockerfile's path and its text."""
        paths = [_normal(path)] if path not in ("", "Dockerfile") else ["Dockerfile", "dockerfile"]

        def read() -> tuple[str, str]:
            with self._open("the build's context is not a tar archive") as archive:
                members = {_normal(member.name): member for member in archive}
                for each in filter(members.__contains__, paths):
                    with contextlib.suppress(KeyError):  # It is a link that leads nowhere.
                        return each, _text_of(archive, members[each]).decode("utf-8-sig", "replace")
            raise StowerError(f"Cannot locate specified Dockerfile: {paths[0][:300]}")

        return await in_thread(self._reactor, read)

    def with_dockerfile(self, path: str, text: str) -> AsyncIterator[bytes]:
        """The Dockerfile comes last, so that no other member can take its place."""

        def parts() -> Iterator[bytes]:
            with self._open("the build's context is not a tar archive") as archive:
                for member in archive:
                    if _normal(member.name) != path:
                        yield from _copied(archive, member)
            yield from _written(tarfile.TarInfo(path), text.encode())

        return self._stream(parts())

    async def image_names(self) -> list[str]:
        """Return every name in every list of images, since a link could make any list count."""
        names: set[str] = set()

        def note(name: str) -> str:
            names.add(name)
            return name

        def read() -> None:
            with self._open("it is not an archive that `docker save` wrote") as archive:
                lists = [_renamed(archive, member, note) for member in archive if _is_list(member)]
                if not lists:
                    raise ValueError("it lists no images")

        await in_thread(self._reactor, read)
        return sorted(names)

    def with_image_names(self, names: Mapping[str, str]) -> AsyncIterator[bytes]:
        """`names` has the new name for each of `image_names`."""

        def parts() -> Iterator[bytes]:
            with self._open("it is not an archive that `docker save` wrote") as archive:
                for member in archive:
                    if _is_list(member):
                        yield from _written(member, _renamed(archive, member, names.__getitem__))
                    else:
                        yield from _copied(archive, member)

        return self._stream(parts())

    @contextlib.contextmanager
    def _open(self, complaint: str) -> Iterator[tarfile.TarFile]:
        self._file.seek(0)
        try:
            with _TarFile.open(fileobj=self._file) as archive:
                yield archive
        except (*_DAMAGE, ValueError, TypeError, AttributeError) as error:
            cause = str(error).partition(":\n")[0]
            raise StowerError(f"{complaint}: {cause}") from None

    async def _stream(self, parts: Iterator[bytes]) -> AsyncIterator[bytes]:
        def next_chunk() -> bytes:
            chunk = bytearray()
            while len(chunk) < CHUNK and (part := next(parts, None)) is not None:
                chunk += part
            return bytes(chunk)

        while chunk := await in_thread(self._reactor, next_chunk):
            yield chunk
        yield bytes(2 * tarfile.BLOCKSIZE)


def _normal(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


def _is_list(member: tarfile.TarInfo) -> bool:
    return posixpath.basename(_normal(member.name)) in _LISTS


def _text_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    if file is None or len(text := file.read(_LARGEST_TEXT + 1)) > _LARGEST_TEXT:
        raise StowerError(f"the archive's {member.name[:300]} is not a file of up to 1 MiB")
    return text


def _renamed(
    archive: tarfile.TarFile, member: tarfile.TarInfo, rename: Callable[[str], str]
) -> bytes:
    """Return a list of images with each name changed. An engine reads keys in any letter case."""

    def changed(entry: dict[str, Any]) -> dict[str, Any]:
        for key in entry:
            if key.casefold() == "repotags" and entry[key]:
                entry[key] = [rename(name.strip()) for name in entry[key]]
        other = entry.pop(_OCI_NAME, "")  # `docker save` writes only the tag here.
        if name := entry.get(_IMAGE_NAME) or (other if ":" in other or "/" in other else ""):
            entry[_IMAGE_NAME] = rename(name.strip())
        if other and name:
            entry[_OCI_NAME] = entry[_IMAGE_NAME].rpartition(":")[2]
        return entry

    if not member.isreg():
        raise ValueError(f"its {member.name[:300]} is not a plain file")
    if not _normal(member.name).endswith("repositories"):
        return json.dumps(json.loads(_text_of(archive, member), object_hook=changed)).encode()
    repositories: dict[str, dict[str, str]] = {}
    for repository, tags in json.loads(_text_of(archive, member)).items():
        for tag, layer in tags.items():
            repository_now, _, tag_now = rename(f"{repository}:{tag}").rpartition(":")
            repositories.setdefault(repository_now, {})[tag_now] = layer
    return json.dumps(repositories).encode()


def _header(member: tarfile.TarInfo) -> bytes:
    """Write a header afresh, so that an engine cannot read it otherwise than it was read here."""
    header = copy.copy(member)
    if member.isreg():
        header.type = tarfile.REGTYPE
    else:
        header.size = 0
    header.pax_headers = {
        k: v for k, v in member.pax_headers.items() if k.startswith("SCHILY.xattr.")
    }
    return header.tobuf(tarfile.PAX_FORMAT)


def _copied(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    if member.type not in tarfile.SUPPORTED_TYPES:
        raise ValueError(f"{member.name[:300]} is of an unknown type")
    yield _header(member)
    if member.isreg() and (file := archive.extractfile(member)):
        while chunk := file.read(CHUNK):
            yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def _written(member: tarfile.TarInfo, content: bytes) -> Iterator[bytes]:
    header = copy.copy(member)
    header.size = len(content)
    yield _header(header) + content + bytes(-len(content) % tarfile.BLOCKSIZE)
