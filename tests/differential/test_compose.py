"""A Compose project from `up` to `down`."""

import tempfile
from pathlib import Path

from tests.support.tools import environment, run, tool

PROJECT = """
services:
  db:
    image: busybox
    init: true
    cpus: 1
    command: sh -c "echo stored > /data/index.html; echo db is up; httpd -f -h /data"
    volumes: ["data:/data"]
    networks: [back]
    healthcheck: {test: "wget -q -O /dev/null 127.0.0.1", interval: 200ms}
  web:
    image: busybox
    init: true
    cpus: 0.5
    command: sh -c "wget -q -O - db; sleep 99"
    environment: {GREETING: "${GREETING}"}
    ports: ["127.0.0.1:8080:80"]
    networks: [back, front]
    depends_on: {db: {condition: service_healthy}}
networks: {back: {}, front: {}}
volumes: {data: {}}
"""
STEPS = [
    "up -d --wait",
    "ps --format {{.Name}}|{{.Service}}|{{.State}}|{{.Health}}|{{.Ports}}",
    "exec -T web wget -q -O - db",
    "logs db",
    "port web 80",
    "up -d --wait",
    "run --rm -T web echo once",
    "restart db",
    "up -d --wait --force-recreate web",
    "exec -T web wget -q -O - demo-db-1",
    "stop",
    "ps -a --format {{.Name}}|{{.State}}",
    "down -v",
    "ps -a -q",
]


def test_a_project(on_both):
    compose = tool("docker-compose")

    def outcome(address):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "compose.yaml").write_text(PROJECT)
            env = environment(DOCKER_HOST=address, DOCKER_CONFIG=folder, GREETING="hi")
            results = [run(compose, "-p", "demo", *s.split(), env=env, cwd=folder) for s in STEPS]
            left = [
                run("docker", kind, "ls", "-q", "-f", "name=demo", env=env)
                for kind in ("network", "volume")
            ]
        return [result.stdout for result in results + left]

    plain, ours = on_both(outcome)
    assert ours == plain
    assert ours[STEPS.index("exec -T web wget -q -O - db")] == "stored\n"
