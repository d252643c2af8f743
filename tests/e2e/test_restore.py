"""`stower backup` and `stower restore` on real processes, with a node that outlives the restore."""

import shutil

import pytest

from stower.cli.admin.restore import with_present_sharing
from stower.common.stores import encode
from stower.common.stores.opening import offline_store
from stower.common.trust import roster
from stower.framework.core.model.images import Tag
from tests.e2e.test_joining import join
from tests.support.releases import unpack
from tests.support.secured import Secured
from tests.support.tools import one_line, run, until

SECRET = "planted-secret"


def lose_the_host(cluster):
    """Delete all that the master and the framework have in their folder."""
    for path in cluster.folder.iterdir():
        if path.name not in ("elsewhere", "bundles", "logs"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_after_the_loss_of_the_head_the_node_tells_what_has_happened(request, tmp_path, store):
    if store == "postgresql":
        store = request.getfixturevalue("postgres").new_database()
    with Secured("name=local,cpus=0.1", options=["--allow=host-processes"]) as cluster:
        join(cluster, "far", cluster.token())
        ann, bob = cluster.add_user("ann"), cluster.add_user("bob")

        def submit(name, script, *options):
            command = ("host", "sh", "-c", f"echo {name} >> {tmp_path}/runs; {script}")
            ann.stower("run", "-d", f"--name={name}", "--cpus=1", *options, *command)

        ann.stower("run", "--rm", "--name=earlier", "--cpus=1", "host", "echo", SECRET)
        submit("first", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 3", "--rm")
        submit("second", "exit 4", "-e", f"TOKEN={SECRET}")
        (code := tmp_path / "code").mkdir()
        (code / "token").write_text(SECRET)
        cluster.stower("create", "--name=later", f"--upload={code}", "host", "cat", "token")
        cluster.stower("backup", backup := tmp_path / "backup")
        assert not any(SECRET.encode() in path.read_bytes() for path in backup.glob("*.db*"))
        (tmp_path / "go").touch()
        assert ann.stower("wait", "second").stdout == "4\n"
        ann.stower("rm", "second")
        submit("third", "echo hello; exec sleep 999")
        until(lambda: "hello" in ann.stower("logs", "third", status=None).stdout)
        cluster.stower("revoke", "user", "bob")
        where = ("--dir", cluster.folder)
        assert "stop it first" in one_line(cluster.stower("restore", backup, *where, status=1))

        cluster.stower("down", *where)
        lose_the_host(cluster)
        cluster.stower("restore", backup, *where, "--to", store)
        cluster.up("--allow=host-processes")
        assert cluster.stower("wait", "ann/first", "ann/second").stdout == "3\n4\n"
        until(lambda: ann.stower("ps", status=None).returncode == 0)
        assert "user bob has been revoked" in one_line(bob.stower("ps", status=1))
        assert ann.stower("logs", "third").stdout == "hello\n"
        assert ann.stower("logs", "earlier").stdout == f"{SECRET}\n"
        assert (
            "third" in ann.docker("ps").stdout and "third" in ann.docker("inspect", "third").stdout
        )
        ann.stower("rm", "-f", "first", "second", "third")
        cluster.stower("start", "later")
        assert cluster.stower("logs", "-f", "later").stdout == SECRET
        assert (tmp_path / "runs").read_text().split() == ["first", "second", "third"]


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_a_backup_of_the_release_replaces_a_store_whose_revocations_and_copy_are_kept(
    request, tmp_path, store
):
    backup, folder = unpack("backup", tmp_path / "backup"), tmp_path / "state"
    if store == "postgresql":
        store = request.getfixturevalue("postgres").new_database()
    run("stower", "restore", backup, "--dir", folder, "--to", store)
    framework = offline_store(store, folder, "framework/stower")
    restored = framework.rows()
    assert restored[:-1] == offline_store("sqlite", backup, "framework/stower").rows()
    later = ("revocations", "user/carl", b'{"type":"revoke","kind":"user","name":"carl","at":1.0}')
    framework.fill([*restored, later])

    said = run("stower", "restore", backup, "--dir", folder).stdout
    assert framework.rows() == restored
    assert "carl" in [each.name for each in roster.read(folder).revocations]
    [aside] = folder.glob("replaced-*")
    assert str(aside) in said and later in offline_store("sqlite", aside, "framework/stower").rows()


def test_a_restore_does_not_share_an_image_again():
    def rows(**users):
        return [("tags", name, encode(Tag(owner="ann", users=users[name]))) for name in users]

    backup, present = rows(a=("*",), b=("bob",)), rows(a=(), c=("bob",))
    assert with_present_sharing(backup, present) == rows(a=(), b=("bob",))


def test_what_is_no_backup_of_this_cluster_is_refused(tmp_path):
    backup, folder = unpack("backup", tmp_path / "backup"), tmp_path / "state"
    run("stower", "init", "--dir", folder, "--address=127.0.0.1")
    before = sorted(folder.iterdir())
    for source, complaint in (
        (backup, "is a backup of another cluster"),
        (tmp_path / "nothing", "is not a backup"),
        (folder, "the backup is that very folder"),
    ):
        assert complaint in one_line(run("stower", "restore", source, "--dir", folder, status=1))
    assert sorted(folder.iterdir()) == before
