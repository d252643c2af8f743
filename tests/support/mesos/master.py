"""The master's state, and what the calls of the scheduler API do to it."""

import base64
import itertools
import math
import re
import time
import uuid
from collections import Counter

from tests.support.mesos import resources
from tests.support.mesos.agent import TERMINAL, Task
from tests.support.mesos.allocator import Allocator


def event(kind, **body):
    return {"type": kind} | ({kind.lower(): body} if body else {})


class Framework:
    def __init__(self, id, info):
        self.id, self.info = id, info
        self.stream = self.stream_id = None
        self.away_since = math.inf
        self.suppressed, self.filters = False, []

    @property
    def capabilities(self):
        return {each["type"] for each in self.info.get("capabilities", [])}

    @property
    def role(self):
        return (
            self.info["roles"][0]
            if "MULTI_ROLE" in self.capabilities
            else self.info.get("role", "*")
        )

    def send(self, kind, **body):
        if self.stream:
            self.stream.put(event(kind, **body))


class Master:
    def __init__(self, heartbeat):
        self.heartbeat = heartbeat
        self.agents, self.frameworks, self.removed = [], {}, set()
        self.allocator = Allocator()
        self.watchers = []
        self.complaints = []  # What a correct framework never brings about.
        self._ids = itertools.count(1)

    def tasks(self):
        return [task for agent in self.agents for task in agent.tasks]

    def announce(self, kind, **body):
        for stream in self.watchers:
            stream.put(event(kind, **body))

    def tick(self):
        for framework in list(self.frameworks.values()):
            if time.monotonic() > framework.away_since + framework.info.get("failover_timeout", 0):
                self.teardown(framework)
        for agent in self.agents:
            agent.reap()
            for task, status, latest in agent.due() if agent.registered and agent.active else ():
                self._update(task, status, latest)

    def allocate(self):
        self.allocator.allocate(self.frameworks.values(), self.agents)

    def _update(self, task, status, latest):
        task.state = latest
        if status not in task.statuses:
            task.statuses.append(status)
            self.announce(
                "TASK_UPDATED", framework_id={"value": task.framework}, status=status, state=latest
            )
        if task.framework in self.frameworks:
            self.tell(self.frameworks[task.framework], status)
        elif task.pending:
            task.pending.popleft()
            task.resend_at = 0

    def tell(self, framework, status):
        vague = status["state"] in ("TASK_DROPPED", "TASK_GONE", "TASK_UNREACHABLE", "TASK_UNKNOWN")
        if vague and "PARTITION_AWARE" not in framework.capabilities:
            status |= {"state": "TASK_LOST"}
        framework.send("UPDATE", status=status)

    def lose(self, agent, state):
        agent.registered = False
        self.allocator.withdraw(agent=agent)
        for task in agent.tasks:
            if task.state not in TERMINAL:
                self._update(task, task.status(state, reason="REASON_AGENT_REMOVED"), state)
        for framework in self.frameworks.values():
            framework.send("FAILURE", agent_id={"value": agent.id})
        self.announce("AGENT_REMOVED", agent_id={"value": agent.id})

    def admit(self, agent):
        agent.registered = True
        returning = [task for task in agent.tasks if task.state == "TASK_UNREACHABLE"]
        for task in returning:
            task.state = "TASK_RUNNING"
            self.announce("TASK_ADDED", task=self.show(task))
        self.announce("AGENT_ADDED", agent=agent.describe(resources.show))
        for task in returning:
            self._update(
                task, task.status("TASK_RUNNING", reason="REASON_AGENT_REREGISTERED"), task.state
            )

    def launch(self, task):
        self.announce("TASK_ADDED", task=self.show(task))
        task.agent.launch(task)

    def show(self, task):
        return {
            "name": task.info["name"],
            "task_id": {"value": task.id},
            "framework_id": {"value": task.framework},
            "agent_id": {"value": task.agent.id},
            "state": task.state,
            "resources": resources.show(task.resources),
            "statuses": list(task.statuses),
        }

    def state(self):
        known = [task for task in self.tasks() if task.agent.registered]
        return {
            "get_agents": {
                "agents": [a.describe(resources.show) for a in self.agents if a.registered]
            },
            "get_tasks": {
                "tasks": [self.show(task) for task in known if _is_held(task)],
                "completed_tasks": [self.show(task) for task in known if not _is_held(task)],
            },
        }

    def subscribe(self, call, stream):
        """Return the framework, or else end the stream with an error."""
        info = call["framework_info"]
        id = info["id"]["value"] if "id" in info else f"F{next(self._ids)}"
        multi = {"type": "MULTI_ROLE"} in info.get("capabilities", [])
        refusal = {
            "Framework has been removed": id in self.removed,
            "'FrameworkInfo.roles' must not be set without MULTI_ROLE": "roles" in info
            and not multi,
            "Not authorized to use role 'forbidden'": "forbidden" in info.get("roles", []),
        }
        if message := next(filter(refusal.get, refusal), None):
            stream.put(event("ERROR", message=message))
            stream.put(None)
            return None
        framework = self.frameworks.setdefault(id, Framework(id, info))
        framework.send("ERROR", message="Framework failed over")
        self.disconnect(framework)
        framework.info, framework.stream, framework.stream_id = info, stream, str(uuid.uuid4())
        framework.suppressed = framework.role in call.get("suppressed_roles", [])
        framework.away_since, framework.filters = math.inf, []
        framework.send(
            "SUBSCRIBED", framework_id={"value": id}, heartbeat_interval_seconds=self.heartbeat
        )
        framework.send("HEARTBEAT")
        return framework

    def disconnect(self, framework):
        if framework.stream:
            framework.stream.put(None)
            framework.stream, framework.away_since = None, time.monotonic()
        self.allocator.withdraw(framework=framework)

    def teardown(self, framework, _call=None):
        self.disconnect(framework)
        self.removed.add(self.frameworks.pop(framework.id).id)
        for task in self.tasks():
            if task.framework == framework.id:
                task.agent.kill(task)

    def suppress(self, framework, _call):
        framework.suppressed = True

    def revive(self, framework, _call):
        framework.suppressed, framework.filters = False, []
        self.allocate()

    def decline(self, framework, call):
        for offer in self._take(framework, call):
            self.allocator.refuse(framework, offer.agent, offer.resources, call)

    def accept(self, framework, call):
        offers = self._take(framework, call)
        valid = len(offers) == len(call["offer_ids"]) and len({each.agent for each in offers}) == 1
        left = sum((offer.resources for offer in offers), Counter())
        for info in (
            each for op in call.get("operations", []) for each in op["launch"]["task_infos"]
        ):
            status = {key: info[key] for key in ("task_id", "agent_id")} | {
                "source": "SOURCE_MASTER"
            }
            if not valid:
                self.tell(
                    framework, status | {"state": "TASK_DROPPED", "reason": "REASON_INVALID_OFFERS"}
                )
                continue
            try:
                task = self._checked(framework, info, offers[0].agent, left)
            except ValueError as error:
                self.complaints.append(str(error))
                verdict = {
                    "state": "TASK_ERROR",
                    "reason": "REASON_TASK_INVALID",
                    "message": str(error),
                }
                self.tell(framework, status | verdict)
            else:
                left -= task.resources
                self.launch(task)
        if valid:
            self.allocator.refuse(framework, offers[0].agent, left, call)

    def _take(self, framework, call):
        if "filters" not in call:
            self.complaints.append("an answer has no explicit filter")
        ids = dict.fromkeys(each["value"] for each in call["offer_ids"])
        offers = self.allocator.offers
        return [offers.pop(id) for id in ids if id in offers and offers[id].framework is framework]

    def _checked(self, framework, info, agent, left):
        id, asked = info["task_id"]["value"], resources.read(info["resources"])
        command, docker = info["command"], info.get("container", {}).get("docker", {})
        mapped = {each["host_port"] for each in docker.get("port_mappings", [])}
        limits = {name: float(each["value"]) for name, each in info.get("limits", {}).items()}
        mistakes = {
            "Task has an invalid ID": not re.fullmatch(r"[^/\\\0-\x1f]{1,255}", id),
            "Task has duplicate ID": self._find(framework, id),
            "Task uses invalid agent": info["agent_id"]["value"] != agent.id,
            "Task has no name": not info["name"],
            "Task uses no resources": not asked,
            "Task uses more resources than are offered": not asked <= left,
            "Shell specified but no command value": command.get("shell", True)
            and "value" not in command,
            "Port is not included in resources": not mapped <= {port for _, _, port in asked},
            "Port mappings are only for bridge networks": mapped
            and docker.get("network") != "BRIDGE",
            "GPUs are for the Mesos containerizer": docker and resources.amount(asked, "gpus"),
            "A limit is less than its request": any(
                v < resources.amount(asked, k) for k, v in limits.items()
            ),
        }
        if message := next(filter(mistakes.get, mistakes), None):
            raise ValueError(message)
        return Task(framework.id, id, agent, asked, info)

    def _find(self, framework, id):
        ours = (task for task in self.tasks() if (task.framework, task.id) == (framework.id, id))
        return next(filter(_is_held, ours), None)

    def kill(self, framework, call):
        task = self._find(framework, call["task_id"]["value"])
        if not (task and task.agent.registered):
            self.reconcile(framework, {"tasks": [call]})
        elif task.agent.active and call.get("agent_id", {}).get("value") in (None, task.agent.id):
            task.agent.kill(task, call.get("kill_policy"))

    def acknowledge(self, framework, call):
        if len(base64.b64decode(call["uuid"])) != 16:
            raise KeyError("uuid")
        task = self._find(framework, call["task_id"]["value"])
        meant = task and task.agent.id == call["agent_id"]["value"]
        if meant and task.pending and task.pending[0]["uuid"] == call["uuid"]:
            task.pending.popleft()
            task.resend_at = 0

    def reconcile(self, framework, call):
        held = (t for t in self.tasks() if t.framework == framework.id and t.agent.registered)
        implicit = [{"task_id": {"value": task.id}} for task in filter(_is_held, held)]
        for asked in call.get("tasks") or implicit:
            task = self._find(framework, asked["task_id"]["value"])
            agent = next((a for a in self.agents if {"value": a.id} == asked.get("agent_id")), None)
            status = {key: asked[key] for key in ("task_id", "agent_id") if key in asked}
            if task and task.agent.registered:
                status = task.status(
                    task.statuses[-1]["state"] if task.statuses else "TASK_STAGING"
                )
            elif agent is None:
                status["state"] = "TASK_UNKNOWN"
            else:
                away = "TASK_GONE_BY_OPERATOR" if agent.gone else "TASK_UNREACHABLE"
                status["state"] = "TASK_GONE" if agent.registered else away
            self.tell(
                framework, status | {"reason": "REASON_RECONCILIATION", "message": "Reconciliation"}
            )


def _is_held(task):
    """The master forgets a task once its end is acknowledged."""
    return task.state not in TERMINAL or bool(task.pending)
