"""What the Docker API does on a cluster that it could not do on one engine."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stower.common.api.client import ApiError
from tests.support import registry
from tests.support.cluster import Cluster
from tests.support.tools import tool, until

SLEEP = ("busybox", "sleep", "99")


@pytest.fixture(scope="module")
def two_nodes(both_engines):
    nodes = [
        f"name=n{n},cpus=1,memory=1g,address=10.0.0.{n},engine={each.address}"
        for n, each in enumerate(both_engines, 1)
    ]
    with Cluster(*nodes, options=["--launch-timeout=4s"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes, engines):
    yield two_nodes
    two_nodes.clear()
    for kind in ("network", "volume"):
        two_nodes.docker(kind, "prune", "-f")


def up(cluster, name, *options, image="busybox"):
    cluster.docker("run", "-d", "--name", name, *options, image, "sleep", "99")
    return cluster.inspect(name)["Node"]["Name"]


def reason(cluster, name):
    return cluster.inspect(name)["Stower"]["Reason"]


def build(docker, name, kilobytes=1):
    step = f"RUN head -c {kilobytes * 1024} /dev/urandom > /f"
    docker("build", "-t", name, "-", input=f"FROM busybox\n{step}\n")


def test_ports_are_placed_for_and_count_other_peoples_containers(cluster, engines):
    engines[0].docker("run", "-d", "-p", "8080:80", *SLEEP)
    until(lambda: cluster.nodes()["n1"]["others"])
    assert up(cluster, "a", "-p", "8080:80") == "n2"
    assert cluster.docker("port", "a", "80").stdout == "10.0.0.2:8080\n"
    assert cluster.docker("ps", "--format", "{{.Ports}}").stdout == "10.0.0.2:8080->80/tcp\n"
    assert up(cluster, "udp", "-p", "8080:80/udp")
    up(cluster, "b", "-p", "127.0.0.1:8080:80")
    assert reason(cluster, "b") == "2 nodes have port 127.0.0.1:8080/tcp taken"

    cluster.docker("kill", "a")  # A stopped container does not keep its port.
    until(lambda: cluster.state("b") == "running")
    cluster.docker("start", "a")
    assert reason(cluster, "a") == "its files are on n2; n2 has port 8080/tcp taken"


def test_of_simultaneous_runs_on_one_port_one_runs_on_each_node(cluster):
    with ThreadPoolExecutor(6) as pool:
        nodes = list(pool.map(lambda n: up(cluster, f"web{n}", "-p", "8081:80"), range(6)))
    assert sorted(nodes) == [""] * 4 + ["n1", "n2"]


def test_an_update_racing_with_a_run_never_overbooks(cluster):
    up(cluster, "filler", "-m", "1g")
    up(cluster, "a", "-m", "512m", "--memory-swap=2g")
    update = cluster.background("docker", "update", "-m", "768m", "a")
    up(cluster, "b", "-m", "512m")
    assert (update.wait() == 0) != (cluster.state("b") == "running")
    assert max(node["used"]["memory"] for node in cluster.show("nodes")) <= 1 << 30


def test_an_update_goes_through_the_ledger(cluster):
    for name in ("a", "b", "c"):
        up(cluster, name, "--cpus=0.75")
    cluster.docker("update", "--cpus=1", "a")
    assert cluster.used() == 1.75
    assert "can ever fit" in cluster.docker("update", "--cpus=2", "a", status=1).stderr
    cluster.docker("update", "--cpus=0.25", "a")
    until(lambda: cluster.state("c") == "running")
    assert "it needs 0.25 CPU" in cluster.docker("update", "--cpus=0.5", "a", status=1).stderr
    assert cluster.used() == 1.75


def test_an_image_on_one_node_draws_its_containers_while_that_node_has_room(cluster, engines):
    build(engines[1].docker, "mine")
    until(lambda: cluster.docker("images", "-q", "mine").stdout)
    assert up(cluster, "a", "--cpus=1", image="mine") == "n2"
    assert engines[0].docker("images", "-q", "mine").stdout == ""
    assert up(cluster, "b", "--cpus=1", image="mine") == "n1"


def test_a_build_finds_its_bases_and_a_tied_container_gets_its_image(cluster, engines):
    build(engines[0].docker, "one")
    build(engines[1].docker, "two")
    until(lambda: len(cluster.docker("images", "-q").stdout.split()) == 3)
    cluster.docker("build", "-t", "both", "-", input="ARG B=two\nFROM $B\nCOPY --from=one /f /g\n")
    [builder] = cluster.api.call("GET", "/images/both/json")["Nodes"]
    other = engines[builder == "n1"]
    other.docker("volume", "create", "theirs")
    until(lambda: cluster.docker("volume", "ls", "-q").stdout)
    assert up(cluster, "a", "-v", "theirs:/v", image="both") not in (builder, "")


def test_a_private_image_is_pulled_where_it_is_needed_and_only_once(cluster, engines, registries):
    private, name = registries[1], "127.0.0.1:5001/once"
    cluster.docker("login", "-u", registry.USER, "-p", registry.PASSWORD, private.host)
    build(cluster.docker, name)
    cluster.docker("push", name)
    cluster.docker("rmi", name)
    before = private.requests("GET /v2/once/manifests")
    cluster.docker("pull", name)
    one_pull = private.requests("GET /v2/once/manifests") - before
    for number in range(8):
        cluster.docker("create", "--name", f"c{number}", "--cpus=0.25", name, "sleep", "99")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: cluster.api.call("POST", f"/containers/c{n}/start"), range(8)))
    assert [len(engine.ids()) for engine in engines] == [4, 4]
    assert private.requests("GET /v2/once/manifests") - before == 2 * one_pull
    assert registry.PASSWORD not in cluster.docker("inspect", "c0").stdout


def test_a_node_with_an_older_image_of_that_name_pulls_the_new_one(cluster, registries):
    name = "127.0.0.1:5000/moves"
    for version in ("old", "new"):
        cluster.docker("build", "-t", name, "-", input=f"FROM busybox\nENV V={version}\n")
        cluster.docker("push", name)
        assert {up(cluster, each, "--cpus=1", image=name) for each in "ab"} == {"n1", "n2"}
        assert [cluster.docker("exec", each, "sh", "-c", "echo $V").stdout for each in "ab"] == [
            f"{version}\n"
        ] * 2
        cluster.docker("rm", "-f", "a", "b")


def test_a_container_keeps_its_image_when_the_name_moves_on_in_the_registry(cluster, registries):
    name = "127.0.0.1:5000/prod"
    for version in ("old", "new"):
        cluster.docker("build", "-t", name, "-", input=f"FROM busybox\nENV V={version}\n")
        cluster.docker("push", name)
        cluster.docker("create", "--name", version, "--cpus=1", name, "sh", "-c", "echo $V")
    up(cluster, "filler", "--cpus=1", image=name)
    assert cluster.docker("start", "-a", "old").stdout == "old\n"


def test_an_older_image_on_another_node_does_not_get_its_name_back(cluster):
    build(cluster.docker, "mine")
    cluster.docker("load", input=cluster.docker("save", "mine", text=False).stdout, text=False)
    build(cluster.docker, "mine", kilobytes=2)
    cluster.docker("rmi", cluster.docker("images", "-q", "mine").stdout.strip())
    with pytest.raises(ApiError, match="No such image"):
        cluster.api.call("POST", "/containers/create", {"Image": "mine"})
    cluster.docker("image", "prune", "-f")
    assert len(cluster.docker("images", "-q").stdout.split()) == 1


def test_a_group_goes_where_one_members_volume_is(cluster, engines):
    engines[1].docker("volume", "create", "theirs")
    until(lambda: cluster.docker("volume", "ls", "-q").stdout)
    cluster.docker("network", "create", "net")
    cluster.docker("create", "--name=b", "--network=net", "-v", "theirs:/v", *SLEEP)
    assert up(cluster, "a", "--network=net") == "n2"


def test_containers_that_are_filled_before_they_start_are_spread(cluster):
    for name in "ab":
        cluster.docker("create", "--name", name, "--cpus=1", *SLEEP)
        cluster.docker("cp", __file__, f"{name}:/f")
    cluster.docker("start", "a", "b")
    assert cluster.used() == 2


def test_a_range_of_ports_that_is_used_up_is_tried_on_another_node(cluster):
    assert [up(cluster, name, "-p", "8000-8001:80") for name in "abc"] == ["n1", "n1", "n2"], (
        reason(cluster, "c")
    )
    assert cluster.nodes()["n1"]["state"] == "ready"


def test_compose_waits_through_the_queue_for_a_healthy_service(cluster, tmp_path):
    db = {
        "image": "busybox",
        "command": "sleep 99",
        "healthcheck": {"test": "true", "interval": "1s"},
    }
    web = {
        "image": "busybox",
        "command": "sleep 99",
        "depends_on": {"db": {"condition": "service_healthy"}},
    }
    (tmp_path / "compose.json").write_text(json.dumps({"services": {"db": db, "web": web}}))
    for name in "ab":
        up(cluster, name, "--cpus=1")
    compose = cluster.background(
        tool("docker-compose"), "-p", "p", "-f", tmp_path / "compose.json", "up", "-d"
    )
    until(lambda: [each for each in cluster.show("queue") if each["waited"] > 1])  # It has looked.
    cluster.docker("rm", "-f", "a", "b")
    assert (compose.wait(), cluster.state("p-web-1")) == (0, "running")


def test_a_client_that_half_closes_is_answered_and_one_that_goes_is_let_go(cluster):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(cluster.folder / "docker.sock"))
        connection.sendall(b"GET /images/json HTTP/1.0\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)
        assert b"busybox" in connection.makefile("rb").read()
    up(cluster, "a")
    framework = psutil.Process(cluster.pid("framework"))
    before = framework.num_fds()
    for _ in range(20):
        cluster.api.upgrade("/containers/a/attach", stream=1, stdout=1).close()
    until(lambda: framework.num_fds() < before + 5)


def test_a_slow_pull_takes_its_time_and_a_stalled_one_gives_way_to_a_copy(
    cluster, engines, registries
):
    public, name = registries[0], "127.0.0.1:5000/slow"
    build(cluster.docker, name, kilobytes=2048)
    cluster.docker("push", name)
    holder = up(cluster, "filler", "--cpus=1", image=name)
    other = engines[holder == "n1"]

    def copies():
        return (cluster.folder / "logs/framework.log").read_text().count(f"copying {name} ")

    try:
        public.set_pace(0.2)  # Longer in all than the launch's time-out.
        assert up(cluster, "slow", "--cpus=1", image=name) not in (holder, "")
        assert copies() == 0
        cluster.docker("rm", "-f", "slow")
        other.clear()
        until(lambda: cluster.api.call("GET", f"/images/{name}/json")["Nodes"] == [holder])
        public.set_pace(1000)
        assert up(cluster, "stalled", "--cpus=1", image=name) not in (holder, "")
        assert (copies(), cluster.state("stalled"), cluster.used()) == (1, "running", 2)
    finally:
        public.set_pace(0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("--network=net",), ("--network=net",)),
        (("-v", "vol:/v"), ("--mount", "src=vol,dst=/v")),
        ((), ("--link=a",)),
        (("-v", "/v"), ("--volumes-from=a",)),
        ((), ("--network=container:a",)),
        ((), ("--pid=container:a",)),
    ],
    ids=lambda options: " ".join(options),
)
def test_what_is_shared_is_on_one_node_even_if_that_means_waiting(cluster, first, second):
    cluster.docker("network", "create", "net")
    node = up(cluster, "a", "--cpus=0.6", *first)
    up(cluster, "b", "--cpus=0.6", *second)
    assert reason(cluster, "b").endswith(f" is on {node}; needs 0.6 CPU, {node} has 0.4 free")
    cluster.docker("update", "--cpus=0.4", "a")
    until(lambda: cluster.state("b") == "running")
    assert cluster.inspect("b")["Node"]["Name"] == node


def test_a_container_that_needs_two_nodes_is_refused(cluster):
    assert [up(cluster, n, "--cpus=1", "-v", f"vol-{n}:/v") for n in "ab"] == ["n1", "n2"]
    result = cluster.docker("create", "-v", "vol-a:/a", "-v", "vol-b:/b", "busybox", status=1)
    # The CLI sends volumes in any order.
    assert "its volume vol-a is on n1" in result.stderr


@pytest.mark.parametrize(
    ("option", "permission"),
    [
        ("--privileged", "privileged"),
        ("--volume=/etc:/e", "host-mounts"),
        ("--mount=type=bind,src=/etc,dst=/e", "host-mounts"),
        ("--mount=dst=/e,volume-opt=device=/etc,volume-opt=o=bind", "host-mounts"),
        ("--pid=host", "host-namespaces"),
        ("--device=/dev/null", "devices"),
        ("--cap-add=NET_ADMIN", "capabilities"),
        ("--security-opt=seccomp=unconfined", "unconfined"),
    ],
)
def test_dangerous_options_need_leave(cluster, option, permission):
    assert f"--allow {permission} " in cluster.docker("create", option, "busybox", status=1).stderr
    assert cluster.names() == []


@pytest.mark.parametrize(
    ("method", "path", "feature"),
    [
        ("POST", "/swarm/init", "swarm mode"),
        ("POST", "/plugins/pull", "plugins"),
        ("GET", "/containers/a/checkpoints", "checkpoints"),
        ("POST", "/build?version=2&", "DOCKER_BUILDKIT=0"),
        ("GET", "/stower/v1/new", "GET /stower/v1/new"),
    ],
)
def test_a_route_that_is_not_served_names_its_feature(cluster, method, path, feature):
    with pytest.raises(ApiError, match=feature):
        cluster.api.call(method, path)


def test_control_characters_do_not_reach_a_terminal(cluster):
    assert (
        "control character"
        in cluster.docker("create", "-l", "a=\x1b[2J", "busybox", status=1).stderr
    )
    cluster.docker("build", "-t", "evil", "-", input='FROM busybox\nLABEL a="\x1b[2J"\n')
    cluster.docker("run", "-d", "--name=a", "evil", "sh", "-c", "#\x1b[2J\nsleep 99")
    cluster.docker("exec", "a", "true", "\x1b[2J")
    said = [
        cluster.docker("ps", "--no-trunc", "--format", "{{.Labels}} {{.Command}}").stdout,
        cluster.docker("events", "--since=1m", "--until=-1s").stdout,
        cluster.docker("logs", "\x1b[2J", status=1).stderr,
        cluster.stower("ps").stdout,
        cluster.stower("inspect", "a").stdout,
    ]
    assert [text for text in said if "[2J" not in text or "\x1b" in text] == []


def test_stower_exec_on_an_engine_has_the_commands_streams_and_status(cluster):
    up(cluster, "a")
    script = "cat; echo err >&2; exit 4"
    result = cluster.stower("exec", "-i", "a", "sh", "-c", script, input="x" * 200_000, status=4)
    assert (result.stdout, result.stderr) == ("x" * 200_000, "err\n")
    assert "not found" in cluster.stower("exec", "a", "nothing", status=127).stdout


@pytest.mark.parametrize("image", ["busybox", "host"])
def test_a_reader_that_stalls_slows_only_itself(cluster, image):
    script = "head -c 40000000 /dev/zero | tr '\\0' x; echo; echo done"
    cluster.stower("run", "-d", "--name=a", image, "sh", "-c", script)
    assert cluster.stower("wait", "a").stdout == "0\n"
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(str(cluster.folder / "docker.sock"))
        stalled.sendall(b"GET /containers/a/logs?stdout=1 HTTP/1.0\r\n\r\n")
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert len(cluster.stower("logs", "a").stdout) == 40_000_006
        assert cluster.stower("run", "--rm", image, "echo", "hi").stdout == "hi\n"
        assert stalled.makefile("rb").read().endswith(b"done\n")
