"""A real master and framework over emulated nodes."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from stower.common.api import Api
from tests.support.chaos import patiently
from tests.support.tools import ROOT, environment, until

CONFIG = {"Image": "host", "Cmd": ["true"], "HostConfig": {"NanoCpus": 10**9}}


class Client(http.client.HTTPConnection):
    """Keeps its connection, as Docker's clients do."""

    def __init__(self, folder):
        super().__init__("stower")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(str(folder / "docker.sock"))

    def call(self, method, path, body=None):
        self.request(method, path, body and json.dumps(body).encode())
        response = self.getresponse()
        data = response.read()
        assert response.status < 300, data
        return data

    def run(self, name):
        self.call("POST", f"/containers/create?name={name}", CONFIG)
        self.call("POST", f"/containers/{name}/start")


class LargeCluster:
    def __init__(self, nodes, cpus):
        self.folder = Path(tempfile.mkdtemp(prefix="large-"))
        self.api = Api(f"unix://{self.folder}/docker.sock")
        self.processes = {}
        self._nodes, self._cpus = nodes, cpus

    def __enter__(self):
        self.start()
        self._spawn("fleet", "benchmarks.fleet", self.folder, self._nodes, self._cpus)
        self.wait_for_nodes()
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)
        shutil.rmtree(self.folder)

    def start(self):
        for role in ("master", "framework"):
            self._spawn(role, "stower.cli", role, "--dir", self.folder)

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def wait_for_nodes(self):
        def ready():
            nodes = patiently(lambda: self.api.call("GET", "/stower/v1/nodes"))
            return sum(node["state"] == "ready" for node in nodes) == self._nodes

        until(ready, seconds=600, pause=0.25)

    def running(self):
        return self.api.call("GET", "/info")["ContainersRunning"]

    def memory(self):
        return sum(self.processes[role].memory_info().rss for role in ("master", "framework"))

    def run_one_by_one(self, count, clients):
        def work(first):
            client = Client(self.folder)
            for number in range(first, count, clients):
                client.run(f"c{number}")
            client.close()

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(work, range(clients)))

    def _spawn(self, name, module, *arguments):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            self.processes[name] = psutil.Popen(
                command, env=environment(), cwd=ROOT, stdin=subprocess.DEVNULL, stderr=log
            )
