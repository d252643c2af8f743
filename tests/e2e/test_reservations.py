"""A booking wins over a neighbour that uses more than it booked, in a container and on the host."""

import json
import sys

import psutil
import pytest

from stower.common.text.units import MIB
from tests.support.secured import Secured
from tests.support.tools import until

SLEEP = ("busybox", "sleep", "99")


def holding(megabytes):
    """A command that keeps so much memory, in files, which no one process is charged for."""
    return ("sh", "-c", f"dd if=/dev/zero of=/dev/shm/f bs=1M count={megabytes}; sleep 99")


@pytest.fixture(scope="module")
def cluster(both_engines):
    node = f"name=n1,cpus=4,memory=256m,engine={both_engines[0].address}"
    with Secured(node, options=["--max-processes=40", "--log-size=400k"]) as cluster:
        cluster.engine, cluster.ann = both_engines[0], cluster.add_user("ann")
        yield cluster
    both_engines[0].clear()


@pytest.fixture(autouse=True)
def cleared(request):
    yield
    if "cluster" in request.fixturenames:
        request.getfixturevalue("cluster").clear()


def run_detached(cluster, *arguments):
    return cluster.ann.docker("run", "-d", *arguments).stdout.strip()


def on_engine(cluster, container):
    key = cluster.inspect(container)["Stower"]["NameOnNode"]
    return json.loads(cluster.engine.docker("inspect", key).stdout)[0]["HostConfig"]


def test_weights_follow_the_booking_whatever_else_is_asked(cluster):
    plain = run_detached(cluster, *SLEEP)
    found = on_engine(cluster, plain)
    assert (found["CpuShares"], found["PidsLimit"]) == (102, 40)
    assert int(cluster.ann.docker("exec", plain, "cat", "/proc/1/oom_score_adj").stdout) > 950

    options = "--cpus=0.5 --cpu-shares=90000 --pids-limit=-1 -m 16m".split()
    greedy = run_detached(cluster, *options, *SLEEP)
    found = on_engine(cluster, greedy)
    assert (found["CpuShares"], found["PidsLimit"], found["OomScoreAdj"]) == (512, 40, 0)
    assert len(cluster.inspect(greedy)["Stower"]["Warnings"]) == 2

    update = cluster.ann.docker("update", "--cpus=2", "--pids-limit=9999", "-m", "8m", greedy)
    assert "--pids-limit is 40" in update.stdout + update.stderr
    found = on_engine(cluster, greedy)
    assert (found["CpuShares"], found["PidsLimit"], found["MemorySwap"]) == (2048, 40, 16 * MIB)
    refused = cluster.ann.docker("update", "--memory-swap=-1", greedy, status=1)
    assert "needs the operator's permission" in refused.stderr
    assert cluster.used() == 2.1


def test_a_container_that_was_made_before_it_had_a_booking_gets_its_weight(cluster):
    made = cluster.ann.docker("create", *SLEEP).stdout.strip()
    cluster.ann.docker("diff", made)
    cluster.ann.docker("start", made)
    until(lambda: on_engine(cluster, made)["CpuShares"] == 102)


def test_memory_in_use_beyond_a_booking_is_not_offered(cluster):
    hog = run_detached(cluster, "--memory-reservation=8m", "busybox", *holding(60))
    until(lambda: cluster.nodes()["n1"]["overuse"] >= 52 * MIB)
    assert cluster.nodes()["n1"]["others"] == 0
    assert "in use beyond bookings" in cluster.ann.stower("nodes").stdout
    waits = run_detached(cluster, "-m", "220m", *SLEEP)
    assert "is in use beyond bookings" in cluster.ann.stower("why", waits).stdout
    cluster.ann.docker("kill", hog)
    until(lambda: cluster.state(waits) == "running")


def test_a_log_keeps_its_newest_output(cluster):
    job = run_detached(cluster, "busybox", "seq", "30000")
    cluster.ann.docker("wait", job)
    lines = list(map(int, cluster.ann.docker("logs", job).stdout.split()))
    assert lines == list(range(lines[0], 30001)) and 1 < lines[0] < 29000
    ann, note = cluster.ann, "its oldest lines may be gone"
    for said in (ann.docker("logs", job), ann.stower("logs", job), ann.stower("logs", "-f", job)):
        assert said.stderr.count(note) == 1, said.args
    assert ann.docker("logs", "--tail=5", job).stderr == ""


def test_a_host_process_has_the_priorities_of_its_booking_and_bounded_processes(cluster):
    cluster.stower("run", "-d", "--name=small", "--cpus=0.5", "host", "sleep", "99")
    process = cluster.process("small")
    assert process.nice() == 3
    with open(f"/proc/{process.pid}/oom_score_adj") as file:
        assert int(file.read()) > 950
    cluster.docker("update", "--cpus=0.1", "small")
    assert process.nice() == 10
    script = "for i in $(seq 50); do sleep 99 & done; wait"
    cluster.stower("run", "--name=many", "host", "sh", "-c", script, status=137)
    assert "more than 40 processes" in cluster.inspect("many")["State"]["Error"]


def test_those_most_over_their_bookings_are_killed_when_memory_is_short(engines, start_cluster):
    always_short = f"--min-free-memory={psutil.virtual_memory().total}"
    cluster = start_cluster(f"name=n1,engine={engines[0].address}", options=[always_short])
    shm = ("run", "-d", "--shm-size=200m")
    cluster.docker(*shm, "--name=within", "--memory-reservation=200m", "busybox", *holding(150))
    cluster.docker(*shm, "--name=slightly", "--memory-reservation=8m", "busybox", *holding(20))
    cluster.docker(*shm, "--name=far", "--memory-reservation=8m", "busybox", *holding(100))
    script = "import time; kept = b'x' * (150 << 20); time.sleep(99)"
    cluster.stower("run", "-d", "--name=plain", "host", sys.executable, "-c", script)
    assert cluster.docker("wait", "far", "plain").stdout == "137\n137\n"
    for name in ("far", "plain"):
        state = cluster.inspect(name)["State"]
        assert state["OOMKilled"] and "n1 ran short of memory" in state["Error"]
    assert cluster.state("within") == cluster.state("slightly") == "running"
