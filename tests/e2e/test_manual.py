"""Follows the guides that need an engine. For docs/cluster.md, three namespaces are the hosts."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import remote
from tests.support.cluster import processes_in
from tests.support.engine import Engine, with_buildx
from tests.support.network import Network
from tests.support.pages import Shell, reader_shell
from tests.support.postgres import PASSWORD, Postgres
from tests.support.tools import PATH, docker_cli, environment, program

# After the command that has these words: what a reader would wait for, or look at.
READY = "until [ $(stower nodes | grep -c ready) = 3 ]; do sleep 0.1; done"
LISTENING = "until (: > /dev/tcp/$H1/5050 && : > /dev/tcp/$H1/2376); do sleep 0.1; done"
AFTER = {
    "$H1 systemctl enable": LISTENING,
    "docker run -d": "docker inspect -f '{{.State.StartedAt}}' web > began",
    "stower user list": "ssh $H1 systemctl reload stower-framework",
    "$H2 systemctl enable": READY,
    "do ssh $host systemctl start": READY,
    "stower rotate": "until stower user list | grep 'ann .* must renew'; do sleep 0.1; done\n"
    "DOCKER_CONTEXT=stower stower whoami",
    "systemctl restart stower-master": f"{READY}\n"
    "stower inspect web | grep -F $(cat began) && stower exec web true",
    "stower revoke user": "DOCKER_CONTEXT=stower stower ps 2>&1 | grep 'ann has been revoked'",
    "stower forget": 'test "$(stower nodes | cut -d " " -f 1 | xargs)" = "NAME host1 host2"',
}


def test_the_guides_to_images(engines, start_cluster, tmp_path):
    cluster = start_cluster(*(f"name=n{n},engine={e.address}" for n, e in enumerate(engines, 1)))
    env = with_buildx(cluster.env | {"DOCKER_CONFIG": str(tmp_path / "client")})
    (tmp_path / "project").mkdir()
    with Shell(tmp_path / "project", env) as shell:
        shell.follow("docs/images.md")
        shell.follow("docs/builds.md")


def test_the_guide_to_sharing_a_cluster(engines):
    with reader_shell(STOWER_EXECUTOR_ENGINE=engines[0].address) as shell:
        shell.follow("docs/users.md")


@pytest.fixture
def folder():
    made = Path(tempfile.mkdtemp(prefix="manual-"))
    yield made
    shutil.rmtree(made)


def test_from_nothing_to_three_hosts_and_back(folder, engines):
    (folder / "bin").mkdir()
    (folder / "bin/docker").symlink_to(docker_cli())
    for name in ("ssh", "scp", "systemctl"):
        (folder / "bin" / name).write_text(
            f'#!/bin/sh\nexec {sys.executable} -I {remote.__file__} {name} "$@"'
        )
        (folder / "bin" / name).chmod(0o755)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network())
        stack.enter_context(Postgres(network.switch)).new_database("stower")
        three = [*engines, stack.enter_context(Engine())]
        for number, engine in enumerate(three, 1):
            host = network.add(number, engine.namespace)
            stack.callback(host.ip, "link delete eth0")
            root = folder / host.address
            for path in ("var/lib", "etc/systemd/system", "usr/local/bin", "run"):
                (root / path).mkdir(parents=True)
            (root / "namespace").write_text(engine.namespace)
            (root / "run/docker.sock").symlink_to(engine.folder / "docker.sock")
            (root / "usr/local/bin/stower").symlink_to(program("stower"))
        stack.callback(lambda: [each.kill() for each in processes_in(folder)])
        stack.callback(lambda: print(*(log.read_text() for log in folder.glob("*/*.log"))))
        env = environment(
            PATH=f"{folder}/bin:{PATH}", HOSTS=str(folder), DOCKER_CONFIG=f"{folder}/client"
        )
        # `ssh` puts each host's own paths under that host's folder, which the page does not show.
        hidden = {f"{folder}/10.0.0.{number}": "" for number in (1, 2, 3)}
        with Shell(folder, env, {"PASSWORD": PASSWORD}, network.switch.inside, hidden) as shell:
            shell.follow("docs/cluster.md", after=AFTER)
        assert not processes_in(folder)
        assert [engine.ids("-a") for engine in three] == [[], [], []]
    assert not any("Traceback" in log.read_text() for log in folder.glob("*/*.log"))
    assert {"authority", "framework.db", "master.db"} <= {
        p.name for p in (folder / "backup").iterdir()
    }
