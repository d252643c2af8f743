"""`stower rotate`, on real processes."""

import json
import shutil

import pytest

from stower.client import Framework
from stower.common.api.client import Api
from stower.common.errors import StowerError
from stower.common.model.resources import Resources
from stower.common.trust import key_ring
from stower.common.trust.authority import Authority
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Role
from tests.e2e.test_joining import join, refused
from tests.support.secured import Secured
from tests.support.serving import free_port
from tests.support.tools import one_line, run, until


def node_folder(cluster, name):
    return cluster.folder / "elsewhere" / name / "nodes" / name


def has_renewed(cluster, folder):
    """Whether a folder has a certificate of the newest key, and trusts just what it should."""
    authority, bundle = Authority(cluster.folder), Bundle.read(folder)
    identity = authority.identify(bundle.certificate)
    return authority.is_current(identity) and bundle.authority == authority.trusted_by(
        identity.role
    )


def states(cluster):
    listed = json.loads(cluster.stower("user", "list", "--format=json").stdout)
    return {each["name"]: each["state"] for each in listed}


def rotate(cluster, *options, **how):
    return cluster.stower("rotate", "--dir", cluster.folder, *options, **how)


def test_all_move_to_the_new_key_while_a_job_runs_and_the_old_key_then_counts_for_nothing():
    with Secured("name=local,cpus=1", options=["--allow=host-processes"]) as cluster:
        join(cluster, "here", cluster.token())
        away = join(cluster, "away", cluster.token())
        away.terminate()
        ann, bob = cluster.add_user("ann"), cluster.add_user("bob")
        guest = cluster.add_user("guest", "--expires=1h")
        batch = cluster.add_user("batch", "--role=framework")
        ann.stower("run", "-d", "--name=job", "--constraint=node==here", "host", "sleep", "999")
        pid = ann.api.call("GET", "/containers/job/json")["State"]["Pid"]
        ends, early_token = guest.identity.expires, cluster.token()

        with Framework("batch", f"127.0.0.1:{cluster.master_port}", batch.folder) as framework:
            assert "The old one counts until" in rotate(cluster).stdout
            assert "end that with --finish first" in one_line(rotate(cluster, status=1))
            until(lambda: has_renewed(cluster, node_folder(cluster, "here")))
            framework.demand(Resources(100), 1)
            next(framework)
            assert has_renewed(cluster, batch.folder)
        carl = cluster.add_user("carl")
        join(cluster, "early", early_token)
        for person in (ann, guest):
            person.stower("ps")
            assert has_renewed(cluster, person.folder)
        assert guest.identity.expires == ends
        for person in (ann, bob, carl):
            person.docker("ps")
        valid = dict.fromkeys(("ann", "batch", "carl", "guest"), "valid")
        assert states(cluster) == valid | {"bob": "must renew"}

        rotate(cluster, "--finish")
        until(lambda: bob.docker("ps", status=None).returncode, pause=0.2)
        assert states(cluster) == valid | {"bob": "key replaced"}
        assert "or has replaced its key" in one_line(bob.stower("ps", status=1))
        carl.docker("ps")
        until(lambda: has_renewed(cluster, node_folder(cluster, "here")))
        until(lambda: cluster.nodes()["here"]["state"] == "ready")
        assert ann.stower("exec", "job", "echo", "alive").stdout == "alive\n"
        assert ann.api.call("GET", "/containers/job/json")["State"]["Pid"] == pid
        assert len(Bundle.read(ann.folder).authorities) == 1
        assert "key has been replaced" in refused(cluster, "late", early_token)
        join(cluster, "away", cluster.token())
        ann.stower("rm", "-f", "job")


def test_after_a_theft_the_old_key_serves_only_the_nodes_that_have_joined():
    with Secured("name=local,cpus=1") as cluster:
        join(cluster, "here", cluster.token())
        away = join(cluster, "away", cluster.token())
        away.terminate()
        away.wait()
        ann, token = cluster.add_user("ann"), cluster.token()
        events = ann.api.open("GET", "/events")
        # This has the name of a node and the old key's signature, but not that node's own key.
        twin = cluster.folder / "elsewhere/twin/nodes/away"
        shutil.copytree(node_folder(cluster, "away"), twin, ignore=shutil.ignore_patterns("*.db*"))
        Bundle.read(cluster.grant(Role.NODE, "away").folder).write(twin)

        rotate(cluster, "--stolen")
        with pytest.raises(StowerError, match="lost the connection"):
            list(events)
        until(lambda: has_renewed(cluster, node_folder(cluster, "here")))
        (ann.folder / "ca.pem").write_bytes(Authority(cluster.folder).certificate)
        assert "certificate of user ann has been replaced" in one_line(ann.stower("ps", status=1))
        assert "has been replaced" in refused(cluster, "new", token)
        result = cluster.stower(*cluster.joining("away", folder="twin"), status=2)
        assert "certificate of node away has been replaced" in result.stderr

        cluster.background("stower", *cluster.joining("away"))
        until(lambda: has_renewed(cluster, node_folder(cluster, "away")))
        cluster.add_user("bob").docker("ps")
        join(cluster, "new", cluster.token())


def test_a_standby_learns_of_a_rotation_and_of_revocations_through_the_database(postgres, tmp_path):
    url = postgres.new_database()
    with Secured("name=local,cpus=1", options=[f"--store={url}", "--lease=2s"]) as cluster:
        standby = tmp_path / "standby"
        shutil.copytree(cluster.folder / "authority", standby / "authority")
        for name in ("store.key", "stower.toml"):
            shutil.copy(cluster.folder / name, standby)
        cluster.env["STOWER_CLUSTER_STORE"] = url
        port = f"--master-port={free_port()}"
        cluster.background("stower", "master", f"--dir={standby}", "--lease=2s", port)
        cluster.stower("rotate", "--dir", standby)
        until(lambda: key_ring.read(cluster.folder) == key_ring.read(standby))
        rotate(cluster, "--stolen")
        until(lambda: key_ring.read(standby).stolen)
        cluster.stower("user", "add", "ann", "--dir", standby, "--out", tmp_path / "ann")
        Api(cluster.tcp, 30, tmp_path / "ann").call("GET", "/info")
        cluster.stower("revoke", "user", "bob")
        until(lambda: '"bob"' in (standby / "users.json").read_text())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--finish", "there is no overlap to finish"),
        ("--finish --overlap 1d", "give either --finish or --overlap"),
        ("--overlap 2s", "nodes need at least 5s"),
    ],
)
def test_a_rotation_that_makes_no_sense_changes_nothing(tmp_path, words, complaint):
    run("stower", "init", "--dir", tmp_path, "--address=127.0.0.1")
    assert complaint in one_line(
        run("stower", "rotate", "--dir", tmp_path, *words.split(), status=None)
    )
    assert key_ring.read(tmp_path).version == 0
