"""The main job, with the real Docker CLI, docker-py and two real engines as 1-CPU nodes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import docker
import pytest

from tests.support.cluster import Cluster
from tests.support.tools import ROOT, docker_cli, environment, run, until


@pytest.fixture(scope="module")
def two_nodes(both_engines):
    # With so long a resync interval, only an event can tell of a change.
    nodes = (
        f"name=n{n},cpus=1,memory=1g,engine={e.address}" for n, e in enumerate(both_engines, 1)
    )
    with Cluster(*nodes, options=["--resync-interval=24h"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes, engines):
    yield two_nodes
    for engine in engines:
        engine.clear()
    two_nodes.clear()


def test_the_story(cluster, engines):
    output = run("sh", ROOT / "examples/story.sh", env=cluster.env).stdout
    assert output.count("1 / 1") == 2
    assert "Up " in next(
        line for line in output.splitlines() if line.endswith("third") and "busybox" in line
    )
    assert [node["used"] for node in cluster.show("nodes")] == [
        {"cpus": 0, "memory": 0, "gpus": 0}
    ] * 2
    assert [engine.ids("-a") for engine in engines] == [[], []]


def test_classic_swarms_shorthands_reach_the_engine_as_what_they_mean(cluster):
    result = cluster.docker(
        "run", "-d", "--name", "a", "-c", "1", "-m", "100", "busybox", "sleep", "99"
    )
    assert "read as 100 MiB" in result.stderr
    found = cluster.inspect("a")
    assert (found["HostConfig"]["CpuShares"], found["HostConfig"]["Memory"]) == (1024, 100 << 20)
    assert cluster.nodes()[found["Node"]["Name"]]["used"] == {
        "cpus": 1,
        "memory": 100 << 20,
        "gpus": 0,
    }


@pytest.mark.parametrize("how", [("rm", "-f"), ("kill",)], ids=" ".join)
def test_room_freed_on_the_engine_starts_the_queued_container(cluster, engines, how):
    for name in ("a", "b", "waits"):
        cluster.docker("run", "-d", "--name", name, "--cpus", "1", "busybox", "sleep", "99")
    listed = cluster.docker("ps", "--format", "{{.Names}} {{.Status}}").stdout
    assert "waits Queued: needs 1 CPU, 2 nodes have at most 0 free" in listed
    engines[0].docker(*how, *engines[0].ids())
    until(lambda: cluster.state("waits") == "running")
    assert cluster.inspect("waits")["Node"]["Name"] == "n1"
    until(lambda: len(cluster.names()) == (2 if how[0] == "rm" else 3))


def test_a_container_started_on_the_engine_takes_room_and_is_left_alone(cluster, engines):
    theirs = [e.docker("run", "-d", "--cpus", "0.75", "busybox", "sleep", "99") for e in engines]
    until(lambda: cluster.used() == 1.5)
    cluster.docker("run", "-d", "--name", "a", "--cpus", "0.5", "busybox", "sleep", "99")
    assert (cluster.names(), cluster.state("a")) == (["a"], "created")
    engines[1].docker("update", "--cpus", "0.5", theirs[1].stdout.strip())
    until(lambda: cluster.state("a") == "running")
    cluster.docker("rm", "-f", "a")
    assert [len(engine.ids()) for engine in engines] == [1, 1]


def test_our_container_restarted_or_resized_on_the_engine_changes_the_ledger(cluster, engines):
    cluster.docker("run", "-d", "--name", "a", "--cpus", "0.5", "busybox", "sleep", "99")
    cluster.docker("kill", "a")
    [engine] = [engine for engine in engines if engine.ids("-a")]
    engine.docker("start", *engine.ids("-a"))
    until(lambda: cluster.state("a") == "running" and cluster.used() == 0.5)
    engine.docker("update", "--cpus", "0.8", *engine.ids())
    until(lambda: cluster.used() == 0.8)
    cluster.docker("kill", "a")
    assert (engine.ids(), cluster.used()) == ([], 0)


@pytest.mark.parametrize("cli", ["docker", "stower"])
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("busybox", "true"), 0),
        (("busybox", "sh", "-c", "exit 42"), 42),
        (("127.0.0.1:1/nothing", "true"), 125),
        (("busybox", "/etc"), 126),
        (("busybox", "no-such-command"), 127),
        (("-m", "32m", "busybox", "dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1"), 137),
    ],
)
def test_exit_statuses_are_dockers(cluster, cli, arguments, status):
    getattr(cluster, cli)("run", "--rm", *arguments, status=status)
    until(lambda: cluster.names() == [])
    assert cluster.used() == 0


def test_attached_output_is_whole_and_kept_apart(cluster):
    script = r"echo $A; pwd; hostname >&2; printf '\377\0'"
    result = cluster.docker(
        "run", "--name", "a", "-e", "A=b c", "-w", "/tmp", "busybox", "sh", "-c", script, text=False
    )
    assert result.stdout == b"b c\n/tmp\n\xff\x00"
    assert result.stderr.decode() == cluster.inspect("a")["Id"][:12] + "\n"


def test_an_attached_run_waits_through_the_queue_and_can_be_interrupted_there(cluster):
    for name in ("a", "b"):
        cluster.docker("run", "-d", "--name", name, "--cpus", "1", "busybox", "sleep", "99")
    patient = cluster.background("docker", "run", "--rm", "busybox", "echo", "at last")
    impatient = cluster.background("docker", "run", "--rm", "busybox", "echo", "never")
    until(lambda: len(cluster.show("queue")) == 2)
    impatient.send_signal(signal.SIGINT)
    assert (impatient.wait(), impatient.stdout.read()) == (130, "")
    cluster.docker("kill", "a")
    assert (patient.wait(), patient.stdout.read()) == (0, "at last\n")


def test_create_start_logs_wait_stop_and_events(cluster):
    events = cluster.background(
        "docker", "events", "--since=1", "-f", "label=k=v", "--format", "{{json .}}"
    )
    script = "trap 'echo bye; exit 7' TERM; echo hi; while :; do sleep 0.05; done"
    cluster.docker("create", "--name", "a", "-l", "k=v", "busybox", "sh", "-c", script)
    assert (cluster.docker("ps", "-q").stdout, cluster.used()) == ("", 0)
    cluster.docker("start", "a")
    logs = cluster.background("docker", "logs", "-f", "a")
    assert logs.stdout.readline() == "hi\n"
    assert "container is running" in cluster.docker("rm", "a", status=1).stderr
    cluster.docker("stop", "a")
    assert (logs.wait(), logs.stdout.read()) == (0, "bye\n")
    assert cluster.docker("wait", "a").stdout == "7\n"
    cluster.docker("rm", "a")
    actions = [json.loads(events.stdout.readline())["Action"] for _ in range(6)]
    assert actions == ["create", "start", "kill", "die", "stop", "destroy"]


def test_info_and_version(cluster):
    assert cluster.docker("info", "-f", "{{.NCPU}} {{.MemTotal}}").stdout == f"2 {2 << 30}\n"
    assert "Server: Stower" in cluster.docker("version").stdout
    assert "WARNING" not in cluster.docker("info").stderr


def test_docker_py(cluster):
    client = docker.DockerClient(cluster.address)
    assert client.containers.run("busybox", ["echo", "hi"], remove=True) == b"hi\n"
    with pytest.raises(docker.errors.ContainerError) as failure:
        client.containers.run("busybox", ["sh", "-c", "echo no >&2; exit 3"], remove=True)
    assert (failure.value.exit_status, failure.value.stderr) == (3, b"no\n")
    container = client.containers.run("busybox", "sleep 99", detach=True, nano_cpus=10**9, name="a")
    assert [(each.name, each.status) for each in client.containers.list()] == [("a", "running")]
    container.kill()
    assert container.wait()["StatusCode"] == 137
    container.remove()
    with pytest.raises(docker.errors.NotFound):
        client.containers.get("a")
    client.close()


def test_simultaneous_runs_of_one_name_start_one_container(cluster, engines):
    def attempt(_):
        return cluster.docker("run", "-d", "--name", "web", "busybox", "sleep", "99", status=None)

    with ThreadPoolExecutor(10) as pool:
        statuses = sorted(result.returncode for result in pool.map(attempt, range(10)))
    assert statuses == [0] + [125] * 9
    assert sum(len(engine.ids("-a")) for engine in engines) == 1


def test_two_hundred_simultaneous_runs_never_overbook_and_each_runs_once(cluster, engines):
    followers = [
        cluster.background(
            "docker",
            "-H",
            e.address,
            "events",
            "--format",
            "{{json .}}",
            "-f",
            "label=burst",
            f"--since={since}",
        )
        for e in engines
        for since in [json.loads(e.docker("info", "-f", "{{json .SystemTime}}").stdout)]
    ]
    command = (
        "docker",
        "run",
        "--rm",
        "--network=none",
        "-l",
        "burst",
        "--cpus",
        "0.25",
        "busybox",
    )
    runs = [cluster.background(*command, "echo", number) for number in range(200)]
    assert [(each.wait(), each.stdout.read()) for each in runs] == [
        (0, f"{n}\n") for n in range(200)
    ]

    started = []
    for engine, follower in zip(engines, followers, strict=True):
        marker = engine.docker("create", "-l", "burst", "busybox").stdout.strip()
        running = set()
        while (event := json.loads(follower.stdout.readline()))["Actor"]["ID"] != marker:
            if event["Action"] == "start":
                started.append(event["Actor"]["Attributes"]["name"])
                running.add(event["Actor"]["ID"])
                assert len(running) <= 4
            elif event["Action"] == "die":
                running.discard(event["Actor"]["ID"])
    assert len(started) == len(set(started)) == 200
    assert cluster.used() == 0


def test_nodes_that_share_an_engine_count_nothing_twice(start_cluster, engines):
    cluster = start_cluster(f"count=2,cpus=2,engine={engines[0].address}")
    engines[0].docker("run", "-d", "--cpus", "0.5", "busybox", "sleep", "99")
    until(lambda: cluster.used() == 0.5)
    for cpus in ("1.5", "2"):
        cluster.docker("run", "-d", "--cpus", cpus, "busybox", "sleep", "99")
    assert [node["used"]["cpus"] for node in cluster.show("nodes")] == [2, 2]
    cluster.stower("down", "--dir", cluster.folder)
    assert len(engines[0].ids()) == 1


def test_a_container_renamed_on_its_engine_is_still_ours_after_a_restart(cluster, engines):
    cluster.docker("run", "-d", "--name", "a", "busybox", "sleep", "99")
    node, engine = ("n1", engines[0]) if engines[0].ids() else ("n2", engines[1])
    engine.docker("rename", *engine.ids(), "renamed")
    executor = cluster.pid(node)
    cluster.signal(node)
    until(lambda: cluster.pid(node) != executor and cluster.nodes()[node]["state"] == "ready")
    cluster.docker("rm", "-f", "a")
    assert engine.ids("-a") == []


def test_an_engine_that_hangs_is_given_up_and_its_launch_goes_elsewhere(cluster, engines):
    pid = int((engines[0].folder / "pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        assert cluster.docker("run", "--rm", "busybox", "echo", "hi").stdout == "hi\n"
        assert cluster.nodes()["n1"]["note"] == "its engine is down: no answer in 10 s"
    finally:
        os.kill(pid, signal.SIGCONT)
    until(lambda: "is down" not in cluster.nodes()["n1"]["note"])
    until(lambda: engines[0].ids("-a") == [])


def test_an_executor_does_not_take_stower_for_its_engine(cluster, tmp_path):
    arguments = ("executor", "--dir", tmp_path, "--engine", cluster.address)
    assert "is Stower itself" in cluster.stower(*arguments, status=2).stderr


def test_the_batch_example_uses_an_engine_and_leaves_nothing_on_it(engines):
    node = f"count=2,cpus=2,engine={engines[0].address}"
    output = run("stower", "up", "--node", node, "--", "python", ROOT / "examples/batch.py").stdout
    assert "Their image is busybox" in output and "12 of 12 jobs succeeded" in output
    assert engines[0].ids("-a") == []


def test_a_gang_across_engines_and_an_image_affinity(cluster, engines):
    script = "echo $STOWER_INDEX $STOWER_RANK"
    gang = ("--rm", "--count=2", "--gang=g", "--cpus=1")
    said = cluster.stower("run", *gang, "busybox", "sh", "-c", script).stdout
    assert sorted(said.splitlines()) == ["0 0", "1 1"]
    engines[1].docker("tag", "busybox", "marker")
    cluster.docker("run", "--name=x", "-e", "affinity:image==marker", "busybox", "true")
    assert cluster.inspect("x")["Node"]["Name"] == "n2"


def test_stower_follows_the_context_that_docker_uses(cluster, tmp_path):
    env = environment(DOCKER_CONFIG=str(tmp_path), XDG_STATE_HOME=str(tmp_path))
    run("docker", "context", "create", "lab", f"--docker=host={cluster.address}", env=env)
    run("docker", "context", "use", "lab", env=env)
    assert run("stower", "run", "--rm", "busybox", "echo", "hi", env=env).stdout == "hi\n"


def test_a_relative_path_to_mount_is_explained(cluster, tmp_path):
    refusal = cluster.stower("run", "-v", ".:/w", "busybox", cwd=tmp_path, status=125).stderr
    assert f"mounting the node's {tmp_path} needs the operator's permission" in refusal
    old_cli = run(docker_cli(old=True), "run", "-v", ".:/w", "busybox", env=cluster.env, status=125)
    assert "give the absolute path that it has on the node" in old_cli.stderr
