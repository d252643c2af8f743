"""The parent of one host process. It outlives the executor, and records output and exit status.

It is run as a script, with a folder as its argument, and imports little so that it starts fast.

    spec.json    what to run (written by the executor)
    state.json   the latest run: started_at, pid, and exit_code and finished_at once it has ended
    log.N        output, in records of stream, time and length; `journal.py` reads them
    lock         held for as long as this process lives
    sock         takes one line with a command, and closes when the run has ended:
                     watch          sends a byte after new output
                     hold           sends nothing
                     signal N       signals the process group
                     resize H W     resizes the terminal
                     stdin ONCE     copies the rest to stdin, and closes that after it if ONCE is 1

A failure to start is printed, and the shim closes its output once the outcome is known.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import termios
import threading
import time

RECORD = struct.Struct(">BdI")
OWN_FAILURE = "cannot start a host process"  # Nothing has run, and the node is to blame.
SEGMENT_BYTES = 16 << 20
SEGMENTS_KEPT = 4
_STATE_BYTES = 256
_LINGER_SECONDS = 0.2  # For output from a process that left the group and still holds the pipe.


def segments(folder: str) -> list[int]:
    return sorted(int(name[4:]) for name in os.listdir(folder) if name.startswith("log."))


class Log:
    def __init__(self) -> None:
        self.watchers: list[socket.socket] = []
        self._number = max(segments("."), default=0)
        self._rotate()  # A run has segments of its own, in case the last one ended mid-record.
        self.first = self._number

    def _rotate(self) -> None:
        self._file = os.open(f"log.{self._number + 1}", os.O_WRONLY | os.O_CREAT, 0o600)
        self._number, self._size = self._number + 1, 0
        kept = 0
        for number in reversed(segments(".")):
            if kept < SEGMENT_BYTES * (SEGMENTS_KEPT - 1):
                kept += os.stat(f"log.{number}").st_size
            else:
                self._discard_up_to(number)
                return

    def _discard_up_to(self, last: int) -> None:
        for number in segments("."):
            with open(f"log.{number}", "rb") as old:
                try:
                    fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return  # A reader has got this far, and loses nothing.
                os.unlink(old.name)
            if number == last:
                return

    def append(self, stream: int, data: bytes) -> None:
        record = RECORD.pack(stream, time.time(), len(data)) + data
        with contextlib.suppress(OSError):  # A full disk costs output, not the process.
            if self._size >= SEGMENT_BYTES:
                full = self._file
                self._rotate()
                os.close(full)
            if os.pwrite(self._file, record, self._size) == len(record):
                self._size += len(record)
            else:
                os.ftruncate(self._file, self._size)
        for watcher in list(self.watchers):
            try:
                watcher.send(b".", socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            except OSError:
                self.watchers.remove(watcher)


class Child:
    """The process, in a session of its own, and our ends of its standard streams."""

    def __init__(self, argv: list[str], env: dict[str, str], cwd: str, tty: bool, stdin: bool):
        self.tty = tty
        self.stdin: int | None
        if tty:
            self.stdin, terminal = os.openpty()
            self.outputs, theirs = {self.stdin: 1}, [terminal] * 3
        else:
            source, self.stdin = os.pipe() if stdin else (os.open(os.devnull, os.O_RDONLY), None)
            (out, their_out), (err, their_err) = os.pipe(), os.pipe()
            self.outputs, theirs = {out: 1, err: 2}, [source, their_out, their_err]
        complaints, complain = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._become(argv, env, cwd, theirs)
            except (OSError, ValueError) as error:
                os.write(complain, _explain(error, argv[0], env, cwd).encode(errors="replace"))
            os._exit(127)
        for descriptor in {*theirs, complain}:
            os.close(descriptor)
        if complaint := os.read(complaints, 4096):
            sys.exit(complaint.decode(errors="replace"))

    def _become(self, argv: list[str], env: dict[str, str], cwd: str, streams: list[int]) -> None:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if self.tty:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for ignored in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
            signal.SIGINT,
            signal.SIGQUIT,
            signal.SIGHUP,
        ):
            signal.signal(ignored, signal.SIG_DFL)
        os.chdir(cwd)
        os.execvpe(argv[0], argv, env)

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    def resize(self, lines: int = 0, columns: int = 0, *_: object) -> None:
        if self.tty and self.stdin is not None:
            with contextlib.suppress(struct.error):
                fcntl.ioctl(self.stdin, termios.TIOCSWINSZ, struct.pack("HHxxxx", lines, columns))

    def wait(self) -> int:
        """Wait for the process, and kill its group while its id cannot yet be reused."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        self.signal(signal.SIGKILL)
        return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)


def _explain(error: Exception, program: str, env: dict[str, str], cwd: str) -> str:
    """In an engine's words, from which Docker's clients derive their exit status."""
    if isinstance(error, OSError) and error.filename == cwd:
        return f"cannot enter the working directory {cwd!r}: {error.strerror}"
    # The error may be that of a folder on the path which cannot be searched.
    found = any(os.path.exists(os.path.join(each, program)) for each in os.get_exec_path(env))
    if "/" not in program and (isinstance(error, FileNotFoundError) or not found):
        return f'exec: "{program}": executable file not found in $PATH'
    cause = error.strerror if isinstance(error, OSError) else error
    return f'exec: "{program}": {str(cause).lower()}'


def _record_output(child: Child, log: Log, ended: threading.Event) -> None:
    outputs, deadline = dict(child.outputs), None
    while outputs:
        if ended.is_set() and deadline is None:
            deadline = time.monotonic() + _LINGER_SECONDS
        ready = select.select(outputs, [], [], _LINGER_SECONDS if deadline else 1.0)[0]
        for descriptor in ready:
            try:
                data = os.read(descriptor, 1 << 20)
            except OSError:  # That is how a terminal ends.
                data = b""
            if data:
                log.append(outputs[descriptor], data)
            else:
                del outputs[descriptor]
        if deadline is not None and time.monotonic() > deadline:
            return


def _serve(client: socket.socket, child: Child, log: Log) -> None:
    with contextlib.suppress(OSError, ValueError), client, client.makefile("rb") as reader:
        command, *words = reader.readline().split()
        numbers = [int(word) for word in words]
        if command == b"signal":
            child.signal(*numbers)
        elif command == b"resize":
            child.resize(*numbers)
        elif command == b"stdin" and (stdin := child.stdin) is not None:
            while data := reader.read1(1 << 20):
                while data:
                    data = data[os.write(stdin, data) :]
            if numbers[0] and not child.tty and child.stdin is not None:
                child.stdin = None
                os.close(stdin)
        elif command in (b"watch", b"hold"):
            if command == b"watch":
                log.watchers.append(client)
                client.send(b".")
            reader.read()


def _accept(listener: socket.socket, child: Child, log: Log) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_serve, args=(client, child, log), daemon=True).start()


def _draft(state: dict[str, float]) -> None:
    """Written over in place, so that one which is there already needs no more of the disk."""
    with open(os.open("state.new", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(json.dumps(state).ljust(_STATE_BYTES))
        file.flush()
        if state:
            os.fsync(file.fileno())


def _save(state: dict[str, float]) -> None:
    _draft(state)
    os.replace("state.new", "state.json")


def _save_patiently(state: dict[str, float]) -> None:
    """An exit status is kept until it can be written, or the folder has been removed."""
    while os.path.exists("lock"):
        with contextlib.suppress(OSError):
            return _save(state)
        time.sleep(1)
    return None


def main(folder: str) -> None:
    os.setsid()
    os.chdir(folder)
    lock = os.open("lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # It is running, which is what was asked for.
    with open("spec.json", encoding="utf-8") as file:
        spec = json.load(file)
    with contextlib.suppress(FileNotFoundError):
        os.unlink("sock")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("sock")
    listener.listen(128)
    log = Log()
    started_at = time.time()
    child = Child(spec["argv"], spec["env"], spec["cwd"], spec["tty"], spec["stdin"])
    child.resize(*spec["size"])
    state = {"started_at": started_at, "pid": child.pid, "first_segment": log.first}
    try:
        _save(state)
        _draft({})
    except OSError as error:
        child.signal(signal.SIGKILL)
        sys.exit(f"it was started, and killed because that could not be recorded: {error}")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    signal.signal(signal.SIGTERM, lambda number, _: child.signal(number))
    ended = threading.Event()
    recorder = threading.Thread(target=_record_output, args=(child, log, ended))
    recorder.start()
    threading.Thread(target=_accept, args=(listener, child, log), daemon=True).start()
    exit_code = child.wait()
    ended.set()
    recorder.join()
    _save_patiently({**state, "exit_code": exit_code, "finished_at": time.time()})
    os.close(lock)
    os._exit(0)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as failure:
        sys.exit(f"{OWN_FAILURE}: {failure}")
