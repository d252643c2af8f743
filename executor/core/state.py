"""What an executor keeps, and how it tells the master."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from stower.common.model.protocol import (
    DOCKER,
    HOST,
    ExecutorReport,
    Fault,
    Holding,
    Kill,
    Removed,
    TaskState,
    Update,
)
from stower.common.model.resources import Claim
from stower.common.model.values import Value
from stower.common.runtime.step import Context, Send, Tables
from stower.executor.core.events import Order, Prepare

REPEAT_SECONDS = 3.0  # SIGKILL and removal are repeated until they are seen to have worked.


class Identity(Value, frozen=True):
    """Stored in the table "executor"."""

    disk: str  # Random. Containers are labelled with it.
    epoch: int
    resets: int = 0  # How often the cluster has declared this node gone.
    gpu_ids: tuple[str, ...] = ()  # The cards that the devices in stored claims stand for.

    @property
    def instance(self) -> str:
        return f"{self.disk}.{self.resets}" if self.resets else self.disk


class ContainerRecord(Value, frozen=True):
    """Stored in "containers", from just before its first start until it has vanished."""

    name: str
    framework: str
    runtime: str
    claim: Claim  # Of its latest launch.
    ephemeral: bool = False  # It goes when its task's end is acknowledged.
    # Its framework counts on its being here. Until then a failed launch takes it away again.
    kept: bool = False
    started_at: float = 0.0  # Of the latest run that has been accounted for.
    barred: bool = False  # A start was given up. Should it happen after all, it is killed.


@dataclass(frozen=True, slots=True)
class Saved:
    """The tables that an executor writes, as they were found at start."""

    containers: Mapping[str, ContainerRecord] = field(default_factory=dict)
    tasks: Mapping[str, Update] = field(default_factory=dict)  # From its start until acknowledged.
    removals: Mapping[str, Removed] = field(default_factory=dict)  # Until acknowledged.
    identity: Identity | None = None

    @classmethod
    def load(cls, tables: Tables) -> "Saved":
        return cls(
            tables.load("containers", ContainerRecord),
            tables.load("tasks", Update),
            tables.load("removals", Removed),
            tables.load("executor", Identity).get("identity"),
        )


@dataclass(slots=True, eq=False)
class Attempt:
    """A task that has not ended. It may start once nothing in the middle group is missing."""

    id: str
    container: str

    prepared: bool = True
    confirmed: bool = True
    attachments_missing: int = 0

    deferred_prepare: Prepare | None = None  # Until it is confirmed.
    pulling: bool = False
    create_only: bool = False
    gated: bool = False
    start_ordered: bool = True
    start_done: bool = False
    kills: list[Kill] = field(default_factory=list)  # Asked for while the start was under way.
    deadline: float = math.inf  # For SIGKILL.


class State:
    def __init__(self, context: Context[Send | Order], node: str, saved: Saved) -> None:
        self.context = context
        self.node = node
        self.link: int | None = None  # Set once the master has been sent all of the below.
        self.containers = dict(saved.containers)
        self.updates = dict(saved.tasks)
        self.removals = dict(saved.removals)
        self.relisted: dict[str, None] = {}  # Runtimes, since they last came up.
        self.outside: dict[str, Claim] = {}
        self.inventory: dict[
            tuple[str, str], dict[str, Holding]
        ] = {}  # By runtime and kind, and id.
        self.attempts: dict[str, Attempt] = {  # By container.
            update.container: Attempt(update.task, update.container)
            for update in saved.tasks.values()
            if not update.state.final
        }

    def holdings(self, kind: str) -> dict[str, Holding]:
        return self.inventory.get((HOST, kind), {}) | self.inventory.get((DOCKER, kind), {})

    def attempt(self, task: str) -> Attempt | None:
        update = self.updates.get(task)
        return self.attempts[update.container] if update and not update.state.final else None

    def tell(self, report: ExecutorReport) -> None:
        """Without a link nothing is lost: registering states everything again."""
        if self.link is not None:
            self.context.emit(Send(self.link, report))

    def publish(self, update: Update) -> None:
        if update != self.updates.get(update.task):
            self.updates[update.task] = update
            self.context.write("tasks", update.task, update)
            self.tell(update)

    def end(self, attempt: Attempt, update: Update) -> None:
        del self.attempts[attempt.container]
        self.context.timers.cancel(attempt)
        self.publish(update)

    def change(self, container: str, **changes: object) -> ContainerRecord:
        record = self.containers[container] = replace(self.containers[container], **changes)
        self.context.write("containers", container, record)
        return record


def ended(update: Update, state: TaskState, message: str, fault: Fault = Fault.NONE) -> Update:
    return replace(update, state=state, message=message, fault=fault, pid=0, paused=False)
