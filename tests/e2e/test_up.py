"""Starting and stopping, and what is said when that cannot be done."""

import json
import os
import signal
import socket
import subprocess

import pytest

from tests.support.cluster import Cluster, processes_in
from tests.support.tools import environment, one_line, run, until

HOST_ONLY = ("--node", "engine=none")


def test_a_command_gets_the_cluster_and_its_status_is_ours():
    script = 'test "$DOCKER_HOST" = "$STOWER_HOST" && stower run host sh -c "echo hi; exit 9"'
    assert run("stower", "up", *HOST_ONLY, "--", "sh", "-c", script, status=9).stdout == "hi\n"


def test_the_default_node_is_this_machine():
    [node] = json.loads(
        run("stower", "up", *HOST_ONLY, "--", "stower", "nodes", "--format=json").stdout
    )
    assert (node["name"], node["state"]) == ("node-1", "ready")
    assert 0 < node["total"]["cpus"] <= os.cpu_count() and node["total"]["memory"] > 1 << 28


def test_a_deep_folder_with_spaces(tmp_path):
    folder = tmp_path / ("a long name " * 12)
    result = run(
        "stower", "up", "--dir", folder, *HOST_ONLY, "--", "stower", "run", "host", "echo", "hi"
    )
    assert result.stdout == "hi\n"
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("command", [(), ("--", "sleep", "99")], ids=["alone", "with a command"])
@pytest.mark.parametrize("moment", ["starting", "running"])
def test_ctrl_c_leaves_no_process_behind(tmp_path, command, moment):
    arguments = ["stower", "up", "--dir", str(tmp_path), *HOST_ONLY, *command]
    with subprocess.Popen(arguments, env=environment(), cwd=tmp_path, start_new_session=True) as up:
        until(lambda: (tmp_path / "logs/node-1.log").exists())
        if moment == "running":
            stubborn = (
                "run",
                "--dir",
                tmp_path,
                "-d",
                "host",
                "sh",
                "-c",
                "trap '' TERM; sleep 99",
            )
            until(lambda: not run("stower", *stubborn, status=None).returncode)
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait() == (130 if command else 0)
    assert processes_in(tmp_path) == []


def test_a_later_up_finds_nodes_containers_and_queue_again(start_cluster):
    cluster = start_cluster("name=a,cpus=1,site=east,label.disk=ssd")
    cluster.stower("run", "-d", "--name=ran", "--cpus=1", "host", "sh", "-c", "echo hi; sleep 99")
    cluster.stower("run", "-d", "--name=waited", "--cpus=1", "host", "sleep", "99")
    cluster.stower("down", "--dir", cluster.folder)
    assert processes_in(cluster.folder) == []
    cluster.up()
    until(lambda: cluster.state("waited") == "running")
    assert cluster.stower("wait", "ran").stdout == "143\n"
    assert cluster.stower("logs", "ran").stdout == "hi\n"
    [node] = cluster.show("nodes")
    assert (node["name"], node["site"], node["labels"]) == ("a", "east", {"disk": "ssd"})


@pytest.mark.parametrize("name", ["master", "framework", "node-1"])
def test_a_process_that_dies_is_started_again(start_cluster, name):
    cluster = start_cluster("cpus=1")
    cluster.stower("run", "-d", "--name=a", "host", "sleep", "99")
    task, daemon = cluster.inspect("a")["State"]["Pid"], cluster.pid(name)
    cluster.signal(name)
    until(lambda: cluster.pid(name) != daemon)
    until(lambda: not cluster.stower("run", "--rm", "host", "true", status=None).returncode)
    assert cluster.inspect("a")["State"]["Pid"] == task


def test_down_stops_the_containers_of_an_up_that_was_killed(start_cluster):
    cluster = start_cluster("cpus=1")
    cluster.stower("run", "-d", "host", "sleep", "99")
    cluster.signal("up")
    until(lambda: len(processes_in(cluster.folder)) == 2)  # The process, and its keeper.
    cluster.stower("down", "--dir", cluster.folder)
    assert processes_in(cluster.folder) == []


def test_separate_processes_find_each_other_in_any_order():
    cluster = Cluster()
    folder = ("--dir", cluster.folder)
    daemons = [
        cluster.background(
            "stower", "executor", *folder, "--engine=none", "--allow-host", "--name=a"
        ),
        cluster.background("stower", "framework", *folder),
        cluster.background("stower", "master", *folder),
    ]
    try:
        until(lambda: not cluster.stower("nodes", status=None).returncode)
        assert cluster.stower("run", "--rm", "host", "echo", "hi").stdout == "hi\n"
        for daemon in daemons:
            daemon.send_signal(signal.SIGINT)
            assert (daemon.wait(), "Traceback" in daemon.stderr.read()) == (0, False)
    finally:
        cluster.__exit__()


def test_a_second_up_harms_nothing(start_cluster):
    cluster = start_cluster("cpus=1")
    for detach in ([], ["-d"]):
        result = cluster.stower("up", *detach, "--dir", cluster.folder, status=1)
        assert "already running" in one_line(result)
    assert cluster.stower("run", "--rm", "host", "echo", "hi").stdout == "hi\n"


@pytest.mark.parametrize("name", ["docker.sock", "master.sock"])
def test_a_socket_in_use_is_named_and_left_alone(tmp_path, name):
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(tmp_path / name))
        theirs.listen(100)
        result = run("stower", "up", "-d", "--dir", tmp_path, *HOST_ONLY, status=1)
        assert f"{name}: another process is listening" in one_line(result)
        assert (tmp_path / name).is_socket()
    until(lambda: processes_in(tmp_path) == [])


@pytest.mark.parametrize(
    ("command", "status"), [("ps", 1), ("nodes", 1), ("down", 1), ("run host true", 125)]
)
def test_no_cluster_is_up(tmp_path, command, status):
    result = run(
        "stower", *command.split(), env=environment(XDG_STATE_HOME=str(tmp_path)), status=status
    )
    assert "no cluster is running" in one_line(result)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("master", "--offer-timeot=1"), "'--offer-timeot'; did you mean '--offer-timeout'?"),
        (("up", "--node", "cpu=2"), "'cpu'; did you mean 'cpus'?"),
        (("executor", "--engine=none"), "could run nothing"),
        (("framework", "--master", "example:5050"), "a master on TCP needs certificates"),
        (("nodse",), "did you mean 'nodes'?"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, arguments, complaint):
    result = run("stower", *arguments, env=environment(XDG_STATE_HOME=str(tmp_path)), status=None)
    assert result.returncode and complaint in one_line(result)


def test_nodes_that_are_left_out_later_are_forgotten(start_cluster):
    cluster = start_cluster("name=big,cpus=8")
    cluster.stower("down")  # It finds the cluster as `stower ps` does.
    cluster.up("--node=name=small,cpus=1,engine=none")
    assert list(cluster.nodes()) == ["small"]
    assert "can ever fit" in cluster.stower("run", "--cpus=4", "host", "true", status=125).stderr


@pytest.mark.parametrize("options", [[], ["--rm", "-v=data:/data"]], ids=["container", "volume"])
def test_a_node_that_is_left_out_stays_while_it_has_data(start_cluster, options):
    cluster = start_cluster("name=big,cpus=8")
    cluster.stower("run", *options, "host", "true")
    cluster.stower("down")
    cluster.up("--node=name=bgi,cpus=8,engine=none")
    assert cluster.nodes()["big"]["state"] == "unreachable"
