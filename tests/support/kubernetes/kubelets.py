"""Plays the kubelets: admits pods by their requests, and runs their commands as plain processes."""

import contextlib
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass

from tests.support.kubernetes.control import ApiError
from tests.support.kubernetes.streams import Piped, StreamServer
from tests.support.workload import IMAGE


@dataclass
class Admitted:
    pod: dict
    process: Piped | None = None
    started_at: str = ""
    grace: int | None = None
    ended: bool = False

    @property
    def name(self):
        """That of its container, if it is Stower's."""
        meta = self.pod["metadata"]
        return (
            meta.get("annotations", {}).get("stower/container", "").rpartition(".")[0]
            or meta["name"]
        )


class Kubelets:
    def __init__(self, control):
        self._control = control
        self._cpus = {}
        self.admitted = {}  # By uid. They stay when their pods have gone.
        self.refused = []
        self.unseen = Counter()  # By node: milli-CPUs of pods that the API server does not know of.
        self._away = set()
        self._ended = threading.Event()
        self._server = StreamServer(control.folder, self._find)

    def __enter__(self):
        self._thread = threading.Thread(target=self._keep_syncing, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        alive = self._thread.is_alive()
        self._ended.set()
        self._thread.join()
        self._server.close()
        for each in self.admitted.values():
            if each.process:
                each.process.close()
        self._control.clear()
        assert alive

    def add_node(self, name, cpus, **more):
        self._cpus[name] = 1000 * cpus
        self._control.add_node(name, cpus, self._server.port, **more)

    def set_away(self, name, away):
        """And say so, as the node controller would."""
        (self._away.add if away else self._away.discard)(name)
        ready = {"type": "Ready", "status": "Unknown" if away else "True"}
        self._control.call(
            "PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready]}}
        )

    def runs(self, name=None):
        return [
            each
            for each in list(self.admitted.values())
            if each.process and name in (None, each.name)
        ]

    def running(self):
        return [each for each in self.runs() if not each.ended]

    def _find(self, name):
        return next((each for each in self.runs() if each.pod["metadata"]["name"] == name), None)

    def _keep_syncing(self):
        while not self._ended.wait(0.03):
            with contextlib.suppress(ApiError):  # The server is away, or a pod has just gone.
                self._sync_all(self._control.call("GET", "/api/v1/pods")["items"])

    def _sync_all(self, pods):
        present = {pod["metadata"]["uid"] for pod in pods}
        for uid, each in self.admitted.items():
            if (
                uid not in present
                and not each.ended
                and each.pod["spec"]["nodeName"] not in self._away
            ):
                each.ended = True
                if each.process:
                    each.process.close()
        for pod in sorted(pods, key=lambda each: int(each["metadata"]["resourceVersion"])):
            if pod["spec"].get("nodeName") in self._cpus.keys() - self._away:
                self._sync(pod)

    def _sync(self, pod):
        meta, spec = pod["metadata"], pod["spec"]
        known, deleting = self.admitted.get(meta["uid"]), "deletionTimestamp" in meta
        if pod["status"]["phase"] in ("Succeeded", "Failed") or not (known and known.process):
            if deleting:
                self._control.call("DELETE", f"{_path(pod)}?gracePeriodSeconds=0")
            elif pod["status"]["phase"] == "Pending" and not known:
                self._admit(pod)
            return
        expired = "activeDeadlineSeconds" in spec
        grace = meta.get("deletionGracePeriodSeconds", spec["terminationGracePeriodSeconds"])
        if (deleting or expired) and (known.grace is None or grace < known.grace):
            known.grace = grace
            known.process.stop(grace)
        if (status := known.process.poll()) is not None:
            known.ended, code = True, 128 - status if status < 0 else status
            ended = {"exitCode": code, "startedAt": known.started_at, "finishedAt": _now()}
            phase = "Failed" if code or expired else "Succeeded"
            self._report(pod, phase, {"terminated": ended}, reason="DeadlineExceeded" * expired)

    def _admit(self, pod):
        node, container = pod["spec"]["nodeName"], pod["spec"]["containers"][0]
        here = [
            a.pod
            for a in self.admitted.values()
            if not a.ended and a.pod["spec"]["nodeName"] == node
        ]
        if sum(map(_milli_cpus, (*here, pod))) + self.unseen[node] > self._cpus[node]:
            self.refused.append(Admitted(pod).name)
            message = "Pod was rejected: Node didn't have enough resource: cpu"
            self._report(pod, "Failed", None, reason="OutOfcpu", message=message)
            return
        known = self.admitted[pod["metadata"]["uid"]] = Admitted(pod, started_at=_now())
        if container["image"] != IMAGE:
            message = f'failed to pull image "{container["image"]}": not found'
            self._report(
                pod, "Pending", {"waiting": {"reason": "ErrImagePull", "message": message}}
            )
            return
        env = {}
        for each in container.get("env", []):
            env[each["name"]] = _expand(each.get("value", ""), env)
        argv = [
            _expand(word, env)
            for word in (*container.get("command", []), *container.get("args", []))
        ]
        try:
            known.process = Piped(argv or ["true"], env, container.get("stdin"))
        except OSError:
            known.ended, message = True, f'exec: "{argv[0]}": executable file not found in $PATH'
            ended = {"exitCode": 128, "reason": "StartError", "message": message}
            self._report(pod, "Failed", {"terminated": ended})
        else:
            self._report(pod, "Running", {"running": {"startedAt": known.started_at}})

    def _report(self, pod, phase, state, **more):
        container = pod["spec"]["containers"][0]
        one = {"name": container["name"], "image": container["image"], "state": state}
        status = {"phase": phase, "containerStatuses": [one] if state else None} | more
        self._control.call("PATCH", f"{_path(pod)}/status", {"status": status})


def _path(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def _milli_cpus(pod):
    texts = (
        each["resources"].get("requests", {}).get("cpu", "0") for each in pod["spec"]["containers"]
    )
    return sum(int(text[:-1]) if text.endswith("m") else 1000 * int(text) for text in texts)


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
