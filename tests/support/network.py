"""Hosts that are network namespaces, on a switch in one more. Nothing else can be reached."""

import contextlib
import ctypes
import os
import secrets

from tests.support.tools import missing, program, run

_CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address
        self.inside = ["nsenter", f"--net=/run/netns/{namespace}"]
        self.port = f"port{address.rpartition('.')[2]}"

    def ip(self, *commands):
        run(*self.inside, "ip", "-batch", "-", input="\n".join(commands))

    @contextlib.contextmanager
    def entered(self):
        """For this thread, and the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            _enter(here)
            try:
                yield
            finally:
                _enter(home)


def _enter(file):
    assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


class Network:
    """The switch is a host too, at 10.0.0.9."""

    def __enter__(self):
        if os.geteuid() != 0:
            missing("root, to make network namespaces")
        program("ip")
        self._made = []
        self.switch = Host(self._namespace(), "10.0.0.9")
        self.switch.ip(
            "link set lo up",
            "link add switch address 02:00:00:00:00:09 type bridge",
            "address add 10.0.0.9/24 dev switch",
            "link set switch up",
        )
        return self

    def __exit__(self, *_):
        for namespace in self._made:
            run("ip", "netns", "delete", namespace)

    def add(self, number, namespace=None):
        host = Host(namespace or self._namespace(), f"10.0.0.{number}")
        self.switch.ip(
            f"link add {host.port} type veth peer name eth0 netns {host.namespace}",
            f"link set {host.port} master switch up",
        )
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    @contextlib.contextmanager
    def cut_off(self, host):
        """Silently: no connection is closed."""
        self.switch.ip(f"link set {host.port} nomaster")
        try:
            yield
        finally:
            self.switch.ip(f"link set {host.port} master switch")

    def _namespace(self):
        name = f"stower-{secrets.token_hex(4)}"
        if run("ip", "netns", "add", name, status=None).returncode:
            missing("leave to make a network namespace")
        self._made.append(name)
        return name
