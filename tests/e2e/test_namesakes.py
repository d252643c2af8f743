"""Two users and an operator choose the same names for everything, on two real engines."""

import json

import pytest

from tests.support.archives import archive_of, files_in
from tests.support.cluster import Cluster
from tests.support.registry import PASSWORD, USER
from tests.support.secured import Secured
from tests.support.tools import run, tool, until


@pytest.fixture(scope="module")
def cluster(both_engines):
    nodes = (f"name=n{n},cpus=2,engine={each.address}" for n, each in enumerate(both_engines, 1))
    with Secured(*nodes) as cluster:
        cluster.ann, cluster.bob = cluster.add_user("ann"), cluster.add_user("Bob.B")
        cluster.boss = cluster.add_user("boss", "--role=operator")
        yield cluster
        cluster.clear()
    for engine in both_engines:
        engine.clear()


def build(person, name, recipe, *options, status=0):
    return person.docker("build", "-t", name, *options, "-", input=recipe, status=status)


def maker(person, image, node="n1"):
    where = f"--label=stower.constraint=node=={node}"
    return person.docker("run", "--rm", where, image, "sh", "-c", "echo $BY").stdout.strip()


def lines(result):
    return sorted(result.stdout.splitlines())


def tags(person):
    return lines(person.docker("images", "--format={{.Repository}}:{{.Tag}}"))


def log_in(person, registry):
    person.docker("login", "-u", USER, "--password-stdin", registry.host, input=PASSWORD)


def test_each_has_a_container_network_and_volume_of_one_name(cluster):
    ann, bob, boss = cluster.ann, cluster.bob, cluster.boss
    for person, word in ((ann, "hers"), (bob, "his")):
        person.docker("network", "create", "net")
        script = f"echo {word} >> /data/file"
        options = ["--name=train", "--network=net", "-v", "data:/data"]
        person.docker("run", *options, "busybox", "sh", "-c", script)
        assert (
            person.docker("run", "--rm", "-v", "data:/d", "busybox", "cat", "/d/file").stdout
            == f"{word}\n"
        )
    found = json.loads(bob.docker("inspect", "train").stdout)[0]
    assert (found["Mounts"][0]["Name"], found["HostConfig"]["Binds"]) == ("data", ["data:/data"])
    assert [found["HostConfig"]["NetworkMode"], *found["NetworkSettings"]["Networks"]] == [
        "net"
    ] * 2
    assert lines(
        bob.docker("ps", "-a", "-f", "volume=data", "-f", "network=net", "--format={{.Names}}")
    ) == ["train"]
    assert "remove data: volume is in use" in bob.docker("volume", "rm", "data", status=1).stderr
    assert "data " in bob.docker("system", "df", "-v").stdout.partition("VOLUME NAME")[2]

    assert lines(boss.docker("ps", "-a", "--format={{.Names}}")) == ["train@Bob.B", "train@ann"]
    assert " ann/train " in boss.stower("ps", "-a").stdout
    assert boss.docker("wait", "train@ann", "ann/train").stdout == "0\n0\n"
    assert lines(boss.docker("volume", "ls", "-q")) == ["Bob.B/data", "ann/data"]
    starts = ["--since=1", "--until=0s", "-f", "event=start", "-f", "container=ann/train"]
    assert "owner=ann" in "".join(lines(boss.docker("events", *starts)))
    assert "write one of Bob.B/train, ann/train" in boss.docker("rm", "train", status=1).stderr
    read = ["busybox", "cat", "/d/file"]
    assert boss.docker("run", "--rm", "-v", "ann/data:/d", *read).stdout == "hers\n"
    own = boss.docker("run", "--name=train", "-v", "data:/d", *read, status=1)
    assert "volume data is new and your own" in own.stderr
    for names in (["train", "Bob.B/train"], ["train"]):  # The second time, only Ann has the name.
        boss.docker("rm", *names)
    boss.docker("volume", "rm", "data", "ann/data", "Bob.B/data")
    boss.docker("network", "rm", "ann/net", "Bob.B/net")


def test_each_has_an_array_with_sticky_volumes_of_one_name(cluster):
    options = ["--name=sweep", "--count=1", "--sticky=state", "-v", "state:/s", "busybox"]
    for person in (cluster.ann, cluster.bob):
        assert person.stower("run", *options, "sh", "-c", "ls /s; touch /s/x").stdout == ""
        assert lines(person.docker("volume", "ls", "-q")) == ["state.sweep.0"]
    assert "write one of" in cluster.boss.stower("rm", "sweep", status=1).stderr
    assert cluster.boss.stower("wait", "ann/sweep").stdout == "0\n"
    cluster.boss.stower("rm", "ann/sweep")
    assert cluster.ann.stower("run", *options, "ls", "/s").stdout == "x\n"
    cluster.boss.stower("rm", "ann/sweep", "Bob.B/sweep")


def test_compose_projects_of_one_name_leave_each_other_alone(cluster, tmp_path):
    service = {"build": ".", "command": "sleep 999", "volumes": ["data:/d"], "stop_signal": "KILL"}
    project = {"services": {"web": service}, "volumes": {"data": None}}
    (tmp_path / "compose.yaml").write_text(json.dumps(project))
    (tmp_path / "Dockerfile").write_text("FROM busybox\nENV BY=compose\n")
    compose = [tool("docker-compose"), "--project-directory", tmp_path, "-p", "app"]
    run(*compose, "up", "-d", env=cluster.ann.env)
    hers = cluster.inspect("ann/app-web-1")["Id"]
    for person in (cluster.bob, cluster.boss):
        run(*compose, "up", "-d", env=person.env)
        assert len(cluster.names()) == 2
        run(*compose, "down", "-v", "--rmi=all", env=person.env)
    run(*compose, "up", "-d", env=cluster.ann.env)
    assert cluster.inspect("ann/app-web-1")["Id"] == hers
    assert "app_data" in lines(cluster.ann.docker("volume", "ls", "-q"))
    run(*compose, "down", "-v", "--rmi=all", env=cluster.ann.env)
    assert tags(cluster.boss) == ["busybox:latest"]


def test_a_tag_changes_only_what_its_users_name_means(cluster):
    ann, bob, boss = cluster.ann, cluster.bob, cluster.boss
    for person, word in ((ann, "ann"), (boss, "boss")):
        built = build(person, "busybox", f"FROM busybox\nENV BY={word}")
        assert "Successfully tagged busybox:latest" in built.stdout
    assert [maker(each, "busybox", "n2") for each in (ann, bob, boss)] == ["ann", "", "boss"]
    assert tags(ann) == tags(bob) == ["busybox:latest"]
    for person in (ann, boss):
        assert "Untagged: busybox:latest" in person.docker("rmi", "busybox").stdout
    assert maker(ann, "busybox") == ""
    assert "is not yours" in ann.docker("rmi", "-f", "busybox", status=1).stderr


def test_an_image_is_private_until_it_is_shared(cluster):
    ann, bob, theirs = cluster.ann, cluster.bob, "stower.internal/ann/app"
    image_id = build(ann, "app", "FROM busybox\nENV BY=ann", "-q").stdout.strip()
    for name in ("app", theirs, image_id, image_id[7:15]):
        assert "No such image" in bob.docker("create", "--pull=never", name, status=1).stderr
    for recipe in (f"FROM {theirs}", f"FROM busybox\nCOPY --from={image_id} /bin /x"):
        assert "No such image" in build(bob, "stolen", recipe, status=1).stderr
    trigger = f"--change=ONBUILD COPY --from={image_id} /bin /x"
    bob.docker("import", trigger, "-", "trap", input=archive_of({"a": ""}), text=False)
    assert "ONBUILD with --from" in build(bob, "stolen", "FROM trap", status=1).stderr
    bob.docker("rmi", "trap")

    assert theirs in ann.stower("images", "share", "app", "--with=carl").stdout
    assert tags(bob) == ["busybox:latest"]
    ann.stower("images", "share", "app", "--with=Bob.B")
    build(ann, "app", "FROM app\nENV BY=again")
    assert maker(bob, theirs, "n2") == "again"
    for words in (["rmi", theirs], ["push", theirs]):
        bob.docker(*words, status=1)
    assert "not yours to share" in bob.stower("images", "unshare", theirs, status=1).stderr
    bob.docker("create", "--name=relies", theirs)
    assert "relies on" in ann.docker("rmi", "-f", "app", status=1).stderr
    bob.docker("rm", "relies")
    ann.stower("images", "unshare", "app")
    assert tags(bob) == ["busybox:latest"]

    cluster.boss.stower("images", "publish", theirs, "--as=lab")
    assert maker(bob, "lab") == "again"
    cluster.boss.docker("rmi", "lab")
    ann.docker("image", "prune", "--all", "--force")
    assert tags(cluster.boss) == ["busybox:latest"]


def test_a_build_uses_its_own_users_cache_alone(cluster):
    recipe = "FROM busybox AS one\nRUN head -c 9 /dev/urandom | md5sum > /x\n"
    recipe += "FROM one\nCOPY --from=one /x /y"

    def built_by(person):
        assert "stower." not in build(person, "cached", recipe).stdout.replace("io.stower.user", "")
        return person.docker("run", "--rm", "cached", "cat", "/y").stdout

    assert built_by(cluster.ann) == built_by(cluster.ann) != built_by(cluster.bob)
    for person in (cluster.ann, cluster.bob):
        person.docker("rmi", "cached")


def test_a_user_can_prune_old_builds_their_stages_and_failed_ones(cluster):
    dora = cluster.add_user("dora")
    before = lines(cluster.boss.docker("images", "-aq"))
    for step, status in (("true", 0), ("echo", 0), ("false", 1)):
        recipe = f"FROM busybox\nENV A={step}\nFROM busybox\nENV B={step}\nRUN {step}"
        build(dora, "app", recipe, "-q", status=status)
    until(lambda: len(lines(dora.docker("images", "-qf", "dangling=true"))) == 5)
    dora.docker("image", "prune", "--all", "--force")
    assert lines(cluster.boss.docker("images", "-aq")) == before


def test_a_dockerfile_may_lie_outside_its_context(cluster, tmp_path):
    (context := tmp_path / "app").mkdir()
    (context / "file").touch()
    (recipe := tmp_path / "Dockerfile").write_text("FROM busybox\nCOPY . /app\n")
    cluster.ann.docker("build", "-t", "outside", "-f", recipe, context)
    assert cluster.ann.docker("run", "--rm", "outside", "ls", "-A", "/app").stdout == "file\n"
    cluster.ann.docker("rmi", "outside")


def test_an_archive_has_the_names_that_its_user_gave(cluster):
    ann, bob = cluster.ann, cluster.bob
    build(ann, "Registry:5/app:1", "FROM busybox\nENV BY=ann")
    saved = ann.docker("save", "Registry:5/app:1", text=False).stdout
    assert json.loads(files_in(saved)["manifest.json"])[0]["RepoTags"] == ["Registry:5/app:1"]
    build(ann, "Registry:5/app:1", "FROM busybox\nENV BY=later")
    assert b"Loaded image: Registry:5/app:1" in bob.docker("load", input=saved, text=False).stdout
    assert [maker(each, "Registry:5/app:1", "n2") for each in (ann, bob)] == ["later", "ann"]
    for person in (ann, bob):
        person.docker("rmi", "Registry:5/app:1")


def test_what_needs_credentials_is_for_those_who_can_pull_it(cluster, registries, tmp_path):
    ann, bob, name = cluster.ann, cluster.bob, f"{registries[1].host}/secret"
    log_in(ann, registries[1])
    build(ann, name, "FROM busybox\nENV BY=vendor")
    ann.docker("push", name)
    digest = ann.docker("inspect", "--format={{index .RepoDigests 0}}", name).stdout.strip()
    assert maker(ann, name, "n2") == "vendor"
    ann.stower("run", "--rm", "--pull=always", name, "true")
    ann.docker("rmi", name, name)
    cluster.stower("backup", tmp_path / "backup")
    build(ann, "derived", f"FROM {name}")  # The build pulls it.
    assert f"{name}:latest" in tags(ann) and f"{name}:latest" not in tags(bob)
    for reference in (name, digest):
        assert "no basic auth" in bob.docker("run", reference, "true", status=125).stderr
    assert "no basic auth" in build(bob, "derived", f"FROM {name}", status=1).stderr
    assert "whoever can pull it" in ann.stower("images", "share", name, status=1).stderr
    cluster.stower("down", "--dir", cluster.folder)
    cluster.stower("restore", tmp_path / "backup", "--dir", cluster.folder)
    cluster.up()
    until(lambda: "derived:latest" in ann.docker("images", status=None).stdout)
    assert tags(bob) == ["busybox:latest"]
    ann.docker("pull", name)
    log_in(bob, registries[1])
    assert maker(bob, name, "n2") == "vendor"
    ann.docker("rmi", "derived", name)
    assert f"{name}:latest" in tags(bob) and f"{name}:latest" not in tags(ann)
    bob.docker("rmi", name)


def test_a_public_name_is_everyones_and_only_a_pull_moves_it(cluster, registries):
    ann, bob, name = cluster.ann, cluster.bob, f"{registries[0].host}/public"
    for version in ("one", "two"):
        build(ann, name, f"FROM busybox\nENV BY={version}")
        ann.docker("push", name)
        assert maker(bob, name) == "one"
    bob.docker("tag", name, "kept")
    log_in(bob, registries[0])  # His credentials are sent, but the registry needs none.
    bob.docker("pull", name)
    build(ann, name, "FROM busybox\nENV BY=hers")
    assert (maker(cluster.add_user("carl"), name), maker(ann, name)) == ("two", "hers")
    assert "kept" not in bob.docker("images", "-f", "dangling=true").stdout
    assert "is not yours" in bob.docker("rmi", name, status=1).stderr
    ann.docker("pull", name)
    assert maker(ann, name) == "two"


class SecuredLater(Secured):
    __enter__ = Cluster.__enter__
    secure = Secured.__enter__


def test_what_one_person_built_stays_private_when_others_come(engines, registries):
    """Such a name is plain on the engines, as are those that the last release has given."""
    name = f"{registries[0].host}/early"
    engines[0].docker("tag", "busybox", name)
    engines[0].docker("push", name)
    engines[0].docker("rmi", name)
    with SecuredLater(f"name=n1,engine={engines[0].address}") as alone:
        alone.env["DOCKER_BUILDKIT"] = "0"
        build(alone, name, "FROM busybox\nENV BY=first")
        assert engines[0].docker("images", "-q", name).stdout
        alone.stower("down", "--dir", alone.folder)
        ann = alone.secure().add_user("ann")
        until(lambda: "busybox:latest" in tags(ann))
        assert f"{name}:latest" not in tags(ann)
        assert (maker(ann, name), maker(alone, name)) == ("", "first")
