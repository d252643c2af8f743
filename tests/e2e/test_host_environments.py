"""A host process's environment is encrypted on its node."""

from tests.support.tools import until


def test_an_environment_is_in_no_file_unencrypted_and_outlasts_the_executor(start_cluster):
    cluster = start_cluster("name=n,cpus=1")
    large = [f"--env=LARGE{number}={'x' * 100_000}" for number in range(3)]  # Over a pipe's size.
    check = ("host", "sh", "-c", 'echo "${#TOKEN} ${#LARGE2}"')
    cluster.stower("run", "--name=job", "--env=TOKEN=planted-secret", *large, *check)
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"planted-secret" in path.read_bytes()] == []

    def restart_the_executor():
        before = cluster.pid("n")
        cluster.signal("n")
        until(lambda: cluster.pid("n") != before and cluster.nodes()["n"]["state"] == "ready")

    restart_the_executor()
    cluster.stower("start", "job")
    cluster.stower("wait", "job")
    (cluster.folder / "nodes/n/store.key").unlink()
    restart_the_executor()
    assert cluster.stower("logs", "job").stdout == "14 100000\n" * 2
    assert "store.key is missing" in cluster.stower("start", "job", status=1).stderr
