"""Volumes, sites and flavors on real processes, with and without engines."""

import json
import re
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.tools import ROOT, one_line, until

APPEND = "trap exit TERM; echo run >> {0}/log; cat {0}/log; sleep 600 & wait"


def volumes(cluster):
    return {each["name"]: each for each in cluster.show("volumes")}


def runs_seen(cluster, name, count):
    """Wait until its present run has found so many lines in its volume, its own included."""
    until(lambda: cluster.stower("logs", name, status=None).stdout.split() == ["run"] * count)
    return cluster.inspect(name)["Node"]["Name"]


@pytest.mark.parametrize("image", ["busybox", "host"])
def test_a_sticky_volume_is_found_after_a_failure_a_drain_and_a_restart(
    request, start_cluster, image
):
    addresses = (
        ["none"] * 2 if image == "host" else [e.address for e in request.getfixturevalue("engines")]
    )
    nodes = (f"name=n{n},cpus=1,engine={each}" for n, each in enumerate(addresses, 1))
    cluster = start_cluster(*nodes, options=["--reschedule-after=0.1s"])
    script = APPEND.format("data" if image == "host" else "/data")
    array = ["run", "-d", "--name=db", "--count=2", "--cpus=1", "--reschedule=on-node-failure"]
    array += ["-v", "data:/data", "--sticky=data", "--volume-size=1g", image, "sh", "-c", script]
    cluster.stower(*array)
    home, other = (runs_seen(cluster, f"db-{index}", 1) for index in (0, 1))

    cluster.signal(home, signal.SIGKILL)
    assert runs_seen(cluster, "db-0", 2) == home

    cluster.stower("drain", home)
    reason = f"data.db.0 is on {home}; {home} is drained"
    until(lambda: reason in cluster.stower("ps").stdout)
    cluster.stower("drain", "--undo", home)
    assert runs_seen(cluster, "db-0", 3) == home

    cluster.stower("rm", "-f", "db")
    cluster.stower("down", "--dir", cluster.folder)
    cluster.up()
    cluster.stower(*array)
    assert (runs_seen(cluster, "db-0", 4), runs_seen(cluster, "db-1", 2)) == (home, other)
    assert [(v["node"], v["state"], v["claim"]) for v in volumes(cluster).values()] == [
        (node, "ready", {"group": "db", "slot": slot, "holder": f"db-{slot}"})
        for slot, node in enumerate((home, other))
    ]
    assert "(db-0)" in one_line(cluster.stower("volumes", "rm", "data.db.0", status=1))
    cluster.stower("rm", "-f", "db")
    cluster.docker("volume", "prune", "-f")
    assert len(volumes(cluster)) == 2
    cluster.stower("volumes", "rm", "data.db.0")
    assert list(volumes(cluster)) == ["data.db.1"]
    assert cluster.nodes()[home]["disk"]["used"] == 0


def test_dockers_own_commands_give_a_volume_its_node_by_constraint_and_size(start_cluster, engines):
    cluster = start_cluster(
        *(f"name=n{n},disk=2g,label.n={n},engine={e.address}" for n, e in enumerate(engines, 1))
    )
    cluster.docker("volume", "create", "-o", "size=1500m", "--label=stower.constraint=n==2", "vv")
    assert (volumes(cluster)["vv"]["node"], volumes(cluster)["vv"]["state"]) == ("n2", "pending")
    cluster.docker("run", "--rm", "-v", "vv:/data", "busybox", "touch", "/data/file")
    assert cluster.docker("run", "--rm", "-v", "vv:/d:ro", "busybox", "ls", "/d").stdout == "file\n"
    [found] = json.loads(cluster.docker("volume", "inspect", "vv").stdout)
    assert (found["Options"], found["Status"]["ID"]) == (
        {"size": "1500m"},
        volumes(cluster)["vv"]["id"],
    )
    assert "is for containers of an engine" in one_line(
        cluster.stower("run", "-v", "vv:/d", "host", "true", status=125)
    )
    cluster.docker("run", "--rm", "--mount=src=ww,dst=/w,volume-opt=size=1g", "busybox", "true")
    cluster.docker("run", "-v", "doomed:/d", "busybox", "nosuch", status=127)
    cluster.stower("run", "-v", "folder:/d", "host", "nosuch", status=127)
    assert volumes(cluster)["doomed"]["state"] == volumes(cluster)["folder"]["state"] == "unplaced"
    assert [e.docker("volume", "ls", "-q").stdout.split() for e in engines] == [["ww"], ["vv"]]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """As the manual describes them."""
    [table] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sites.md").read_text(), re.DOTALL)
    (path := tmp_path_factory.mktemp("sites") / "sites.toml").write_text(table)
    nodes = (
        "name=e,count=2,cpus=3,memory=16g,disk=10g,site=east",
        "name=w,cpus=8,memory=16g,disk=10g,site=west",
    )
    with Cluster(*nodes, options=[f"--config={path}"]) as cluster:
        yield cluster


def left(cluster):
    return {
        s["name"]: (*s["flavors"].values(), s["free"]["disk"] >> 30) for s in cluster.show("sites")
    }


def test_sites_count_flavors_node_by_node_and_deduct_them_all(sites):
    assert left(sites) == {"east": (2, 0, 20), "west": (4, 2, 10)}
    options = ["--flavor=large,small", "-v", "deducted:/v", "--volume-size=3g"]
    sites.stower(
        "run", "-d", "--name=a", *options, "host", "sh", "-c", "echo $STOWER_FLAVOR; sleep 99"
    )
    assert left(sites) == {"east": (2, 0, 20), "west": (2, 1, 7)}
    assert until(lambda: sites.stower("logs", "a").stdout) == "large\n"
    table = sites.stower("sites").stdout.splitlines()
    assert table[0].split()[-3:] == ["[small]", "[large]", "LABELS"]
    near = sites.stower(
        "run",
        "--constraint=region==us",
        "--flavor=large,small",
        "host",
        "printenv",
        "STOWER_FLAVOR",
    )
    assert near.stdout == "small\n"
    sites.clear()
    sites.stower("volumes", "rm", "deducted")
    assert left(sites) == {"east": (2, 0, 20), "west": (4, 2, 10)}


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("run --flavor=smal host true", "flavor 'smal'; known: large, small; did you mean 'small'"),
        ("run --site=east,north host true", "unknown site 'north'; known: east, west"),
        ("run --split=even host true", "known: fill, one-region, spread"),
        ("run --flavor=small --cpus=1 host true", "it gives the size"),
        ("run --sticky=data host true", "unknown mounted volume 'data'"),
        ("run --volume-size=1g host true", "it mounts no named volume"),
        ("run --group=db host true", "it goes with stower.sticky or stower.split"),
        ("run -v /etc:/etc host true", "named volumes only"),
        ("run -v v:/v --volume-size=11g host true", "the largest disk that would do has 10 GiB"),
        ("volumes create vv --access=rw", "known: multi-writer, read-only, single-writer"),
        ("volumes create vv --size=5", "less than 1m"),
        ("volumes create vv --size=11g", "3 nodes: less than 11 GiB of disk is free"),
        ("volumes create v", "volume name is too short"),
        ("volumes release v", "No such volume: v"),
    ],
)
def test_a_mistake_is_refused_with_what_is_known_and_leaves_nothing(sites, command, complaint):
    assert complaint in one_line(sites.stower(*command.split(), status=None))
    assert (sites.names(), volumes(sites)) == ([], {})


def test_a_flavor_is_its_containers_limit_and_a_late_node_is_asked_for_a_report(
    start_cluster, engines
):
    options = ["--flavor=one.cpus=1", "--flavor=one.memory=64m"]
    cluster = start_cluster(
        f"cpus=1,report_interval=1h,engine={engines[0].address}", options=options
    )
    cluster.docker("run", "-d", "--name=a", "-l", "stower.flavor=one", "busybox", "sleep", "99")
    host = cluster.inspect("a")["HostConfig"]
    assert (host["NanoCpus"], host["Memory"]) == (10**9, 64 << 20)
    engines[0].docker("kill", *engines[0].ids())
    assert cluster.state("a") == "running"
    cluster.docker("run", "-d", "--name=b", "-l", "stower.flavor=one", "busybox", "sleep", "99")
    until(lambda: cluster.state("b") == "running")
    cluster.docker("kill", "b")
    assert (cluster.state("a"), cluster.state("b"), cluster.used()) == ("exited", "exited", 0)


def test_a_hundred_good_ones_run_after_a_hundred_bad_ones_with_no_report(start_cluster, engines):
    cluster = start_cluster(f"cpus=100,site=far,report_interval=1h,engine={engines[0].address}")
    alike = ["run", "-d", "--count=100", "--cpus=1"]
    cluster.stower(*alike, "--name=bad", "-v", "vv:/v", "busybox", "no-such-command")
    cluster.stower(*alike, "--name=good", "host", "sleep", "600")
    until(lambda: [each["running"] for each in cluster.show("arrays")] == [0, 100])
    assert (cluster.show("arrays")[0]["failed"], cluster.used()) == (100, 100)
    assert volumes(cluster)["vv"]["node"] == engines[0].docker("volume", "ls", "-q").stdout == ""
