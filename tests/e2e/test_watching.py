"""Metrics, health, readiness and logs."""

import json
import re
import signal
import urllib.error
import urllib.request

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import free_port
from tests.support.tools import ROOT, one_line, run, until


def get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.status, error.read().decode()
    except OSError:
        return None, ""


def samples(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_the_frameworks_metrics_are_true_bounded_and_in_the_manual(start_cluster):
    cluster = start_cluster(
        "name=n1,cpus=2,memory=1g", options=[f"--monitor={(port := free_port())}"]
    )
    empty = samples(port)
    cluster.stower("run", "host", "true")
    cluster.stower(
        "run",
        "-d",
        "--name=a",
        "--count=3",
        "--cpus=1",
        "-l",
        "stower.user=ann",
        "host",
        "sleep",
        "600",
    )
    until(
        lambda: (
            samples(port)["stower_used", "cpus"]
            == 2
            == samples(port)["stower_containers", "running"]
        )
    )
    found = samples(port)
    expected = {
        ("stower_ready",): 1,
        ("stower_nodes", "ready"): 1,
        ("stower_capacity", "memory_bytes"): 1 << 30,
        ("stower_containers", "queued"): 1,
        ("stower_container_events_total", "create"): 4,
        ("stower_wait_seconds_count",): 3,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["stower_queue_oldest_seconds",] > 0 < found["process_resident_memory_bytes",]
    assert found.keys() == empty.keys()
    names = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in found if "stower" in name}
    assert all(f"`{name}`" in (ROOT / "docs/watching.md").read_text() for name in names)
    [group] = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    assert (
        set(re.findall(r"stower_\w+", " ".join(rule["expr"] for rule in group["rules"]))) <= names
    )
    assert get(port, "/containers/json")[0] == 404


def test_each_daemon_says_whether_it_is_ready_and_why_not(start_cluster):
    cluster, ports = (
        start_cluster("name=n1"),
        {role: free_port() for role in ("framework", "executor", "master")},
    )
    cluster.stower("down", "--dir", cluster.folder)

    def start(role, *options):
        given = (f"--dir={cluster.folder}", f"--monitor={ports[role]}", "--log-format=JSON")
        return cluster.background("stower", role, *given, *options)

    daemons = [start("framework"), start("executor", "--name=n1", "--engine=none", "--allow-host")]
    for role in ("framework", "executor"):
        until(lambda: get(ports[role], "/readyz") == (503, "the master is unreachable\n"))  # noqa: B023
        assert get(ports[role], "/healthz") == (200, "ok\n")
    daemons.append(start("master"))
    until(lambda: all(get(port, "/readyz")[0] == 200 for port in ports.values()))
    until(lambda: samples(ports["master"])["stower_master_nodes", "connected"] == 1)
    assert samples(ports["executor"])["stower_executor_tasks",] == 0
    for daemon in daemons:
        daemon.send_signal(signal.SIGTERM)
        lines = [json.loads(line) for line in daemon.stderr]
        assert lines and all({"time", "level", "message"} <= set(line) for line in lines)


def test_a_port_that_is_taken_or_wrong_is_named(start_cluster, tmp_path):
    start_cluster("name=n1", options=[f"--monitor={(port := free_port())}"])
    up = ["stower", "up", "-d", f"--dir={tmp_path}/d", "--log-format=json"]
    said = one_line(run(*up, f"--monitor={port}", status=1))
    assert f"framework did not start: cannot listen on 127.0.0.1:{port}" in said
    assert "is not a port" in one_line(run(*up, "--monitor=example", status=2))
