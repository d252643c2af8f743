"""A real master and framework over emulated nodes."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks import load
from stower.common.api.client import Api
from tests.support.chaos import patiently
from tests.support.tools import ROOT, environment, until

DAEMONS = ("master", "framework")


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def config(cpus=1):
    return {"Image": "host", "Cmd": ["true"], "HostConfig": {"NanoCpus": cpus * 10**9}}


def run_one(client, name, cpus=1):
    """The start is answered when it runs, or when it is known to have no room."""
    client.call("POST", f"/containers/create?name={name}", config(cpus))
    client.call("POST", f"/containers/{name}/start")


class LargeCluster:
    def __init__(self, nodes, cpus, store="sqlite"):
        self._env = environment(STOWER_CLUSTER_STORE=store)
        self.folder = Path(tempfile.mkdtemp(prefix="large-"))
        self.api = Api(f"unix://{self.folder}/docker.sock")
        self.processes = {}
        self._size, self._nodes = (nodes, cpus), 0

    def __enter__(self):
        self.start()
        self.add_fleet("node", *self._size)
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)
        shutil.rmtree(self.folder)

    def start(self):
        for role in ("master", "framework"):
            self._spawn(role, "stower.cli", role, "--dir", self.folder)

    def restart_master(self):
        self.kill("master")
        until(lambda: self.api.call("GET", "/info")["Warnings"])
        self._spawn("master", "stower.cli", "master", "--dir", self.folder)
        self.wait_for_nodes()

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def wait_for_nodes(self):
        def ready():
            status = dict(patiently(lambda: self.api.call("GET", "/info"))["DriverStatus"])
            return status["Ready nodes"] == str(self._nodes)

        until(ready, seconds=120, pause=0.05)

    def running(self):
        return self.api.call("GET", "/info")["ContainersRunning"]

    def memory(self):
        return sum(self.processes[role].memory_info().rss for role in DAEMONS)

    def connect(self):
        return load.Client.unix(self.folder / "docker.sock")

    def run_one_by_one(self, count, clients):
        load.from_clients(self.connect, lambda client, n: run_one(client, f"c{n}"), count, clients)

    def run_arrays(self, count):
        """Return when all of them run."""

        def submit(client, number):
            client.call("POST", f"/stower/v1/arrays?name=a{number}&count={load.ARRAY}", config())

        load.from_clients(self.connect, submit, count // load.ARRAY)
        until(lambda: self.running() >= count, seconds=200)

    def add_fleet(self, name, nodes, cpus):
        self._spawn(name, "benchmarks.fleet", self.folder, name, nodes, cpus)
        self._nodes += nodes
        self.wait_for_nodes()

    def _spawn(self, name, module, *arguments):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            self.processes[name] = psutil.Popen(
                command, env=self._env, cwd=ROOT, stdin=subprocess.DEVNULL, stderr=log
            )
