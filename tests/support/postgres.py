"""A real PostgreSQL, started by the test that needs it."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.tools import missing, program, run, until

PASSWORD = "planted-password"


class Postgres:
    def __init__(self, host=None):
        """It listens on a Unix socket, and on TCP too if it is given a host of ours."""
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not found:
            missing("PostgreSQL's server (Debian: postgresql)")
        self._programs, self._host = found[-1].parent, host
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self.prefix = list(host.inside) if host else []
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self.folder, "postgres")
            self.prefix += ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        self._numbers = itertools.count(1)

    def __enter__(self):
        self._run("initdb", "--username=admin", "--auth=trust", "--no-sync")
        data = self.folder / "data"
        (data / "pg_hba.conf").write_text(
            "local all admin trust\nlocal all all scram-sha-256\nhost all all all scram-sha-256\n"
        )
        with (data / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '{self._host.address if self._host else ''}'\n")
            settings.write(f"unix_socket_directories = '{self.folder}'\n")
        self.control("start")
        self.execute("postgres", f"CREATE ROLE stower LOGIN PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *_):
        self.control("stop", "--mode=immediate", status=None)
        shutil.rmtree(self.folder)

    def control(self, *arguments, **options):
        self._run("pg_ctl", "--log", self.folder / "log", *arguments, **options)

    def execute(self, database, statement):
        with psycopg.connect(
            host=str(self.folder), user="admin", dbname=database, autocommit=True
        ) as connection:
            connection.execute(statement)

    def new_database(self, name=None):
        """Return its URL."""
        name = name or f"stower{next(self._numbers)}"
        self.execute("postgres", f"CREATE DATABASE {name} OWNER stower")
        if self._host:
            return f"postgresql://stower:{PASSWORD}@{self._host.address}/{name}"
        return f"postgresql://stower:{PASSWORD}@/{name}?host={self.folder}"

    def _run(self, name, *arguments, **options):
        command = [self._programs / name, "--pgdata", self.folder / "data", *arguments]
        run(*self.prefix, *command, cwd=self.folder, **options)


class PgBouncer:
    """A pooler in transaction mode, in front of a server. All its clients share one session."""

    def __init__(self, server):
        self._server, self._program = server, program("pgbouncer")

    def __enter__(self):
        folder = self._server.folder
        (folder / "users").write_text(f'"stower" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={folder}\n"
            f"[pgbouncer]\nunix_socket_dir = {folder}\nlisten_port = 6432\n"
            f"auth_type = scram-sha-256\nauth_file = {folder}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        command = [*self._server.prefix, self._program, "--quiet", folder / "pgbouncer.ini"]
        self._process = subprocess.Popen(command, cwd=folder)
        # The port only names the Unix socket. Nothing listens on TCP.
        until(lambda: self._process.poll() is not None or (folder / ".s.PGSQL.6432").exists())
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def new_database(self, name=None):
        return f"{self._server.new_database(name)}&port=6432"
