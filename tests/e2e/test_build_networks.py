"""An ordinary user's classic builds on networks, over two nodes."""

import pytest

from tests.support.secured import Secured

SERVER = ("busybox", "sh", "-c", "echo hello >/tmp/index.html; httpd -f -h /tmp")


@pytest.fixture(scope="module")
def cluster(both_engines):
    nodes = [f"name=n{n},cpus=2,engine={each.address}" for n, each in enumerate(both_engines, 1)]
    with Secured(*nodes) as cluster:
        cluster.ann, cluster.bob = cluster.add_user("ann"), cluster.add_user("bob")
        cluster.ann.docker("network", "create", "--scope=local", "her net")
        on_n2 = ("--label=stower.constraint=node==n2", "--network=her net")
        cluster.ann.docker("run", "-d", "--name=web", *on_n2, *SERVER)
        yield cluster
        cluster.clear()
    for engine in both_engines:
        engine.clear()


def build(person, step, *options, status=0):
    dockerfile = f"FROM busybox\nRUN {step}"
    return person.docker("build", "--no-cache", *options, "-", input=dockerfile, status=status)


@pytest.mark.parametrize(("network", "host"), [("her net", "web"), ("container:web", "127.0.0.1")])
def test_a_step_reaches_a_container_on_its_network(cluster, network, host):
    fetch = f"until nc {host} 80 </dev/null; do sleep 0.1; done; wget -qO- http://{host}/"
    assert "\nhello\n" in build(cluster.ann, fetch, f"--network={network}").stdout


def test_a_new_network_stays_on_the_node_of_its_first_build(cluster, both_engines):
    ann = cluster.ann
    ann.docker("network", "create", "new")
    build(ann, "true", "--network=new")
    [node] = ann.api.call("GET", "/networks/new")["Nodes"]
    elsewhere = (f"--label=stower.constraint=node!={node}", "--network=new", "busybox", "true")
    ann.docker("run", "-d", "--name=stuck", *elsewhere)
    assert cluster.inspect("ann/stuck")["Stower"]["Phase"] == "queued"
    ann.docker("rm", "-f", "stuck")
    ann.docker("run", "--rm", "--network=new", "busybox", "true")
    ann.docker("network", "rm", "new")
    assert not any("new." in each.docker("network", "ls").stdout for each in both_engines)


def test_a_build_gets_no_network_that_a_container_would_not(cluster):
    hers, host = (
        cluster.ann.api.call("GET", f"/networks/{n}")["Id"] for n in ("her%20net", "host")
    )
    for network, refusal in {
        "her net": "not found",
        "ann/her net": "not found",
        hers: "not found",
        "container:ann/web": "No such container",
        host: "--allow host-namespaces",
    }.items():
        assert refusal in build(cluster.bob, "true", f"--network={network}", status=1).stderr


def test_a_step_gets_the_ulimits_that_a_container_would(cluster):
    assert "\n123\n" in build(cluster.bob, "ulimit -n", "--ulimit=nofile=123").stdout
    refusal = build(cluster.bob, "true", "--ulimit=rtprio=9", status=1).stderr
    assert "--allow capabilities" in refusal
