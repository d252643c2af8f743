"""A real image registry, which each of some engines reaches on its own loopback."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import bcrypt

from stower.common.config.paths import is_listening
from tests.support import forwarder
from tests.support.tools import program, until

USER, PASSWORD = "someone", "s3cret-pass"


class Registry:
    def __init__(self, engines, port, private=False):
        self.host = f"127.0.0.1:{port}"
        self._engines, self._port, self._private = engines, port, private
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        command = program("docker-registry")
        folder = self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"net": "unix", "addr": str(folder / "sock"), "secret": "none"},
        }
        if self._private:
            hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
            (folder / "users").write_text(f"{USER}:{hashed}\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
        (folder / "config.yml").write_text(json.dumps(config))
        with (folder / "log").open("wb") as log:
            inside = self._engines[0].inside
            self._start(
                [*inside, command, "serve", folder / "config.yml"],
                stdout=log,
                stderr=subprocess.DEVNULL,
            )
        until(lambda: is_listening(str(folder / "sock")))
        for engine in self._engines:
            script = [sys.executable, forwarder.__file__, str(self._port), folder / "sock"]
            assert self._start([*engine.inside, *script], stdout=subprocess.PIPE).stdout.readline()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.kill)
        return process

    def set_pace(self, seconds):
        (self.folder / "pace").write_text(str(seconds))

    def requests(self, beginning):
        return (self.folder / "log").read_text().count(f'"{beginning}')
