"""`stower login`, `whoami` and `user list`, with the real Docker CLI."""

import json
import shutil

import pytest

from stower.common.trust.identity import Role
from tests.support.secured import Secured
from tests.support.tools import docker_cli, environment, one_line, run


@pytest.fixture(scope="module")
def cluster():
    with Secured("name=local,cpus=1", options=["--allow=host-processes"]) as made:
        yield made


@pytest.fixture
def newcomer(tmp_path):
    """Return a function that runs a command with a home of its own, and with no variables."""
    env = environment(HOME=str(tmp_path))
    del env["DOCKER_CONFIG"]
    return lambda *command, **options: run(*command, env=env, **options)


def test_after_login_both_commands_work_without_variables(cluster, newcomer, tmp_path):
    (settings := tmp_path / ".docker/config.json").parent.mkdir()
    settings.write_text('{"psFormat": "{{.Names}}"}')
    ann = cluster.add_user("ann")
    assert f"{cluster.tcp} as user ann" in newcomer("stower", "login", ann.folder).stdout
    shutil.rmtree(ann.folder)
    newcomer(docker_cli(), "run", "--name=hers", "host", "true")
    assert newcomer(docker_cli(), "ps", "-a").stdout == "hers\n"
    assert "hers" in newcomer("stower", "ps", "-a").stdout
    caller = json.loads(newcomer("stower", "whoami", "--format=json").stdout)
    assert (caller["name"], caller["role"], caller["via"]) == ("ann", "user", "tls")
    assert "only an operator may" in one_line(newcomer("stower", "user", "list", status=1))

    bob = cluster.add_user("bob")
    assert "is another user's" in one_line(newcomer("stower", "login", bob.folder, status=1))
    both = f"{cluster.tcp},localhost:{cluster.port}"
    newcomer("stower", "login", bob.folder, "--name=bobs", "-H", both)
    assert f"tcp://localhost:{cluster.port}" in newcomer("stower", "whoami").stdout
    assert newcomer(docker_cli(), "ps", "-a").stdout == ""
    newcomer(docker_cli(), "context", "use", "stower")
    assert newcomer("stower", "whoami").stdout.split()[:2] == ["Name:", "ann"]

    cluster.stower("revoke", "user", "bob")
    rows = [line.split() for line in cluster.stower("user", "list").stdout.splitlines()]
    assert [(*row[:3], row[4]) for row in rows if row[0] in ("ann", "bob")] == [
        ("ann", "user", "valid", "1"),
        ("bob", "user", "revoked", "0"),
    ]
    assert "on the Unix socket" in cluster.stower("whoami").stdout


def test_a_login_that_would_not_work_stores_nothing(cluster, newcomer, tmp_path):
    revoked = cluster.add_user("gone")
    cluster.stower("revoke", "user", "gone")
    for words, complaint in (
        ([revoked.folder], "user gone has been revoked"),
        ([revoked.folder / "cert.pem"], "is not a folder"),
        ([revoked.folder, "--name=default"], "Docker does not allow 'default'"),
        ([cluster.grant(Role.USER, "old").folder], "does not name its cluster; give -H"),
        ([cluster.grant(Role.NODE, "n").folder], "of node n, not of a person"),
    ):
        assert complaint in one_line(newcomer("stower", "login", *words, status=None))
    assert not (tmp_path / ".docker").exists()
