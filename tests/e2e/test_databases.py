"""Real processes whose database cannot grow or has been lost."""

import json
import resource

import psutil
import pytest

from stower.common.api.client import Api, ApiError
from tests.support.chaos import patiently
from tests.support.tools import one_line, until

JOB = {"Image": "host", "Cmd": ["true"]}
# This fails a write with the code and the words that PostgreSQL has for a full disk.
FULL_DISK = """
CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE disk_full USING MESSAGE = 'could not extend file "base/1/2": No space left on device';
END $$;
CREATE TRIGGER full_disk BEFORE INSERT OR DELETE ON stower_records
FOR EACH ROW EXECUTE FUNCTION full_disk();
"""


def problems(cluster):
    findings = json.loads(cluster.stower("doctor", "--format=json", status=None).stdout)
    return {each["check"]: each["found"] for each in findings if each["state"] == "problem"}


def refusal(cluster, *request, **query):
    with pytest.raises(ApiError) as raised:
        Api(cluster.address, timeout=30).call(*request, **query)
    assert raised.value.status == 507, raised.value
    return str(raised.value)


def restart_framework(cluster):
    before = cluster.pid("framework")
    cluster.signal("framework")
    until(lambda: cluster.pid("framework") != before)


def limit_file_size(cluster, limit):
    framework = psutil.Process(cluster.pid("framework"))
    framework.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


@pytest.mark.parametrize("store", ["SQLite", "PostgreSQL"])
def test_no_request_hangs_on_a_database_that_takes_no_write(start_cluster, request, store):
    if store == "PostgreSQL":
        postgres = request.getfixturevalue("postgres")
        cluster = start_cluster("cpus=1", options=["--store", postgres.new_database("filled")])
    else:
        cluster = start_cluster("cpus=1")
    for name in ("kept", "removed"):
        cluster.stower("run", "--name", name, "host", "true")
    if store == "PostgreSQL":
        postgres.execute("filled", FULL_DISK)
    else:
        limit_file_size(cluster, 4096)

    assert "no new work is taken" in refusal(cluster, "POST", "/containers/create", JOB, name="new")
    assert "may still take effect" in refusal(cluster, "DELETE", "/containers/removed")
    assert ("PostgreSQL" if store == "PostgreSQL" else "framework.db") in problems(cluster)["store"]

    if store == "PostgreSQL":
        postgres.execute("filled", "DROP TRIGGER full_disk ON stower_records")
    else:
        limit_file_size(cluster, resource.RLIM_INFINITY)
    until(lambda: cluster.stower("create", "--name=later", "host", "true", status=None).stdout)
    assert problems(cluster) == {}
    restart_framework(cluster)
    assert set(patiently(cluster.names)) == {"kept", "later"}


def test_an_array_too_large_for_the_database_is_undone_and_stops_nothing_else(
    start_cluster, tmp_path
):
    cluster = start_cluster("cpus=1")
    limit_file_size(cluster, 10 << 20)
    large = {"Image": "host", "Cmd": ["touch", str(tmp_path / "ran")], "Env": ["A=" + "x" * 30_000]}
    said = refusal(cluster, "POST", "/stower/v1/arrays", large, name="large", count=500)
    assert said.endswith("Nothing was created")
    until(lambda: "no container has been created since" in problems(cluster)["store"])
    assert cluster.stower("run", "--rm", "host", "echo", "hi").stdout == "hi\n"
    assert (cluster.names(), problems(cluster)) == ([], {})
    assert not (tmp_path / "ran").exists()


def test_a_lost_database_is_named_before_anything_starts(start_cluster, tmp_path):
    cluster = start_cluster("cpus=1")
    cluster.stower("create", "--name=a", "host", "true")
    cluster.stower("down")
    where = ("--dir", cluster.folder)
    logs = {path: path.read_text() for path in cluster.folder.glob("logs/*")}
    for role in ("framework", "master"):
        database = cluster.folder / f"{role}.db"
        database.rename(tmp_path / "aside")
        complaints = [
            one_line(cluster.stower("up", "-d", *where, status=1)),
            one_line(cluster.stower(role, *where, status=2)),
            one_line(cluster.stower("backup", *where, tmp_path / "copy", status=1)),
            problems(cluster)["store"],
        ]
        assert all(f"{database} is missing" in each for each in complaints), complaints
        (tmp_path / "aside").rename(database)
    assert {path: path.read_text() for path in cluster.folder.glob("logs/*")} == logs
    cluster.up()
    assert cluster.names() == ["a"]
