"""Tokens, and the life of a certificate, on real processes."""

import json
import sys
import time

import pytest

from stower.client import Cluster
from stower.common.api.client import ApiError
from stower.common.errors import StowerError
from stower.common.trust.bundle import Bundle
from stower.common.trust.certificates import identity_in
from stower.common.trust.identity import Role
from tests.support.cluster import processes_in
from tests.support.postgres import PASSWORD
from tests.support.secured import Secured
from tests.support.tools import ROOT, one_line, run, until


@pytest.fixture(scope="module")
def cluster():
    with Secured("name=local,cpus=1", options=["--allow=host-processes"]) as made:
        yield made


def join(cluster, name, token, **options):
    node = cluster.background("stower", *cluster.joining(name, f"--token={token}", **options))
    until(lambda: cluster.nodes().get(name, {}).get("state") == "ready")
    return node


def refused(cluster, name, token, **options):
    result = cluster.stower(
        *cluster.joining(name, f"--token={token}", "--join-only", **options), status=None
    )
    assert result.returncode and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_token_that_is_wrong_says_how(cluster, tmp_path):
    run("stower", "init", "--dir", tmp_path / "other", "--address=127.0.0.1")
    foreign = run("stower", "token", "--dir", tmp_path / "other").stdout.strip()
    old = Bundle.read(cluster.grant(Role.TOKEN, "*", age=7200).folder).as_token()
    assert "cut short" in refused(cluster, "a", cluster.token()[:-20])
    assert "the token expired at" in refused(cluster, "a", old)
    assert "not a master of this cluster" in refused(cluster, "a", foreign)
    assert "is for the node b, not a" in refused(cluster, "a", cluster.token("--node=b"))
    assert "the name local is another node's" in refused(cluster, "local", cluster.token())
    token = cluster.token()
    cluster.stower("revoke", "token")
    assert "the token has been revoked" in refused(cluster, "a", token)
    assert "a" not in cluster.nodes()


def test_a_revoked_node_is_cut_off_and_only_a_later_token_gives_its_name_away(cluster):
    token = cluster.token()
    node = join(cluster, "twin", f"{token[:70]}\r\n{token[70:]}")
    assert "the name twin is another node's" in refused(cluster, "twin", token, folder="second")
    cluster.stower("revoke", "node", "twin")
    assert node.wait(30) == 2 and "node twin has been revoked" in node.stderr.read()
    assert "revoked since this token was made" in refused(cluster, "twin", token)
    join(cluster, "twin", cluster.token(), folder="second")


def test_a_revocation_that_may_not_do_what_was_meant_says_so(cluster):
    assert "no node named typo" in cluster.stower("revoke", "node", "typo").stderr
    assert "local is still connected" in cluster.stower("revoke", "node", "local").stderr


def test_certificates_renew_by_themselves():
    with Secured(
        "name=local,cpus=1", options=["--certificate-life=9s", "--allow=host-processes"]
    ) as cluster:
        join(cluster, "renews", cluster.token())
        kept = cluster.folder / "elsewhere/renews/nodes/renews"
        first, ann = identity_in(Bundle.read(kept).certificate), cluster.add_user("ann")
        until(lambda: time.time() > first.expires + 1)  # The master's and framework's have too.
        on_it = ("run", "-i", "--constraint=node==renews", "host", "cat")
        large = "x" * (8 << 20)
        assert ann.stower(*on_it, input=large).stdout == large
        assert identity_in(Bundle.read(kept).certificate).expires > first.expires


def test_a_node_comes_back_with_no_token_until_its_certificate_has_expired(cluster):
    folder = cluster.folder / "elsewhere/back"
    again = ("executor", f"--dir={folder}", "--engine=none", "--allow-host")
    ann, node = cluster.add_user("ann"), join(cluster, "back", cluster.token())
    node.terminate()
    node.wait()
    node = cluster.background("stower", *again)
    on_it = ("run", "-i", "--constraint=node==back", "host", "cat")
    assert ann.stower(*on_it, input="back with no token").stdout == "back with no token"
    node.terminate()
    node.wait()
    Bundle.read(cluster.grant(Role.NODE, "back", age=7200).folder).write(folder / "nodes/back")
    assert "the node's certificate expired at" in cluster.stower(*again, status=2).stderr


def test_the_command_renews_a_users_certificate_unless_its_end_was_fixed(cluster):
    old = cluster.grant(Role.USER, "bob", age=3000)
    before = old.identity
    old.stower("ps")
    assert old.identity.expires > before.expires + 2000 and old.identity.since == before.since
    with pytest.raises(ApiError, match="was given a fixed end"):
        cluster.add_user("visitor", "--expires=1h").api.call("POST", "/stower/v1/certificate")
    guest = cluster.add_user("guest", "--expires=2s")
    until(lambda: time.time() > guest.identity.expires + 1)
    assert "refused the certificate: certificate expired" in one_line(guest.stower("ps", status=1))


def test_revoking_a_user_ends_their_streams_and_outlasts_a_restart(cluster):
    carl = cluster.add_user("carl")
    events = carl.api.open("GET", "/events")
    cluster.stower("revoke", "user", "carl")
    with pytest.raises(StowerError, match="lost the connection"):
        list(events)
    cluster.signal("framework")
    until(lambda: "user carl has been revoked" in carl.stower("ps", status=1).stderr)
    carl.folder.rename(carl.folder.with_name("carl-before"))
    cluster.add_user("carl").stower("ps")


def test_the_python_clients_take_a_list_of_addresses_and_a_bundle(cluster):
    user, dead = cluster.add_user("dora"), "tcp://127.0.0.1:1"
    array = Cluster(f"{dead},{cluster.tcp}", user.folder).submit("host", ["echo", "hi"])
    assert [member.exit_code for member in array.wait()] == [0] and array.logs(0) == b"hi\n"
    second = cluster.add_user("repeat", "--role=framework")
    env = second.env | {"STOWER_MASTER": f"{dead},127.0.0.1:{cluster.master_port}"}
    run(sys.executable, ROOT / "examples/second_framework.py", "2", "true", env=env)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("init --dir {dir} --address a", "has a certificate authority already"),
        ("init --dir {new} --address a:2376", "give a alone"),
        ("init --dir {new} --address 0.0.0.0", "others cannot reach this host"),
        ("init --dir {new} --address a --store mysql://x", "it must be sqlite, or a URL"),
        ("token --dir {new}", "not a folder that `stower init` has made"),
        ("user add ../x --dir {dir} --out {new}", "is not a name"),
        ("user add x --dir {dir} --out {dir}/authority", "ca.pem exists"),
        ("user add root --dir {dir} --out {new}", "root is an operator here"),
        ("revoke framework stower", "the cluster's own framework"),
        ("ps -H tcp://127.0.0.1:1", "needs a certificate"),
        ("master --dir {new} --port 1", "`port` is for a cluster on TCP"),
        ("executor --dir {new} --master 127.0.0.1:1", "a master on TCP needs certificates"),
    ],
)
def test_a_mistake_is_named(cluster, tmp_path, words, complaint):
    given = words.format(dir=cluster.folder, new=tmp_path / "new").split()
    result = run("stower", *given, env=cluster.env | {"HOME": str(tmp_path)}, status=None)
    assert result.returncode and complaint in one_line(result)


def test_the_state_moves_to_postgresql_and_back(start_cluster, postgres):
    cluster, url = start_cluster("cpus=1"), postgres.new_database()
    where = ("--dir", cluster.folder)

    def move(store, then):
        assert "first" in one_line(cluster.stower("migrate", *where, "--to", store, status=1))
        before = cluster.names()
        cluster.stower("down", *where)
        cluster.stower("migrate", *where, "--to", store)
        cluster.up()
        assert cluster.names() == before and cluster.stower("logs", "first").stdout == "kept\n"
        cluster.stower("run", "--name", then, "host", "true")

    cluster.stower("run", "--name=first", "host", "echo", "kept")
    move(url, then="second")
    assert PASSWORD not in str([each.cmdline() for each in processes_in(cluster.folder)])
    cluster.stower("migrate", *where, "--to", f"{url}&sslmode=disable")  # Only a new name for it.
    move("sqlite", then="third")
    cluster.stower("down", *where)
    said = cluster.stower("up", "-d", *where, f"--store={url}", status=1).stderr
    assert "move it with `stower migrate`" in said
    cluster.up()
    assert len(json.loads(cluster.stower("ps", "-a", "--format=json").stdout)) == 3
