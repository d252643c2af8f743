"""Shared data on real engines, used by ordinary users over TLS."""

import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stower.common.api.client import ApiError
from tests.support.engine import Engine, bind_dir, busybox_archive
from tests.support.pages import blocks, reader_shell
from tests.support.secured import Secured
from tests.support.tools import docker_cli, run, tool, until

ANN, BOB, NOBODY = 1001, 1002, 65534


def put(path, text=None, owner=0, group=0, mode=None):
    """Make a folder, or with a text a file."""
    path.mkdir() if text is None else path.write_text(text)
    os.chown(path, owner, group)
    path.chmod(mode or (0o755 if text is None else 0o644))


@pytest.fixture(scope="module")
def top():
    made = Path(tempfile.mkdtemp(prefix="shared-"))
    made.chmod(0o755)
    for name in ("data", "data/words", "data/below", "home"):
        put(made / name)
    put(made / "data/words/list.txt", "one\ntwo\n")
    put(made / "data/team.txt", "for the team\n", group=200, mode=0o640)
    put(made / "data/root.txt", "for root\n", mode=0o640)
    put(made / "data/closed", mode=0o700)
    put(made / "data/closed/open")
    put(made / "home/ann", owner=ANN, group=100, mode=0o700)
    put(made / "home/bob", owner=BOB, group=100)
    run("mount", "-t", "tmpfs", "-o", "mode=777", "none", made / "data/below")
    yield made
    run("umount", made / "data/below")
    shutil.rmtree(made)


def cluster_on(engine, top):
    options = [f"--mount={top}/data=ro", f"--mount={top}/home/{{user}}=rw"]
    options += [f"--bind-dir={bind_dir()}", f"--public-socket={top}/{engine.namespace}.sock"]
    return Secured(f"name=n1,cpus=4,engine={engine.address}", options=options)


@pytest.fixture(scope="module")
def cluster(both_engines, top):
    with cluster_on(both_engines[0], top) as cluster:
        cluster.ann = cluster.add_user("ann", f"--uid={ANN}", "--gid=100,200")
        yield cluster
        cluster.clear()
    both_engines[0].clear()


@pytest.fixture
def ann(cluster):
    yield cluster.ann
    cluster.clear()
    until(lambda: not list(Path(bind_dir()).glob("*/*")))  # Nothing stays mounted.


def binds(top):
    return ["-v", f"{top}/data:/data:rw", "-v", f"{top}/home/ann:/work"]


def archive_of(members, start=b""):
    """Each member is a name with a text, or with the fields of its header."""
    buffer = io.BytesIO(start)
    with tarfile.open(fileobj=buffer, mode="a" if start else "w") as archive:
        for name, given in members.items():
            header, content = tarfile.TarInfo(name), b""
            if isinstance(given, str):
                content, header.size = given.encode(), len(given)
            else:
                for field, value in given.items():
                    setattr(header, field, value)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def check_rights(ann, top):
    # To an engine, the group "200" of this image is root's.
    odd = {"etc/group": "root:x:0:\n200:x:0:\n", "etc/passwd": "root:x:0:0::/root:/bin/sh\n"}
    image = archive_of(odd, busybox_archive())
    ann.docker("import", "-c", "USER root", "-", "odd", input=image, text=False)
    # An old runc clears nosuid on a mount that it makes read-only. NoNewPrivs covers that one.
    script = """
        id -un; id -u; id -G; grep -E 'CapBnd|NoNewPrivs' /proc/self/status | cut -f 2
        echo $HOME; touch ~/mine /work/mine /volume/mine; cat /data/team.txt /work/in/list.txt
        for path in /data/new /data/below/new /work/in/new /etc/group; do
            touch $path 2>/dev/null && echo wrote $path
        done
        cat /data/root.txt 2>/dev/null
        grep -E ' /(data/below|work|work/in) ' /proc/mounts | grep -c nosuid,nodev
    """
    more = ["--mount", f"type=bind,src={top}/data/words,dst=/work/in", "-v", "/volume"]
    result = ann.docker("run", "--rm", *binds(top), *more, "odd", "sh", "-c", script)
    assert result.stdout.split("\n") == [
        *("ann", "1001", "100 200", "0000000000000000", "1", "/home/ann"),
        *("for the team", "one", "two", "3", ""),
    ]
    assert "is shared read-only" in result.stderr
    for name in ("mine", "in"):
        made = (top / "home/ann" / name).stat()
        assert (made.st_uid, made.st_gid) == (ANN, 100)


def test_a_container_has_its_users_rights_and_no_more(ann, top):
    check_rights(ann, top)


def test_so_it_is_on_an_old_engine(top):
    with Engine(old=True) as engine, cluster_on(engine, top) as cluster:
        check_rights(cluster.add_user("ann", f"--uid={ANN}", "--gid=100,200"), top)


def test_the_guide(both_engines, top):
    paths = {path: f"{top}{path}" for path in ("/data", "/home/")}
    variables = {
        "STOWER_EXECUTOR_ENGINE": both_engines[1].address,
        "STOWER_EXECUTOR_BIND_DIR": bind_dir(),
    }
    with reader_shell(replace=paths, **variables) as shell:
        shell.follow("docs/shared-data.md")


def test_a_link_or_a_closed_folder_fails_the_first_start_and_any_later_one(ann, top):
    home = top / "home/ann"
    put(home / "project", owner=ANN)
    (home / "same").symlink_to(home / "project")
    ann.docker("run", "--name=job", "-v", f"{home}/same:/in", "busybox", "touch", "/in/ran")
    assert (home / "project/ran").exists()
    (home / "project").rename(home / "moved")
    (home / "project").symlink_to("../bob")
    assert "has a link that leads out of" in ann.docker("start", "job", status=1).stderr
    assert "leads out of" in ann.docker("cp", "job:/in/.", "-", status=1).stderr
    (home / "closed").symlink_to("/data/closed/open")
    for options, words in [
        (["-v", f"{top}/data/closed/open:/in"], "ann (uid 1001) may not reach"),
        ([*binds(top), "-w", "/data/closed/open"], "may not work in /data/closed/open"),
        ([*binds(top), "-w", "/work/closed"], "has a link in it"),
        ([*binds(top), "-w", "/work/none"], "it does not exist"),
        ([*binds(top), "-v", "/work/volume"], "within the shared data at /work"),
        ([*binds(top), "--tmpfs", "/etc"], "nothing can be mounted at /etc"),
        ([*binds(top), "--tmpfs", "/bin/ls"], "/bin/ls is a link in the container"),
        (["-v", f"{home}/none:/in"], f"has the path {home}/none"),
    ]:
        assert words in ann.docker("run", "--rm", *options, "busybox", "true", status=125).stderr
    assert not {"none", "volume"} & {each.name for each in home.iterdir()}


def test_a_running_container_stays_its_users(cluster, ann, top, both_engines):
    options = ["--name=job", "-v", "kept:/kept", "-v", f"{top}/data/team.txt:/team.txt"]
    options += ["--health-cmd=id -u > /work/checked", "--health-interval=100ms"]
    ann.docker("run", "-d", *options, *binds(top), "busybox", "sleep", "999")
    said = ann.docker("exec", "-u", "ann", "job", "sh", "-c", "id -G; cat /team.txt").stdout
    assert said == "100 200\nfor the team\n"
    checked = top / "home/ann/checked"
    until(lambda: checked.exists() and checked.read_text() == "1001\n")
    for command, words in [
        ("exec -u 0 job id", "exec --user '0' is refused"),
        ("exec -w /data/closed/open job id", "may not work in"),
        ("create --volumes-from job busybox", "shared data is not passed on"),
        ("create --pid container:job busybox", "--pid container:job is refused"),
        ("create --network container:job busybox", "--network container:job is refused"),
        ("run --rm -v kept:/kept busybox true", "cannot use a volume at the same time"),
    ]:
        assert words in ann.docker(*command.split(), status=None).stderr
    ann.docker("run", "--rm", "--pid=container:job", "-v=kept:/k", *binds(top), "busybox", "true")
    found = json.loads(ann.docker("inspect", "job").stdout)[0]
    assert f"{top}/data:/data:ro" in found["HostConfig"]["Binds"]
    assert bind_dir() not in json.dumps(found)

    ann.docker("commit", "job", "copy")
    assert ann.docker("run", "--rm", "-u0", "copy", "ls", "/data", "/work").stdout.count("\n") == 3
    cluster.signal("n1")
    until(lambda: ann.docker("restart", "-t0", "job", status=None).returncode == 0)
    until(lambda: ann.docker("exec", "job", "cat", "/team.txt", status=None).returncode == 0)
    ann.docker("kill", "job")
    [engine_id] = both_engines[0].ids("-a")
    assert both_engines[0].docker("start", engine_id, status=None).returncode

    cluster.stower("user", "add", "ann", "--dir", cluster.folder, "--uid=1001", "--gid=100")
    try:
        assert "groups of ann have changed" in ann.docker("start", "job", status=1).stderr
        assert "groups of ann have changed" in ann.stower("retry", "job", status=1).stderr
    finally:
        cluster.stower("user", "add", "ann", "--dir", cluster.folder, "--uid=1001", "--gid=100,200")


def test_cp_has_only_the_users_rights(ann, top, tmp_path):
    script = "ln -s /data/root.txt /tmp/file; ln -s /data /tmp/folder; touch /tmp/up; sleep 999"
    ann.docker("run", "-d", "--name=job", *binds(top), "busybox", "sh", "-c", script)
    until(lambda: ann.docker("exec", "job", "ls", "/tmp/up", status=None).returncode == 0)
    (tmp_path / "code/inner").mkdir(parents=True)
    (tmp_path / "code/inner/big").write_bytes(content := os.urandom(3 << 20))

    def refusal(*arguments):
        return ann.docker("cp", *arguments, status=1).stderr

    for phase in ("running", "ended"):
        ann.docker("cp", tmp_path / "code", f"job:/work/{phase}")
        assert (top / f"home/ann/{phase}/inner/big").stat().st_uid == ANN
        ann.docker("cp", f"job:/work/{phase}", tmp_path / phase)
        assert (tmp_path / phase / "inner/big").read_bytes() == content
        assert "for the team" in ann.docker("cp", "job:/data/team.txt", "-").stdout
        assert "ann (uid 1001) cannot read /data/root.txt" in refusal("job:/data/root.txt", "-")
        assert "cannot read /data/closed" in refusal("job:/data", "-")
        assert "cannot read" in refusal("-L", "job:/tmp/file", "-")
        assert "Could not find" in refusal("job:/tmp/folder/root.txt", "-")
        assert "root.txt" not in ann.docker("cp", "job:/tmp/folder/.", "-").stdout
        assert "ead-only" in refusal(tmp_path / "code", "job:/data/below")
        refusal(tmp_path / "code", "job:/etc")
        if phase == "running":
            ann.docker("cp", tmp_path / "code", "job:/home/ann")
            ann.docker("exec", "job", "rm", "-r", "/home/ann/code")
            ann.docker("kill", "job")
    assert not list((top / "data/below").iterdir())


def test_uploads_and_stored_copies_are_the_users_and_stay_out_of_the_data(ann, top, tmp_path):
    (tmp_path / "code/data").mkdir(parents=True)
    (tmp_path / "code/data/local").write_text("hidden by the mount")
    script = "stat -c %u:%g . job.sh > owners; cp /in/list.txt data/from-job"
    (tmp_path / "code/job.sh").write_text(script)
    put(target := top / "home/ann/results", owner=ANN)
    options = [f"--upload={tmp_path}/code", "-v", f"{top}/data/words:/in"]
    options += ["-v", f"{target}:/code/data", f"--download=owners:{tmp_path}"]
    ann.stower("run", "--rm", *options, f"--download=data:{tmp_path}", "busybox", "sh", "job.sh")
    assert (tmp_path / "owners").read_text() == "1001:100\n" * 2
    assert os.listdir(target) == os.listdir(tmp_path / "data") == ["from-job"]
    into_data = [f"--upload={tmp_path}/code:/work/code", *binds(top), "busybox"]
    assert "cannot upload to /work/code" in ann.stower("run", *into_data, status=125).stderr

    def stored_in(name, members, *command):
        ann.docker("create", f"--name={name}", "-l=stower.retries=1", *binds(top), *command)
        ann.docker("cp", "-", f"{name}:/", input=archive_of(members), text=False)

    members = {"etc/passwd": "ann:x:0:0::/:/bin/sh\n", "etc/group": "200:x:0:\n"}
    members["tool"] = {"mode": 0o4755, "uid": 0}
    script = "id -u; id -G; stat -c %u /tool /etc/passwd"
    stored_in("job", members, "busybox", "sh", "-c", script)
    refused = ann.stower("cp", tmp_path / "owners", "job:/work", status=1)
    assert "/work is shared data" in refused.stderr
    assert ann.docker("start", "-a", "job").stdout == "1001\n100 200\n1001\n0\n"

    link = {"link": {"type": tarfile.SYMTYPE, "linkname": "/work"}, "link/planted": "text"}
    stored_in("linked", link, "busybox", "true")
    assert "cannot put its files" in ann.docker("start", "linked", status=1).stderr
    assert not (top / "home/ann/planted").exists()

    ann.docker("create", "--name=plain", *binds(top), "busybox", "true")
    ann.stower("cp", tmp_path / "owners", "plain:/work")
    assert (top / "home/ann/owners").stat().st_uid == ANN


def test_compose_an_array_with_retries_and_a_gang(ann, top, tmp_path):
    service = {"image": "busybox", "command": "cp /in/list.txt /work/composed"}
    service["volumes"] = [
        f"{top}/home/ann:/work",
        {"type": "bind", "source": f"{top}/data/words", "target": "/in"},
    ]
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"job": service}}))
    compose = [tool("docker-compose"), "-p", "app"]
    run(*compose, "up", "--exit-code-from=job", env=ann.env, cwd=tmp_path)
    run(*compose, "down", env=ann.env, cwd=tmp_path)
    script = "touch /work/try-$STOWER_INDEX-$STOWER_ATTEMPT; test $STOWER_ATTEMPT = 2"
    options = ["--count=2", "--gang=pair", "--retries=1", *binds(top)]
    ann.stower("run", *options, "busybox", "sh", "-c", script)
    made = [top / "home/ann" / name for name in ("composed", "try-0-2", "try-1-2")]
    assert [each.stat().st_uid for each in made] == [ANN] * 3


def test_who_is_who(cluster, ann, top, both_engines):
    bob, body = cluster.add_user("bob"), {"Image": "busybox", "Cmd": ["true"]}
    with pytest.raises(ApiError, match=r"no uid is recorded for bob.*stower user add bob --uid"):
        bob.api.call(
            "POST", "/containers/create", body | {"HostConfig": {"Binds": binds(top)[1:2]}}
        )
    assert re.search(r"ann .* 1001 +100,200", cluster.stower("user", "list").stdout)
    assert cluster.nodes()["n1"]["mounts"][f"{top}/data"] is True
    for_ann = ["--rm", "-l", "stower.user=ann", *binds(top), "busybox", "id", "-u"]
    assert cluster.docker("run", *for_ann).stdout == "1001\n"

    cli = shutil.copy(docker_cli(), top / "docker")
    socket = f"unix://{top}/{both_engines[0].namespace}.sock"
    command = [cli, "-H", socket, "run", "--rm", *binds(top)[:2], "busybox", "id", "-u"]
    assert run(*command, user=NOBODY, cwd="/").stdout == f"{NOBODY}\n"


def test_a_read_only_container_has_its_users_groups_and_no_others(ann, top):
    script = "id -u; id -G; cat /data/team.txt; touch /work/made /v/new /tmp/x 2>&1 | cut -d: -f2"
    options = ["--rm", "--read-only", "-v", "/v", *binds(top)]
    said = ann.docker("run", *options, "busybox", "sh", "-c", script)
    assert said.stdout.splitlines() == ["1001", "100 200", "for the team", " /tmp/x"]
    link = {"type": tarfile.SYMTYPE, "linkname": "odd"}
    for files, words in [
        ({"etc/group": "root:x:0:\n 200:x:0:\n"}, "a group named ' 200'"),
        ({"etc/odd": "200:x:0:\n", "etc/group": link}, "/etc/group cannot be a link"),
    ]:
        ann.docker("import", "-", "odd", input=archive_of(files, busybox_archive()), text=False)
        refused = ann.docker("run", "--rm", "--read-only", *binds(top), "odd", "id", status=125)
        assert words in refused.stderr


def test_a_missing_path_is_refused_though_the_cluster_is_full(cluster, ann, top):
    ann.docker("run", "-d", "--cpu-shares=4096", "busybox", "sleep", "600")
    for path, words in [("none", "has the path"), ("closed/none", "may not reach")]:
        mount = f"{top}/data/{path}:/in"
        assert words in ann.docker("run", "-d", "-v", mount, "busybox", status=125).stderr


def test_the_manuals_recipe_for_cwltool_waits_for_room(cluster, ann, top):
    home, cwltool = top / "home/ann", tool("cwltool", "cwltool")
    put(home / "count.cwl", blocks("docs/tools.md", "yaml")[0], ANN)
    put(home / "words.txt", "one\ntwo\n", ANN)
    # Ann keeps the right to read any file, since the tools and her certificate are root's.
    as_ann = f"setpriv --reuid={ANN} --regid=100 --clear-groups --securebits=+no_setuid_fixup"
    as_ann += " --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
    command = f"{as_ann} env {blocks('docs/tools.md', 'bash')[0]}"
    path = f"{cwltool.parent}:{docker_cli().parent}:{ann.env['PATH']}"
    env = ann.env | {"HOME": str(home), "PATH": path}
    ann.docker("run", "-d", "--name=filler", "--cpu-shares=4096", "busybox", "sleep", "600")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, "bash", "-c", command, env=env, cwd=home)
        until(lambda: running.done() or ann.docker("ps", "-q", "-f", "status=queued").stdout)
        ann.docker("rm", "-f", "filler")
        running.result()
    assert (home / "count.txt").read_text().startswith("2 ")
