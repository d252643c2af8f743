"""Requests that are refused. Each must name its cause and leave the cluster as it was."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from stower.common.api.client import ApiError
from tests.support.cluster import Cluster
from tests.support.tools import one_line


@pytest.fixture(scope="module")
def one_node():
    with Cluster("name=n1,cpus=2,memory=1g") as cluster:
        yield cluster


@pytest.fixture
def cluster(one_node):
    yield one_node
    assert (one_node.names(), one_node.used()) == ([], 0)


def host(**fields):
    return {"Image": "host", "Cmd": ["true"], **fields}


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([], "not a JSON object"),
        ({}, "Image: it is missing"),
        ({"Image": "a b\x1b"}, "Image: invalid reference"),
        ({"Image": "host"}, "no command"),
        ({"Image": "busybox"}, "no node has a Docker engine"),
        (host(Cmd=[1]), "Cmd[0]: Expected str, got int"),
        (host(Labels=["a"]), "Labels: Expected object"),
        (host(HostConfig={"Memory": "1g"}), "HostConfig.Memory: Expected int"),
        (host(HostConfig={"NanoCpus": -1}), "HostConfig.NanoCpus: Expected int >= 0"),
        (host(HostConfig={"Memory": 1 << 70}), "HostConfig.Memory"),
        (host(hostconfig={"nanocpus": 3 * 10**9}), "the largest node, n1, has 2 CPU"),
        (host(HostConfig={"RestartPolicy": {"Name": "allways"}}), "did you mean 'always'?"),
        (host(Labels={"stower.priorty": "1"}), "did you mean 'stower.priority'?"),
        (host(Labels={"stower.priority": "high"}), "label stower.priority: 'high' is not"),
        (host(WorkingDir="here"), "absolute path"),
        (host(StopSignal="NOPE"), "invalid signal"),
        (host(User="nobody"), "User is not supported for the image 'host'"),
        (host(HostConfig={"Binds": ["/a:/b"]}), "can mount named volumes only"),
        (host(Env=["A=" + "x" * (1 << 20)]), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_create(cluster, body, complaint):
    with pytest.raises(ApiError) as refusal:
        cluster.api.call("POST", "/containers/create", body)
    assert 400 <= refusal.value.status < 500
    assert complaint in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("request_bytes", "status", "complaint"),
    [
        (b"\x00\xff garbage\r\n\r\n", 400, "malformed HTTP"),
        (b"GET /_ping HTTP/1.1\r\nHost: x\r\nA: " + b"a" * 70_000 + b"\r\n\r\n", 431, "limit"),
        (b"GET /v1.12/info HTTP/1.0\r\n\r\n", 400, "client version 1.12"),
        (b"GET /containers/json?filters=%7B HTTP/1.0\r\n\r\n", 400, "invalid filter"),
        (b"GET /containers/json?limit=x HTTP/1.0\r\n\r\n", 400, "limit: 'x'"),
        (b"POST /containers/create HTTP/1.0\r\nContent-Length: 1\r\n\r\n{", 400, "not a JSON"),
        (b"POST /containers/create?name=a%1Bb HTTP/1.0\r\n\r\n", 400, r"name (a\x1bb)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(cluster, request_bytes, status, complaint):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(cluster.folder / "docker.sock"))
        connection.sendall(request_bytes)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status
    assert complaint in json.loads(body)["message"]


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (("run", "--cpus=3", "host", "true"), 125, "no node can ever fit 3 CPU"),
        (("run", "-m", "lots", "host", "true"), 125, "--memory: 'lots' is not a size"),
        (("logs", "nobody"), 1, "No such container: nobody"),
        (("ps", "-f", "colour=red"), 1, "invalid filter 'colour'"),
    ],
)
def test_the_command_line_says_it_in_one_line(cluster, arguments, status, complaint):
    assert complaint in one_line(cluster.stower(*arguments, status=status))


def test_past_the_limit_of_containers_the_answer_is_busy_and_nothing_is_made(start_cluster):
    cluster = start_cluster("cpus=1", options=["--max-containers=5"])
    cluster.stower("run", "-d", "--name=sweep", "--count=4", "host", "true")
    for too_much in (["--count=2"], ["-e", "LARGE=" + "x" * 5000]):
        refused = cluster.stower("run", "-d", *too_much, "host", "true", status=125)
        assert "busy: the limit of 5 containers" in refused.stderr
    cluster.stower("create", "host", "true")
    assert "busy" in cluster.stower("create", "host", "true", status=1).stderr
    assert len(cluster.names()) == 5
    cluster.stower("rm", "-f", "sweep")
    cluster.stower("run", "-d", "--count=4", "host", "true")


def test_creates_at_the_same_time_fill_the_limit_exactly(start_cluster):
    cluster = start_cluster("cpus=1", options=["--max-containers=40"])

    def create(_):
        with contextlib.suppress(ApiError):
            return cluster.api.call("POST", "/containers/create", {"Image": "host", "Cmd": ["x"]})

    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(create, range(38)))
        assert sum(map(bool, pool.map(create, range(38)))) == 2
