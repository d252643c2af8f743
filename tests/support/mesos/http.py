"""The stand-in's HTTP: a leader, a standby and the agents. And what a test can do to them."""

import base64
import itertools
import json
import queue
import select
import shutil
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tests.support.mesos import allocator, schema
from tests.support.mesos.agent import Agent, Task
from tests.support.mesos.master import Master, event
from tests.support.serving import Server

CALLS = "ACCEPT DECLINE SUPPRESS REVIVE KILL ACKNOWLEDGE RECONCILE TEARDOWN".split()
_NEED_NO_BODY = ("SUPPRESS", "REVIVE", "TEARDOWN")
_LARGEST_READ = 64 << 10


class Refusal(Exception):
    def __init__(self, status, text, **headers):
        self.status, self.text, self.headers = status, text, headers


class Mesos:
    def __init__(self, credentials=None, heartbeat=15):
        self.credentials = credentials  # "principal:secret", if they are required.
        self.master = Master(heartbeat)
        self.lock = threading.RLock()
        self.calls = []  # Of the scheduler API, each with its time.
        self.silent = False
        self.calls_to_lose = Counter()  # By type: taken by the master, and lost on the way on.
        self._folder = Path(tempfile.mkdtemp(prefix="mesos-"))
        self._ids = itertools.count(1)
        self._ended = threading.Event()
        self.leader, self.standby = Server(self._serve), Server(self._serve)

    def __enter__(self):
        self._clock = threading.Thread(target=self._keep_time, daemon=True)
        self._clock.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._clock.join()
        self.drop_streams()
        for server in (self.leader, self.standby, *(each.server for each in self.master.agents)):
            server.close()
        for task in self.master.tasks():
            if task.workload:
                task.workload.close()
        shutil.rmtree(self._folder)
        assert self.master.complaints == []

    def add_agent(self, name, total, **attributes):
        agent = Agent(f"S{next(self._ids)}", name, total, attributes, self._folder)
        agent.server = Server(lambda request: self._serve(request, agent))
        with self.lock:
            self.master.agents.append(agent)
            self.master.admit(agent)
        return agent

    def partition(self, agent):
        with self.lock:
            self.master.lose(agent, "TASK_UNREACHABLE")

    def heal(self, agent):
        with self.lock:
            self.master.admit(agent)

    def mark_gone(self, agent):
        with self.lock:
            agent.gone = True
            self.master.lose(agent, "TASK_GONE_BY_OPERATOR")

    def run_directly(self, agent, taken, framework="rival"):
        info = {"name": "direct", "command": {"value": "sleep 600"}}
        with self.lock:
            self.master.allocator.withdraw(agent=agent)
            self.master.launch(
                task := Task(framework, f"direct-{next(self._ids)}", agent, taken, info)
            )
        return task

    def kill(self, task):
        with self.lock:
            task.agent.kill(task, {"grace_period": {"nanoseconds": 0}})

    def drop_streams(self):
        with self.lock:
            for framework in self.master.frameworks.values():
                self.master.disconnect(framework)
            for stream in self.master.watchers:
                stream.put(None)

    def fail_over(self):
        with self.lock:
            self.leader, self.standby = self.standby, self.leader
            self.drop_streams()

    def tasks(self, name=None):
        with self.lock:
            return [task for task in self.master.tasks() if name in (None, task.info["name"])]

    def running(self):
        return [task for task in self.tasks() if not task.ended]

    def bodies(self, kind):
        return [call.get(kind.lower(), {}) for _, call in self.calls if call["type"] == kind]

    def _keep_time(self):
        for turn in itertools.count():
            if self._ended.wait(allocator.INTERVAL / 10):
                return
            with self.lock:
                self.master.tick()
                if turn % 10 == 0:
                    self.master.allocate()

    def _serve(self, request, agent=None):
        try:
            call = self._read(request, agent)
            if agent:
                self._read_file(request, agent, call)
            elif request.path == "/api/v1":
                self._operator(request, call)
            else:
                self._scheduler(request, call)
        except Refusal as refusal:
            if refusal.status in (405, 406, 415) or refusal.text.startswith("Failed to"):
                self.master.complaints.append(refusal.text)
            request.answer(refusal.status, refusal.text.encode(), **refusal.headers)

    def _read(self, request, agent):
        header = request.headers.get
        if (
            self.credentials
            and header("Authorization")
            != f"Basic {base64.b64encode(self.credentials.encode()).decode()}"
        ):
            raise Refusal(401, "", WWW_Authenticate='Basic realm="mesos"')
        if request.path not in ("/api/v1", "/api/v1/scheduler"):
            raise Refusal(404, "")
        if request.server is self.standby:
            raise Refusal(307, "", Location=f"//127.0.0.1:{self.leader.port}{request.path}")
        if request.command != "POST":
            raise Refusal(405, "Expecting one of { 'POST' }")
        if header("Content-Type") != "application/json":
            raise Refusal(415, "Expecting 'Content-Type' of application/json")
        if header("Accept", "*/*") not in ("*/*", "application/json"):
            raise Refusal(406, "Expecting 'Accept' to allow 'application/json'")
        try:
            call = json.loads(request.body)
        except ValueError as error:
            raise Refusal(400, f"Failed to parse body into JSON: {error}") from None
        api = "agent" if agent else "master" if request.path == "/api/v1" else "scheduler"
        if wrong := schema.mistakes(f"{api}.Call", call):
            raise Refusal(400, f"Failed to convert JSON into Call protobuf: {wrong}")
        return call

    def _scheduler(self, request, call):
        kind = call.get("type")
        self.calls.append((time.monotonic(), call))
        if kind not in ("SUBSCRIBE", *CALLS) or not (kind.lower() in call or kind in _NEED_NO_BODY):
            raise Refusal(400, f"Failed to validate scheduler::Call: {kind} has no body")
        if kind == "SUBSCRIBE":
            self._subscribe(request, call)
            return
        with self.lock:
            if "framework_id" not in call:
                raise Refusal(400, "Failed to validate scheduler::Call: no 'framework_id'")
            if (framework := self.master.frameworks.get(call["framework_id"]["value"])) is None:
                raise Refusal(400, "Framework cannot be found")
            if not framework.stream:
                raise Refusal(403, "Framework is not subscribed")
            if request.headers.get("Mesos-Stream-Id") != framework.stream_id:
                raise Refusal(400, "The stream ID included in this request didn't match")
            try:
                if self.calls_to_lose[kind]:
                    self.calls_to_lose[kind] -= 1
                    if kind == "ACCEPT":
                        self.master.decline(framework, call["accept"])
                else:
                    getattr(self.master, kind.lower())(framework, call.get(kind.lower()))
            except (KeyError, TypeError) as error:
                raise Refusal(
                    400, f"Failed to convert JSON into Call protobuf: {error!r}"
                ) from None
        request.answer(202)

    def _subscribe(self, request, call):
        info, stream = call["subscribe"].get("framework_info", {}), queue.SimpleQueue()
        principal = (self.credentials or "").partition(":")[0]
        mistakes = {
            "a stream id in a subscription": "Mesos-Stream-Id" in request.headers,
            "the framework ids differ": info.get("id") != call.get("framework_id"),
            "missing required fields": not {"user", "name"} <= set(info),
            "the principals differ": principal and info.get("principal", principal) != principal,
        }
        if message := next(filter(mistakes.get, mistakes), None):
            raise Refusal(400, f"Failed to validate scheduler::Call: {message}")
        with self.lock:
            framework = self.master.subscribe(call["subscribe"], stream)
            headers = {"Mesos_Stream_Id": framework.stream_id} if framework else {}
        try:
            self._stream(request, stream, "scheduler.Event", **headers)
        finally:
            with self.lock:
                if framework and framework.stream is stream:
                    self.master.disconnect(framework)

    def _operator(self, request, call):
        stream = queue.SimpleQueue()
        with self.lock:
            state = self.master.state()
            if call.get("type") == "GET_AGENTS":
                self._reply(request, "master.Response", event("GET_AGENTS", **state["get_agents"]))
                return
            if call.get("type") != "SUBSCRIBE":
                raise Refusal(400, "Failed to validate master::Call")
            stream.put(
                event(
                    "SUBSCRIBED", get_state=state, heartbeat_interval_seconds=self.master.heartbeat
                )
            )
            self.master.watchers.append(stream)
        try:
            self._stream(request, stream, "master.Event")
        finally:
            with self.lock:
                self.master.watchers.remove(stream)

    def _read_file(self, request, agent, call):
        asked = call["read_file"]
        if not (path := agent.file(asked["path"])).is_file():
            raise Refusal(404, "")
        whole = path.read_bytes()
        data = whole[asked["offset"] :][: min(asked.get("length", _LARGEST_READ), _LARGEST_READ)]
        reply = event("READ_FILE", size=len(whole), data=base64.b64encode(data).decode())
        self._reply(request, "agent.Response", reply)

    def _reply(self, request, kind, message):
        request.answer(200, self._encode(kind, message), Content_Type="application/json")

    def _stream(self, request, stream, kind, **headers):
        request.close_connection = True
        request.begin(200, Content_Type="application/json", Transfer_Encoding="chunked", **headers)
        beat = time.monotonic()
        while not select.select([request.connection], [], [], 0)[0]:
            if time.monotonic() > beat + self.master.heartbeat:
                beat = time.monotonic()
                stream.put(event("HEARTBEAT"))
            try:
                message = stream.get(timeout=0.05)
            except queue.Empty:
                continue
            if message is None:
                request.chunk(b"")
                return
            if not self.silent:
                data = self._encode(kind, message)
                record = b"%d\n%b" % (len(data), data)
                for piece in (record[:1], record[1:-3], record[-3:]):  # Not where records end.
                    request.chunk(piece)

    def _encode(self, kind, message):
        self.master.complaints += schema.mistakes(kind, message := _without_empty_lists(message))
        return json.dumps(message).encode()


def _without_empty_lists(value):
    if isinstance(value, dict):
        return {name: _without_empty_lists(each) for name, each in value.items() if each != []}
    return list(map(_without_empty_lists, value)) if isinstance(value, list) else value
