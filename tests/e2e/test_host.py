"""Real processes with no engine, driven by `stower` alone."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stower.client import Framework, Offer, Resources, Task, TaskState
from tests.support.cluster import Cluster
from tests.support.tools import ROOT, environment, one_line, run, until


@pytest.fixture(scope="module")
def two_nodes():
    with Cluster("count=2,cpus=1,memory=1g,gpus=2", options=["--resync-interval=24h"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes):
    yield two_nodes
    two_nodes.clear()


def alive(pid):
    try:
        return psutil.Process(pid).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_the_story(cluster):
    output = run(
        "sh", ROOT / "examples/story.sh", env=cluster.env | {"CLI": "stower", "IMAGE": "host"}
    )
    assert output.stdout.count("1 / 1") == 2
    assert (cluster.names(), cluster.used()) == ([], 0)


def test_output_status_environment_and_directory(cluster, tmp_path):
    script = "echo $A $STOWER_HOST; pwd >&2; exit 3"
    result = cluster.stower(
        "run", "--name=a", "-e", "A=b", "-w", tmp_path, "host", "sh", "-c", script, status=3
    )
    assert (result.stdout, result.stderr) == ("b\n", f"{tmp_path}\n")
    assert cluster.stower("logs", "a").stdout == "b\n"
    assert cluster.stower("wait", "a").stdout == "3\n"
    assert "Exited (3)" in cluster.stower("ps", "-a").stdout


@pytest.mark.parametrize(
    ("command", "status"), [("no-such-command", 127), ("/no/such", 127), ("/etc/passwd", 126)]
)
def test_a_command_that_cannot_run(cluster, command, status):
    assert command in one_line(cluster.stower("run", "--rm", "host", command, status=status))
    until(lambda: cluster.names() == [])


@pytest.mark.parametrize(("command", "status"), [("missing", 127), ("not-executable", 126)])
def test_a_path_that_cannot_be_searched_does_not_change_why_a_command_fails(
    cluster, tmp_path, command, status
):
    (tmp_path / "loop").symlink_to("loop")  # Unlike a folder's mode, this stops root too.
    (tmp_path / "not-executable").touch()
    path = f"{tmp_path}:{tmp_path}/loop"
    result = cluster.stower("run", "--rm", "-e", f"PATH={path}", "host", command, status=status)
    assert ("not found" in one_line(result)) == (status == 127)
    env = environment(PATH=path)
    run(sys.executable, "-m", "stower.cli", "up", "--", command, env=env, status=status)


def test_killing_a_process_starts_the_queued_one(cluster):
    for name in ("a", "b", "waits"):
        cluster.stower("run", "-d", "--name", name, "--cpus=1", "host", "sleep", "99")
    [waiting] = cluster.show("queue")
    assert (waiting["name"], waiting["reason"]) == (
        "waits",
        "needs 1 CPU, 2 nodes have at most 0 free",
    )
    cluster.process("a").kill()
    until(lambda: cluster.state("waits") == "running")
    assert cluster.inspect("a")["State"]["ExitCode"] == 137


@pytest.mark.parametrize("ending", ["stop", "exit", "keeper killed"])
def test_the_whole_process_group_is_gone_when_the_room_is_free(cluster, ending):
    script = "(trap '' TERM; exec sleep 99) & echo $!; exec sleep 99"
    cluster.stower("run", "-d", "--name=a", "host", "sh", "-c", script)
    child = int(until(lambda: cluster.stower("logs", "a").stdout))
    leader = psutil.Process(cluster.inspect("a")["State"]["Pid"])
    if ending == "stop":
        cluster.stower("stop", "a")
    else:
        (leader if ending == "exit" else leader.parent()).kill()
    cluster.stower("wait", "a")
    until(lambda: not alive(child) and not alive(leader.pid), seconds=5)


def test_a_process_that_leaves_its_session_ends_with_its_own_job(cluster):
    children = {}
    for name in "ab":
        script = "(setsid sh -c 'setsid sleep 99 & echo $!; wait' &); exec sleep 99"
        cluster.stower("run", "-d", f"--name={name}", "host", "sh", "-c", script)
        children[name] = int(until(lambda name=name: cluster.stower("logs", name).stdout))
    daemon = "setsid sleep 99 > /dev/null 2>&1 & until grep -q sleep /proc/$!/comm; do :; done"
    of_exec = int(cluster.stower("exec", "b", "sh", "-c", f"{daemon}; echo $!").stdout)
    cluster.stower("stop", "a")
    until(lambda: not psutil.pid_exists(children["a"]))
    assert alive(children["b"]) and alive(of_exec)
    cluster.stower("stop", "b")
    until(lambda: not psutil.pid_exists(of_exec))


def test_a_job_is_not_given_its_orphans_and_none_stays_a_zombie(cluster):
    script = "sh -c 'true & echo $!'; exec sleep 99"
    cluster.stower("run", "-d", "--name=a", "host", "sh", "-c", script)
    orphan = int(until(lambda: cluster.stower("logs", "a").stdout))
    until(lambda: not psutil.pid_exists(orphan))


def test_a_process_sees_only_its_own_gpus(cluster):
    options = ("-d", "--gpus=1", "-e", "constraint:node==node-1")  # Each node counts from 0.
    script = "echo $CUDA_VISIBLE_DEVICES; sleep 99"
    for name in "ab":
        cluster.stower("run", *options, "--name", name, "host", "sh", "-c", script)
    assert [until(lambda n=n: cluster.stower("logs", n).stdout) for n in "ab"] == ["0\n", "1\n"]


def test_logs_follow_a_container_through_the_queue_and_across_restarts(cluster):
    for name in "ab":
        cluster.stower("run", "-d", "--name", name, "--cpus=1", "host", "sleep", "99")
    cluster.stower("run", "-d", "--name=c", "host", "sh", "-c", "echo x >> count; wc -l < count")
    logs = cluster.background("stower", "logs", "-f", "c")
    cluster.stower("rm", "-f", "a", "b")
    assert (logs.wait(), logs.stdout.read()) == (0, "1\n")
    cluster.stower("start", "c")
    cluster.stower("wait", "c")
    assert cluster.stower("logs", "c").stdout == "1\n2\n"
    assert cluster.stower("logs", "-t", "--tail=1", "c").stdout.endswith("Z 2\n")


def test_ctrl_c_reaches_an_attached_process(cluster):
    running = cluster.background("stower", "run", "host", "sh", "-c", "echo up; exec sleep 99")
    assert running.stdout.readline() == "up\n"
    running.send_signal(signal.SIGINT)
    assert running.wait() == 130


def test_two_hundred_simultaneous_runs_never_overbook_and_each_runs_once(cluster, tmp_path):
    def submit(number):
        script = f"echo +{number} >> ../../log; sleep 0.02; echo -{number} >> ../../log"
        config = {
            "Image": "host",
            "Cmd": ["sh", "-c", script],
            "HostConfig": {"NanoCpus": 250_000_000},
        }
        path = "/containers/" + cluster.api.call("POST", "/containers/create", config)["Id"]
        cluster.api.call("POST", f"{path}/start")
        status = cluster.api.call("POST", f"{path}/wait")["StatusCode"]
        cluster.api.call("DELETE", path)
        return status

    with ThreadPoolExecutor(200) as pool:
        assert list(pool.map(submit, range(200))) == [0] * 200
    started = []
    for log in cluster.folder.glob("nodes/*/host/log"):
        running = 0
        for line in log.read_text().split():
            running += 1 if line[0] == "+" else -1
            assert running <= 4
            started += [int(line)] * (line[0] == "+")
    assert sorted(started) == list(range(200))


def test_a_stuck_node_delays_nothing_else(start_cluster):
    cluster = start_cluster("name=stuck,cpus=1", "name=well,cpus=2", options=["--node-timeout=2s"])
    cluster.stower("run", "-d", "--name=a", "--cpus=0.5", "host", "sleep", "99")
    cluster.signal("stuck", signal.SIGSTOP)
    try:
        unlucky = cluster.background("stower", "run", "--cpus=0.5", "host", "echo", "moved")
        assert cluster.stower("run", "--cpus=1", "host", "echo", "hi").stdout == "hi\n"
        cluster.stower("rm", "-f", "a")
        assert (unlucky.wait(), unlucky.stdout.read()) == (0, "moved\n")
        assert cluster.nodes()["stuck"]["state"] == "unreachable"
        assert cluster.used() == 0.5
    finally:
        cluster.signal("stuck", signal.SIGCONT)
    until(lambda: cluster.used() == 0)


def test_forty_containers_on_one_offer_and_the_rest_to_a_second_framework(start_cluster):
    cluster = start_cluster("name=n1,cpus=8,memory=8g")
    one = Resources(milli_cpus=1000)
    cluster.stower("run", "-d", "--name=blocker", "--cpus=8", "host", "sleep", "99")
    config = {"Image": "host", "Cmd": ["sleep", "99"], "HostConfig": {"NanoCpus": 10**8}}
    for _ in range(40):
        created = cluster.api.call("POST", "/containers/create", config)
        cluster.api.call("POST", f"/containers/{created['Id']}/start")
    cluster.stower("kill", "blocker")
    offer = until(lambda: cluster.show("offers")[1:])[0]
    assert (offer["offered"]["cpus"], len(offer["packed"]), offer["declined"]["cpus"]) == (8, 40, 4)

    with Framework("second", cluster.master) as second:
        second.demand(one, 100)
        offer = next(second)
        assert isinstance(offer, Offer) and offer.resources.milli_cpus == 4000
        tasks = [Task(["sleep", "99"], one) for _ in range(4)]
        second.accept(offer, tasks)
        second.demand(one, 0)
        running = set()
        while len(running) < 4:
            running |= {
                update.task for update in [next(second)] if update.state is TaskState.RUNNING
            }
        assert (cluster.used(), cluster.nodes()["n1"]["others"]) == (8, 4)
        second.kill(tasks[0].id)
        ended = next(second)
        assert (ended.task, ended.state, ended.exit_code) == (tasks[0].id, TaskState.EXITED, 143)


def test_the_second_framework_example_shares_the_cluster(cluster):
    example = ROOT / "examples/second_framework.py"
    assert len(example.read_text().splitlines()) < 100
    cluster.stower("run", "-d", "--name=ours", "--cpus=1", "host", "sleep", "99")
    output = run(
        "python", example, "7", "sh", "-c", "test $JOB != 5", env=cluster.env, status=1
    ).stdout
    assert "job 5 failed: 1" in output and "6 of 7 jobs succeeded" in output
    assert cluster.state("ours") == "running"
    until(lambda: len(list(cluster.folder.glob("nodes/*/host/*/spec.json"))) == 1)


def test_the_batch_example():
    node = "count=2,cpus=2,engine=none"
    output = run("stower", "up", "--node", node, "--", "python", ROOT / "examples/batch.py").stdout
    assert "PACKED" in output and "12 of 12 jobs succeeded" in output


def test_a_recording_replays_without_a_difference_and_holds_no_secret(start_cluster, tmp_path):
    recording = tmp_path / "offers.jsonl"
    cluster = start_cluster("count=2,cpus=1", options=[f"--record={recording}"])
    for name in "abcd":
        cluster.stower(
            "run", "-d", "--name", name, "-e", "KEY=hunter2", "--cpus=1", "host", "sleep", "99"
        )
    first = cluster.pid("framework")
    cluster.signal("framework")
    until(
        lambda: (
            cluster.pid("framework") != first
            and not cluster.stower("nodes", status=None).returncode
        )
    )
    cluster.stower("rm", "-f", *"abcd")
    cluster.stower("down", "--dir", cluster.folder)

    output = run("stower", "replay", recording).stdout
    assert output.count(": accept ") == 4 and "none differs" in output
    assert "hunter2" not in recording.read_text()
    assert json.loads(recording.read_text().splitlines()[0])["stower_recording"] == 2


def test_the_keeper_is_left_with_nothing_of_runs_that_have_ended_or_failed_to_start(cluster):
    cluster.stower("run", "-d", "--name=stays", "host", "sleep", "999")
    keeper = cluster.process("stays").parent()

    def holdings():
        return (keeper.num_fds(), keeper.num_threads(), len(keeper.children()))

    # The keeper has two threads. A run has three, and one more once the executor awaits its exit.
    until(lambda: keeper.num_threads() == 6)
    before = holdings()
    cluster.stower("run", "--rm", "--count=20", "host", "echo", "out")
    cluster.stower("run", "--rm", "-i", "host", "cat", input="in")
    cluster.stower("run", "--rm", "-t", "host", "true")
    cluster.stower("run", "--rm", "host", "no-such-program", status=127)
    until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert cluster.process("stays").num_fds() == 3
