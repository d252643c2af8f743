"""One process, in a session of its own, and the keeper's ends of its standard streams."""

import contextlib
import fcntl
import os
import resource
import signal
import struct
import termios
import threading
import time
from typing import Any

# The keeper raises its own limit on open files, and gives each process the limit that it had.
_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
# One child is forked at a time, so that none inherits the ends of another child's pipes.
_forking = threading.Lock()


class StartError(Exception):
    """The process could not be started, through no fault of the node's."""


def set_priorities(pid: int, niceness: int, oom_score_adj: int) -> None:
    """Do as much as the kernel allows: only root may raise a priority."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.setpriority(os.PRIO_PROCESS, int(thread), niceness)
    # Where the kernel groups processes by session, only the group's niceness counts among jobs.
    for name, value in (("autogroup", niceness), ("oom_score_adj", oom_score_adj)):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "w") as file:
            file.write(str(value))


class Child:
    """Several threads use a child, and may still do so after `close`, which then has no effect."""

    def __init__(self, spec: dict[str, Any], env: dict[str, str]) -> None:
        self._tty: bool = spec["tty"]
        self._lock = threading.Lock()  # No descriptor or process id is used once it may be reused.
        self._is_closed = False
        self._stdin: int | None = None
        self.outputs: dict[int, int] = {}  # This has the stream of each descriptor.
        self.pid = 0
        self.started_at = 0.0
        try:
            self._start(spec, env)
        except (OSError, StartError):
            self.close()
            raise

    def _start(self, spec: dict[str, Any], env: dict[str, str]) -> None:
        with contextlib.ExitStack() as ours:
            with _forking, contextlib.ExitStack() as theirs:
                streams = self._open_streams(spec["stdin"], theirs)
                complaints, complain = os.pipe()
                ours.callback(os.close, complaints)
                theirs.callback(os.close, complain)
                self.resize(*spec["size"])
                # The executor knows an orphan by this time, so no wait may follow before the fork.
                self.started_at = time.time()
                self.pid = os.fork()
                if not self.pid:
                    try:
                        self._become(spec, env, streams)
                    except (OSError, ValueError) as error:
                        text = _explain(error, spec["argv"][0], env, spec["cwd"])
                        os.write(complain, text.encode(errors="replace"))
                    finally:
                        os._exit(127)
            if complaint := os.read(complaints, 4096):
                raise StartError(complaint.decode(errors="replace"))

    def _open_streams(self, has_stdin: bool, theirs: contextlib.ExitStack) -> list[int]:
        """Return the process's ends of its three streams, which `theirs` closes."""
        if self._tty:
            self._stdin, terminal = os.openpty()
            theirs.callback(os.close, terminal)
            self.outputs[os.dup(self._stdin)] = 1
            return [terminal] * 3
        if has_stdin:
            source, self._stdin = os.pipe()
        else:
            source = os.open(os.devnull, os.O_RDONLY)
        theirs.callback(os.close, source)
        streams = [source]
        for stream in (1, 2):
            our_end, their_end = os.pipe()
            self.outputs[our_end] = stream
            theirs.callback(os.close, their_end)
            streams.append(their_end)
        return streams

    def _become(self, spec: dict[str, Any], env: dict[str, str], streams: list[int]) -> None:
        os.setsid()
        set_priorities(os.getpid(), spec.get("niceness", 0), spec.get("oom_score_adj", 0))
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if self._tty:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for ignored in _IGNORED_SIGNALS:
            signal.signal(ignored, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
        os.chdir(spec["cwd"])
        os.execvpe(spec["argv"][0], spec["argv"], env)

    def signal(self, number: int, first_process_only: bool = False) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._is_closed:
                os.kill(self.pid if first_process_only else -self.pid, number)

    def resize(self, lines: int = 0, columns: int = 0, *_: object) -> None:
        with self._lock, contextlib.suppress(struct.error):
            if self._tty and self._stdin is not None:
                fcntl.ioctl(self._stdin, termios.TIOCSWINSZ, struct.pack("HHxxxx", lines, columns))

    def open_stdin(self) -> int | None:
        """Return a descriptor that is the caller's to close, or None if there is no input."""
        with self._lock:
            return None if self._stdin is None else os.dup(self._stdin)

    def end_stdin(self) -> None:
        """A terminal's input stays open."""
        with self._lock:
            if self._stdin is not None and not self._tty:
                os.close(self._stdin)
                self._stdin = None

    def wait(self) -> int:
        """Wait for the process, and kill its group while its id cannot yet be reused."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        self.signal(signal.SIGKILL)
        return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)

    def close(self) -> None:
        """Kill the process if it still runs. Nothing may read its outputs any more."""
        if self.pid:
            self.signal(signal.SIGKILL)
        with self._lock:
            self._is_closed = True
            for descriptor in (*self.outputs, self._stdin):
                if descriptor is not None:
                    os.close(descriptor)
            self._stdin = None
        if self.pid:
            os.waitpid(self.pid, 0)


def _explain(error: Exception, program: str, env: dict[str, str], cwd: str) -> str:
    """Word an error as an engine does, since Docker's clients derive their exit status from it."""
    if isinstance(error, OSError) and error.filename == cwd:
        return f"cannot enter the working directory {cwd!r}: {error.strerror}"
    # The error may come from a folder on the PATH that cannot be searched.
    found = any(os.path.exists(os.path.join(each, program)) for each in os.get_exec_path(env))
    if "/" not in program and (isinstance(error, FileNotFoundError) or not found):
        return f'exec: "{program}": executable file not found in $PATH'
    cause = error.strerror if isinstance(error, OSError) else error
    return f'exec: "{program}": {str(cause).lower()}'
