"""One run of a process, from its start until its exit status is on disk."""

import contextlib
import fcntl
import json
import os
import threading
import time

from stower.executor.keeper.child import Child, StartError
from stower.executor.keeper.commands import CommandSocket
from stower.executor.keeper.log import Log, record_output
from stower.executor.keeper.orphans import JOB_VARIABLE, Orphans

_STATE_BYTES = 256


class AlreadyRunning(Exception):
    """The keeper of an earlier executor has started this process."""


class Run:
    """`resources` gets all that the run opens. Close it when the run is over, or has failed."""

    def __init__(
        self, path: str, env: dict[str, str], orphans: Orphans, resources: contextlib.ExitStack
    ) -> None:
        # A descriptor keeps meaning this folder, even if another takes its name. It also makes
        # the path short enough for a socket.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        resources.callback(os.close, descriptor)
        self._folder = f"/proc/self/fd/{descriptor}"
        self._ended = threading.Event()
        self._lock(resources)
        with open(f"{self._folder}/spec.json", encoding="utf-8") as file:
            spec = json.load(file)
        self._commands = resources.enter_context(contextlib.closing(CommandSocket(self._folder)))
        # The lock goes before the socket closes, since the executor may then start the next run.
        resources.callback(fcntl.flock, self._lock_file, fcntl.LOCK_UN)
        log = resources.enter_context(contextlib.closing(Log(self._folder, self._ended)))
        job = spec["container"]
        orphans.run_begins(job)
        resources.callback(orphans.run_ended, job)
        env = env | {JOB_VARIABLE: job}
        self.child = resources.enter_context(contextlib.closing(Child(spec, env)))
        self._state = {"started_at": self.child.started_at, "pid": self.child.pid}
        arguments = (self.child.outputs, log, self._ended)
        self._recorder = threading.Thread(target=record_output, args=arguments)
        try:
            self._save(self._state)
            self._draft({})
            self._commands.serve(self.child, log)
            self._recorder.start()
        except (OSError, RuntimeError) as error:
            message = f"it was started, and killed because that could not be recorded: {error}"
            raise StartError(message) from None

    def finish(self) -> None:
        """Return once the process has ended, and its output and exit status are recorded."""
        exit_code = self.child.wait()
        self._ended.set()
        self._recorder.join()
        state = {**self._state, "exit_code": exit_code, "finished_at": time.time()}
        while os.path.exists(f"{self._folder}/lock"):  # Otherwise the folder has been removed.
            with contextlib.suppress(OSError):
                return self._save(state)
            time.sleep(1)
        return None

    def _lock(self, resources: contextlib.ExitStack) -> None:
        self._lock_file = os.open(f"{self._folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        resources.callback(os.close, self._lock_file)
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyRunning from None

    def _draft(self, state: dict[str, float]) -> None:
        """Overwrite state.new in place, so that an existing draft needs no more disk space."""
        draft = os.open(f"{self._folder}/state.new", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(draft, "wb") as file:
            file.write(json.dumps(state).ljust(_STATE_BYTES).encode())
            file.flush()
            if state:
                os.fsync(draft)

    def _save(self, state: dict[str, float]) -> None:
        self._draft(state)
        os.replace(f"{self._folder}/state.new", f"{self._folder}/state.json")
