"""The processes that stand-ins for other clusters' nodes run. There is no container around them."""

import contextlib
import os
import signal
import subprocess
import threading

IMAGE = "busybox"  # The only one that they can "pull".
# An image has no folder on its path that cannot be searched.
PATH = os.pathsep.join(folder for folder in os.get_exec_path() if os.access(folder, os.X_OK))


class Workload:
    def __init__(self, argv, env, **streams):
        """Raises OSError if there is no such program."""
        self.process = subprocess.Popen(
            argv,
            env={"PATH": PATH} | env,
            start_new_session=True,
            bufsize=0,
            **streams,
        )
        self._timers = []

    def stop(self, grace):
        self.signal(signal.SIGTERM if grace else signal.SIGKILL)
        timer = threading.Timer(min(grace, 3600), self.signal, [signal.SIGKILL])
        timer.daemon = True
        timer.start()
        self._timers.append(timer)

    def signal(self, number):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def poll(self):
        """Its wait status as `subprocess` gives it, once it has ended."""
        if (status := self.process.poll()) is not None:
            for timer in self._timers:
                timer.cancel()
        return status

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.poll()
