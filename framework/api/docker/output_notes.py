"""Messages of Stower's own, which a client shows among a container's output."""

from collections.abc import AsyncIterator

from stower.common.docker.frames import NOTE, ROTATED_HEADER, STDERR, frame
from stower.common.http.exchange import Body, Request, Response, chunks
from stower.common.text.units import printable
from stower.framework.api.translate import views
from stower.framework.core.model.container import ContainerView


def has_tty(container: ContainerView) -> bool:
    return bool(views.config_of(container).get("Tty"))


def note_for(request: Request, is_tty: bool, message: str) -> bytes:
    """Return a message of our own, in the form in which this client shows it."""
    if request.flag("resumable"):
        return frame(NOTE, printable(message).encode())
    text = f"stower: {printable(message)}".encode()
    if is_tty:
        return text + b"\r\n"
    return frame(STDERR, text + b"\n") if request.flag("stderr") else b""


def rotation_note(request: Request, container: ContainerView, log: Response) -> bytes:
    """Tell a client that has asked for all of a log if the log's start may be gone."""
    is_rotated = log.headers.pop(ROTATED_HEADER, "")
    has_start = request.text("tail").isdecimal() or request.text("since") not in ("", "0")
    if has_start or not is_rotated:
        return b""
    message = f"the log of {container.name} has been rotated, so its oldest lines may be gone"
    return note_for(request, has_tty(container), message)


async def between_notes(first: bytes, body: Body, last: bytes = b"") -> AsyncIterator[bytes]:
    yield first
    async for chunk in chunks(body):
        yield chunk
    yield last
