"""A cluster that `stower init` has made, on loopback."""

import time

from stower.common.api.client import Api
from stower.common.trust import certificates
from stower.common.trust.authority import Authority
from stower.common.trust.bundle import Bundle
from stower.common.trust.identity import Identity
from tests.support.cluster import Cluster
from tests.support.serving import free_port
from tests.support.tools import docker_cli, environment, run


class Secured(Cluster):
    def __enter__(self):
        self.port, self.master_port = free_port(), free_port()
        self.tcp = f"tcp://127.0.0.1:{self.port}"
        ports = [f"--port={self.port}", f"--master-port={self.master_port}"]
        self.stower("init", "--dir", self.folder, "--address=127.0.0.1", *ports)
        return super().__enter__()

    def add_user(self, name, *options):
        folder = self.folder / "bundles" / name
        self.stower("user", "add", name, "--dir", self.folder, "--out", folder, *options)
        return Person(self, folder)

    def grant(self, role, name, *, age=0, life=3600, authority=None):
        """A certificate of any kind, as of `age` seconds ago."""
        signer, key, then = (
            Authority(authority or self.folder),
            certificates.new_key(),
            time.time() - age,
        )
        identity = Identity(role, name, then, then, then + life)
        pem = signer.certify(identity, certificates.public_key_of(key))
        folder = self.folder / "bundles" / f"{role.value}-{name}"
        folder.mkdir(parents=True)
        Bundle(Authority(self.folder).certificate, key, pem).write(folder)
        return Person(self, folder)

    def token(self, *options):
        return self.stower("token", "--dir", self.folder, *options).stdout.strip()

    def joining(self, name, *options, folder=None):
        """The command of a node that joins."""
        node = [f"--name={name}", "--cpus=1", "--engine=none", "--allow-host"]
        where = [
            f"--dir={self.folder / 'elsewhere' / (folder or name)}",
            f"--join=127.0.0.1:{self.master_port}",
        ]
        return ["executor", *where, *node, *options]


class Person:
    def __init__(self, cluster, folder):
        self.folder = folder
        self.api = Api(cluster.tcp, 30, folder)
        self.env = environment(
            DOCKER_HOST=cluster.tcp,
            DOCKER_TLS_VERIFY="1",
            DOCKER_CERT_PATH=str(folder),
            DOCKER_CONFIG=str(folder / "client"),
            DOCKER_BUILDKIT="0",
        )

    @property
    def identity(self):
        return certificates.identity_in(Bundle.read(self.folder).certificate)

    def docker(self, *arguments, **options):
        return run(docker_cli(), *arguments, env=self.env, **options)

    def stower(self, *arguments, **options):
        return run("stower", *arguments, env=self.env, **options)
