"""Takes the executor's requests, and gives each run a thread."""

import contextlib
import json
import os
import resource
import signal
import sys
import threading

from stower.executor.keeper import OWN_FAILURE, READY
from stower.executor.keeper.child import Child, StartError
from stower.executor.keeper.orphans import Orphans
from stower.executor.keeper.run import AlreadyRunning, Run

_STACK_BYTES = 256 << 10


class Keeper:
    def __init__(self) -> None:
        self._children: set[Child] = set()
        self._orphans = Orphans()
        self._answering = threading.Lock()

    def serve(self) -> None:
        """Return when the executor has gone. Python then waits for the threads of the runs."""
        self._answer(READY)
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):  # Otherwise the executor was killed while it wrote.
                number, folder, env = json.loads(line)
                try:
                    threading.Thread(target=self._keep, args=(number, folder, env)).start()
                except RuntimeError as error:
                    self._answer(number, f"{OWN_FAILURE}: {error}")

    def pass_on(self, number: int, _frame: object) -> None:
        for child in list(self._children):
            child.signal(number)

    def _keep(self, number: int, folder: str, env: dict[str, str]) -> None:
        failure = ""
        with contextlib.ExitStack() as resources:
            try:
                run = Run(folder, env, self._orphans, resources)
            except AlreadyRunning:
                pass
            except StartError as error:
                failure = str(error)
            except (OSError, ValueError) as error:
                failure = f"{OWN_FAILURE}: {error}"
            else:
                self._children.add(run.child)
                resources.callback(self._children.remove, run.child)
                self._answer(number)
                run.finish()
                return
        self._answer(number, failure)

    def _answer(self, number: int, failure: str = "") -> None:
        line = json.dumps([number, failure]).encode() + b"\n"
        with self._answering, contextlib.suppress(OSError):  # The executor may have gone.
            while line:
                line = line[os.write(sys.stdout.fileno(), line) :]


def main() -> None:
    os.setsid()
    os.chdir("/")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    threading.stack_size(_STACK_BYTES)
    keeper = Keeper()
    signal.signal(signal.SIGTERM, keeper.pass_on)
    keeper.serve()


if __name__ == "__main__":
    main()
