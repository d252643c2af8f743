"""Every route and every RPC, for each kind of caller. One that is in no table here fails."""

import contextlib
import http.client
import json
import sqlite3
import ssl
import time

import grpc
import pytest

from stower.common.docker.names import engine_name, private_image
from stower.common.model import protocol
from stower.common.model.resources import Resources
from stower.common.rpc import channels, wire
from stower.common.trust.authority import Authority
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Role
from stower.framework.api import routes
from stower.proto import stower_pb2
from tests.support.archives import archive_of
from tests.support.secured import Secured
from tests.support.tools import until

# Everything of Ann's has this in its name. She has these, which the tables refer to.
MARK = "annsown"
BOX, ARRAY, NETWORK, VOLUME, IMAGE = (
    f"{MARK}-{each}" for each in ("box", "array", "net", "vol", "image")
)
SEEN, HIDDEN, DENIED = "answered with nothing of hers", 404, 403
HIS_OWN = "makes a thing of his own by her name"
JOIN = {"Container": BOX}

# By route: what another user gets who aims it at Ann's things, and the query and body for that.
RULES = {
    **dict.fromkeys(["GET /_ping", "HEAD /_ping", "GET /version", "GET /info"], (SEEN,)),
    **dict.fromkeys(["GET /healthz", "GET /readyz", "GET /dashboard/"], (SEEN,)),
    **{
        f"GET /dashboard/api/{name}": (SEEN,)
        for name in ("summary", "nodes", "gpus", "timeline", "queue", "containers", "arrays")
    },
    **{
        f"GET /dashboard/{path}": (HIDDEN,)
        for path in ("{}", "api/containers/{}", "api/containers/{}/logs", "api/arrays/{}")
    },
    "GET /system/df": (SEEN,),
    "GET /events": (SEEN, "since=1&until={now}"),
    "GET /containers/json": (SEEN, "all=1"),
    "POST /containers/create": (HIS_OWN, f"name={BOX}", {"Image": "busybox"}),
    "POST /containers/prune": (SEEN,),
    "POST /images/prune": (SEEN, 'filters={{"dangling":["false"]}}'),
    "POST /build/prune": (SEEN,),
    "DELETE /containers/{}/checkpoints/{}": (501,),
    "DELETE /containers/{}": (HIDDEN, "force=1"),
    **{
        route.replace(" ", " /containers/{}/"): (
            HIDDEN,
            "stdout=1&name=x&path=/&h=1&w=1&stream=0&t=0",
            {},
        )
        for route in (
            "POST start, POST wait, POST attach, GET json, GET logs, POST stop, POST restart, "
            "POST kill, POST rename, POST update, POST resize, GET stats, GET top, POST pause, "
            "POST unpause, GET changes, GET export, HEAD archive, GET archive, PUT archive, "
            "POST exec"
        ).split(", ")
    },
    **dict.fromkeys(
        ["POST /exec/{}/start", "POST /exec/{}/resize", "GET /exec/{}/json"], (HIDDEN,)
    ),
    "POST /commit": (HIDDEN, f"container={BOX}"),
    **dict.fromkeys(["GET /images/json", "GET /stower/v1/images"], (SEEN,)),
    **dict.fromkeys(
        ["GET /images/{}/json", "GET /images/{}/history", "GET /images/{}/get"], (HIDDEN,)
    ),
    **dict.fromkeys(
        ["PUT /stower/v1/images/{}/users", "DELETE /stower/v1/images/{}/users"], (HIDDEN,)
    ),
    "POST /stower/v1/images/{}/publish": (DENIED,),
    "GET /images/get": (HIDDEN, "names={image}"),
    "POST /images/{}/tag": (HIDDEN, "repo=stolen"),
    "DELETE /images/{}": (HIDDEN, "force=1"),
    "POST /images/create": (HIS_OWN, f"fromSrc=-&repo={IMAGE}", "an archive"),
    "POST /images/load": (HIS_OWN, "", "her image"),
    "POST /build": (HIS_OWN, f"t={IMAGE}", "an archive"),
    # These need an upgraded connection. test_buildkit.py has the rules for the calls inside it.
    **dict.fromkeys(["POST /grpc", "POST /session"], (400,)),
    # These go to a registry, with the caller's own credentials. The engine can reach none.
    "GET /images/search": (400, "term=localhost:1/x"),
    "POST /auth": (500, "", {"username": "x", "password": "x", "serveraddress": "localhost:1"}),
    "GET /distribution/{}/json": (500,),
    "POST /images/{}/push": (200,),
    **dict.fromkeys(
        ["GET /networks", "GET /networks/", "POST /networks/prune", "GET /volumes"], (SEEN,)
    ),
    "POST /volumes/prune": (SEEN, 'filters={{"all":["true"]}}'),
    **dict.fromkeys(
        ["GET /networks/{}", "DELETE /networks/{}", "GET /volumes/{}", "DELETE /volumes/{}"],
        (HIDDEN,),
    ),
    "POST /networks/create": (HIS_OWN, "", {"Name": NETWORK}),
    "POST /volumes/create": (HIS_OWN, "", {"Name": VOLUME}),
    "POST /networks/{}/connect": (HIDDEN, "", {"Container": "bobs"}),
    "POST /networks/{}/disconnect": (HIDDEN, "", JOIN),
    **{
        f"GET /stower/v1/{name}": (SEEN,)
        for name in ("nodes", "shares", "arrays", "sites", "volumes", "history")
    },
    "GET /stower/v1/usage": (SEEN, "by=user,project"),
    "POST /stower/v1/certificate": (SEEN,),
    "GET /stower/v1/whoami": (SEEN,),
    "GET /stower/v1/uploads": (SEEN,),
    "POST /stower/v1/uploads": (400,),  # test_uploads.py aims a real upload at another user's.
    "PUT /stower/v1/uploads/{}": (HIDDEN,),
    "GET /stower/v1/users": (DENIED,),
    "POST /stower/v1/preview": (
        SEEN,
        "",
        {"Image": "busybox", "HostConfig": {"NanoCpus": 2 * 10**9}},
    ),
    "GET /stower/v1/why/{}": (HIDDEN,),
    "GET /stower/v1/events": (SEEN, "since=1&until={now}"),
    "POST /stower/v1/logs/{}": (HIDDEN, "stdout=1", {}),
    "GET /stower/v1/jobs/{}": (HIDDEN,),
    **{f"POST /stower/v1/{verb}/{{}}": (HIDDEN,) for verb in ("retry", "suspend", "resume")},
    "POST /stower/v1/update/{}": (HIDDEN, "", {"priority": "-1"}),
    "GET /stower/v1/reservations": (SEEN,),
    "GET /stower/v1/containers": (SEEN, "all=1"),
    "GET /stower/v1/queue": (SEEN, "all=1"),
    **dict.fromkeys(["GET /stower/v1/top", "GET /stower/v1/gpus"], (SEEN,)),
    "GET /stower/v1/forward/{}": (HIDDEN,),
    "POST /stower/v1/forward/{}": (HIDDEN, "port=80"),
    "POST /stower/v1/arrays": (HIS_OWN, f"name={ARRAY}&count=1", {"Image": "busybox"}),
    **{
        route.replace(" ", " /stower/v1/arrays/{}"): (HIDDEN,)
        for route in ("GET ", "DELETE ", "POST /wait", "POST /stop", "POST /kill")
    },
    **dict.fromkeys(
        [
            "PUT /stower/v1/reservations/{}",
            "DELETE /stower/v1/reservations/{}",
            "PUT /stower/v1/nodes/{}/drain",
            "DELETE /stower/v1/nodes/{}/drain",
            "DELETE /stower/v1/nodes/{}",
            "GET /metrics",
            "POST /stower/v1/reload",
            "GET /stower/v1/clocks",
            "DELETE /stower/v1/gpus/{}/fault",
            "GET /stower/v1/offers",
            "GET /stower/v1/pool",
            "PUT /stower/v1/pool/{}/hold",
            "DELETE /stower/v1/pool/{}/hold",
            "POST /stower/v1/volumes/{}/release",
        ],
        (DENIED,),
    ),
    "POST /stower/v1/revocations": (DENIED, "kind=user&name=ann"),
}
# By RPC: who may call it.
CALLERS = {
    "Framework": {"framework"},
    "Open": {"framework"},
    "Executor": {"node"},
    "Serve": {"node"},
    "Certify": {"node", "framework", "token"},
}
UNHEARD = ("none", "expired", "foreign")  # TLS itself refuses these.


@pytest.fixture(scope="module")
def cluster(both_engines, tmp_path_factory):
    with Secured(f"name=n1,cpus=2,engine={both_engines[0].address}") as cluster:
        ann, bob = cluster.add_user("ann"), cluster.add_user("bob")
        ann.docker("network", "create", NETWORK)
        ann.docker(
            "run",
            "-d",
            "--name",
            BOX,
            "--network",
            NETWORK,
            "-v",
            f"{VOLUME}:/v",
            "busybox",
            "sleep",
            "999",
        )
        ann.docker("commit", BOX, IMAGE)
        ann.docker("create", "--name", f"{MARK}-idle", "busybox")
        ann.docker("network", "create", f"{MARK}-unused")
        ann.docker("volume", "create", f"{MARK}-unused")
        ann.stower("run", "-d", "--name", ARRAY, "--count=2", "--cpus=2", "busybox", "true")
        bob.docker(
            "run", "-d", "--name=bobs", "-l", "stower.time-limit=1h", "busybox", "sleep", "999"
        )
        cluster.exec_id = ann.api.call("POST", f"/containers/{BOX}/exec", {"Cmd": ["true"]})["Id"]
        cluster.archive = archive_of({"Dockerfile": "FROM busybox"})
        cluster.her_image = ann.docker("save", IMAGE, text=False).stdout
        elsewhere = tmp_path_factory.mktemp("elsewhere")
        Authority.create(elsewhere)
        cluster.people = {"ann": ann, "user": bob, "none": None}
        for role in (Role.OPERATOR, Role.NODE, Role.FRAMEWORK, Role.TOKEN):
            cluster.people[role.value] = cluster.grant(role, f"a-{role.value}")
        # Each is of a role that would otherwise be let in.
        for role in (Role.OPERATOR, Role.NODE, Role.FRAMEWORK):
            cluster.people["expired", role] = cluster.grant(role, "old", age=7200)
            cluster.people["foreign", role] = cluster.grant(role, "alien", authority=elsewhere)
            cluster.people["revoked", role] = cluster.grant(role, "outcast", age=1)
            cluster.stower("revoke", "user" if role is Role.OPERATOR else role.value, "outcast")
        yield cluster
        cluster.clear()
    both_engines[0].clear()


@contextlib.contextmanager
def nothing_changes(cluster, engine):
    def state():
        found = [
            engine.docker(*words).stdout
            for words in (
                ["ps", "-a", "--format={{.ID}} {{.State}}"],
                ["images", "-q"],
                ["volume", "ls"],
                ["network", "ls"],
            )
        ]
        for name in ("framework", "master"):
            with contextlib.closing(sqlite3.connect(cluster.folder / f"{name}.db")) as database:
                found.append(
                    database.execute("SELECT * FROM records WHERE kind != 'store'").fetchall()
                )
        return found

    before = state()
    yield
    assert state() == before


def connect(cluster, person):
    context = ssl.create_default_context(cafile=cluster.folder / "authority/ca.pem")
    if person is not None:
        context.load_cert_chain(person.folder / "cert.pem", person.folder / "key.pem")
    return http.client.HTTPSConnection("127.0.0.1", cluster.port, context=context, timeout=30)


def spellings(cluster):
    """Yield each way to write the names of Ann's things: as she does, and as others might try."""
    plain = {"/images": IMAGE, "/networks": NETWORK, "/volumes": VOLUME, "/arrays": ARRAY, "": BOX}
    yield plain
    yield {kind: f"ann/{name}" for kind, name in plain.items()}
    yield plain | {
        "/images": private_image("ann", IMAGE),
        "/networks": engine_name("ann", NETWORK),
        "/volumes": engine_name("ann", VOLUME),
        "": cluster.inspect(f"ann/{BOX}")["Stower"]["NameOnNode"],
    }
    yield plain | {
        "/images": cluster.people["ann"].api.call("GET", f"/images/{IMAGE}/json")["Id"][7:19],
        "/networks": cluster.api.call("GET", f"/networks/ann/{NETWORK}")["Id"],
        "": cluster.inspect(f"ann/{BOX}")["Id"],
    }


def ask(cluster, person, route, names=None):
    _, query, body = RULES[route] + (None, "", None)[len(RULES[route]) :]
    method, path = route.split()
    things = {
        "/exec": cluster.exec_id,
        "/push": "localhost:1/x",
        "/distribution": "localhost:1/x",
        "/nodes": "n1",
        "/gpus": "n1",
        "/retry": (names := names or next(spellings(cluster)))["/arrays"],
        **names,
    }
    is_container = path.startswith("/containers")
    hers = names[""] if is_container else next(things[each] for each in things if each in path)
    archives = {"her image": cluster.her_image, "an archive": cluster.archive}
    data = archives[body] if isinstance(body, str) else json.dumps(body)
    query = query.format(now=int(time.time()), image=names["/images"])
    target = f"{path.replace('{}', hers)}?{query}"
    with contextlib.closing(connect(cluster, person)) as connection:
        with contextlib.suppress(BrokenPipeError):
            connection.request(method, target, data, {"X-Registry-Auth": "e30="})
        response = connection.getresponse()
        return response.status, response.read()


def test_every_route_and_rpc_has_a_rule():
    assert set(RULES) == {*routes.FOR_USERS, *routes.FOR_OPERATORS}
    assert set(CALLERS) == set(stower_pb2.DESCRIPTOR.services_by_name["Master"].methods_by_name)


def test_another_user_can_neither_see_nor_touch(cluster, both_engines):
    rules = {route: rule[0] for route, rule in RULES.items() if rule[0] != HIS_OWN}
    with nothing_changes(cluster, both_engines[0]):
        for number, names in enumerate(spellings(cluster)):
            found = {}
            for route, expected in rules.items():
                if number == 0 or expected == HIDDEN:
                    status, body = ask(cluster, cluster.people["user"], route, names)
                    clean = status == 200 and MARK.encode() not in body and b'"ann"' not in body
                    found[route] = SEEN if expected == SEEN and clean else status
            assert found == {route: rules[route] for route in found}, names


@pytest.mark.parametrize("who", ["ann", "operator"])
def test_the_owner_and_an_operator_do_see(cluster, who):
    """Or the test above would pass on a cluster that shows nothing to anyone."""
    listings = [
        "/containers/json",
        "/images/json",
        "/system/df",
        "/networks",
        "/volumes",
        "/stower/v1/containers",
        "/stower/v1/queue",
        "/stower/v1/arrays",
    ]
    singles = ["/containers/{}/json", "/networks/{}", "/volumes/{}", "/stower/v1/why/{}"]
    for path in (*listings, *singles, "/stower/v1/arrays/{}"):
        status, body = ask(cluster, cluster.people[who], f"GET {path}")
        assert status == 200 and MARK.encode() in body, path
    until(lambda: MARK.encode() in ask(cluster, cluster.people[who], "GET /events")[1])
    assert ask(cluster, cluster.people[who], "GET /exec/{}/json")[0] == 200
    assert ask(cluster, cluster.people[who], "GET /stower/v1/offers")[0] == (
        403 if who == "ann" else 200
    )


@pytest.mark.parametrize("who", [*UNHEARD, "revoked", "node", "framework", "token"])
def test_no_route_serves_a_caller_who_is_not_a_user(cluster, both_engines, who):
    person = cluster.people.get(who) or cluster.people.get((who, Role.OPERATOR))
    with nothing_changes(cluster, both_engines[0]):
        for route in RULES:
            if who in UNHEARD:
                with pytest.raises((ssl.SSLError, ConnectionError)):
                    ask(cluster, person, route)
            else:
                assert ask(cluster, person, route)[0] == 403, route


def call(cluster, person, method, *messages):
    """The status with which the call ends."""
    authority = (cluster.folder / "authority/ca.pem").read_bytes()
    bundle = Bundle.read(person.folder) if person else (authority,)
    target = f"127.0.0.1:{cluster.master_port}"
    with grpc.secure_channel(
        target, grpc.ssl_channel_credentials(*bundle), channels.channel_options()
    ) as channel:
        stream = channel.stream_stream(f"/{wire.SERVICE}/{method}")(iter(messages), timeout=30)
        with contextlib.suppress(grpc.RpcError):
            list(stream)
        return stream.code(), stream.details() or ""


def registration(name, method):
    if method == "Framework":
        return wire.FRAMEWORK.up.encode([protocol.RegisterFramework(name)])
    hello = protocol.RegisterNode(protocol.Node(name, Resources(1000, 1 << 30), "-"))
    return wire.EXECUTOR.up.encode([hello, protocol.Synced()])


@pytest.mark.parametrize("method", CALLERS)
def test_an_rpc_takes_only_its_own_roles(cluster, both_engines, method):
    codes, role = grpc.StatusCode, Role.FRAMEWORK if "framework" in CALLERS[method] else Role.NODE
    with nothing_changes(cluster, both_engines[0]):
        for who in (*UNHEARD, "revoked"):
            name = {"expired": "old", "foreign": "alien"}.get(who, "outcast")
            code, details = call(
                cluster, cluster.people.get((who, role)), method, *registration(name, method)
            )
            assert code == (codes.UNAVAILABLE if who in UNHEARD else codes.PERMISSION_DENIED), who
        for who in ("user", "operator", "node", "framework", "token"):
            details = call(cluster, cluster.people[who], method)[1]
            assert ("may not call" in details) == (who not in CALLERS[method]), (who, details)


@pytest.mark.parametrize(
    ("who", "method", "messages", "complaint"),
    [
        ("node", "Executor", registration("n1", "Executor"), "may not register as 'n1'"),
        (
            "framework",
            "Framework",
            registration("stower", "Framework"),
            "may not register as 'stower'",
        ),
        *(
            (
                "framework",
                "Framework",
                wire.FRAMEWORK.up.encode([protocol.RegisterFramework("a-framework"), order]),
                "is for operators",
            )
            for order in (
                protocol.Drain("n1"),
                protocol.Forget("n1"),
                protocol.Revoke("node", "n1", 1e10),
            )
        ),
    ],
)
def test_a_certificate_cannot_act_as_another(
    cluster, both_engines, who, method, messages, complaint
):
    with nothing_changes(cluster, both_engines[0]):
        code, details = call(cluster, cluster.people[who], method, *messages)
    assert code == grpc.StatusCode.PERMISSION_DENIED and complaint in details


def things_of(person):
    """Return all that a user has, but for what changes with time alone."""
    call = person.api.call
    return [
        [
            (each["Id"], each["Names"], each["State"])
            for each in call("GET", "/containers/json", all=1)
        ],
        *(call("GET", path) for path in ("/images/json", "/networks", "/volumes")),
        *(call("GET", f"/stower/v1/{name}") for name in ("arrays", "images")),
    ]


def test_a_user_who_chooses_all_her_names_gets_his_own_and_every_route_leaves_hers(cluster):
    ann, twin = cluster.people["ann"], cluster.add_user("twin")
    before = things_of(ann)
    for route in (route for route, rule in RULES.items() if rule[0] == HIS_OWN):
        status, body = ask(cluster, twin, route)
        assert status in (200, 201) and b'"error"' not in body, (route, body)
    for path in ("/containers/{}/json", "/images/{}/json", "/networks/{}", "/stower/v1/arrays/{}"):
        answers = [ask(cluster, person, f"GET {path}") for person in (ann, twin)]
        assert [status for status, _ in answers] == [200, 200] and answers[0] != answers[1], path
    for path in ("/containers/{}/json", "/networks/{}", "/volumes/{}", "/stower/v1/arrays/{}"):
        status, body = ask(cluster, cluster.people["operator"], f"GET {path}")
        assert status == 400 and b"write one of ann/" in body, path
    # What he does from here on is to his own things, so a wait would last and a rename would hide.
    skipped = ("/wait", "/attach", "/rename", "/certificate")
    for route in sorted(RULES, key=lambda each: (each.startswith("DELETE"), "prune" in each)):
        if RULES[route][0] != HIS_OWN and not route.endswith(skipped):
            assert b'"ann"' not in ask(cluster, twin, route)[1], route
    assert things_of(ann) == before
    assert twin.api.call("GET", "/containers/json", all=1) == []
    assert twin.api.call("GET", "/volumes")["Volumes"] == []
