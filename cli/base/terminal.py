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

from stower.common.api.client import ClientSocket
from stower.common.docker.frames import STDOUT, read_marked
from stower.common.errors import StowerError


def copy_output(chunks: Iterable[bytes]) -> None:
    """Print the answer to a request with `mark_end=1`. Raise if the output is incomplete."""
    for stream, data in read_marked(chunks):
        target = sys.stdout.buffer if stream == STDOUT else sys.stderr.buffer
        try:
            target.write(data)
            target.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            # Python would flush the buffer again at its exit, and print a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
            raise StowerError(f"cannot write the output: {error.strerror}") from None


def copy_both_ways(
    stream: ClientSocket, with_stdin: bool, is_tty: bool, resize: Callable[[int, int], object]
) -> None:
    """Copy input and output until the output ends. Raise if the output is incomplete."""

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
        copy_output(iter(lambda: stream.recv(1 << 20), b""))


def _copy_input(stream: ClientSocket) -> None:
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
