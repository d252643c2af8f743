"""Our answers, against the API's specification and against the fields that an engine gives."""

import contextlib
import re
import signal

import docker
import pytest

from stower.common.http.exchange import Request
from stower.common.http.router import Router
from stower.framework.api import routes
from tests.differential.test_docker_py import without
from tests.support import engine, specification
from tests.support.tools import until

# The specification makes these optional, and they describe one engine's machine or image store.
OPTIONAL = {"ImageManifestDescriptor", "Containerd", "FirewallBackend", "DiscoveredDevices"}
# The keys of these maps are data.
MAPS = {"Runtimes", "IndexConfigs", "Details", "Attributes", "Labels"}
MOUNTS = {
    "Binds": ["vol:/v", "/tmp:/t:ro"],
    "Mounts": [
        {"Type": "volume", "Source": "other", "Target": "/o", "ReadOnly": True},
        {"Type": "tmpfs", "Target": "/f"},
    ],
}
BOX = {
    "Image": "busybox",
    "Cmd": ["sleep", "99"],
    "Volumes": {"/anonymous": {}, "/v": {}},
    "HostConfig": MOUNTS | {"NetworkMode": "net"},
    "NetworkingConfig": {"EndpointsConfig": {"net": {"Aliases": ["alias"]}}},
}


class Client:
    def __init__(self, address):
        self.session = docker.APIClient(address, version=specification.VERSION)

    def send(self, route, subject="", body=None, **query):
        method, path = re.sub("{.*?}", subject, route).split()
        url = f"{self.session.base_url}/v{specification.VERSION}{path}"
        return self.session.request(method, url, json=body, params=query, timeout=30)

    def call(self, route, subject="", body=None, **query):
        response = self.send(route, subject, body, **query)
        assert response.ok, response.text
        return response.json() if response.content else None


@pytest.fixture
def clients(addresses):
    found = [Client(each) for each in addresses]
    yield found
    for client, address in zip(found, addresses, strict=True):
        client.session.close()
        engine.clear(address)


def lacking(ours, theirs, path="$"):
    """Yield the fields of an engine's answer that ours lacks."""
    if path.endswith(".Containers") and isinstance(theirs, dict):  # Its keys are ids.
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list) and theirs and isinstance(ours, list):
        for item in ours:  # An item may be like any of the engine's.
            yield from min((list(lacking(item, each, f"{path}[]")) for each in theirs), key=len)
    elif isinstance(theirs, dict):
        for name in theirs.keys() - OPTIONAL:
            if name not in (ours or {}):
                yield f"{path}.{name}"
            elif name not in MAPS:
                yield from lacking(ours[name], theirs[name], f"{path}.{name}")


def check(route, ours, theirs, status=200):
    allowed = specification.violations(route, status, theirs)
    assert specification.violations(route, status, ours) - allowed == set(), route
    assert sorted(lacking(ours, theirs)) == [], route


def check_both(clients, route, subject="", body=None, **query):
    theirs, ours = (each.send(route, subject, body, **query) for each in clients)
    assert theirs.ok and ours.status_code == theirs.status_code, (theirs.text, ours.text)
    if "schema" in specification.answer_of(route, ours.status_code):
        check(route, ours.json(), theirs.json(), ours.status_code)
        return ours.json(), theirs.json()
    return None


def test_the_system(clients):
    theirs, ours = (each.send("GET /_ping").headers for each in clients)
    promised = specification.answer_of("GET /_ping", 200)["headers"]
    assert [name for name in {*theirs, *promised} - {"Date"} if name not in ours] == []
    version, _ = check_both(clients, "GET /version")
    assert specification.promised("SystemVersion") - set(version) == set()
    info, plain = check_both(clients, "GET /info")
    assert specification.promised("SystemInfo") - set(info) - OPTIONAL == set()
    for name in ("SecurityOptions", "CgroupVersion", "DefaultRuntime", "Swarm", "Debug"):
        assert info[name] == plain[name]
    assert set(info["Runtimes"]) == set(plain["Runtimes"])


def test_every_answer_from_create_to_prune(clients):
    def check_lists():
        check_both(clients, "GET /containers/{id}/json", "cx", size=1)
        check_both(clients, "GET /containers/{id}/stats", "cx", **{"stream": 0, "one-shot": 1})
        check_both(clients, "GET /containers/json", all=1)
        check_both(clients, "GET /networks/{id}", "net")
        check_both(clients, "GET /networks")
        assert all(each.send("GET //networks").ok for each in clients)
        check_both(clients, "GET /volumes/{name}", "vol")
        check_both(clients, "GET /volumes")
        check_both(clients, "GET /system/df")

    check_both(clients, "POST /networks/create", body={"Name": "net"})
    check_both(clients, "POST /volumes/create", body={"Name": "vol"})
    check_both(clients, "POST /containers/create", body=BOX, name="cx")
    check_lists()
    check_both(clients, "POST /containers/{id}/start", "cx")
    check_lists()
    check_both(clients, "GET /containers/{id}/top", "cx")
    check_both(clients, "POST /containers/{id}/update", "cx", {"CpuShares": 512})
    made = check_both(clients, "POST /containers/{id}/exec", "cx", {"Cmd": ["true"]})
    pairs = zip(reversed(clients), made, strict=True)
    check("GET /exec/{id}/json", *(c.call("GET /exec/{id}/json", e["Id"]) for c, e in pairs))
    check_both(clients, "POST /containers/{id}/kill", "cx")
    check_both(clients, "POST /containers/{id}/wait", "cx")
    check_both(clients, "POST /commit", body={}, container="cx", repo="made")
    check_both(clients, "GET /images/json")
    check_both(clients, "GET /images/{name}/json", "made")
    check_both(clients, "GET /images/{name}/history", "made")
    check_both(clients, "DELETE /images/{name}", "made")
    for kind in ("containers", "networks", "volumes", "images", "build"):
        check_both(clients, f"POST /{kind}/prune")


def test_events(clients):
    def first_events(client):
        with contextlib.closing(client.session.events(decode=True)) as stream:
            client.call("POST /networks/create", body={"Name": "net"})
            client.call("POST /volumes/create", body={"Name": "vol"})
            client.call("POST /images/{name}/tag", "busybox", repo="other")
            client.call("POST /containers/create", body={"Image": "busybox"})
            found = {}
            while len(found) < 4:
                found.setdefault((event := next(stream))["Type"], event)
            return found

    theirs, ours = map(first_events, clients)
    for kind in theirs:
        check("GET /events", ours[kind], theirs[kind])


def test_mounts_and_aliases_are_an_engines_before_the_first_start(clients):
    def attachments(client):
        client.call("POST /networks/create", body={"Name": "net"})
        client.call("POST /containers/create", body=BOX, name="cx")
        found = client.call("GET /containers/{id}/json", "cx")
        mounts = {each["Destination"]: (each["Type"], each["RW"]) for each in found["Mounts"]}
        names = {each.get("Name") for each in found["Mounts"]} & {"vol", "other"}
        listed = client.call("GET /containers/json", all=1, filters='{"volume": ["/o"]}')
        endpoint = without(found["NetworkSettings"]["Networks"]["net"], "NetworkID")
        return mounts, names, endpoint, len(listed)

    theirs, ours = map(attachments, clients)
    assert ours == theirs


def test_containers_that_no_engine_describes(clients, cluster):
    """One is queued, one is a plain process, and one is on a node that does not answer."""
    plain, stower = clients
    box = {"Image": "busybox", "Cmd": ["sleep", "99"]}
    on_n1 = {"Labels": {"stower.constraint": "node==n1"}}
    for name in ("idle", "cx"):
        plain.call("POST /containers/create", body=box, name=name)
    plain.call("POST /containers/{id}/start", "cx")
    for name, body in {
        "cx": box | on_n1,
        "queued": box | on_n1 | {"HostConfig": {"NanoCpus": 2 * 10**9}},
        "process": box | {"Image": "host", "Labels": {"stower.constraint": "node==n2"}},
    }.items():
        stower.call("POST /containers/create", body=body, name=name)
        stower.call("POST /containers/{id}/start", name)
    until(lambda: cluster.state("process") == cluster.state("cx") == "running")
    assert cluster.inspect("queued")["Stower"]["Phase"] == "queued"

    def check_against(route, ours, theirs, **query):
        found = plain.call(route, theirs, **query)
        if ours == "process" and "NetworkSettings" in found:
            found["NetworkSettings"]["Networks"] = {}
        check(route, stower.call(route, ours, **query), found)

    for name in ("queued", "process"):
        check_against("GET /containers/{id}/json", name, "idle")
        check_against("GET /containers/{id}/stats", name, "idle", **{"stream": 0, "one-shot": 1})
    check_against(
        "GET /exec/{id}/json",
        stower.call("POST /containers/{id}/exec", "process", {"Cmd": ["true"]})["Id"],
        plain.call("POST /containers/{id}/exec", "cx", {"Cmd": ["true"]})["Id"],
    )
    listed = stower.call("GET /containers/json", all=1)
    assert specification.violations("GET /containers/json", 200, listed) == set()
    cluster.signal("n1", signal.SIGSTOP)
    try:
        check_against("GET /containers/{id}/json", "cx", "cx")
    finally:
        cluster.signal("n1", signal.SIGCONT)


# An engine would act on these. We refuse them by name.
REFUSED = ("/swarm/init", "/swarm/join", "/plugins/privileges", "/plugins/pull", "/plugins/create")


def test_routes_that_are_not_served_answer_as_an_engine_with_the_feature_off(clients):
    router = Router(routes.FOR_USERS, None)
    unserved = [
        f"{method} {path}"
        for method, path in specification.routes()
        if not router.find(Request(method, re.sub("{.*?}", "x", path)))[0]
    ]
    assert len(unserved) > 30
    others = ["GET /nothing", "PUT /info", "OPTIONS /info", "POST /build/cancel"]
    checkpoints = ["GET /containers/x/checkpoints", "DELETE /containers/x/checkpoints/y"]
    for route in (*unserved, *others, *checkpoints):
        if route.endswith(REFUSED):
            refusal = clients[1].send(route)
            assert refusal.status_code == 501 and "Stower does not support" in refusal.text
            continue
        body = [] if route.endswith(("/upgrade", "/set")) else {}
        if route.endswith("/upgrade"):  # An engine would first read the name of a registry.
            assert clients[1].send(route, "x", body).status_code == 404
            continue
        query = {"version": 1, "timeout": 1, "stdout": 1, "id": "x"}
        answers = (each.send(route, "x", body, **query) for each in clients)
        theirs, ours = ((each.status_code, each.text[:40].strip()) for each in answers)
        assert ours == theirs, route


@pytest.mark.parametrize("name", ["my net", "a:b+c@d", "-é", "a#b?c%d"])
def test_a_network_may_have_any_name_that_an_engine_takes(clients, name):
    for client in (each.session for each in clients):
        network = client.create_network(name)["Id"]
        host = client.create_host_config(network_mode=name)
        client.start(made := client.create_container("busybox", "true", host_config=host))
        assert client.wait(made)["StatusCode"] == 0
        assert list(client.inspect_container(made)["NetworkSettings"]["Networks"]) == [name]
        assert client.inspect_network(network)["Name"] == name
        client.remove_container(made)
        client.remove_network(network)


def test_options_that_an_engine_takes(clients):
    body = {
        "Image": "busybox",
        "Cmd": "true",
        "Labels": {"unset": None},
        "StopSignal": "RTMIN+3",
        "memory": 64 << 20,
        "HostConfig": {"CpuCount": 1, "CpuPercent": 5, "PortBindings": {"80/tcp": [None]}},
    }
    for client in clients:
        warnings = client.call("POST /containers/create", body=body, name="cx")["Warnings"]
        found = client.call("GET /containers/{id}/json", "cx")
        assert (found["Config"]["Labels"], found["Config"]["Cmd"]) == ({"unset": ""}, ["true"])
        client.call("POST /containers/{id}/start", "cx")
        assert client.call("POST /containers/{id}/wait", "cx")["StatusCode"] == 0
    assert [each.split()[0] for each in warnings] == ["memory", "--cpu-count", "--cpu-percent"]
    assert found["Stower"]["Reserved"]["memory"] == 64 << 20


def test_an_update_may_hold_options_that_cannot_change(clients):
    for client in clients:
        client.call("POST /containers/create", body={"Image": "busybox"}, name="cx")
        body = {"CpuShares": 512, "ShmSize": 1 << 20}
        answer = client.call("POST /containers/{id}/update", "cx", body)
        host = client.call("GET /containers/{id}/json", "cx")["HostConfig"]
        assert host["CpuShares"] == 512 and host["ShmSize"] != 1 << 20
    assert answer["Warnings"] == ["ShmSize cannot be changed, and stays as it is"]
