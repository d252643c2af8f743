"""Follows docs/cluster.md, on three network namespaces with an engine each."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import remote
from tests.support.cluster import processes_in
from tests.support.engine import Engine
from tests.support.network import Network
from tests.support.postgres import PASSWORD, Postgres
from tests.support.tools import PATH, ROOT, docker_cli, environment, program, run

# After the block that has these words: what a reader would wait for, or look at.
READY = "until [ $({} stower nodes {} | grep -c ready) = 3 ]; do sleep 0.1; done"
AFTER = {
    "--join-only": READY.format("ssh $H1", "--dir /var/lib/stower"),
    "docker run -d": "docker inspect -f '{{.State.StartedAt}}' web > began",
    "stower migrate": READY.format("", "-H tcp://$H1,$H2"),
    "stower restore": READY.format("", ""),
    "stower rotate": "until stower user list | grep 'ann .* must renew'; do sleep 0.1; done\n"
    "DOCKER_CONTEXT=stower stower whoami",
    "systemctl restart": READY.format("", "")
    + "\nstower inspect web | grep -F $(cat began)\nstower exec web echo still the first run",
    "stower revoke user": "DOCKER_CONTEXT=stower stower ps 2>&1 | cat",
    "stower forget": "echo left: $(stower nodes | cut -d ' ' -f 1)",
}


@pytest.fixture
def folder():
    made = Path(tempfile.mkdtemp(prefix="manual-"))
    yield made
    shutil.rmtree(made)


def test_from_nothing_to_three_hosts_and_back(folder, engines):
    page = (ROOT / "docs/cluster.md").read_text().replace("PASSWORD", PASSWORD)
    blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    assert all(sum(words in block for block in blocks) == 1 for words in AFTER)
    script = "\n".join(
        "\n".join([block, *(then for words, then in AFTER.items() if words in block)])
        for block in blocks
    )
    (folder / "bin").mkdir()
    (folder / "bin/docker").symlink_to(docker_cli())
    for name in ("ssh", "scp", "systemctl"):
        (folder / "bin" / name).write_text(
            f'#!/bin/sh\nexec {sys.executable} -I {remote.__file__} {name} "$@"'
        )
        (folder / "bin" / name).chmod(0o755)
    (folder / "examples").symlink_to(ROOT / "examples")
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
        said = run(
            *network.switch.inside, "bash", "-exc", script, env=env, cwd=folder, timeout=200
        ).stdout
        assert not processes_in(folder)
        assert [engine.ids("-a") for engine in three] == [[], [], []]
    for line in (
        "hello",
        "served by the second",
        "still the first run",
        "stower: user ann has been revoked",
        "left: NAME host1 host2",
    ):
        assert line in said.splitlines()
    assert not any("Traceback" in log.read_text() for log in folder.glob("*/*.log"))
    assert {"authority", "framework.db", "master.db"} <= {
        p.name for p in (folder / "backup").iterdir()
    }
