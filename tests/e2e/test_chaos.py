"""Real processes under load, killed, paused and cut off from each other."""

import contextlib
import os
import secrets
import signal

import pytest

from tests.support import chaos
from tests.support.chaos import IMPATIENT
from tests.support.tools import missing, program, run, until


def test_jobs_through_kills_and_pauses(start_cluster):
    chaos.kill_and_pause(start_cluster("count=3,cpus=1", options=IMPATIENT), count=240, kills=16)


class Remote:
    """A node in a network namespace of its own, whose streams cross a veth pair to the master's.

    Stower speaks over Unix sockets, so socat carries them over TCP at each end.
    """

    def __init__(self, cluster, stack):
        self._cluster = cluster
        self._near, self._far = (f"stower-{secrets.token_hex(4)}" for _ in range(2))
        for namespace in (self._near, self._far):
            run("ip", "netns", "add", namespace)
            stack.callback(run, "ip", "netns", "delete", namespace)
        run(
            "ip",
            "-n",
            self._near,
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            self._far,
        )
        for namespace, address in ((self._near, "10.99.0.1/24"), (self._far, "10.99.0.2/24")):
            run("ip", "-n", namespace, "address", "add", address, "dev", "wire")
            run("ip", "-n", namespace, "link", "set", "wire", "up")
        folder = cluster.folder
        for namespace, *ends in (
            (self._near, "TCP-LISTEN:5050,fork,nodelay", f"UNIX-CONNECT:{folder}/master.sock"),
            (
                self._far,
                f"UNIX-LISTEN:{folder}/far.sock,fork",
                "TCP:10.99.0.1:5050,nodelay,connect-timeout=1",
            ),
        ):
            socat = cluster.background("setsid", *self._inside(namespace), "socat", *ends)
            stack.callback(os.killpg, socat.pid, signal.SIGKILL)
        options = [
            "--name=far",
            "--cpus=1",
            "--engine=none",
            "--allow-host",
            f"--master={folder}/far.sock",
        ]
        executor = cluster.background(
            *self._inside(self._far), "stower", "executor", "--dir", folder, *options
        )
        stack.callback(executor.wait)
        stack.callback(executor.send_signal, signal.SIGUSR1)
        until(lambda: self.state() == "ready")

    @staticmethod
    def _inside(namespace):
        return ["nsenter", f"--net=/run/netns/{namespace}"]

    def state(self):
        return self._cluster.nodes().get("far", {}).get("state")

    @contextlib.contextmanager
    def partitioned(self, hook="input"):
        """Drop all that comes to it, or with "output" all that it sends."""
        rules = (
            f"table inet cut {{ chain c {{ type filter hook {hook} priority 0; policy drop; }}; }}"
        )
        run(*self._inside(self._far), "nft", rules)
        until(lambda: self.state() == "unreachable")
        yield
        run(*self._inside(self._far), "nft", "flush ruleset")
        until(lambda: self.state() == "ready")


@pytest.fixture
def split(start_cluster):
    if os.geteuid() != 0:
        missing("root, to make network namespaces")
    for name in ("ip", "nft", "socat"):
        program(name)
    cluster = start_cluster("name=near,cpus=2", options=[*IMPATIENT, "--reschedule-after=1s"])
    with contextlib.ExitStack() as stack:
        yield cluster, Remote(cluster, stack)


def test_jobs_through_partitions(split):
    cluster, remote = split
    jobs, hooks = chaos.Jobs(cluster, 200), iter(["input", "output"])

    def strike():
        with remote.partitioned(next(hooks)):
            return True

    with chaos.strikes(jobs, 2, strike) as done:
        statuses = jobs.run()
    assert done == [True, True]
    jobs.check(statuses)


def test_a_partition_replaces_only_what_asked_for_it_and_the_stale_copy_is_stopped(split):
    cluster, remote = split
    for name, policy in (("moves", "on-node-failure"), ("stays", "no")):
        cluster.stower("run", "-d", "--name", name, "--reschedule", policy, "host", "sleep", "99")
    stale, stays = (cluster.inspect(name)["State"]["Pid"] for name in ("moves", "stays"))
    assert cluster.nodes()["far"]["containers"] == 2
    with remote.partitioned():
        until(
            lambda: (
                cluster.inspect("moves")["Node"]["Name"] == "near"
                and cluster.state("moves") == "running"
            )
        )
        assert "(far is unreachable)" in cluster.stower("ps", "-f", "name=stays").stdout
        assert os.path.exists(f"/proc/{stale}")
    until(lambda: not os.path.exists(f"/proc/{stale}") and cluster.used() == 0.2)
    assert (sorted(cluster.names()), cluster.inspect("stays")["State"]["Pid"]) == (
        ["moves", "stays"],
        stays,
    )
