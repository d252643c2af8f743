"""A framework's side of the protocol. It reconnects and acknowledges by itself."""

import contextlib
import json
import math
import os
import queue
import secrets
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from stower.client.masters import Masters
from stower.common.config.paths import default_dir
from stower.common.errors import StowerError
from stower.common.model import protocol
from stower.common.model.protocol import TaskState
from stower.common.model.resources import WHOLE, Claim, Resources
from stower.common.model.values import Message, Payload
from stower.common.rpc import wire

_CONNECT_SECONDS = 5
_ENDS_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class Task:
    """One attempt to run a command. To try again, make a new Task."""

    command: Sequence[str]
    resources: Resources
    image: str = protocol.HOST
    env: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass(frozen=True, slots=True)
class Offer:
    """Free room on one node. Accept or decline it at once."""

    id: str
    node: str
    resources: Resources
    runtimes: tuple[str, ...]
    devices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Update:
    """A task's state has changed."""

    task: str
    node: str
    state: TaskState
    exit_code: int
    message: str


class Framework:
    """A registration with the master. Iterate over it for offers and updates.

    Calls are sent together when the next event is asked for, and an update counts as handled
    then. A broken connection is made again. Use it from one thread.
    """

    def __init__(
        self, name: str, master: str | None = None, certificates: str | Path | None = None
    ) -> None:
        self._name = name
        folder = os.environ.get("STOWER_DIR") or default_dir()
        address = master or os.environ.get("STOWER_MASTER") or f"{folder}/master.sock"
        self._masters = Masters(address, Path(certificates) if certificates else None)
        self._channel = self._masters.connect(_CONNECT_SECONDS)
        self._epoch = time.time_ns() // 1_000_000
        self._master_epoch = 0
        self._calls: list[Message] = []
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._shapes: dict[Resources, int] = {}
        self._nodes: dict[str, protocol.Node] = {}
        # Each live task's node, that node's instance, and the task's last state.
        self._live: dict[str, tuple[str, str, TaskState | None]] = {}
        # The tasks that ended most recently, since an end may be reported twice.
        self._ended: dict[str, None] = {}
        self._kills: dict[str, protocol.Kill] = {}
        self._events = self._receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Offer | Update]:
        return self

    def __next__(self) -> Offer | Update:
        return next(self._events)

    def demand(self, resources: Resources, count: int) -> None:
        """Say how many tasks of this size are waiting. The count stands until it is changed."""
        self._shapes[resources] = count
        self._send_demand()

    def accept(self, offer: Offer, tasks: Sequence[Task]) -> None:
        """Launch tasks on an offer, and decline what is left of it."""
        if not tasks:
            self.decline(offer)
            return
        devices = list(offer.devices)
        launches = []
        for task in tasks:
            count = task.resources.milli_gpus // WHOLE
            claim, devices = Claim(task.resources, (), tuple(devices[:count])), devices[count:]
            config = {"Cmd": list(task.command), "Env": [f"{k}={v}" for k, v in task.env.items()]}
            launches.append(
                protocol.Task(task.id, claim, task.image, Payload(json.dumps(config).encode()))
            )
            self._live[task.id] = (offer.node, self._nodes[offer.node].instance, None)
        self._calls.append(protocol.Accept(offer.node, (offer.id,), tuple(launches)))

    def decline(self, offer: Offer, refuse_seconds: float = 5.0) -> None:
        """Give an offer back. Its node is not offered again for this long, unless room is freed."""
        self._calls.append(protocol.Decline((offer.id,), refuse_seconds))

    def kill(self, task: str, grace_seconds: float = 10.0) -> None:
        """Send a task SIGTERM, and SIGKILL if it has not ended in time."""
        if task in self._live:
            self._kills[task] = protocol.Kill(self._live[task][0], task, 0, grace_seconds)
            self._calls.append(self._kills[task])

    def close(self) -> None:
        """Send the last calls and disconnect. Tasks go on, for the next framework of this name."""
        self._events.close()
        self._channel.close()

    def _send_demand(self) -> None:
        shapes = (protocol.Shape(size, count) for size, count in self._shapes.items() if count)
        self._calls.append(protocol.Demand(tuple(shapes)))

    def _flush(self) -> None:
        calls, self._calls = self._calls, []
        for data in wire.FRAMEWORK.up.encode(calls):
            self._outbox.put(data)

    def _receive(self) -> Generator[Offer | Update, None, None]:
        while True:
            method: Any = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.FRAMEWORK.name}")
            self._outbox = queue.SimpleQueue()
            self._calls = [protocol.RegisterFramework(self._name, self._epoch, self._master_epoch)]
            self._send_demand()
            self._flush()
            stream = method(iter(self._outbox.get, None))
            try:
                for data in stream:
                    for message in wire.FRAMEWORK.down.decode(data):
                        if (event := self._handle(message)) is not None:
                            yield event
                        self._flush()
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                    raise StowerError(f"the master refused: {error.details()}") from None
            except GeneratorExit:
                self._flush()
                self._outbox.put(None)
                with contextlib.suppress(grpc.RpcError):
                    for _ in stream:  # The master hangs up once it has read all of our calls.
                        pass
                raise
            finally:
                self._outbox.put(None)
            self._channel.close()
            time.sleep(0.1)
            self._channel = self._masters.connect(math.inf)

    def _handle(self, message: Message) -> Offer | Update | None:
        match message:
            case protocol.Refused(retry=False):
                raise StowerError(f"the master refused: {message.message}")
            case protocol.Registered():
                self._master_epoch = message.master_epoch
            case protocol.AuthorityChanged():
                self._masters.authority_changed(self._channel, message.fingerprint)
            case protocol.NodeChanged(node=node, unreachable=unreachable):
                self._nodes[node.name] = node
                if not unreachable:
                    self._ask_about(node.name)
            case protocol.Offer():
                node = self._nodes[message.node]
                runtimes = tuple(each for each in node.runtimes if each not in node.runtimes_down)
                return Offer(message.id, node.name, message.resources, runtimes, message.devices)
            case protocol.Update():
                return self._update(message)
        return None

    def _ask_about(self, node: str) -> None:
        for task, (where, instance, _) in self._live.items():
            if where == node:
                self._calls.append(protocol.Reconcile(node, instance, (task,)))
                if task in self._kills:
                    self._calls.append(self._kills[task])

    def _update(self, update: protocol.Update) -> Update | None:
        _, instance, last = self._live.get(update.task, ("", "", None))
        if update.state.final:
            self._calls.append(protocol.Acknowledge(update.node, task=update.task))
            self._kills.pop(update.task, None)
            self._live.pop(update.task, None)
            if update.task in self._ended:
                return None
            self._ended[update.task] = None
            if len(self._ended) > _ENDS_REMEMBERED:
                del self._ended[next(iter(self._ended))]
        else:
            self._live[update.task] = (update.node, instance, update.state)
        if update.state is last:
            return None
        return Update(update.task, update.node, update.state, update.exit_code, update.message)
