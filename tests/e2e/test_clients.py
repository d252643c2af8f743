"""`stower wait` and `logs` on arrays and gangs, and the Python client."""

import fcntl
import io

import pytest

from stower.client import Cluster as Client
from stower.client import JobFailed, LogLine
from stower.framework.api.stower.member_logs import STREAMS_AT_A_TIME
from tests.support.cluster import Cluster
from tests.support.tools import one_line, until

EXIT_WITH_INDEX = ["sh", "-c", "printf 'a\\nb'; echo c$STOWER_INDEX >&2; exit $STOWER_INDEX"]


@pytest.fixture(scope="module")
def one_node():
    with Cluster("name=n1,cpus=8") as cluster:
        yield cluster


@pytest.fixture
def cluster(one_node):
    yield one_node
    one_node.clear()


def test_the_logs_and_the_results_of_an_array(cluster):
    cluster.stower("run", "-d", "--name=s", "--count=3", "host", *EXIT_WITH_INDEX)
    checked = cluster.stower("wait", "--check", "s", status=1)
    assert checked.stdout == "0\n1\n2\n"
    assert "2 of 3 in s did not succeed: s-1 (failed, status 1), s-2" in one_line(checked)
    cluster.stower("wait", "--check", "s-0")
    said = cluster.stower("logs", "s")
    assert said.stdout.splitlines() == [f"s-{n} | {text}" for n in range(3) for text in "ab"]
    assert cluster.stower("logs", "--failed", "s").stderr == "s-1 | c1\ns-2 | c2\n"
    assert cluster.stower("logs", "--failed", "s-0").stdout == ""
    assert "succeeded" in cluster.stower("arrays", "s").stdout.splitlines()[1]


def test_a_gang_has_logs_and_results_also_after_its_removal(cluster):
    for name in "ab":
        cluster.stower("run", "-d", f"--name={name}", "--gang=g:2", "host", "echo", name)
    assert cluster.stower("wait", "--check", "g").stdout == "0\n0\n"
    assert cluster.stower("logs", "g").stdout == "a | a\nb | b\n"
    for name in "ab":
        cluster.stower("rm", name)
        assert cluster.stower("wait", "--check", "g", name).stdout == "0\n0\n0\n"
    assert cluster.stower("logs", "g").stdout == "a | a\nb | b\n"


def test_a_follower_sees_more_members_than_it_has_streams_though_they_are_removed(
    cluster, tmp_path
):
    count, go = STREAMS_AT_A_TIME + 4, tmp_path / "go"
    script = f"echo first; flock -s {go} true; echo last"
    with go.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        options = ["--rm", "--name=s", f"--count={count + 2}", f"--cpus={8000 // count / 1000}"]
        cluster.stower("run", "-d", *options, "host", "sh", "-c", script)
        client = cluster.background("stower", "logs", "-f", "s")
        lines = [client.stdout.readline() for _ in range(count)]
    lines += client.stdout.readlines()
    expected = [f"s-{n} | {word}\n" for n in range(count + 2) for word in ("first", "last")]
    assert (sorted(lines), client.wait()) == (sorted(expected), 0)
    until(lambda: cluster.names() == [])


def test_the_python_client_runs_a_pipeline(cluster):
    python, output = Client(dir=cluster.folder), io.BytesIO()
    events = python.events({"event": "create"})
    first = python.run("host", ["tr", "a", "b"], name="p", stdin=io.BytesIO(b"aa"), stdout=output)
    assert (output.getvalue(), first.wait(check=True).outcome) == (b"bb", "succeeded")
    assert next(events)["Actor"]["Attributes"]["name"] == "p"

    rows = [{"CODE": 0}, {"CODE": 3}]
    assert python.dry_run("host", ["true"], each=rows)["state"].startswith("would")
    command = ["sh", "-c", "echo $CODE; [ $STOWER_ATTEMPT = 2 ] || exit $CODE"]
    sweep = python.submit("host", command, name="sweep", each=rows, after=[first])
    assert list(sweep.follow_logs(failed=True)) == [LogLine("sweep-1", "stdout", b"3\n")]
    with pytest.raises(JobFailed, match="sweep-1") as failure:
        sweep.wait(check=True)
    assert [(each.index, each.outcome) for each in failure.value.failed] == [(1, "failed")]
    assert sweep.retry() == ["sweep-1"]
    assert [each.attempt for each in sweep.wait(check=True)] == [1, 2]
    assert [run["exit_code"] for run in python.history(sweep, outcome="failed")] == [3]

    gone = python.run("host", ["sh", "-c", "exit 7"], rm=True)
    assert gone.wait().exit_code == 7
