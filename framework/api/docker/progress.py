"""An engine's stream of progress for a pull, a push, a load or a build, on its way to a client."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from stower.common.docker.names import engine_name, with_given_images
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response, json_line, json_lines
from stower.framework.api.server.request_context import RequestContext

Message = dict[str, Any]


@dataclass(slots=True)
class Progress:
    """One request to a node, and what its stream has told so far."""

    context: RequestContext
    node: str
    response: Response
    failed: bool = False
    image_id: str = ""  # This is the image that was built or imported.
    loaded: list[str] = field(default_factory=list)  # These are names or ids.
    digest: str = ""  # The registry has the image that was pulled or pushed under this digest.

    @classmethod
    async def begin(cls, context: RequestContext, node: str, request: Request) -> "Progress":
        """A request that the engine refuses outright is raised, with its status."""
        try:
            return cls(context, node, await (await context.nodes.relay(node, request)).checked())
        except HttpError as error:
            raise HttpError(error.status, as_given(context, str(error))) from None

    async def messages(self) -> AsyncIterator[Message]:
        """At the end the node reports what it holds, so that a client can use the image at once."""
        async for message in json_lines(self.response.body):
            self._read(message)
            yield message
        await self.context.nodes.refresh(self.node)

    def _read(self, message: Message) -> None:
        status = message.get("status", "")
        self.failed = self.failed or "error" in message
        self.image_id = (message.get("aux") or {}).get("ID") or self.image_id
        if re.fullmatch("sha256:[0-9a-f]{64}", status):
            self.image_id = status
        self.loaded += re.findall(r"^Loaded image(?: ID)?: (\S+)", message.get("stream", ""))
        if match := re.match(r"(?:\S+: d|D)igest: (sha256:\w+)", status):
            self.digest = match[1]


def as_given(context: RequestContext, text: str) -> str:
    """Return an engine's text with the names that the caller has given to images and stages."""
    user = context.caller.name
    return with_given_images(user, text).replace(engine_name(user, ""), "")


def respond_with(context: RequestContext, messages: AsyncIterator[Message]) -> Response:
    """A failure on the way becomes the last message, as an engine's does."""

    def line(message: Message) -> bytes:
        return as_given(context, json_line(message)[:-1].decode()).encode() + b"\r\n"

    async def body() -> AsyncIterator[bytes]:
        try:
            async for message in messages:
                yield line(message)
        except (StowerError, ConnectionError) as error:
            yield line({"error": str(error), "errorDetail": {"message": str(error)}})

    return Response(200, body(), {"content-type": "application/json"})
