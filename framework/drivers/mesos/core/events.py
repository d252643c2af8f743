"""The events that the driver gives its core, and the orders that the core returns."""

from stower.common.model.values import Value
from stower.framework.core.model.events import ClusterLost, DriverCall
from stower.framework.drivers.mesos.core import messages


class Connected(Value, frozen=True):
    """Both streams are open, and offers are suppressed."""

    framework_id: str
    state: messages.State


class Call(Value, frozen=True):
    """A call of the scheduler API. Calls are made in order, and a failure ends the connection."""

    type: str
    body: messages.Json

    def __repr__(self) -> str:
        # The body is hidden, since a launch holds a container's environment.
        return f"<{self.type}>"


class Rejected(Value, frozen=True):
    """The master rejected the call that launched these tasks as malformed."""

    tasks: tuple[str, ...]
    message: str


class ListAgents(Value, frozen=True):
    """List the agents: no event reports reservations, a drain or a lost agent connection."""


Order = Call | ListAgents
Event = DriverCall | ClusterLost | Connected | Rejected | messages.Body | messages.Agents
