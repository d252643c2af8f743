"""An executor that is paused, or has lost its database, still tells what really happened."""

import os
import shutil
import time

import psutil
import pytest

from tests.support.tools import until


def test_an_executor_that_is_paused_during_launches_reports_real_statuses(start_cluster, tmp_path):
    count, timeout = 12, 2
    cluster = start_cluster("name=n1,cpus=4", options=[f"--launch-timeout={timeout}s"])
    executor, starts = psutil.Process(cluster.pid("n1")), tmp_path / "starts"
    await_go = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    script = f"{await_go}; echo $STOWER_INDEX | tee -a {starts}; exit $((STOWER_INDEX + 1))"
    cluster.background(
        "stower", "run", "-d", "--name=a", f"--count={count}", "host", "sh", "-c", script
    )
    until(lambda: len(executor.children(recursive=True)) > 1, pause=0.001)  # One is the keeper.
    executor.suspend()
    try:
        (tmp_path / "go").touch()
        overdue = time.monotonic() + timeout
        until(lambda: starts.exists() and time.monotonic() > overdue)
    finally:
        executor.resume()
    assert cluster.stower("wait", "a").stdout.split() == [str(n + 1) for n in range(count)]
    assert sorted(map(int, starts.read_text().split())) == list(range(count))
    for index in range(count):
        logs = cluster.api.open("GET", f"/containers/a-{index}/logs", stdout=1)
        assert b"".join(logs)[8:] == b"%d\n" % index


def lose(cluster, *patterns, meanwhile=lambda: None):
    """Delete files of the node while its executor is dead, and then let another start."""
    supervisor, executor = (psutil.Process(cluster.pid(name)) for name in ("up", "n1"))
    supervisor.suspend()
    try:
        executor.kill()
        until(lambda: cluster.nodes()["n1"]["state"] == "unreachable")
        for pattern in patterns:
            for path in list(cluster.folder.glob(f"nodes/n1/{pattern}")):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        meanwhile()
    finally:
        supervisor.resume()
    until(lambda: cluster.nodes()["n1"]["state"] == "ready")


@pytest.mark.parametrize("image", ["host", "busybox"])
def test_a_deleted_database_costs_no_log_status_or_claim(start_cluster, request, image):
    engine = request.getfixturevalue("engines")[0] if image == "busybox" else None
    cluster = start_cluster(f"name=n1,cpus=4,gpus=1,engine={engine.address if engine else 'none'}")
    for name in ("ended", "removed"):
        cluster.stower("run", f"--name={name}", image, "sh", "-c", "echo old; exit 3", status=3)
    script = "trap 'exit 42' TERM; echo up; while :; do sleep 0.05; done"
    gpus = [] if engine else ["--gpus=1"]
    cluster.stower("run", "-d", "--name=runs", "--cpus=1", *gpus, image, "sh", "-c", script)
    cluster.stower("run", "-d", "--name=ends", image, "sh", "-c", script)
    until(lambda: cluster.stower("logs", "ends").stdout)
    runs, ends = cluster.process("runs"), cluster.process("ends")
    waiting = cluster.background("stower", "wait", "ends")

    def meanwhile():
        ends.terminate()
        until(lambda: not ends.is_running())
        cluster.stower("rm", "removed")
        (cluster.folder / "nodes/n1/host/half-made/work").mkdir(parents=True)

    lose(cluster, "executor.db", meanwhile=meanwhile)
    assert waiting.stdout.read() == "42\n"
    logs = [cluster.stower("logs", name).stdout for name in ("ended", "ends", "runs")]
    assert logs == ["old\n", "up\n", "up\n"]
    assert cluster.process("runs") == runs
    used = cluster.nodes()["n1"]["used"]
    assert (used["cpus"], used["gpus"]) == (1, len(gpus))
    cluster.clear()
    until(lambda: not os.listdir(cluster.folder / "nodes/n1/host"))
    if engine:
        until(lambda: not engine.ids("-a"))


def test_ended_host_processes_are_found_even_without_the_copy_of_the_records(start_cluster):
    cluster = start_cluster("name=n1")
    for name in ("ended", "removed"):
        cluster.stower("run", f"--name={name}", "host", "sh", "-c", "echo old; exit 3", status=3)
    lose(cluster, "executor.db*", "records", meanwhile=lambda: cluster.stower("rm", "removed"))
    assert cluster.stower("logs", "ended").stdout == "old\n"
    assert cluster.stower("wait", "ended").stdout == "3\n"
    cluster.clear()
    until(lambda: not os.listdir(cluster.folder / "nodes/n1/host"))
