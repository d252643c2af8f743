"""Images that no registry has, on two current engines and on a current and an old one.

No engine can reach Docker Hub, and each would log an attempt to.
"""

import contextlib
import json

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.engine import Engine, clear
from tests.support.tools import environment, until


@pytest.fixture(scope="module", params=["current", "mixed"])
def two_nodes(request, both_engines):
    with contextlib.ExitStack() as stack:
        first, second = both_engines
        if request.param == "mixed":
            second = stack.enter_context(Engine(old=True))
        engines = {"n1": first, "n2": second}
        nodes = (f"name={n},cpus=1,gpus=2,engine={e.address}" for n, e in engines.items())
        yield stack.enter_context(Cluster(*nodes)), engines


@pytest.fixture
def engines(two_nodes):
    cluster, engines = two_nodes
    logged = {name: len(log_of(engine)) for name, engine in engines.items()}
    yield engines
    clear(cluster.address)
    for name, engine in engines.items():
        engine.clear()
        assert "registry-1.docker.io" not in log_of(engine)[logged[name] :]
    until(lambda: images(cluster) == {"busybox:latest"})


@pytest.fixture
def cluster(two_nodes, engines):
    return two_nodes[0]


def log_of(engine):
    return (engine.folder / "log").read_text()


def dockerfile(version):
    return f"FROM busybox\nRUN echo {version} > /version\nCMD cat /version\n"


def build_on(engine, name, version):
    env = environment(DOCKER_BUILDKIT="0")
    return engine.docker(
        "build", "-qt", name, "-", input=dockerfile(version), env=env
    ).stdout.strip()


def images(cluster):
    return {
        tag for each in cluster.api.call("GET", "/images/json") for tag in each["RepoTags"] or ()
    }


def run_on(cluster, node, *arguments):
    return cluster.docker("run", "--rm", "-l", f"stower.constraint=node=={node}", *arguments)


def copies_of(cluster, image):
    return (cluster.folder / "logs/framework.log").read_text().count(f"copying {image} ")


def nodes_of(cluster, array):
    return {each["node"] for each in cluster.api.call("GET", f"/stower/v1/arrays/{array}")}


def test_an_array_of_a_built_image_with_all_gpus_runs_on_both_nodes(cluster, engines):
    cluster.docker("build", "-t", "private/train", "-", input=dockerfile("v1"))
    script = "echo $(cat /version) $NVIDIA_VISIBLE_DEVICES"
    result = cluster.stower(
        "run", "--name=a", "--count=6", "--gpus=all", "private/train", "sh", "-c", script
    )
    assert result.stdout == "v1 0,1\n" * 6
    assert "'all' GPUs means all those of the node that it gets" in result.stderr
    assert nodes_of(cluster, "a") == {"n1", "n2"}
    assert copies_of(cluster, "private/train") == 1

    assert cluster.docker("images", "-q", "private/train").stdout.count("\n") == 1
    cluster.stower("rm", "a")
    cluster.docker("rmi", "private/train")
    assert [each.docker("images", "-q").stdout.count("\n") for each in engines.values()] == [1, 1]


def test_a_prune_spares_the_only_copy_of_a_containers_image(cluster, engines):
    cluster.docker("build", "-t", "only", "-", input=dockerfile("v1"))
    cluster.docker("create", "--name=job", "only")
    refusal = cluster.docker("image", "prune", "-af", status=1).stderr
    assert "job has yet to start from only, which no registry has" in refusal
    assert cluster.docker("start", "-a", "job").stdout == "v1\n"


@pytest.mark.parametrize(("source", "target"), [("n1", "n2"), ("n2", "n1")])
def test_a_container_gets_the_image_that_its_name_meant_at_create(cluster, engines, source, target):
    build_on(engines[source], "app", "v1")
    until(lambda: "app:latest" in images(cluster))
    cluster.docker("create", "--name=job", "-l", f"stower.constraint=node=={target}", "app")
    cluster.docker("build", "-t", "app", "-", input=dockerfile("v2"))
    assert cluster.docker("start", "-a", "job").stdout == "v1\n"
    assert [run_on(cluster, node, "app").stdout for node in engines] == ["v2\n", "v2\n"]


def test_an_image_that_was_loaded_on_both_nodes_is_one_image(cluster, engines):
    build_on(engines["n2"], "loaded", "v1")
    archive = engines["n2"].docker("save", "loaded", text=False).stdout
    engines["n2"].docker("rmi", "loaded")
    cluster.docker("load", input=archive, text=False)
    results = [run_on(cluster, node, "loaded") for node in engines]
    assert [(each.stdout, each.stderr) for each in results] == [("v1\n", "")] * 2
    assert json.loads(cluster.docker("inspect", "loaded").stdout)[0]["Nodes"] == ["n1", "n2"]
    assert copies_of(cluster, "loaded") == 0


def test_where_nodes_differ_on_a_name_all_run_the_image_that_is_listed(cluster, engines):
    older, newer = build_on(engines["n1"], "app", "v1"), build_on(engines["n2"], "app", "v2")
    until(
        lambda: {older, newer} <= set(cluster.docker("images", "-aq", "--no-trunc").stdout.split())
    )
    assert cluster.docker("images", "-q", "--no-trunc", "app").stdout.split() == [newer]
    result = cluster.stower("run", "--name=a", "--count=4", "--cpus=1", "app")
    assert (result.stdout, nodes_of(cluster, "a")) == ("v2\n" * 4, {"n1", "n2"})
    assert "app:latest means another image on n1" in result.stderr
    assert engines["n1"].docker("run", "--rm", "app").stdout == "v1\n"


def test_an_image_that_old_engines_only_partly_understand_is_copied_and_removed_by_id(
    cluster, engines
):
    check = "HEALTHCHECK --interval=9s --start-interval=1s CMD true\n"
    env = environment(DOCKER_BUILDKIT="0")
    engines["n1"].docker("build", "-t", "checked", "-", input=dockerfile("v1") + check, env=env)
    until(lambda: "checked:latest" in images(cluster))
    assert run_on(cluster, "n2", "checked").stdout == "v1\n"
    cluster.docker("rmi", cluster.docker("images", "-q", "checked").stdout.strip())
    assert images(cluster) == {"busybox:latest"}


def test_a_copy_whose_source_dies_is_made_again(cluster, engines):
    recipe = "FROM busybox\nRUN head -c 40000000 /dev/urandom > /large\n"
    engines["n1"].docker(
        "build", "-t", "large", "-", input=recipe, env=environment(DOCKER_BUILDKIT="0")
    )
    until(lambda: "large:latest" in images(cluster))
    cluster.docker("create", "--name=job", "-l", "stower.constraint=node==n2", "large", "true")
    source, target = (psutil.Process(int((e.folder / "pid").read_text())) for e in engines.values())
    before = source.io_counters().write_chars
    target.suspend()  # The source then stalls with a part of the image sent.
    try:
        started = cluster.background("docker", "start", "-a", "job")
        until(lambda: source.io_counters().write_chars > before + (1 << 20))
        cluster.signal("n1")
    finally:
        target.resume()
    assert started.wait(60) == 0
    assert copies_of(cluster, "large") > 1
