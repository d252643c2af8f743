"""How runs start and end, as the real clients see it. The rules are tested in `tests/cores`."""

import json
import re
import resource

import psutil
import pytest

from tests.support.chaos import patiently
from tests.support.cluster import Cluster
from tests.support.tools import docker_cli, run, tool, until

IDLE = "echo ready; while :; do sleep 1 & wait; done"
IGNORES_TERM = ("busybox", "sh", "-c", f"trap '' TERM; {IDLE}")
SUCCEEDS_ON_TERM = ("busybox", "sh", "-c", f"trap 'echo saved; exit 0' TERM; {IDLE}")
SLEEPS = ("--stop-timeout=0", "busybox", "sleep", "600")
PREEMPTIBLE = "--label=stower.preemptible=true"


@pytest.fixture(scope="module")
def one_node(both_engines):
    node = f"name=n1,cpus=1,memory=1g,engine={both_engines[0].address}"
    with Cluster(node, options=["--max-stop-timeout=1s"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(one_node, engines):
    yield one_node
    one_node.clear()
    one_node.docker("network", "prune", "-f")


def ending(cluster, name):
    status = int(cluster.docker("wait", name).stdout)
    return status, cluster.inspect(name)["Stower"]["Outcome"]


def compose_up(cluster, folder, *, db_cpus, app_cpus, status=0):
    sleeps = {"image": "busybox", "command": "sleep 600"}
    services = {
        "db": sleeps | {"cpus": db_cpus},
        "app": sleeps | {"cpus": app_cpus, "depends_on": ["db"]},
    }
    (file := folder / "compose.json").write_text(json.dumps({"services": services}))
    command = (tool("docker-compose"), "-p", "p", "-f", file, "up", "-d")
    return run(*command, env=cluster.env, status=status)


def test_a_job_that_exits_with_0_at_its_time_limit_has_timed_out(cluster):
    limit = "--label=stower.time-limit=2s"
    result = cluster.docker("run", "--name=job", limit, *SUCCEEDS_ON_TERM, status=124)
    assert result.stdout == "ready\nsaved\n"
    assert ending(cluster, "job") == (124, "timed-out")
    assert cluster.docker("ps", "-a", "--format={{.Status}}").stdout.startswith("Exited (124)")


def test_the_operators_ceiling_ends_an_endless_grace_period_at_a_time_limit(cluster):
    options = ("--name=job", "--time-limit=1s", "--stop-timeout=-1")
    result = cluster.stower("run", *options, *IGNORES_TERM, status=124)
    assert "--stop-timeout is at most 1s" in result.stderr
    assert ending(cluster, "job") == (124, "timed-out")


def test_neither_an_endless_grace_period_nor_an_ignored_signal_stops_a_preemption(cluster):
    options = ("--name=victim", PREEMPTIBLE, "--stop-timeout=-1")
    assert "max_stop_timeout" in cluster.docker("run", "-d", *options, *IGNORES_TERM).stderr
    until(lambda: cluster.docker("logs", "victim").stdout)
    cluster.docker("kill", "--signal=TERM", "victim")
    cluster.stower("run", "--rm", "--priority=1", "--cpus=1", "host", "true")
    assert ending(cluster, "victim") == (137, "preempted")


def test_a_service_waits_for_the_queued_one_that_compose_started_before_it(cluster, tmp_path):
    cluster.stower("run", "-d", "--name=other", "--cpus=0.5", "host", "sleep", "600")
    compose_up(cluster, tmp_path, db_cpus=0.7, app_cpus=0.2)
    assert cluster.inspect("p-app-1")["Stower"]["Reason"] == "it waits for p-db-1 to start"
    cluster.stower("rm", "-f", "other")
    until(lambda: cluster.state("p-app-1") == "running")
    db, app = (cluster.inspect(name)["State"] for name in ("p-db-1", "p-app-1"))
    assert db["Running"] and db["StartedAt"] < app["StartedAt"]


def test_compose_fails_for_a_project_that_no_node_can_hold(cluster, tmp_path):
    result = compose_up(cluster, tmp_path, db_cpus=0.7, app_cpus=0.7, status=1)
    assert "the project can never fit: the network p_default ties 2 services" in result.stderr
    assert (cluster.state("p-app-1"), cluster.show("queue")) == ("created", [])


def test_dependents_end_with_a_reason_when_their_target_is_preempted(cluster):
    ties = {
        "linked": "--link=target",
        "joined": "--network=container:target",
        "mounting": "--volumes-from=target",
    }
    cluster.docker("run", "-d", "--name=target", PREEMPTIBLE, "--cpus=0.5", *SLEEPS)
    for name, tie in ties.items():
        cluster.docker("run", "-d", f"--name={name}", "--restart=always", tie, *SLEEPS)
        until(lambda name=name: cluster.state(name) == "running")
    cluster.stower("run", "--rm", "--priority=1", "--cpus=0.6", "host", "true")
    until(lambda: cluster.state("target") == "running")
    for name in ties:
        assert ending(cluster, name) == (137, "stopped")
        assert re.match("target, .* was preempted", cluster.inspect(name)["State"]["Error"])
        assert f"create {name} again" in cluster.docker("start", name, status=1).stderr


def test_wait_and_attach_answer_for_the_run_that_was_just_started(cluster):
    counts = "echo >> /tmp/runs; n=$(wc -l < /tmp/runs); echo run $n; exit $n"
    cluster.docker("create", "--name=job", "busybox", "sh", "-c", counts)
    for number in (1, 3, 5):
        cluster.api.call("POST", "/containers/job/restart")
        assert cluster.api.call("POST", "/containers/job/wait")["StatusCode"] == number
        attached = cluster.docker("start", "-a", "job", status=number + 1)
        assert attached.stdout == f"run {number + 1}\n"


def test_wait_answers_for_the_next_run_while_a_restart_is_queued(cluster):
    exits = "test -e /tmp/ran && exit 7; touch /tmp/ran; echo ready; exec sleep 600"
    cluster.docker("run", "-d", "--name=job", "--cpus=1", "busybox", "sh", "-c", exits)
    until(lambda: cluster.docker("logs", "job").stdout)
    cluster.stower("run", "-d", "--name=other", "--priority=1", "--cpus=1", "host", "sleep", "600")
    cluster.docker("restart", "-t", "0", "job")
    until(lambda: cluster.state("other") == "running")
    assert cluster.state("job") == "restarting"
    waiting = cluster.background(docker_cli(), "wait", "job")
    cluster.stower("rm", "-f", "other")
    assert waiting.communicate()[0] == "7\n"


def test_reads_show_no_change_that_a_crash_takes_back(start_cluster):
    cluster = start_cluster("cpus=1")
    cluster.stower("run", "--name=ended", "host", "true")
    cluster.stower("create", "--name=old", "host", "true")

    def listed():
        return cluster.docker("ps", "-a", "--format={{.Names}} {{.State}}").stdout

    before = listed()
    framework = psutil.Process(cluster.pid("framework"))
    framework.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    for change in (("rename", "old", "new"), ("rm", "ended")):
        assert "may still take effect" in cluster.docker(*change, status=1).stderr
    assert listed() == before
    assert [cluster.state(name) for name in ("old", "ended")] == ["created", "exited"]
    assert "no such" in cluster.docker("inspect", "new", status=1).stderr.lower()

    framework.kill()
    until(lambda: cluster.pid("framework") != framework.pid)
    patiently(cluster.names)
    assert listed() == before
