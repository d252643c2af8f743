"""kube-scheduler, kube-apiserver and etcd, with nodes that are only objects."""

import contextlib
import json
import queue
import re
import socket
import ssl
import sys
import threading
import time

from benchmarks import load
from benchmarks.peers import answers, check_isolated
from tests.support.kubernetes.control import ADMIN, ControlPlane

_BOUND = "spec.nodeName%21%3D"
PODS = "/api/v1/namespaces/default/pods"


@contextlib.contextmanager
def control_plane():
    """With its nodes."""
    check_isolated()
    with ControlPlane("--enable-priority-and-fairness=false") as control:
        for number in range(load.NODES):
            control.add_node(f"node-{number}", load.CPUS)
        yield control


def connect(control):
    context = ssl.create_default_context(cafile=control.folder / "certs/apiserver.crt")
    connection = socket.create_connection(("127.0.0.1", control.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    secured = context.wrap_socket(connection, server_hostname="127.0.0.1")
    return load.Client(secured, f"Authorization: Bearer {ADMIN}\r\n")


def add_pod(client, name, cpus=1):
    container = {
        "name": "c",
        "image": "busybox",
        "resources": {"requests": {"cpu": str(cpus), "memory": "32Mi"}},
    }
    client.call("POST", PODS, {"metadata": {"name": name}, "spec": {"containers": [container]}})


def bindings(control):
    """A queue with an entry for each pod that is bound from now on."""
    bound = queue.SimpleQueue()

    def watch(version):
        """The server ends watches under load, so this resumes from the last event."""
        with contextlib.suppress(OSError, IndexError):  # It has been stopped.
            while True:
                path = f"/api/v1/pods?watch=1&resourceVersion={version}&fieldSelector={_BOUND}"
                for line in connect(control).lines("GET", path):
                    version = re.search(rb'"resourceVersion":"(\d+)"', line)[1].decode()
                    if line.startswith(b'{"type":"ADDED"'):
                        bound.put(None)

    version = control.call("GET", PODS)["metadata"]["resourceVersion"]
    threading.Thread(target=watch, args=[version], daemon=True).start()
    return bound


def measure(control, clients, rate_only):
    client, bound = connect(control), bindings(control)

    def one(name, cpus=1):
        add_pod(client, name, cpus)
        bound.get(timeout=120)

    def all_of_them():
        load.from_clients(
            lambda: connect(control),
            lambda each, number: add_pod(each, f"c{number}"),
            load.CONTAINERS,
            clients,
        )
        for _ in range(load.CONTAINERS):
            bound.get(timeout=120)

    def free_room(number):
        add_pod(client, f"large{number + 1}", 2 * load.CPUS)
        answers(lambda: b"Unschedulable" in client.call("GET", f"{PODS}/large{number + 1}"))
        time.sleep(load.PAUSE)
        began = time.perf_counter()
        client.call("DELETE", f"{PODS}/large{number}?gracePeriodSeconds=0")
        bound.get(timeout=120)
        return time.perf_counter() - began

    one("warm")
    figures = {"rate": load.CONTAINERS / load.timed(all_of_them)}
    if rate_only or clients != load.CLIENTS:
        return figures
    figures["memory"] = sum(each.memory_info().rss for each in control.processes.values())
    figures["one"] = load.spread(
        [load.timed(one, f"one{number}") for number in range(load.SAMPLES)]
    )
    control.add_node("large", 2 * load.CPUS)
    one("large0", 2 * load.CPUS)
    return figures | {"freed": load.spread(list(map(free_room, range(load.SAMPLES // 4))))}


def main(clients, rate_only=""):
    with control_plane() as control:
        control.start_scheduler()
        print(json.dumps(measure(control, int(clients), rate_only)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
