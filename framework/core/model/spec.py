"""What a user has asked of a container."""

import math
from enum import Enum

import msgspec

from stower.common.model.resources import WHOLE, Port, Resources
from stower.common.model.values import EMPTY, Payload, Value, replace
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.shared import SharedRecord

CONTAINER = "container"  # A kind of thing that a container uses, beside networks and volumes.

_BYTES_OF_ONE, _LABEL_BYTES = 4 << 10, 200


class Restart(Enum):
    NO = "no"
    ALWAYS = "always"
    UNLESS_STOPPED = "unless-stopped"
    ON_FAILURE = "on-failure"


class Gang(Value, frozen=True):
    name: str
    size: int


class Flavor(Value, frozen=True):
    name: str
    resources: Resources


class Split(Enum):
    """How a group is divided among sites."""

    FILL = "fill"
    SPREAD = "spread"
    ONE_REGION = "one-region"


class Spec(Value, frozen=True):
    """What the scheduler has a stake in. All else is in `config`, for the runtime."""

    image: str
    resources: Resources
    ports: tuple[Port, ...] = ()
    priority: int = 0
    queue_timeout: float | None = None
    reschedule_after: float | None = None  # If set, it may be replaced on another node.
    auto_remove: bool = False
    restart: Restart = Restart.NO
    restart_limit: int = 0  # For ON_FAILURE; 0 for none.
    stop_timeout: int = 10  # Negative for no limit.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    config: Payload = EMPTY
    api_version: str = ""
    platform: str = ""
    # The image that the name meant when the container was created. Engines differ in its id.
    image_ids: tuple[str, ...] = ()
    image_fingerprint: str = ""
    image_architecture: str = ""
    image_digest: str = ""  # By which other nodes can pull that very image, if a registry has it.
    registry_auth: Payload = EMPTY
    uses: tuple[tuple[str, str], ...] = ()  # Networks, volumes and containers, by kind and name.
    user: str = ""  # Its owner, toward whose share it counts.
    confined: bool = False  # An ordinary user made it, so it may use and name only what is theirs.
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Rule, ...] = ()
    strategy: str = ""  # The operator's if empty.
    time_limit: float | None = None
    preemptible: bool = False
    gang: Gang | None = None
    array: str = ""
    index: int = 0  # In its array.
    supervisor: bool = False  # It submits others, and waits for them.
    group: str = ""  # For sticky volumes and sites, in place of its array's, gang's or own name.
    split: Split | None = None
    flavors: tuple[Flavor, ...] = ()  # By preference. `resources` is then that of the last placed.
    writes: tuple[str, ...] = ()  # The volumes that it mounts writable, by the names that it gave.
    sticky: tuple[SharedRecord, ...] = ()  # What to make each of its sticky volumes from.
    all_gpus: bool = False  # It takes all that its node has. `resources` is then as last placed.
    gpu_ids: tuple[str, ...] = ()  # The only cards that will do, by UUID.
    fresh_runs: bool = False  # It keeps no files between runs, so any node will do for the next.

    def grace(self, timeout: int | None = None) -> float | None:
        """Seconds from the stop signal to SIGKILL, its own unless given. None for never."""
        timeout = self.stop_timeout if timeout is None else timeout
        return float(timeout) if timeout >= 0 else None

    @property
    def interruptible(self) -> bool:
        return self.preemptible or self.reschedule_after is not None

    @property
    def least(self) -> Resources:
        """The smallest size that it could be given. Of flavors, room is held for this one."""
        if self.all_gpus:
            return replace(self.resources, milli_gpus=WHOLE)
        sizes = (each.resources for each in self.flavors)
        return min(sizes, key=lambda r: (r.milli_gpus, *r.amounts()), default=self.resources)

    @property
    def longest_stop(self) -> float:
        return math.inf if (grace := self.grace()) is None else grace

    @property
    def longest(self) -> float:
        """For how long it can keep its room."""
        return math.inf if self.time_limit is None else self.time_limit + self.longest_stop

    @property
    def weight(self) -> int:
        """For how many ordinary containers it counts, in the memory that it takes."""
        return 1 + (len(self.config.data) + _LABEL_BYTES * len(self.labels)) // _BYTES_OF_ONE

    def knows(self, other: "Spec") -> bool:
        return not self.confined or other.user == self.user

    @property
    def image_is_local(self) -> bool:
        return bool(self.image_ids) and not self.image_digest
