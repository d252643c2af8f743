"""A framework by itself, on a cluster of another kind."""

import contextlib
import shutil
import subprocess
import sys

from stower.common.errors import StowerError
from tests.support.cluster import Cluster
from tests.support.tools import program, until


class Framework(Cluster):
    def __init__(self, *options, **variables):
        super().__init__(options=options)
        del self.env["STOWER_MASTER"]
        self.env |= variables
        self.daemon = None

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        for process in (*self._background, self.daemon):
            with process:
                process.kill()
        log = self.log()
        shutil.rmtree(self.folder)
        print(log, file=sys.stderr)
        assert "Traceback" not in log and "Unhandled" not in log and "Unclosed" not in log, log

    def up(self, *options):
        command = [program("stower"), "framework", f"--dir={self.folder}", *self._options, *options]
        with (self.folder / "framework.log").open("ab") as log:
            self.daemon = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, stderr=log
            )
        until(lambda: self.daemon.poll() is not None or self.warnings() is not None)

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def log(self):
        return (self.folder / "framework.log").read_text()

    def warnings(self):
        with contextlib.suppress(StowerError):
            return " ".join(self.api.call("GET", "/info")["Warnings"])
        return None

    def connected(self):
        until(lambda: self.warnings() == "" or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.log()
        return self
