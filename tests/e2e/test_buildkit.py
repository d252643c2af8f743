"""Builds with BuildKit, by ordinary users over TLS, with today's CLI and no variable set."""

import io
import json
import re
import signal
import subprocess
import tarfile

import pytest

from tests.support.engine import with_buildx
from tests.support.registry import PASSWORD, USER
from tests.support.secured import Secured
from tests.support.tools import ROOT, docker_cli, run, until

COUNTING = "FROM busybox\nCOPY note /\nRUN --mount=type=cache,target=/c echo >> /c/n; wc -l /c/n"


@pytest.fixture(scope="module")
def cluster(both_engines):
    nodes = (f"name=n{n},cpus=4,engine={each.address}" for n, each in enumerate(both_engines, 1))
    with Secured(*nodes) as cluster:
        cluster.ann, cluster.bob = cluster.add_user("ann"), cluster.add_user("bob")
        for person in (cluster, cluster.ann, cluster.bob):
            person.env = with_buildx(person.env)
        yield cluster
        cluster.clear()
    for engine in both_engines:
        engine.clear()


@pytest.fixture
def build(tmp_path):
    """Returns what the build has printed."""
    (tmp_path / "note").write_text("a note\n")

    def build(person, dockerfile, *options, status=0):
        (tmp_path / "Dockerfile").write_text(dockerfile)
        done = run(docker_cli(), "build", *options, tmp_path, env=person.env, status=status)
        return done.stdout + done.stderr

    return build


def test_the_guides_image_runs_on_every_node(cluster, build, tmp_path):
    (dockerfile,) = re.findall(
        r"```dockerfile\n(.*?)```", (ROOT / "docs/builds.md").read_text(), re.S
    )
    (tmp_path / "train.sh").write_text("echo trained")
    assert "naming to trainer:latest" in build(cluster.ann, dockerfile, "-t", "trainer")
    for node in ("n1", "n2"):
        ran = cluster.ann.stower("run", "--rm", f"--constraint=node=={node}", "trainer")
        assert ran.stdout == "trained\n"
    assert "trainer" not in cluster.bob.docker("images").stdout
    for line in ("FROM {}", "FROM busybox\nCOPY --from={} /train.sh /"):
        refused = build(cluster.bob, line.format("stower.internal/ann/trainer"), status=1)
        assert "No such image" in refused
    image_id = build(cluster.ann, "FROM trainer\nRUN test -e /train.sh", "-q").strip()
    assert image_id in cluster.ann.docker("images", "-aq", "--no-trunc").stdout
    assert image_id not in cluster.bob.docker("images", "-aq", "--no-trunc").stdout


def test_the_cache_and_the_history_are_each_users_own(cluster, build, tmp_path):
    ann, bob = cluster.ann, cluster.bob
    assert " 1 /c/n" in build(ann, COUNTING)
    again = build(ann, f"{COUNTING} # The step has changed.", f"--metadata-file={tmp_path}/facts")
    assert " 2 /c/n" in again and re.search(r"COPY note /\n#\d+ CACHED", again)
    his = build(bob, COUNTING)
    assert " 1 /c/n" in his and not re.search(r"COPY note /\n#\d+ CACHED", his)
    her_build = json.loads((tmp_path / "facts").read_text())["buildx.build.ref"].split("/")[-1]
    assert " 2 /c/n" in ann.docker("buildx", "history", "logs", her_build).stderr
    assert her_build not in bob.docker("buildx", "history", "ls").stdout
    assert "for operators only" in bob.docker("builder", "prune", "-af", status=1).stderr
    assert (
        '"action":"gRPC /moby.buildkit.v1.Control/Prune"'
        in (cluster.folder / "audit.log").read_text()
    )


def test_a_base_that_needs_credentials_is_pulled_for_its_user(cluster, build, registries):
    ann, host = cluster.ann, registries[1].host
    name = f"{host}/buildkit-base"
    ann.docker("login", "-u", USER, "--password-stdin", host, input=PASSWORD)
    build(ann, "FROM busybox\nCOPY note /private", "--push", "-t", name)
    ann.docker("rmi", name)
    # A client can send an archive only once, though the pull has the Dockerfile read twice.
    dockerfile, archive = f"FROM {name}\nCOPY Dockerfile /\nRUN cat /private".encode(), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        entry = tarfile.TarInfo("Dockerfile")
        entry.size = len(dockerfile)
        writer.addfile(entry, io.BytesIO(dockerfile))
    assert b" a note\n" in ann.docker("build", "-", input=archive.getvalue(), text=False).stderr
    assert "no basic auth credentials" in build(cluster.bob, f"FROM {name}", status=1)


def test_compose_builds_one_service_on_another(cluster, tmp_path):
    (tmp_path / "compose.yaml").write_text(
        """
        name: shop
        secrets: {word: {file: word}}
        services:
          base:
            build:
              dockerfile_inline: |
                FROM busybox
                RUN --mount=type=secret,id=word cp /run/secrets/word /
              secrets: [word]
          top:
            build:
              dockerfile_inline: "FROM base\\nRUN cp /word /copy"
              additional_contexts: {base: "service:base"}
        """
    )
    (tmp_path / "word").write_text("composed")
    audit = cluster.folder / "audit.log"
    refusals = audit.read_text().count('"refusal"')
    cluster.ann.docker("compose", "build", cwd=tmp_path)
    assert audit.read_text().count('"refusal"') == refusals  # A client works around some, slowly.
    assert cluster.ann.docker("run", "--rm", "shop-top", "cat", "/copy").stdout == "composed"


def test_a_failure_names_its_line_and_a_refusal_its_permission(cluster, build):
    assert "2 | >>> RUN exit 3" in build(cluster.ann, "FROM busybox\nRUN exit 3", status=1)
    refused = build(cluster.ann, "FROM busybox\nRUN true", "--network=host", status=1)
    assert (
        "build --network host needs the operator's permission: --allow host-namespaces" in refused
    )


def test_a_build_has_room_and_no_neighbours_until_it_is_cancelled(cluster, tmp_path):
    """While every node has room, builds go to n1."""
    on_n1 = ("-l", "stower.constraint=node==n1")
    cluster.docker("run", "-d", "--name=web", *on_n1, "busybox", "httpd", "-f", "-h", "/bin")
    bridge = cluster.inspect("web")["NetworkSettings"]["Networks"]["bridge"]
    ping, before = f"ping -c1 -W1 {bridge['IPAddress']}", cluster.used()
    step = f"ping -c1 {bridge['Gateway']} && ! {ping} && echo is-$((1+1)) && sleep 600"
    (tmp_path / "Dockerfile").write_text(f"FROM busybox\nRUN {step}")
    command = ["env", "--default-signal=INT", docker_cli(), "build", tmp_path]
    with subprocess.Popen(
        command, env=cluster.ann.env, stderr=subprocess.PIPE, text=True
    ) as building:
        try:
            assert any("is-2" in line for line in building.stderr)
            assert cluster.used() == pytest.approx(before + 1)
            wait_for_answer = f"until {ping}; do :; done"
            cluster.docker("run", "--rm", *on_n1, "busybox", "sh", "-c", wait_for_answer)
        finally:
            building.send_signal(signal.SIGINT)
            building.communicate()
    until(lambda: cluster.used() == pytest.approx(before))
