"""`stower forward` as an ordinary user over TLS, and the guide docs/notebook.md."""

import asyncio
import contextlib
import io
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import aiohttp
import pytest

from stower.client import Cluster
from stower.common.api.client import ApiError
from tests.support import port_server
from tests.support.secured import Secured
from tests.support.serving import free_port
from tests.support.tools import ROOT, one_line, program, run, until

IMAGE = "quay.io/jupyter/base-notebook"
# Like Jupyter, this stand-in listens only on the container's loopback, and ends on Ctrl-C.
JUPYTER = """#!/bin/sh
trap exit INT
echo '{"version": "stand-in"}' > /tmp/api
httpd -f -h /tmp -p ${ADDRESS:-127.0.0.1:8888} &
wait
"""
ANSWER = b'{"version": "stand-in"}\n'


@pytest.fixture(scope="module")
def cluster(both_engines):
    engine = both_engines[0]
    allow = ["--user-allow=ann=host-processes,host-namespaces"]
    with Secured(f"name=n1,cpus=4,engine={engine.address}", options=allow) as cluster:
        write = 'printf %s "$0" > /bin/jupyter; chmod +x /bin/jupyter'
        engine.docker(
            "run", "--name=maker", "--network=none", "busybox", "sh", "-c", write, JUPYTER
        )
        engine.docker("commit", "maker", IMAGE)
        cluster.ann = cluster.add_user("ann")
        cluster.client = Cluster(cluster.tcp, cluster.ann.folder)
        until(lambda: IMAGE in cluster.ann.docker("images", "--format={{.Repository}}").stdout)
        yield cluster
        cluster.clear()
    engine.clear()


@contextlib.contextmanager
def in_background(person, *command):
    words = ["env", "--default-signal=INT", *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, env=person.env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def start_server(cluster, **options):
    port = free_port()
    command = [sys.executable, port_server.__file__, "127.0.0.1", port]
    return cluster.client.run("host", command, detach=True, **options), port


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), 60) as made, made.makefile("rb") as answer:
        made.sendall(data)
        made.shutdown(socket.SHUT_WR)
        return answer.read()


def get(port):
    with urlopen(f"http://127.0.0.1:{port}/api", timeout=60) as answer:
        return answer.read()


def refusal(cluster, name, port):
    with pytest.raises(ApiError) as raised:
        cluster.ann.api.upgrade(f"/stower/v1/forward/{name}", port=port)
    return str(raised.value)


def test_the_guide(cluster):
    ann, port = cluster.ann, free_port()
    page = (ROOT / "docs/notebook.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    attached, detached, forward, remove = (
        shlex.split(block.replace("8888", f"{port}:8888")) for block in blocks
    )
    with in_background(ann, *attached) as process:
        assert re.match(rf"stower: localhost:{port} -> \w+:8888", process.stderr.readline())
        assert get(port) == ANSWER
        process.send_signal(signal.SIGINT)
        process.wait()
    run(*detached, env=ann.env)
    with in_background(ann, *forward) as process:
        assert process.stdout.readline() == f"localhost:{port} -> lab:8888\n"
        assert get(port) == ANSWER
        assert "Address already in use; write LOCAL:8888" in one_line(
            run(*attached, env=ann.env, status=125)
        )
        assert len(cluster.names()) == 1
        ann.docker("restart", "-t0", "lab")
        assert get(port) == ANSWER
        run(*remove, env=ann.env)
        assert process.wait() == 0
        assert process.stderr.read().endswith("stower: lab has ended\n")
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "stand-in" in run(sys.executable, "-c", script, env=ann.env).stdout


def test_it_carries_all_that_tcp_can(cluster):
    job, port = start_server(cluster)
    with job.forward(f"0:{port}") as forward, ThreadPoolExecutor(60) as threads:
        local, large = forward.port, os.urandom(20 << 20)
        assert exchange(local, b"e" + large) == large
        texts = [b"%d" % number for number in range(120)]
        assert list(threads.map(lambda text: exchange(local, b"e" + text), texts)) == texts
        with socket.create_connection(("127.0.0.1", local), 60) as made:
            made.sendall(b"h")
            assert made.recv(1) == b""
            made.sendall(b"after the server's FIN")
        until(lambda: b"heard after the server's FIN" in job.logs())
        with pytest.raises(ConnectionResetError):
            exchange(local, b"r")

        async def over_a_websocket():
            url = f"http://127.0.0.1:{local}"
            async with aiohttp.ClientSession() as session, session.ws_connect(url) as websocket:
                await websocket.send_str("cell")
                return await websocket.receive_str()

        assert threads.submit(asyncio.run, over_a_websocket()).result() == "CELL"
    with pytest.raises(ConnectionRefusedError):
        exchange(local, b"a")
    job.remove(force=True)


def test_it_waits_through_the_queue_a_retry_and_restarts_of_daemons(cluster):
    blocker = cluster.client.run("host", ["sleep", "600"], detach=True, cpus=4)
    job, port = start_server(cluster, name="patient", retries=1, cpus=1)
    with in_background(cluster.ann, "stower", "forward", "patient", f"0:{port}") as process:
        local = int(re.match(r"localhost:(\d+)", process.stdout.readline())[1])
        assert "patient is queued" in process.stderr.readline()
        with socket.create_connection(("127.0.0.1", local), 60) as early:
            early.sendall(b"a")
            blocker.remove(force=True)
            assert early.recv(1) == b"1"
        with contextlib.suppress(ConnectionError):
            exchange(local, b"x")
        until(lambda: cluster.inspect("ann/patient")["Stower"]["Attempt"] == 2)
        assert exchange(local, b"a") == b"2"
        with socket.create_connection(("127.0.0.1", local), 60) as held:
            held.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            assert held.recv(4096).startswith(b"HTTP/1.1 400")
            for daemon in ("framework", "master", "n1"):
                cluster.signal(daemon)
            with pytest.raises(ConnectionResetError):
                list(iter(lambda: held.recv(4096), b""))
        assert exchange(local, b"a") == b"2"
        job.stop()
        assert process.wait() == 0
    assert "has ended" in one_line(cluster.ann.stower("forward", "patient", "0:80", status=1))
    job.remove()


def test_a_shared_network_leads_only_to_the_jobs_own_ports(cluster):
    client = cluster.client
    neighbour, port = start_server(cluster)
    idle = client.run("host", ["sleep", "600"], detach=True)
    lab = client.run(IMAGE, ["jupyter"], detach=True, network="host")
    on_host = client.run("busybox", ["sleep", "600"], detach=True, network="host")
    joined = client.run("busybox", ["sleep", "600"], detach=True, network=f"container:{on_host}")
    with neighbour.forward(f"0:{port}") as first, lab.forward("0:8888") as second:
        assert (exchange(first.port, b"a"), get(second.port)) == (b"1", ANSWER)
    for job, taken in ((idle, port), (on_host, 8888), (joined, 8888)):
        assert refusal(cluster, job, taken) == f"nothing in the container listens on port {taken}"
    cluster.clear()


def test_run_from_python_to_a_server_on_ipv6(cluster):
    port, options = free_port(), {"name": "six", "env": {"ADDRESS": "[::1]:80"}}
    with ThreadPoolExecutor() as threads:
        options |= {"forward": f"{port}:80", "stdout": io.BytesIO(), "stderr": io.BytesIO()}
        running = threads.submit(cluster.client.run, IMAGE, ["jupyter"], **options)
        try:
            until(lambda: "ann/six" in cluster.names())
            assert get(port) == ANSWER
        finally:
            cluster.ann.stower("kill", "six")
        running.result().remove()


def test_an_executor_that_cannot_enter_a_namespace_uses_an_exec(cluster, both_engines):
    joining = cluster.joining("n2", f"--engine={both_engines[1].address}", "--token")
    without_root = [program("setpriv"), "--bounding-set=-sys_admin", "--inh-caps=-all"]
    executor = cluster.background(*without_root, "stower", *joining, cluster.token())
    until(lambda: cluster.nodes().get("n2", {}).get("state") == "ready")
    options = {"detach": True, "constraint": "node==n2"}
    lab = cluster.client.run(IMAGE, ["jupyter"], **options)
    with lab.forward("0:8888") as forward:
        assert exchange(forward.port, b"GET /api HTTP/1.0\r\n\r\n").endswith(ANSWER)
    assert "nothing in the container listens" in refusal(cluster, lab, 81)
    cluster.ann.stower("exec", lab, "rm", "/bin/sh")
    assert "needs `sh`" in refusal(cluster, lab, 8888)
    on_host = cluster.client.run(IMAGE, ["jupyter"], network="host", **options)
    assert "needs an executor that is root" in refusal(cluster, on_host, 8888)
    cluster.clear()
    executor.kill()
    both_engines[1].clear()


@pytest.mark.parametrize("flag", ["-d", "--count=2"])
def test_run_forward_needs_one_attached_container(cluster, flag):
    refused = cluster.ann.stower("run", flag, "--forward=80", "busybox", status=125)
    assert "run `stower forward NAME PORT` afterwards" in one_line(refused)
