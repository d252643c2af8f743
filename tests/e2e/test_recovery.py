"""Real processes, engines and disks that fail, one kind at a time."""

import os
import shutil
import signal

import psutil
import pytest

from stower.common.api.client import ApiError
from tests.support.chaos import patiently
from tests.support.cluster import processes_in
from tests.support.tools import missing, one_line, run, until


def kill_everything_but_tasks(cluster):
    names = ["up", "master", "framework", *cluster.nodes()]
    processes = [psutil.Process(cluster.pid(name)) for name in names]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    until(
        lambda: (
            not {each.pid for each in processes}
            & {each.pid for each in processes_in(cluster.folder)}
        )
    )


@pytest.mark.parametrize("image", ["host", "busybox"])
def test_containers_run_on_and_exits_in_the_gap_arrive_with_their_status(
    start_cluster, request, image
):
    engine = request.getfixturevalue("engines")[0].address if image == "busybox" else "none"
    cluster = start_cluster(f"cpus=2,engine={engine}")
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    for name in ("ends", "runs", "third", "first", "second"):
        cluster.stower(
            "run",
            "-d",
            "--name",
            name,
            "--cpus=1",
            f"--priority={-(name == 'third')}",
            image,
            "sh",
            "-c",
            script,
        )
    until(lambda: cluster.stower("logs", "ends").stdout)
    ends, runs = cluster.process("ends"), cluster.process("runs")
    kill_everything_but_tasks(cluster)
    ends.terminate()
    until(lambda: not ends.is_running())

    cluster.up()
    assert cluster.stower("wait", "ends").stdout == "42\n"
    until(lambda: cluster.state("first") == "running")
    assert [each["name"] for each in cluster.show("queue")] == ["second", "third"]
    assert cluster.inspect("runs")["State"]["Pid"] == runs.pid
    assert cluster.stower("exec", "runs", "echo", "hi").stdout == "hi\n"


def test_an_engine_restart(start_cluster, engines):
    cluster = start_cluster(f"name=n1,cpus=2,engine={engines[0].address}")
    for name, policy in (("once", "no"), ("always", "always")):
        cluster.docker(
            "run", "-d", "--init", "--name", name, "--restart", policy, "busybox", "sleep", "99"
        )
    engines[0].stop()
    try:
        until(lambda: cluster.nodes()["n1"]["state"] == "degraded")
        cluster.docker("run", "-d", "--name=waits", "busybox", "sleep", "99")
        assert cluster.inspect("waits")["Stower"]["Reason"] == "n1 has lost its engine"
    finally:
        engines[0].start()
    until(
        lambda: (
            [cluster.state(n) for n in ("once", "always", "waits")]
            == ["exited", "running", "running"]
        )
    )
    assert (
        cluster.inspect("once")["State"]["ExitCode"],
        len(engines[0].ids()),
        cluster.used(),
    ) == (143, 2, 0.2)


@pytest.mark.parametrize("disk", ["kept", "empty"])
def test_a_node_that_reboots(start_cluster, disk):
    cluster = start_cluster("name=n1,cpus=2")
    for name, policy in (("once", "no"), ("always", "always")):
        cluster.stower("run", "-d", "--name", name, "--restart", policy, "host", "sleep", "99")
    before = cluster.inspect("always")["State"]["Pid"]
    kill_everything_but_tasks(cluster)
    doomed = processes_in(cluster.folder)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            process.send_signal(number)
    until(lambda: not processes_in(cluster.folder))
    if disk == "empty":
        shutil.rmtree(cluster.folder / "nodes")

    cluster.up()
    assert cluster.stower("wait", "once").stdout == ("137\n" if disk == "kept" else "255\n")
    until(lambda: cluster.inspect("always")["State"]["Pid"] not in (0, before))
    assert cluster.used() == 0.1


def test_drain_and_its_undo(start_cluster):
    cluster = start_cluster("name=a,cpus=1", "name=b,cpus=2")
    cluster.stower(
        "run", "-d", "--name=x", "--cpus=1", "--reschedule=on-node-failure", "host", "sleep", "99"
    )
    assert "drain" in cluster.stower("drain", "a").stdout
    until(lambda: cluster.nodes()["a"]["state"] == "drained" and cluster.state("x") == "running")
    assert cluster.inspect("x")["Node"]["Name"] == "b"
    assert "ready" in cluster.stower("drain", "--undo", "a").stdout
    assert "No such node: c" in one_line(cluster.stower("drain", "c", status=1))
    assert "a is reachable" in one_line(cluster.stower("forget", "a", status=1))


@pytest.mark.parametrize(
    "role", [("master",), ("framework",), ("executor", "--name=n1", "--allow-host")], ids=min
)
def test_two_processes_cannot_open_one_folder(start_cluster, role):
    cluster = start_cluster("name=n1")
    assert "already running" in one_line(
        cluster.stower(*role, "--dir", cluster.folder, status=None)
    )
    assert cluster.stower("run", "--rm", "host", "echo", "hi").stdout == "hi\n"


def test_a_damaged_database_stops_the_start_and_a_backup_mends_it(start_cluster, tmp_path):
    cluster = start_cluster("cpus=1")
    cluster.stower("run", "--name=a", "host", "echo", "hi")
    cluster.stower("backup", tmp_path / "copy")
    assert "is not empty" in one_line(cluster.stower("backup", tmp_path / "copy", status=1))
    cluster.stower("down")
    for path in cluster.folder.glob("framework.db-*"):
        path.unlink()
    (cluster.folder / "framework.db").write_text("damaged" * 999)
    result = cluster.stower("up", "-d", "--dir", cluster.folder, status=1)
    assert f"cannot use {cluster.folder}/framework.db" in one_line(result)
    assert (cluster.folder / "framework.db").read_text() == "damaged" * 999

    cluster.stower("restore", tmp_path / "copy", "--dir", cluster.folder)
    [kept] = cluster.folder.glob("replaced-*/files/framework.db")
    assert kept.read_text() == "damaged" * 999
    cluster.up()
    assert cluster.stower("logs", "a").stdout == "hi\n"


@pytest.fixture
def small_disk(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("disk")
    if (
        os.geteuid() != 0
        or run("mount", "-t", "tmpfs", "-o", "size=80m", "none", folder, status=None).returncode
    ):
        missing("leave to mount a small file system")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    yield folder
    run("umount", folder)


def test_a_full_disk_refuses_new_work_and_keeps_the_old(small_disk, start_cluster):
    cluster = start_cluster("cpus=1")
    for name in ("runs", "waits"):
        cluster.stower("run", "-d", "--name", name, "--cpus=1", "host", "sleep", "99")
    run("dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=64k", "count=2000", status=1)

    cluster.process("runs").terminate()  # Before anything has given up its reserve.
    assert cluster.stower("wait", "runs").stdout == "143\n"
    until(lambda: cluster.state("waits") == "running")
    run("dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=64k", "count=2000", status=1)
    created = []

    def create_until_refused():
        for number in range(1000):
            cluster.api.call(
                "POST", "/containers/create", {"Image": "host", "Cmd": ["true"]}, name=f"c{number}"
            )
            created.append(f"c{number}")

    with pytest.raises(ApiError, match="no new work is taken") as refusal:
        create_until_refused()
    assert refusal.value.status == 507
    cluster.stower("kill", "waits")
    assert cluster.state("waits") == "exited"

    (small_disk / "filler").unlink()
    framework = cluster.pid("framework")
    cluster.signal("framework")
    until(lambda: cluster.pid("framework") != framework)
    assert set(patiently(cluster.names)) == {"runs", "waits", *created}
    cluster.stower("create", "host", "true")


def test_an_executor_that_has_lost_its_database_finds_its_processes_again(start_cluster):
    cluster = start_cluster("name=n1,cpus=2")
    for name, policy in (("once", "no"), ("always", "always")):
        cluster.stower("run", "-d", "--name", name, "--restart", policy, "host", "sleep", "99")
    before = [cluster.process(name) for name in ("once", "always")]
    kill_everything_but_tasks(cluster)
    for path in cluster.folder.glob("nodes/n1/executor.db*"):
        path.unlink()
    cluster.up()
    assert [cluster.process(name) for name in ("once", "always")] == before
    cluster.stower("rm", "-f", "once", "always")
    until(lambda: not any(each.is_running() for each in before) and cluster.used() == 0)
