"""Attach and exec: Docker's streams on one side, and the API server's WebSocket on the other."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from stower.common.docker.failures import start_exit_code
from stower.common.docker.frames import STDERR, STDOUT, frame
from stower.common.runtime.waiting import spawn
from stower.common.text.units import harmless
from stower.framework.drivers.foreign.web import decode, guarded

_STDIN, _STATUS, _RESIZE, _CLOSE = 0, 3, 4, 255  # The first byte of a message names its channel.


class _Cause(msgspec.Struct):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct):
    causes: tuple[_Cause, ...] = ()


class _Status(msgspec.Struct):
    status: str = ""
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class Channels:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, tty: bool) -> None:
        self._socket = socket
        self._tty = tty
        self.exit_code: int | None = None

    def feed(self, scope: contextlib.ExitStack, source: AsyncIterator[bytes]) -> None:
        async def pass_on() -> None:
            with contextlib.suppress(ConnectionError):
                async for chunk in source:
                    await self._send(_STDIN, chunk)
                # Earlier versions of the protocol cannot signal the end of input.
                if self._socket.protocol == "v5.channel.k8s.io":
                    await self._send(_CLOSE, bytes([_STDIN]))

        scope.callback(spawn(pass_on()).cancel)

    async def resize(self, height: int, width: int) -> None:
        await self._send(_RESIZE, msgspec.json.encode({"Width": width, "Height": height}))

    async def output(self) -> AsyncIterator[bytes]:
        while (message := await guarded(self._socket.receive())).type is aiohttp.WSMsgType.BINARY:
            channel, data = message.data[:1], message.data[1:]
            if data and channel[0] in (STDOUT, STDERR):
                yield data if self._tty else frame(channel[0], data)
            elif data and channel[0] == _STATUS and (complaint := self._ended(data)):
                yield complaint if self._tty else frame(STDERR, complaint)

    def _ended(self, data: bytes) -> bytes:
        status = decode(data, _Status)
        codes = [each.message for each in status.details.causes if each.reason == "ExitCode"]
        if status.status == "Success" or (codes and codes[0].isdecimal()):
            self.exit_code = int(codes[0]) if codes else 0
            return b""
        self.exit_code = min(start_exit_code(status.message), 127)
        return f"{harmless(status.message)}\r\n".encode()

    async def _send(self, channel: int, data: bytes) -> None:
        await guarded(self._socket.send_bytes(bytes([channel]) + data))
