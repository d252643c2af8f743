"""An agent: it runs tasks as plain processes, keeps their sandboxes, and resends their updates."""

import base64
import os
import signal
import subprocess
import time
from collections import deque
from dataclasses import dataclass, field

from tests.support.workload import IMAGE, Workload

TERMINAL = {
    f"TASK_{word}" for word in "FINISHED FAILED KILLED ERROR DROPPED GONE GONE_BY_OPERATOR".split()
}
RESEND_SECONDS = 0.5


@dataclass(eq=False)
class Task:
    framework: str
    id: str
    agent: "Agent"
    resources: dict
    info: dict
    state: str = "TASK_STAGING"  # The latest that the master knows of.
    statuses: list = field(default_factory=list)  # Those that it has passed on.
    pending: deque = field(default_factory=deque)  # On the agent, until each is acknowledged.
    resend_at: float = 0
    workload: Workload | None = None
    killed: bool = False
    ended: bool = False

    def status(self, state, message="", source="SOURCE_MASTER", reason=""):
        return {
            "task_id": {"value": self.id},
            "agent_id": {"value": self.agent.id},
            "state": state,
            "source": source,
            "timestamp": time.time(),
        } | {name: text for name, text in (("message", message), ("reason", reason)) if text}


class Agent:
    def __init__(self, id, hostname, total, attributes, folder):
        self.id, self.hostname, self.total, self.attributes = id, hostname, total, attributes
        self._folder = folder / id
        self.server = None
        self.registered = self.active = True
        self.deactivated = self.gone = False
        self.tasks = []

    def launch(self, task):
        self.tasks.append(task)
        container, command = task.info.get("container", {}), task.info["command"]
        docker = container.get("docker", {})
        image = docker.get("image") or container.get("mesos", {}).get("image", {}).get(
            "docker", {}
        ).get("name")
        if image not in (None, IMAGE):
            message = f"Failed to launch container: 'docker pull {image}': exited with status 1"
            self._report(task, "TASK_FAILED", message, "REASON_CONTAINER_LAUNCH_FAILED")
            return
        sandbox = self.file(f"/frameworks/{task.framework}/executors/{task.id}/runs/latest")
        sandbox.mkdir(parents=True)
        env = {v["name"]: v["value"] for v in command.get("environment", {}).get("variables", [])}
        env |= (p["value"].split("=", 1) for p in docker.get("parameters", []) if p["key"] == "env")
        self._report(task, "TASK_STARTING")
        with (sandbox / "stdout").open("wb") as out, (sandbox / "stderr").open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            # As `docker run` does, `env` exits with 127 if there is no such program.
            task.workload = Workload(["env", *_argv(command, docker)], env, cwd=sandbox, **streams)
        self._report(task, "TASK_RUNNING")

    def kill(self, task, policy=None):
        policy = policy or task.info.get("kill_policy", {"grace_period": {"nanoseconds": 3e9}})
        if task.workload and not task.ended:
            if not task.killed:
                self._report(task, "TASK_KILLING")
            task.killed = True
            task.workload.stop(policy["grace_period"]["nanoseconds"] / 1e9)

    def reap(self):
        for task in self.tasks:
            if not task.ended and (status := task.workload.poll()) is not None:
                if task.info.get("container", {}).get("type") == "DOCKER":
                    message = (
                        f"Container exited with status {128 - status if status < 0 else status}"
                    )
                elif status < 0:
                    message = f"Command terminated with signal {signal.strsignal(-status)}"
                else:
                    message = f"Command exited with status {status}"
                state = (
                    "TASK_KILLED" if task.killed else "TASK_FAILED" if status else "TASK_FINISHED"
                )
                self._report(task, state, message)

    def due(self):
        """A task's next update waits for the one before it to be acknowledged."""
        for task in self.tasks:
            if task.pending and task.resend_at <= time.monotonic():
                task.resend_at = time.monotonic() + RESEND_SECONDS
                yield task, task.pending[0], task.pending[-1]["state"]

    def file(self, path):
        return self._folder / path.lstrip("/")

    def describe(self, show):
        attributes = [
            {"name": k, "type": "TEXT", "text": {"value": v}} for k, v in self.attributes.items()
        ]
        info = {
            "hostname": self.hostname,
            "port": 5051,
            "id": {"value": self.id},
            "attributes": attributes,
        }
        return {
            "agent_info": info,
            "active": self.active,
            "deactivated": self.deactivated,
            "version": "1.11.0",
            "pid": f"slave(1)@127.0.0.1:{self.server.port}",
            "total_resources": show(self.total),
        }

    def _report(self, task, state, message="", reason=""):
        task.ended = state in TERMINAL
        status = task.status(
            state, message, "SOURCE_AGENT" if reason else "SOURCE_EXECUTOR", reason
        )
        task.pending.append(status | {"uuid": base64.b64encode(os.urandom(16)).decode()})


def _argv(command, docker):
    if command.get("shell", True):
        return ["/bin/sh", "-c", command["value"]]
    arguments = command.get("arguments", [])
    if not docker:  # Here the arguments are the whole of argv.
        return [command["value"], *arguments[1:]] if "value" in command else ["true"]
    entry = [each["value"] for each in docker.get("parameters", []) if each["key"] == "entrypoint"]
    return [*entry, *filter(None, [command.get("value")]), *arguments] or ["true"]
