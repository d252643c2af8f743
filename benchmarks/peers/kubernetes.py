"""kube-scheduler, kube-apiserver and etcd, with nodes that are only objects."""

import contextlib
import json
import queue
import re
import socket
import ssl
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import load
from benchmarks.peers import answers, start
from tests.support.tools import run

PODS = "/api/v1/namespaces/default/pods"
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [
        {
            "name": "c",
            "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True},
        }
    ],
    "users": [{"name": "u", "user": {"token": "bench"}}],
    "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
    "current-context": "x",
}
# The client's limits are those of Kubernetes' own scheduler benchmarks.
SCHEDULER = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "clientConnection": {"kubeconfig": "kubeconfig", "qps": 5000, "burst": 5000},
    "leaderElection": {"leaderElect": False},
}
API_SERVER = """
    --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens
    --service-account-issuer=https://localhost --service-account-key-file=key.pem
    --service-account-signing-key-file=key.pem --bind-address=127.0.0.1
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --enable-priority-and-fairness=false
    --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
""".split()


def connect():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = socket.create_connection(("127.0.0.1", 6443))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return load.Client(context.wrap_socket(connection), "Authorization: Bearer bench\r\n")


def add_node(client, name, cpus=load.CPUS):
    room = {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "pods": "110"}
    status = {
        "capacity": room,
        "allocatable": room,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    client.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})


def add_pod(client, name, cpus=1):
    container = {
        "name": "c",
        "image": "busybox",
        "resources": {"requests": {"cpu": str(cpus), "memory": "32Mi"}},
    }
    client.call("POST", PODS, {"metadata": {"name": name}, "spec": {"containers": [container]}})


def watch_bindings(version, bound):
    """The server ends watches under load, so this resumes from the last event."""
    while True:
        path = f"{PODS}?watch=1&resourceVersion={version}&fieldSelector=spec.nodeName%21%3D"
        for line in connect().lines("GET", path):
            version = re.search(rb'"resourceVersion":"(\d+)"', line)[1].decode()
            if line.startswith(b'{"type":"ADDED"'):
                bound.put(None)


def measure(processes, clients):
    client, bound = connect(), queue.SimpleQueue()
    load.from_clients(connect, lambda each, number: add_node(each, f"node-{number}"), load.NODES)
    version = json.loads(client.call("GET", PODS))["metadata"]["resourceVersion"]
    threading.Thread(target=watch_bindings, args=(version, bound), daemon=True).start()

    def one(name, cpus=1):
        add_pod(client, name, cpus)
        bound.get(timeout=120)

    def all_of_them():
        load.from_clients(
            connect, lambda each, number: add_pod(each, f"c{number}"), load.CONTAINERS, clients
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
    if clients != load.CLIENTS:
        return figures
    figures["memory"] = sum(each.memory_info().rss for each in processes)
    figures["one"] = load.spread(
        [load.timed(one, f"one{number}") for number in range(load.SAMPLES)]
    )
    add_node(client, "large", 2 * load.CPUS)
    one("large0", 2 * load.CPUS)
    return figures | {"freed": load.spread(list(map(free_room, range(load.SAMPLES // 4))))}


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        run("openssl", "genrsa", "-out", folder / "key.pem", "2048")
        (folder / "tokens").write_text("bench,bench,1,system:masters\n")
        (folder / "kubeconfig").write_text(json.dumps(KUBECONFIG))
        (folder / "scheduler.json").write_text(json.dumps(SCHEDULER))
        processes = [
            start(stack, folder, "etcd", "--data-dir=etcd"),
            start(stack, folder, "kube-apiserver", *API_SERVER),
        ]
        answers(
            lambda: (
                connect().call("GET", "/readyz")
                and connect().call("GET", "/api/v1/namespaces/default")
            )
        )
        processes.append(
            start(stack, folder, "kube-scheduler", "--config=scheduler.json", "--secure-port=0")
        )
        print(json.dumps(measure(processes, int(sys.argv[1]))), flush=True)


if __name__ == "__main__":
    main()
