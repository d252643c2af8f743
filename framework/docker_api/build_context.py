"""Finds the images that a build starts from, so that it can be sent to a node that has them."""

import json
import posixpath
import re
import string
import tarfile
import tempfile
from collections.abc import AsyncIterator
from typing import IO

from stower.common.http.connection import CHUNK
from stower.common.http.exchange import HttpError, Request, chunks
from stower.common.waiting import Reactor, in_thread

_LARGEST_DOCKERFILE = 1 << 20


async def spool(reactor: Reactor, request: Request) -> list[str]:
    """Keep the request's body in a temporary file, to be sent on from there. Return its bases."""
    file = request.scope.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    try:
        async for chunk in chunks(request.body):
            await in_thread(reactor, file.write, chunk)
        text = await in_thread(reactor, _dockerfile, file, request.text("dockerfile"))
    except ConnectionError:
        raise
    except OSError as error:
        raise HttpError(507, f"cannot keep the build's context: {error.strerror}") from None

    async def again() -> AsyncIterator[bytes]:
        file.seek(0)
        while chunk := await in_thread(reactor, file.read, CHUNK):
            yield chunk

    request.body = again()
    try:
        arguments = {k: v for k, v in json.loads(request.text("buildargs")).items() if v}
    except (ValueError, AttributeError):
        arguments = {}
    return base_images(text, arguments)


def _dockerfile(file: IO[bytes], name: str) -> str:
    """Empty if it cannot be found. The engine will say what is wrong, if anything is."""
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                wanted = posixpath.normpath(member.name) == posixpath.normpath(name or "Dockerfile")
                if wanted and member.isfile() and (content := archive.extractfile(member)):
                    return content.read(_LARGEST_DOCKERFILE).decode("utf-8-sig", "replace")
    except (tarfile.TarError, EOFError):
        pass
    return ""


def base_images(dockerfile: str, arguments: dict[str, str]) -> list[str]:
    """What FROM and COPY --from name. Earlier stages are among them, and are no images."""
    values: dict[str, str] = {}
    bases = []
    for line in re.sub(r"\\[ \t\r]*\n", " ", dockerfile).splitlines():
        word, *rest = line.split() or [""]
        if word.upper() == "ARG" and rest:
            name, _, default = rest[0].partition("=")
            values[name] = str(arguments.get(name, default.strip("\"'")))
        elif word.upper() == "FROM":
            bases += [each for each in rest if not each.startswith("--")][:1]
        elif word.upper() == "COPY":
            bases += [each.removeprefix("--from=") for each in rest if each.startswith("--from=")]
    named = (string.Template(base).safe_substitute(values) for base in bases)
    return list(dict.fromkeys(base for base in named if not base.isdecimal()))
