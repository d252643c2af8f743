"""Docker's framing of output without a TTY: a stream's number and a length before each piece."""

import struct
from collections.abc import Iterable, Iterator

from stower.common.errors import StowerError

STDOUT, STDERR = 1, 2
SYSTEM_ERROR = 3  # Docker's clients fail with the text of a frame on this stream.
# Stower's mark for the end of the output, since a cut connection looks like a normal end. It is
# sent only to a client that asks for it.
END = 255
# A client that asks for `resumable=1` gets the frames below too.
CURSOR = 254  # The output so far may be shown. With this text, a new request goes on from here.
NOTE = 253  # This is a message for the user, such as that the container runs again.
INTERRUPTED = 252  # Like SYSTEM_ERROR, for a failure that may pass.
STARTED = 251  # A run's output begins or goes on here, and its input is connected.
MEMBER = 250  # In the logs of several containers, the frames that follow are this member's.
_HEADER = struct.Struct(">B3xI")
_LARGEST_FRAME = 4 << 20  # No engine, keeper or driver writes a larger frame.
ROTATED_HEADER = "stower-log-rotated"  # A node says so that a log's oldest lines may be gone.


class IncompleteOutputError(StowerError):
    """A client did not get all of a container's output."""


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


class FrameAligner:
    """Takes framed bytes in pieces of any size, and passes on only whole frames."""

    def __init__(self) -> None:
        self._rest = b""

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._rest)

    def feed(self, data: bytes) -> bytes:
        data = self._rest + data
        end = 0
        while end + _HEADER.size <= len(data):
            _, length = _HEADER.unpack_from(data, end)
            if length > _LARGEST_FRAME:
                raise StowerError("its node sent output that is not in Docker's frames")
            if end + _HEADER.size + length > len(data):
                break
            end += _HEADER.size + length
        self._rest = data[end:]
        return data[:end]


def split_frames(whole: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the stream and the data of each frame, from what a `FrameAligner` has passed on."""
    at = 0
    while at < len(whole):
        stream, length = _HEADER.unpack_from(whole, at)
        at += _HEADER.size + length
        yield stream, whole[at - length : at]


def read_marked(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the output of a request with `mark_end=1`, by stream. Raise if it is incomplete."""
    unframer = Unframer()
    failure = b""
    try:
        for chunk in chunks:
            for stream, data in unframer.feed(chunk):
                if stream == END:
                    return
                if stream == SYSTEM_ERROR:
                    failure += data
                else:
                    yield stream, data
    except (OSError, StowerError):
        pass  # A broken connection is reported below, as a missing end mark.
    if failure:
        raise IncompleteOutputError(failure.decode(errors="replace"))
    raise IncompleteOutputError("the output is incomplete: the connection was cut")
