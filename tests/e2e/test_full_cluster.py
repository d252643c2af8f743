"""What clients that know nothing of a queue meet when the cluster is full."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import docker
import pytest
import requests
from docker.types import Mount

from tests.support.cluster import Cluster
from tests.support.tools import until

WAITS = {"stower.wait-for-start": "true"}


@pytest.fixture(scope="module")
def one_node(both_engines):
    node = f"name=n1,cpus=1,engine={both_engines[0].address}"
    with Cluster(node, options=["--allow=host-mounts", "--wait-for-start=hub"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(one_node):
    one_node.stower("run", "-d", "--name=filler", "--cpus=1", "host", "sleep", "600")
    yield one_node
    one_node.clear()


@pytest.fixture
def client(cluster):
    with contextlib.closing(docker.DockerClient(cluster.address, version="auto")) as client:
        yield client


def once_there_is_room(cluster, name, call):
    """Make a call that must not return until the container has left the queue."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(call)
        until(lambda: name in cluster.names() and is_queued(cluster, name))
        assert not pending.done()
        cluster.stower("rm", "-f", "filler")
        return pending.result(60)


def is_queued(cluster, name):
    return cluster.inspect(name)["Stower"]["Phase"] == "queued"


@pytest.mark.parametrize("labels", [WAITS, {"stower.user": "hub"}], ids=["label", "default"])
def test_a_start_can_be_answered_only_once_the_container_runs(cluster, client, labels):
    job = client.containers.create("busybox", "sleep 600", name="job", labels=labels, ports={80: 0})

    def start():
        job.start()
        return client.api.inspect_container(job.id)

    name = "job" if labels is WAITS else "hub/job"
    found = once_there_is_room(cluster, name, start)
    assert found["State"]["Running"]
    assert int(found["NetworkSettings"]["Ports"]["80/tcp"][0]["HostPort"])
    job.remove(force=True)


def test_a_label_declines_the_default_and_an_array_refuses_to_wait(cluster, client):
    labels = {"stower.user": "hub", "stower.wait-for-start": "false"}
    job = client.containers.run("busybox", "true", labels=labels, detach=True)
    assert is_queued(cluster, job.id)
    later = {"stower.user": "hub", "stower.not-before": "8h"}
    assert is_queued(cluster, client.containers.run("busybox", labels=later, detach=True).id)
    refused = cluster.stower("run", "--count=2", "--wait-for-start", "host", "true", status=125)
    assert "cannot go with an array" in refused.stderr


def test_a_start_that_waits_gets_the_cause_of_a_failure(cluster, client):
    job = client.containers.create("busybox", "nosuch", name="job", labels=WAITS)
    with pytest.raises(docker.errors.APIError, match="executable file not found"):
        once_there_is_room(cluster, "job", job.start)


def test_a_client_that_gives_up_leaves_nothing_in_the_queue(cluster, client):
    job = client.containers.create("busybox", "true", name="job", labels=WAITS)
    client.api.timeout = 1
    with pytest.raises(requests.exceptions.ReadTimeout):
        job.start()
    until(lambda: cluster.inspect("job")["State"]["Error"] == "stopped before it started")


def test_a_start_that_waits_fails_if_its_container_is_removed(cluster, client):
    job = client.containers.create("busybox", "true", name="job", labels=WAITS)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(job.start)
        until(lambda: is_queued(cluster, "job"))
        cluster.stower("rm", "-f", "job")
        assert "removed before it started" in str(pending.exception(60))


def test_a_follower_of_the_log_learns_why_a_launch_has_failed(cluster, client):
    job = client.containers.run("busybox", "nosuch", detach=True)
    log = job.logs(stream=True, follow=True)
    cluster.stower("rm", "-f", "filler")
    assert b"".join(log).count(b"executable file not found") == 1


def test_every_client_learns_why_a_launch_has_failed(cluster, client):
    with pytest.raises(docker.errors.ContainerError, match=r"127.*executable file not found"):
        once_there_is_room(
            cluster, "job", lambda: client.containers.run("busybox", "nosuch", name="job")
        )
    job = client.containers.get("job")
    assert "executable file not found" in job.wait()["Error"]["Message"]
    assert job.logs(stderr=False) == b""
    for said in (
        cluster.docker("logs", "job"),
        cluster.stower("logs", "job"),
        cluster.stower("logs", "-f", "job"),
        cluster.stower("exec", "job", "true", status=125),
    ):
        assert said.stderr.count("executable file not found") == 1, said.args


def test_dockers_cli_shows_the_cause_once_and_keeps_the_status(cluster):
    words = ["run", "--rm", "--name=job", "busybox", "nosuch"]
    said = once_there_is_room(cluster, "job", lambda: cluster.docker(*words, status=127))
    assert said.stderr.count("executable file not found") == 1


def test_an_exec_waits_for_the_start(cluster, client):
    job = client.containers.run("busybox", "sleep 600", name="job", detach=True)
    assert once_there_is_room(cluster, "job", lambda: job.exec_run("echo hi")) == (0, b"hi\n")


def test_a_bind_that_no_node_has_fails_at_once(cluster, client, tmp_path):
    def create(source, **options):
        mounts = [Mount("/in", str(source), "bind")]
        return client.containers.create("busybox", "true", mounts=mounts, **options)

    with pytest.raises(docker.errors.APIError, match=f"does not exist: {tmp_path}/none"):
        create(tmp_path / "none")
    create(tmp_path)
    create(tmp_path / "none", labels={"stower.after": "filler"})  # That job may yet make it.
    assert len(cluster.names()) == 3


def test_shares_that_are_read_as_cpus_are_pointed_out(cluster):
    note = "is read as {}, as is any number up to 64; to say what you mean, give --cpus".format
    assert note("51 CPUs") in cluster.docker("run", "-c=51", "busybox", status=125).stderr
    assert note("1 CPU") in cluster.docker("run", "-d", "--name=job", "-c=1", "busybox").stderr
    assert note("1 CPU") in cluster.stower("why", "job").stdout
    assert note("9 CPUs") in cluster.docker("update", "-c=9", "job", status=1).stderr
    cluster.docker("update", "--cpus=0.5", "job")
    assert "is read as" not in cluster.stower("why", "job").stdout


def test_a_time_limit_without_a_unit_is_pointed_out(cluster):
    for command in (["run", "-d", "--name=job", "host", "true"], ["update", "job"]):
        said = cluster.stower(command[0], "--time-limit=120", *command[1:]).stderr
        assert said.count("--time-limit 120 is read as seconds; write 120s or 120m") == 1
