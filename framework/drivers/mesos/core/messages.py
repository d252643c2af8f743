"""The fields of Mesos's messages that we read. Its JSON leaves empty lists out."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Amount = Annotated[float, Meta(ge=0, le=1e15)]
Json = dict[str, Any]


class MesosMessage(msgspec.Struct, frozen=True, gc=False):
    pass


class Id(MesosMessage, frozen=True):
    value: str


class Scalar(MesosMessage, frozen=True):
    value: Amount = 0


class Range(MesosMessage, frozen=True):
    begin: int
    end: int


class Ranges(MesosMessage, frozen=True):
    range: tuple[Range, ...] = ()


class Resource(MesosMessage, frozen=True):
    name: str
    scalar: Scalar = Scalar()
    ranges: Ranges = Ranges()
    role: str = "*"
    reservations: tuple[Json, ...] = ()  # A task must repeat the reservations exactly.
    revocable: Json | None = None


class _Number(MesosMessage, frozen=True):
    value: float


class Attribute(MesosMessage, frozen=True):
    name: str
    text: Id | None = None
    scalar: _Number | None = None


class AgentInfo(MesosMessage, frozen=True):
    hostname: str
    id: Id
    port: int = 5051
    attributes: tuple[Attribute, ...] = ()


class Agent(MesosMessage, frozen=True):
    agent_info: AgentInfo
    active: bool
    deactivated: bool = False
    drain_info: Json | None = None
    pid: str = ""
    total_resources: tuple[Resource, ...] = ()


class Status(MesosMessage, frozen=True):
    task_id: Id
    state: str
    message: str = ""
    reason: str = ""
    agent_id: Id | None = None
    timestamp: Annotated[float, Meta(ge=0, le=1e11)] = 0
    uuid: str = ""


class Task(MesosMessage, frozen=True):
    task_id: Id
    framework_id: Id
    agent_id: Id
    state: str
    resources: tuple[Resource, ...] = ()
    statuses: tuple[Status, ...] = ()


class Offer(MesosMessage, frozen=True):
    id: Id
    agent_id: Id
    resources: tuple[Resource, ...] = ()


class Agents(MesosMessage, frozen=True):
    agents: tuple[Agent, ...] = ()


class Tasks(MesosMessage, frozen=True):
    tasks: tuple[Task, ...] = ()
    completed_tasks: tuple[Task, ...] = ()


class State(MesosMessage, frozen=True):
    get_agents: Agents = Agents()
    get_tasks: Tasks = Tasks()


class Subscribed(MesosMessage, frozen=True):
    framework_id: Id | None = None  # The scheduler API sets this.
    get_state: State | None = None  # The operator API sets this.
    heartbeat_interval_seconds: Annotated[float, Meta(gt=0, le=86400)] = 15


class Offers(MesosMessage, frozen=True):
    offers: tuple[Offer, ...] = ()


class Rescind(MesosMessage, frozen=True):
    offer_id: Id


class Update(MesosMessage, frozen=True):
    status: Status


class Error(MesosMessage, frozen=True):
    message: str


class TaskAdded(MesosMessage, frozen=True):
    task: Task


class TaskUpdated(MesosMessage, frozen=True):
    framework_id: Id
    status: Status
    state: str  # The task's latest state. `status` may be behind it.


class AgentAdded(MesosMessage, frozen=True):
    agent: Agent


class AgentRemoved(MesosMessage, frozen=True):
    agent_id: Id


Body = (
    Subscribed
    | Offers
    | Rescind
    | Update
    | Error
    | TaskAdded
    | TaskUpdated
    | AgentAdded
    | AgentRemoved
)


class Event(MesosMessage, frozen=True):
    """An event of either API. Its body is in the field that is named after its type."""

    type: str
    subscribed: Subscribed | None = None
    offers: Offers | None = None
    rescind: Rescind | None = None
    update: Update | None = None
    error: Error | None = None
    task_added: TaskAdded | None = None
    task_updated: TaskUpdated | None = None
    agent_added: AgentAdded | None = None
    agent_removed: AgentRemoved | None = None

    @property
    def body(self) -> Body | None:
        """The event's body, or None for a type that the driver ignores."""
        name = self.type.lower()
        return getattr(self, name) if name in self.__struct_fields__[1:] else None
