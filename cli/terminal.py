"""Connects this process's standard streams to a container's."""

import contextlib
import os
import signal
import socket
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterable, Iterator

from stower.common.api import Wire
from stower.common.frames import END, STDOUT, Unframer


def copy_output(chunks: Iterable[bytes], is_tty: bool) -> bool:
    """Return whether its end was marked."""
    unframer = Unframer()
    for chunk in chunks:
        for stream, data in [(STDOUT, chunk)] if is_tty else unframer.feed(chunk):
            if stream == END:
                return True
            target = sys.stdout.buffer if stream == STDOUT else sys.stderr.buffer
            target.write(data)
            target.flush()
    return False


def converse(
    stream: Wire, with_stdin: bool, is_tty: bool, resize: Callable[[int, int], object]
) -> bool:
    """Copy both ways until the output ends. Return whether its end was marked."""

    def received() -> Iterator[bytes]:
        with contextlib.suppress(ConnectionResetError):
            while data := stream.recv(1 << 20):
                yield data

    def follow_size(*_: object) -> None:
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size()
            resize(lines, columns)

    if with_stdin:
        threading.Thread(target=_copy_input, args=(stream,), daemon=True).start()
    if is_tty:
        signal.signal(signal.SIGWINCH, follow_size)
        follow_size()
    with _raw_terminal() if with_stdin and is_tty else contextlib.nullcontext():
        return copy_output(received(), is_tty)


def _copy_input(stream: Wire) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 20):
            stream.sendall(data)
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
