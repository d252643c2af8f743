"""What runtimes tell the executor's core, and what the core orders them to do."""

from stower.common.model.protocol import Fault, Holding, Refresh, Task
from stower.common.model.resources import NOTHING, Claim, Port, Resources
from stower.common.model.values import EMPTY, Payload, Value


class ContainerObserved(Value, frozen=True):
    """One of our containers as it is now. Sightings of one container arrive in order."""

    runtime: str
    container: str
    framework: str
    started_at: float = 0.0  # Of its latest run, and so that run's identity. 0 if it never ran.
    running: bool = False
    finished_at: float = 0.0
    exit_code: int = 0  # If it is running: that of the run before, as far as is known.
    oom_killed: bool = False
    pid: int = 0
    paused: bool = False
    health: str = ""
    limits: Resources = NOTHING  # Zero for what it does not declare.
    ports: tuple[Port, ...] = ()
    details: Payload = EMPTY


class ContainerVanished(Value, frozen=True):
    container: str
    exit_code: int | None = None  # If an event told of it.


class OutsideClaimObserved(Value, frozen=True):
    """A container that is not ours takes this room, or (with None) no longer takes any."""

    id: str
    claim: Claim | None


class InventoryListed(Value, frozen=True):
    """All the images, networks or volumes that a runtime has, by id."""

    runtime: str
    kind: str
    holdings: dict[str, Holding]


class RefreshDone(Value, frozen=True):
    refresh: Refresh


class RuntimeUp(Value, frozen=True):
    runtime: str
    api_version: str = ""


class EngineDescribed(Value, frozen=True):
    """What the node's engine can do. The fields are those of `Node`."""

    architecture: str
    lacks: tuple[str, ...]
    warnings: tuple[str, ...]


class RuntimeDown(Value, frozen=True):
    runtime: str
    trouble: str = ""


class Relisted(Value, frozen=True):
    """Every container of the runtime has been seen, or has vanished, since the Survey."""

    runtime: str


class Progressed(Value, frozen=True):
    task: str
    pulling: bool = True


class Prepared(Value, frozen=True):
    task: str


class Attached(Value, frozen=True):
    container: str


class Started(Value, frozen=True):
    """The runtime has started the task. A sighting follows."""

    task: str


class LaunchFailed(Value, frozen=True):
    """The task certainly did not start. With a fault, it is worth trying elsewhere."""

    task: str
    message: str
    fault: Fault = Fault.NONE


class ShuttingDown(Value, frozen=True):
    """Stop every task and take no more."""

    remove: bool = False  # Every container too.


RuntimeEvent = (
    ContainerObserved
    | ContainerVanished
    | OutsideClaimObserved
    | InventoryListed
    | RefreshDone
    | RuntimeUp
    | EngineDescribed
    | RuntimeDown
    | Relisted
    | Progressed
    | Prepared
    | Attached
    | Started
    | LaunchFailed
)


class Relist(Value, frozen=True):
    """Look at every container, and at these even if they are not listed."""

    runtime: str
    containers: tuple[str, ...]


class RunRefresh(Value, frozen=True):
    """Look at the container that the refresh names, or else take stock."""

    runtime: str
    refresh: Refresh


class Inspect(Value, frozen=True):
    """Report the container as seen or vanished, if the runtime answers."""

    runtime: str
    container: str


class Prepare(Value, frozen=True):
    """Create the container, in place of any that was left under its name and never ran."""

    runtime: str
    container: str
    framework: str
    task: Task


class Start(Value, frozen=True):
    runtime: str
    container: str
    task: str


class Abort(Value, frozen=True):
    """Stop waiting for the Prepare or Start of this task."""

    task: str


class SendSignal(Value, frozen=True):
    runtime: str
    container: str
    signal: int  # 0 for the container's own stop signal.


class Delete(Value, frozen=True):
    """Kill and remove the container. It vanishes if that works."""

    runtime: str
    container: str
    volumes: bool


Order = Relist | RunRefresh | Inspect | Prepare | Start | Abort | SendSignal | Delete
