"""python -m tests.data.capture NAME: run this checkout, and keep what it stores in tests/data/NAME.

Run it once in the checkout of each release. It needs root, `dockerd` and PostgreSQL. What it has
written is never edited afterwards, and `tests/shells/test_releases.py` says what must be in it.
"""

import contextlib
import shutil
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

from tests.support.engine import Engine
from tests.support.postgres import Postgres
from tests.support.secured import Secured
from tests.support.tools import run, until

SETTINGS = """
[master]
node_timeout = "5s"
weights = { stower = 2 }

[framework]
user_weights = { ann = 2 }
gpu_quotas = { ann = 1 }
max_priorities = { "*" = 10 }
allow = ["host-mounts"]

[framework.sites.east]
region = "us"
labels = { operator = "acme" }

[framework.flavors.small]
cpus = 0.25
memory = "64m"

[executor]
allow_host = true
engine = "none"

[pool]
provider = "local"
max_machines = 1
idle_limit = "24h"

[pool.types.large]
cpus = 8
memory = "1g"
price = 0.5
"""
SLEEP = "sleep 3600"


class Capture(Secured):
    def up(self, *options):
        with (self.folder / "stower.toml").open("a") as settings:
            settings.write(SETTINGS)
        super().up(*options, "--record", self.folder / "recording.jsonl")


def use(cluster):
    """Leave something in every table."""
    ann = cluster.add_user("ann")
    cluster.add_user("bob")

    def stower(line, who=cluster, **options):
        return who.stower(*line.split(), **options)

    cluster.stower("run", "--name=ended", "busybox", "sh", "-c", "echo hi; exit 3", status=3)
    on_b = "--constraint=node==b"
    script = "echo out; echo err >&2; echo kept > data/file; exit 4"
    cluster.stower(
        "run", "--name=ended-host", on_b, "-v", "files:/data", "host", "sh", "-c", script, status=4
    )
    stower(f"run -d --name=runs-host {on_b} host {SLEEP}")
    cluster.docker("network", "create", "net")
    stower("volumes create vol --size=1g --access=single-writer --constraint=disk==ssd")
    stower(
        "run -d --name=runs --cpus=1 -m 64m --priority=5 --restart=always -e A=é -l team=ml "
        f"--reschedule=on-node-failure --network=net -v vol:/v -p 8080:80 busybox {SLEEP}"
    )
    stower("create --name=idle --gpus=2 --time-limit=1h busybox true")
    stower(f"run -d --name=waits --gpu-share=0.5 --affinity=container==idle busybox {SLEEP}")
    stower(f"run --name=sweep --count=2 {on_b} --flavor=small host true")
    stower(f"run -d --name=train --count=2 --gang=train busybox {SLEEP}")
    stower(f"run -d --name=half --gang=half:2 busybox {SLEEP}")
    stower("run --name=db --count=1 -v data:/data --sticky=data --volume-size=1m busybox true")
    ann.docker("tag", "busybox", "ann/own:1")
    stower(f"run -d --name=anns --preemptible ann/own:1 {SLEEP}", ann)
    stower(f"run -d --name=bought --cpus=8 host {SLEEP}")
    stower("revoke user bob")

    node = cluster.background("stower", *cluster.joining("c", f"--token={cluster.token()}"))
    until(lambda: "c" in cluster.nodes())
    stower("run --rm --constraint=node==c -v left:/data host true")
    until(lambda: cluster.nodes()["c"]["used"]["cpus"] == 0)
    node.terminate()
    until(lambda: cluster.nodes()["c"]["state"] == "unreachable")
    stower("volumes rm -f left")

    node = cluster.background("stower", *cluster.joining("d", f"--token={cluster.token()}"))
    until(lambda: "d" in cluster.nodes())
    node.terminate()
    until(lambda: cluster.nodes()["d"]["state"] == "unreachable")
    stower("forget d")
    stower("drain c")
    running = ("runs", "runs-host", "train-0", "train-1", "anns", "bought")
    until(lambda: all(cluster.state(name) == "running" for name in running))


def dump_sqlite(database):
    with contextlib.closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        lines = [
            f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        schema = connection.execute("SELECT sql FROM sqlite_schema WHERE sql NOT NULL")
        lines += [f"{statement};" for (statement,) in schema]
        query = """
            SELECT quote(kind), quote(key), quote(CAST(value AS TEXT)), upper(typeof(value))
            FROM records ORDER BY rowid
        """
        for kind, key, value, value_type in connection.execute(query):
            lines.append(
                f"INSERT INTO records VALUES ({kind}, {key}, CAST({value} AS {value_type}));"
            )
    return "\n".join(lines) + "\n"


def keep(source, target, patterns, replacements):
    """Copy files without this machine's paths and names. A database becomes SQL, to be legible."""
    for file in sorted({found for each in patterns for found in source.glob(each)}):
        if not file.is_file():
            continue
        copy = target / file.relative_to(source)
        if file.suffix == ".db":
            copy, content = copy.with_suffix(".db.sql"), dump_sqlite(file).encode()
        else:
            content = file.read_bytes()
        for ours, neutral in replacements.items():
            content = content.replace(ours.encode(), neutral.encode())
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)


def dump_postgres(backup):
    """Return the SQL of a database to which `stower migrate` has moved the backup."""
    with Postgres() as server, tempfile.TemporaryDirectory() as scratch:
        folder, url = shutil.copytree(backup, Path(scratch, "copy")), server.new_database()
        run("stower", "migrate", "--dir", folder, "--to", url)
        server.execute("postgres", "ALTER ROLE stower SET bytea_output = 'escape'")
        dump = run("pg_dump", "--inserts", "--no-owner", "--no-comments", url).stdout
    # Comments name the server's version, and lines with a backslash are commands for psql.
    return "".join(
        line for line in dump.splitlines(True) if not line.startswith(("--", "\\", "\n"))
    )


def main(name):
    target = Path(__file__).parent / name
    target.mkdir()
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Engine())
        a = "name=a,cpus=4,memory=4g,gpus=2,disk=10g,site=east,label.disk=ssd,address=10.0.0.1"
        b = "name=b,cpus=2,memory=1g,disk=10g,address=10.0.0.2"
        cluster = stack.enter_context(Capture(f"{a},engine={engine.address}", b))
        use(cluster)
        backup = cluster.folder / "backup"
        cluster.stower("backup", backup)
        replacements = {
            str(engine.folder / "data"): "/var/lib/docker",
            str(engine.folder): "/run",
            str(cluster.folder): "/var/lib/stower",
            cluster.env["PATH"]: "/usr/local/bin:/usr/bin:/bin",
            f'"{socket.gethostname()}"': '"host"',
            f'"{cluster.nodes()["c"]["address"]}"': '"10.0.0.3"',
        }
        stored = ["*.db", "stower.toml", "nodes.json", "recording.jsonl", "pool/*/machine.json"]
        stored += ["nodes/*/executor.db", "nodes/b/host/**/*", "nodes/b/volumes/**/*"]
        keep(cluster.folder, target / "live", stored, replacements)
        keep(backup, target / "backup", ["**/*"], replacements)
        (backup / "postgresql.sql").write_text(dump_postgres(backup))
        keep(backup, target, ["postgresql.sql"], replacements)


if __name__ == "__main__":
    main(*sys.argv[1:])
