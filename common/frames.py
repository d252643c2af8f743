"""Docker's framing of output without a TTY: a stream's number and a length before each piece."""

import struct
from collections.abc import Iterator

STDOUT, STDERR = 1, 2
END = 255  # Our own, sent only to a client that asks: a cut connection looks like any other end.
_HEADER = struct.Struct(">B3xI")


def frame(stream: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, len(data)) + data


class Unframer:
    """Takes framed bytes in pieces of any size, and holds back no more than a header."""

    def __init__(self) -> None:
        self._header = b""
        self._stream = 0
        self._left = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < len(data):
            piece = data[at : at + (self._left or _HEADER.size - len(self._header))]
            at += len(piece)
            if self._left:
                self._left -= len(piece)
                yield self._stream, piece
                continue
            self._header += piece
            if len(self._header) == _HEADER.size:
                self._stream, self._left = _HEADER.unpack(self._header)
                self._header = b""
