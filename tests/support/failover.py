"""Two hosts with a master and a framework each, PostgreSQL, two nodes, and ways to break them."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from stower.common.api.client import Api, ApiError
from tests.support.chaos import patiently
from tests.support.cluster import Cluster, processes_in
from tests.support.network import Network
from tests.support.postgres import Postgres
from tests.support.tools import environment, run, until

PORTS = {"master": 5050, "framework": 2376}


class Standbys:
    """The thread that enters it is on its network."""

    used, nodes, names, inspect = Cluster.used, Cluster.nodes, Cluster.names, Cluster.inspect

    def __init__(self, lease, engine="none"):
        self._engines = {"n1": engine, "n2": "none"}
        self.lease = lease
        self.folder = Path(tempfile.mkdtemp(prefix="standbys-"))
        self.processes = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.folder)
            self.network = stack.enter_context(Network())
            self.hosts = [self.network.add(1), self.network.add(2)]
            self.postgres = stack.enter_context(Postgres(self.network.switch))
            stack.enter_context(self.network.switch.entered())
            stack.callback(self._end_all)
            self._start_all()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start_all(self):
        first, second = (self.folder / host.address for host in self.hosts)
        addresses = ",".join(host.address for host in self.hosts)
        options = [f"--store={self.postgres.new_database()}", f"--lease={self.lease}"]
        run("stower", "init", "--dir", first, "--address", addresses, *options)
        shutil.copytree(first, second)
        for host in self.hosts:
            for role in PORTS:
                self.start(host, role)
        token = run("stower", "token", "--dir", first).stdout.strip()
        for name, engine in self._engines.items():
            node = [f"--name={name}", "--cpus=2", f"--engine={engine}", "--allow-host"]
            self._spawn(
                name,
                [],
                "executor",
                self.folder / name,
                f"--join={addresses}",
                f"--token={token}",
                *node,
            )
        run("stower", "user", "add", "ann", "--dir", first, "--out", self.folder / "ann")
        self.api = Api(f"tcp://{addresses}", self.lease / 2, self.folder / "ann")
        until(lambda: len(patiently(self.nodes)) == 2)

    def start(self, host, role):
        options = ["--allow=host-processes"] if role == "framework" else []
        self._spawn((host, role), host.inside, role, self.folder / host.address, *options)

    def _spawn(self, key, prefix, role, folder, *options):
        with (self.folder / f"{folder.name}-{role}.log").open("ab") as log:
            command = [*prefix, "stower", role, f"--dir={folder}", *options]
            self.processes[key] = subprocess.Popen(command, env=environment(), stderr=log)

    def _end_all(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
        for process in processes_in(self.folder):
            process.kill()
        self.logs = {path.name: path.read_text() for path in sorted(self.folder.glob("*.log"))}
        print(*(f"{name}\n{text[-3000:]}" for name, text in self.logs.items()), sep="\n")

    def leader(self, role):
        def listens(host):
            with (
                contextlib.suppress(OSError),
                socket.create_connection((host.address, PORTS[role]), 0.2),
            ):
                return True

        return until(lambda: len(found := list(filter(listens, self.hosts))) == 1 and found[0])

    def run_one(self, name, *command, image="host"):
        """Return once it has started, through any failover."""
        config = {"Image": image, "Cmd": command, "HostConfig": {"NanoCpus": 10**7}}
        with contextlib.suppress(ApiError):  # The conflict with our own first attempt.
            patiently(lambda: self.api.call("POST", "/containers/create", config, name=name))

        def has_started():
            found = self.inspect(name)
            if found["Stower"]["Phase"] == "created":
                self.api.call("POST", f"/containers/{name}/start")
            return found["Stower"]["Phase"] in ("running", "exited")

        until(lambda: patiently(has_started))

    def wait_for_standbys(self):
        def stands_by(host, role):
            lines = (self.folder / f"{host.address}-{role}.log").read_text().splitlines()
            return host is self.leader(role) or (lines and "standby" in lines[-1])

        until(lambda: all(stands_by(host, role) for host in self.hosts for role in PORTS))

    @contextlib.contextmanager
    def broken(self, how, role):
        """The fault lasts as long as the block."""
        host = self.leader(role)
        process = self.processes[host, role]
        if how == "kill":
            process.kill()
            process.wait()
            yield
            self.start(host, role)
        elif how == "pause":
            process.send_signal(signal.SIGSTOP)
            yield
            process.send_signal(signal.SIGCONT)
        elif how == "partition":
            with self.network.cut_off(host):
                yield
        else:
            self.postgres.control("stop", "--mode=immediate")
            if how == "database outage":
                time.sleep(1.2 * self.lease)  # The fault itself: every lease runs out.
            self.postgres.control("start")
            yield
