"""The control plane, on loopback, with the rights of examples/kubernetes.yaml in force."""

import base64
import contextlib
import http.client
import json
import shutil
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import yaml
from urllib3.util import wait_for_read

from tests.support.serving import free_port
from tests.support.tools import ROOT, missing, run, until

BIN = ROOT / "build/kubernetes/bin"
ADMIN = "admin-token"
PODS = "/api/v1/namespaces/stower/pods"
# With no controller manager, nothing would make service accounts or lift the taints of new nodes.
_API_SERVER = """
    --cert-dir=certs --token-auth-file=tokens --authorization-mode=RBAC
    --service-account-issuer=https://localhost --service-account-key-file=key.pem
    --service-account-signing-key-file=key.pem --bind-address=127.0.0.1
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --kubelet-preferred-address-types=InternalIP --allow-privileged
    --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
""".split()


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status


class ControlPlane:
    def __init__(self, *flags):
        if not (BIN / "kube-apiserver").exists():
            missing("kube-apiserver and etcd in build/kubernetes (see `make tools`)")
        self.folder = Path(tempfile.mkdtemp(prefix="kubernetes-"))
        self.port, self.etcd = free_port(), f"http://127.0.0.1:{free_port()}"
        self.url = f"https://127.0.0.1:{self.port}"
        self.processes = {}
        self._flags = [
            *_API_SERVER,
            f"--secure-port={self.port}",
            f"--etcd-servers={self.etcd}",
            *flags,
        ]
        self._local = threading.local()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            run("openssl", "genrsa", "-out", self.folder / "key.pem", "2048")
            (self.folder / "tokens").write_text(
                f"{ADMIN},admin,1,system:masters\nnobody,nobody,2\n"
            )
            clients = [f"--{how}-client-urls={self.etcd}" for how in ("listen", "advertise")]
            peers = f"--listen-peer-urls=http://127.0.0.1:{free_port()}"
            self._start("etcd", "--data-dir=etcd", peers, *clients)
            self.start_api_server()
            for each in yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()):
                self.create(each)
            self.token = self.token_of("stower")
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.stop(name)
        shutil.rmtree(self.folder)

    def start_api_server(self):
        self._start("kube-apiserver", *self._flags)
        until(self._is_ready, seconds=120, pause=0.2)

    def start_scheduler(self):
        """Its client's limits are those of Kubernetes' own scheduler benchmarks."""
        connection = {
            "kubeconfig": str(self.kubeconfig({"token": ADMIN})),
            "qps": 5000,
            "burst": 5000,
        }
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": connection,
            "leaderElection": {"leaderElect": False},
        }
        (self.folder / "scheduler.json").write_text(json.dumps(settings))
        self._start("kube-scheduler", "--config=scheduler.json", "--secure-port=0")

    def stop(self, name):
        self.processes[name].kill()
        self.processes.pop(name).wait()

    def token_of(self, account):
        path = f"/api/v1/namespaces/stower/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def kubeconfig(self, user=None, server=None):
        """By default for the manifest's service account."""
        authority = base64.b64encode((self.folder / "certs/apiserver.crt").read_bytes()).decode()
        cluster = {"server": server or self.url, "certificate-authority-data": authority}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": self.token}}],
            "contexts": [
                {"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "stower"}}
            ],
            "current-context": "x",
        }
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            yaml.safe_dump(document, file)
        return Path(file.name)

    def create(self, found):
        group = "api/v1" if found["apiVersion"] == "v1" else f"apis/{found['apiVersion']}"
        namespace = f"/namespaces/{name}" if (name := found["metadata"].get("namespace")) else ""
        return self.call("POST", f"/{group}{namespace}/{found['kind'].lower()}s", found)

    def add_node(self, name, cpus, kubelet=0, labels=None, **more):
        room = {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "pods": "110"} | more
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet}},
        }
        metadata = {"name": name, "labels": labels or {}}
        self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})

    def add_pod(self, name, cpus, command="sleep 600", **spec):
        """Somebody else's."""
        container = {
            "name": "c",
            "image": "busybox",
            "command": command.split(),
            "resources": {"requests": {"cpu": str(cpus), "memory": "32Mi"}},
        }
        spec = {"containers": [container], "restartPolicy": "Never"} | spec
        self.call(
            "POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": spec}
        )

    def pods(self):
        """Ours."""
        return self.call("GET", PODS)["items"]

    def clear(self):
        self.call("DELETE", "/api/v1/nodes")
        for namespace in ("default", "stower"):
            self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods", {"gracePeriodSeconds": 0})
        self.call("DELETE", "/api/v1/namespaces/stower/resourcequotas")

    def call(self, method, path, body=None, token=ADMIN):
        connection = self._connection()
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            vars(self._local).pop("connection").close()
            raise ApiError(503, error) from None
        if response.status >= 300:
            raise ApiError(response.status, data.decode())
        return json.loads(data) if data.startswith(b"{") else data

    def _connection(self):
        """This thread's. The server closes one that has been idle for 90 s."""
        if not hasattr(self._local, "connection"):
            context = ssl.create_default_context(cafile=self.folder / "certs/apiserver.crt")
            self._local.connection = http.client.HTTPSConnection(
                "127.0.0.1", self.port, context=context
            )
        connection = self._local.connection
        if connection.sock and wait_for_read(connection.sock, timeout=0):
            connection.close()  # The next request opens it again.
        return connection

    def _is_ready(self):
        assert all(each.poll() is None for each in self.processes.values()), self._logs()
        with contextlib.suppress(OSError, ApiError):
            return self.call("GET", "/readyz") and self.call("GET", "/api/v1/namespaces/default")
        return False

    def _logs(self):
        return "".join(path.read_text()[-2000:] for path in self.folder.glob("*.log"))

    def _start(self, name, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = psutil.Popen(
                [BIN / name, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
            )
