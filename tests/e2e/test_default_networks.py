"""Only published ports are reachable between users, on today's engine and on engine 20.10."""

import json
import signal

import pytest

from tests.support.engine import Engine
from tests.support.secured import Secured
from tests.support.tools import run, until

NODE_ADDRESS = "10.9.9.9"  # The engine's own network namespace has this address.
SERVE = ("busybox", "sh", "-c", "echo hello >/tmp/index.html; exec httpd -f -h /tmp")


@pytest.fixture(scope="module", params=["current", "old"])
def cluster(request):
    with Engine(old=request.param == "old") as engine:
        run(*engine.inside, "ip", "address", "add", f"{NODE_ADDRESS}/32", "dev", "lo")
        with Secured(f"name=n1,cpus=4,engine={engine.address}") as cluster:
            cluster.engine = engine
            cluster.ann, cluster.bob = map(cluster.add_user, ("ann", "bob"))
            cluster.ann.docker("run", "-d", "--name=web", "-p", "8080:80", *SERVE)
            yield cluster
            cluster.stower("down", "--dir", cluster.folder)
            assert own_networks(engine) == []


def own_networks(engine):
    return engine.docker("network", "ls", "-q", "--filter=type=custom").stdout.split()


def inspect(person, name):
    return json.loads(person.docker("inspect", name).stdout)[0]


def address_of(person, name):
    return inspect(person, name)["NetworkSettings"]["Networks"]["bridge"]["IPAddress"]


def fetch(*targets):
    """A command that prints `hello` for each target that it reaches, and `no` for the others."""
    return "; ".join(f"timeout 1 wget -qO- {each} 2>/dev/null || echo no" for each in targets)


def reached(person, *targets, options=()):
    return person.docker(
        "run", "--rm", *options, "busybox", "sh", "-c", fetch(*targets)
    ).stdout.split()


def test_another_user_reaches_only_the_published_port(cluster):
    ann, bob = cluster.ann, cluster.bob
    targets = (address_of(ann, "web"), f"{NODE_ADDRESS}:8080")
    assert reached(bob, *targets, options=["--network=bridge"]) == ["no", "hello"]
    assert reached(ann, *targets, "db", options=["--link=web:db"]) == ["hello"] * 3


def test_the_steps_of_a_build_are_on_their_users_network(cluster):
    dockerfile = f"FROM busybox\nRUN echo got $({fetch(address_of(cluster.ann, 'web'))})"
    for person, expected in ((cluster.ann, "\ngot hello"), (cluster.bob, "\ngot no")):
        assert expected in person.docker("build", "--no-cache", "-", input=dockerfile).stdout


def test_users_see_only_the_bridge(cluster):
    ann, found = cluster.ann, inspect(cluster.ann, "web")
    assert found["HostConfig"]["NetworkMode"] == "bridge"
    assert list(found["NetworkSettings"]["Networks"]) == ["bridge"]
    assert found["NetworkSettings"]["IPAddress"] == address_of(ann, "web")
    assert ann.docker("ps", "--format={{.Networks}}", "--filter=name=web").stdout == "bridge\n"
    for person in (ann, cluster):
        listed = person.docker("network", "ls", "--format={{.Name}}").stdout.split()
        assert listed == ["bridge", "host", "none"]
    assert found["Id"] in inspect(ann, "bridge")["Containers"]
    assert found["Id"] not in inspect(cluster.bob, "bridge")["Containers"]


def test_a_container_joins_and_leaves_its_users_bridge(cluster):
    ann, web = cluster.ann, address_of(cluster.ann, "web")
    ann.docker("network", "create", "other")
    ann.docker("run", "-d", "--name=client", "--network=other", "busybox", "sleep", "99")
    ann.docker("network", "connect", "bridge", "client")
    assert ann.docker("exec", "client", "sh", "-c", fetch(web)).stdout == "hello\n"
    ann.docker("network", "disconnect", "bridge", "client")
    assert list(inspect(ann, "client")["NetworkSettings"]["Networks"]) == ["other"]
    ann.docker("rm", "-f", "client")
    ann.docker("network", "rm", "other")


def test_a_container_starts_again_after_its_network_was_pruned(cluster):
    bob, engine = cluster.bob, cluster.engine
    bob.docker("run", "--name=again", "busybox", "sh", "-c", fetch(f"{NODE_ADDRESS}:8080"))
    assert "stower-default" in engine.docker("network", "prune", "-f").stdout
    assert bob.docker("start", "-a", "again").stdout == "hello\n"


def test_a_container_from_the_engines_bridge_is_linked_to_and_then_moved(cluster):
    ann, engine = cluster.ann, cluster.engine
    ann.docker("run", "-d", "--name=former", *SERVE)
    key = inspect(ann, "former")["Stower"]["NameOnNode"]

    def networks():
        return list(inspect(engine, key)["NetworkSettings"]["Networks"])

    [own] = networks()
    engine.docker("network", "connect", "bridge", key)  # That is where an earlier release put it.
    engine.docker("network", "disconnect", own, key)
    cluster.signal("n1", signal.SIGKILL)
    until(lambda: ann.docker("exec", "former", "true", status=None).returncode == 0)
    assert reached(ann, "former", options=["--link=former"]) == ["hello"]
    ann.docker("restart", "-t0", "former")
    assert networks() == [own]
