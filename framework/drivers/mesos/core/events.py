"""What the shell tells the core, and the orders that it gets."""

from stower.common.model.values import Value
from stower.framework.core.model.events import ClusterLost, DriverCall
from stower.framework.drivers.mesos.core import messages


class Connected(Value, frozen=True):
    """Both streams are open, and offers are suppressed."""

    framework_id: str
    state: messages.State


class Call(Value, frozen=True):
    """Of the scheduler API. Calls are made in order, and one that fails ends the connection."""

    type: str
    body: messages.Json

    def __repr__(self) -> str:
        return f"<{self.type}>"  # A launch holds an environment.


class Rejected(Value, frozen=True):
    """The master found these tasks' call malformed."""

    tasks: tuple[str, ...]
    message: str


class ListAgents(Value, frozen=True):
    """No event tells of reservations, or of an agent that is drained or has lost its connection."""


Order = Call | ListAgents
Event = DriverCall | ClusterLost | Connected | Rejected | messages.Body | messages.Agents
