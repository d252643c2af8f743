"""What one user can reach of another's through a request of their own, with a real engine."""

import contextlib
import json
import os
import resource
import stat
import tempfile

import docker
import pytest

from stower.common.api.client import ApiError
from stower.common.http.limiter import MAX_CONNECTIONS
from tests.support.secured import Secured
from tests.support.tools import run, tool, until

SECRET = "planted-0f3a9c"
NOBODY = 65534


@pytest.fixture(scope="module")
def cluster(both_engines):
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        options = [
            f"--record={public}/recording",
            f"--public-socket={public}/docker.sock",
            "--user-allow=carl=capabilities,host-processes",
            "--max-priority=carl=5",
            "--cpu-quota=carl=1",
            "--max-user-containers=20",
        ]
        with Secured(f"cpus=4,engine={both_engines[0].address}", options=options) as cluster:
            cluster.public = public
            cluster.ann, cluster.bob, cluster.carl = map(cluster.add_user, ("ann", "bob", "carl"))
            cluster.ann.docker("network", "create", "hers")
            mounts = ["-v", "data:/data", "-v", "/anonymous"]
            cluster.ann.docker(
                "run", "-d", "--name=pg", "-e", f"KEY={SECRET}", *mounts, "busybox", "sleep", "999"
            )
            both_engines[0].docker("volume", "create", "direct")
            until(lambda: "direct" in cluster.docker("volume", "ls").stdout)
            yield cluster
            cluster.clear()
    both_engines[0].clear()


def refusal(person, path, body=None, **query):
    with pytest.raises(ApiError) as refused:
        person.api.call("POST", path, body, **query)
    return str(refused.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--volumes-from pg", "No such container: pg"),
        ("--link pg", "No such container: pg"),
        ("--network container:pg", "No such container: pg"),
        ("--pid container:{id}", "No such container"),
        ("--ipc container:pg", "No such container: pg"),
        ("--network hers", "network hers not found"),
        ("--network {host_network}", "NetworkMode=host needs the operator's permission"),
        ("--network ann/hers", "network ann/hers not found"),
        ("--volumes-from ann/pg", "No such container: ann/pg"),
        ("-v ann/data:/x", "to mount a folder, give the absolute path"),
        (
            "--mount src=new,dst=/x,volume-opt=type=none,volume-opt=device=/,volume-opt=o=bind",
            "--allow host-mounts",
        ),
        ("--volume-driver other -v new:/x", "--allow host-mounts"),
        ("--cap-add NET_ADMIN", "--allow capabilities"),
        ("--log-driver syslog", "--allow host-namespaces"),
        ("--oom-score-adj -100", "--allow unconfined"),
        ("--annotation a=b", "Annotations is for operators only"),
        ("-l stower.user=ann", "only an operator may act for another user"),
        ("-l stower.priority=1", "the highest for bob is 0"),
    ],
)
def test_a_create_that_reaches_past_its_user_is_refused(cluster, options, complaint):
    pg = cluster.inspect("pg")
    known = {
        "id": pg["Id"],
        "host_network": cluster.api.call("GET", "/networks/host")["Id"][:12],
    }
    before = cluster.names(), cluster.api.call("GET", "/volumes")
    said = cluster.bob.docker(
        "create", *options.format(**known).split(), "busybox", status=1
    ).stderr
    assert complaint in said
    assert (cluster.names(), cluster.api.call("GET", "/volumes")) == before


def test_a_volumes_name_on_its_node_leads_another_user_to_a_new_volume(cluster, both_engines):
    names = both_engines[0].docker("volume", "ls", "-q").stdout.split()
    assert len(names) == 3
    cluster.ann.docker("exec", "pg", "touch", "/data/hers", "/anonymous/hers")
    mounts = [f"--mount=src={name},dst=/v/{number}" for number, name in enumerate(names)]
    found = cluster.bob.docker("run", "--rm", *mounts, "busybox", "find", "/v", "-type", "f")
    assert found.stdout == ""
    cluster.bob.docker("volume", "rm", *names)
    assert both_engines[0].docker("volume", "ls", "-q").stdout.split() == names


def test_only_with_leave_does_a_user_run_a_plain_process(cluster):
    said = cluster.bob.stower("run", "host", "id", status=125).stderr
    assert "--user-allow NAME=host-processes" in said
    script = 'echo hi > "$STOWER_VOLUME_OUT/f"; cat "$STOWER_VOLUME_OUT/f"'
    ran = cluster.carl.stower("run", "--rm", "-v", "out:/out", "host", "sh", "-c", script)
    assert ran.stdout == "hi\n"
    cluster.stower("run", "--rm", "host", "true")


def test_the_same_references_work_within_one_user(cluster):
    options = "--rm --volumes-from pg --link pg -v data:/x --shm-size 1m --ulimit nofile=99".split()
    cluster.ann.docker("run", *options, "busybox", "ping", "-c1", "pg")
    cluster.ann.docker("run", "--rm", "--network=hers", "busybox", "true")
    assert len(cluster.ann.docker("volume", "ls", "-q").stdout.split()) == 2


def test_a_host_option_that_is_unknown_is_for_operators(cluster):
    body = {"Image": "busybox", "HostConfig": {"FromTheFuture": {"on": True}}}
    assert "FromTheFuture is for operators only" in refusal(cluster.bob, "/containers/create", body)
    cluster.stower("rm", cluster.api.call("POST", "/containers/create", body)["Id"])


def test_leave_priority_and_quota_go_by_the_certificate(cluster):
    carl = cluster.carl
    carl.docker("create", "--cap-add=NET_ADMIN", "-l", "stower.priority=5", "busybox")
    assert "quota of carl" in carl.docker("create", "--cpus=2", "busybox", status=1).stderr
    said = carl.stower("run", "-d", "--count=20", "busybox", status=125).stderr
    assert "the limit of 20 containers for carl" in said
    cluster.bob.docker("run", "--rm", "--cpus=2", "busybox", "true")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("network create -o com.docker.network.bridge.name=docker0 x", "--allow host-namespaces"),
        ("network create --subnet 10.9.0.0/24 x", "--allow subnets"),
        ("network create --config-from hers x", "ConfigFrom is for operators only"),
        ("volume create -o type=tmpfs -o device=tmpfs -o o=remount x", "--allow host-mounts"),
        ("import http://localhost:1/x", "--allow host-namespaces"),
    ],
)
def test_other_ways_into_a_node_are_refused(cluster, words, complaint):
    assert complaint in cluster.bob.docker(*words.split(), status=1).stderr


def test_a_networks_name_that_another_has_taken_since_is_not_joined(cluster):
    bob = cluster.bob
    bob.docker("network", "create", "later")
    bob.docker("create", "--name=lurker", "--network=later", "busybox")
    bob.docker("network", "rm", "later")
    cluster.ann.docker("network", "create", "later")
    assert "network later not found" in bob.docker("start", "lurker", status=1).stderr


def test_an_affinity_does_not_find_anothers_container(cluster):
    ask = ("run", "--dry-run", "--affinity=container==pg", "busybox")
    assert "would start" in cluster.ann.stower(*ask).stdout
    assert "would wait" in cluster.bob.stower(*ask).stdout


def test_a_user_can_clear_away_what_they_have_left(cluster):
    dora = cluster.add_user("dora")
    before = cluster.docker("images", "-q").stdout, cluster.docker("volume", "ls").stdout
    for number in range(2):
        dora.docker("build", "-t", "doras", "-", input=f"FROM busybox\nENV DORA={number}")
    dora.docker("run", "--name=left", "-v", "/anonymous", "doras", "true")
    dora.docker("rm", "left")
    until(lambda: dora.docker("volume", "ls", "-q").stdout)
    for spared in ("until=1h", "label=none"):
        assert "doras" not in dora.docker("image", "prune", "-af", "--filter", spared).stdout
    dora.docker("system", "prune", "--all", "--volumes", "--force")
    assert (cluster.docker("images", "-q").stdout, cluster.docker("volume", "ls").stdout) == before


def test_compose_and_docker_py_work_for_an_ordinary_user(cluster, tmp_path, monkeypatch):
    service = {"image": "busybox", "command": "echo composed", "volumes": ["data:/data"]}
    project = {"services": {"one": service}, "volumes": {"data": None}}
    (tmp_path / "compose.yaml").write_text(json.dumps(project))
    compose = [tool("docker-compose"), "--project-directory", tmp_path, "-p", "app"]
    assert "composed" in run(*compose, "up", env=cluster.ann.env).stdout
    run(*compose, "down", "-v", env=cluster.ann.env)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.closing(docker.from_env(environment=cluster.ann.env)) as client:
        assert client.containers.get("pg").exec_run("echo hi").output == b"hi\n"


def docker_as_nobody(cluster):
    ids = (f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
    docker = ("/usr/bin/docker", f"--host=unix://{cluster.public}/docker.sock")
    return ["setpriv", *ids, "env", "-i", "HOME=/nonexistent", *docker]


def test_on_a_unix_socket_the_user_is_the_peers(cluster):
    docker = docker_as_nobody(cluster)
    run(*docker, "create", "--name=local", "busybox")
    assert run(*docker, "ps", "-a", "--format={{.Names}}").stdout == "local\n"
    assert cluster.inspect("local")["Stower"]["User"] == "nobody"
    assert "is not yours" in run(*docker, "rmi", "busybox", status=1).stderr


def test_a_reload_changes_rights_and_cuts_the_streams_of_a_former_operator(cluster):
    docker, file = docker_as_nobody(cluster), cluster.folder / "stower.toml"
    settings = file.read_text()
    file.write_text(f"{settings}\n[framework]\noperators = ['nobody']\nallow = ['devices']\n")
    cluster.api.call("POST", "/stower/v1/reload")
    assert cluster.bob.api.call("GET", "/stower/v1/whoami")["permissions"] == ["devices"]
    events = cluster.background(*docker, "events", "--since=1h", "--format={{.Actor.Attributes}}")
    assert any("pg" in line for line in events.stdout)
    file.write_text(settings)
    cluster.api.call("POST", "/stower/v1/reload")
    events.communicate(timeout=30)
    assert cluster.bob.api.call("GET", "/stower/v1/whoami")["permissions"] == []
    assert "pg" not in run(*docker, "ps", "-a", "--format={{.Names}}").stdout


def test_one_users_flood_does_not_lock_out_another(cluster):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as held:

        def hold(api, count):
            for _ in range(count):
                held.callback(api.open("GET", "/events").connection.close)

        hold(cluster.api, MAX_CONNECTIONS - 200)  # Quicker than TLS.
        with pytest.raises(ApiError, match="busy: bob has 100 connections open"):
            hold(cluster.bob.api, 200)
        assert "pg" in cluster.ann.docker("ps").stdout
    until(lambda: cluster.bob.docker("ps", status=None).returncode == 0)


def test_a_secret_shows_nowhere_but_to_its_owner(cluster, registries):
    ann, bob = cluster.ann, cluster.bob
    secret = ["-e", f"KEY={SECRET}"]
    errors = [
        ann.docker("run", *secret, "busybox", "no-such-command", status=127),
        ann.docker("run", *secret, "--cpus=99", "busybox", status=125),
        ann.docker("exec", *secret, "pg", "no-such-command", status=None),
        ann.docker(
            "login", "-u", "ann", "--password-stdin", "localhost:5001", input=SECRET, status=1
        ),
        ann.docker(
            "build",
            "--build-arg",
            f"KEY={SECRET}",
            "-",
            input="FROM busybox\nARG KEY\nRUN false",
            status=1,
        ),
    ]
    ann.stower("run", "-d", "--name=waits", "--cpus=4", *secret, "busybox")
    assert SECRET in ann.docker("inspect", "pg").stdout
    shown = [
        *errors,
        cluster.docker("events", "--since=1", "--until=0s"),
        *(cluster.stower(command, "--format=json") for command in ("nodes", "queue", "offers")),
        cluster.stower("why", "waits"),
        bob.docker("ps", "-a", "--no-trunc"),
        bob.docker("inspect", "pg", status=1),
    ]
    files = [
        *cluster.folder.glob("logs/*"),
        cluster.folder / "audit.log",
        f"{cluster.public}/recording",
    ]
    texts = [
        *(each.stdout + each.stderr for each in shown),
        *(run("cat", path).stdout for path in files),
    ]
    assert [text[:200] for text in texts if SECRET in text] == []
    ann.docker("rm", "-f", "waits")


def test_the_audit_log_says_who_did_what(cluster):
    cluster.bob.docker("rm", "-f", "pg", status=None)
    made = cluster.bob.docker("create", "--name=audited", "busybox").stdout
    entries = list(map(json.loads, (cluster.folder / "audit.log").read_text().splitlines()))
    assert [(e["user"], e["action"], e["status"], e["subjects"]) for e in entries[-2:]] == [
        ("bob", "DELETE /containers/pg", 404, []),
        ("bob", "POST /containers/create", 201, [f"audited.{made[:12]}"]),
    ]
    assert [e["name"] for e in entries if e["action"] == "grant user"][:3] == ["ann", "bob", "carl"]
    cluster.carl.docker("create", "--cap-add=NET_ADMIN", "busybox")
    cluster.bob.docker("create", "--cap-add=NET_ADMIN", "busybox", status=1)
    granted, refused = map(json.loads, (cluster.folder / "audit.log").read_text().splitlines()[-2:])
    assert (granted["image"], granted["permitted"]) == ("busybox", ["--cap-add"])
    assert "--cap-add needs the operator's permission" in refused["refusal"]


def test_keys_and_state_are_for_their_owner_alone(cluster):
    kept = [cluster.folder, cluster.ann.folder, *cluster.ann.folder.glob("*.pem")]
    for pattern in ("authority", "authority/*", "**/*.db*", "audit.log", "stower.toml", "*.sock"):
        kept += (found := list(cluster.folder.glob(pattern)))
        assert found
    assert [path.name for path in kept if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
