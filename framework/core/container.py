"""A container: what its user asked for, and what has become of it.

    CREATED --start--> QUEUED --offer--> LAUNCHING --seen running--> RUNNING --> EXITED
                        ^  ^---dropped-------'                          |          |
                        |                                          RESTARTING      |
                        '-----------------------------------------------'---start--'

It has a task and a claim while it is LAUNCHING or RUNNING. In CREATED or EXITED it may have a task
that only puts its files on a node. Removal is apart from the phase, because a container that is
being removed may still be running.
"""

from dataclasses import dataclass
from enum import Enum

from stower.common.model.protocol import VOLUME, Kill
from stower.common.model.resources import NO_CLAIM, NOTHING, Claim, Resources
from stower.common.model.values import EMPTY, Payload, Value
from stower.framework.core.model.shared import SharedRecord, Slot
from stower.framework.core.model.spec import Spec

ANOTHERS = "another user's container"


class Definition(Value, frozen=True):
    """Stored in the table "containers". Only its user changes it."""

    id: str
    name: str
    key: str  # Its name on a node: never used again, and changed only if it moves.
    created_at: float
    spec: Spec


class Phase(Enum):
    CREATED = "created"
    QUEUED = "queued"
    LAUNCHING = "launching"
    RUNNING = "running"
    RESTARTING = "restarting"
    EXITED = "exited"

    __hash__ = object.__hash__  # An Enum's own is written in Python.


class Removal(Enum):
    NONE = "none"
    ASKED = "asked"
    # Gone for its user, with its name free, but its node has yet to say that it is gone.
    UNCONFIRMED = "unconfirmed"


class Choice(Value, frozen=True):
    """Why it was placed where it was."""

    ground: str = ""  # A strategy, or what went before that.
    free: Resources = NOTHING  # On the node, just before.
    flavor: str = ""
    site: str = ""  # If it is of a group that is split.


class Status(Value, frozen=True):
    """Stored in "statuses"."""

    phase: Phase = Phase.CREATED
    turn: int = 0  # Its place in the queue among those of its priority.
    queued_at: float = 0.0
    attempts: int = 0  # Numbers its tasks.

    node: str = ""  # Where its task is, or else its files.
    instance: str = ""
    on_node: bool = False  # It has files on `node`, so it runs nowhere else.
    devices: tuple[int, ...] = ()  # With its files: the GPUs that it was created with.
    gpu_ids: tuple[str, ...] = ()  # The same cards by identity, which outlasts a renumbering.
    task: str = ""
    last_run: str = ""  # If its runs are fresh: the last task that ran, which has its logs.
    claim: Claim = NO_CLAIM
    choice: Choice = Choice()
    muster: str = ""  # Names the attempt to start its gang that is under way.
    released: bool = False  # In that attempt, every member has been told to start.
    slot: Slot | None = None  # From its first start, if it has sticky volumes.
    claimed: tuple[tuple[str, str], ...] = ()  # By the name that it gave: that slot's volumes.
    deadline: float = 0.0  # Of its time limit, by our own clock, while it runs.

    started_at: float = 0.0
    finished_at: float = 0.0
    exit_code: int = 0
    error: str = ""
    oom_killed: bool = False
    pid: int = 0
    paused: bool = False
    health: str = ""
    details: Payload = EMPTY
    lost: bool = False  # Its node no longer knew of its last run. It may yet find it.

    restarts: int = 0
    quick_exits: int = 0  # In a row; they lengthen the pause before a restart.
    kill: Kill | None = None  # Sent again whenever its node returns, until the task ends.
    signals: tuple[int, ...] = ()  # Sent once, when its node returns.
    stopped: bool = False  # By its user, so its restart policy rests.
    cause: str = ""  # Why we are stopping it for good, if we are.
    moving: bool = False  # It is being stopped so that it can run elsewhere, or later.
    preemptions: int = 0
    start_again: bool = False  # Once its task has ended.
    readers: int = 0  # Streams of its output that its automatic removal waits for.
    removal: Removal = Removal.NONE
    remove_volumes: bool = False


class Tag(Value, frozen=True):
    """Stored in "tags": what is known of an image's name beyond what nodes report."""

    outdated: tuple[str, ...] = ()  # Nodes still know these by the name, which was taken from them.
    owner: str = ""  # The ordinary user who gave the name, if one did.
    ids: tuple[str, ...] = ()  # To these images.
    pulled: bool = False
    made: bool = False  # By a build, commit, import, load or tag through Stower.
    digest: str = ""  # The registry's, from the last pull or push of the name through Stower.


@dataclass(slots=True, eq=False)
class Container:
    definition: Definition
    status: Status
    attached: int = 0  # Clients that wait to attach to its next run.
    removal_due: bool = False  # It has ended, and is removed once its readers are done.
    faults: int = 0  # Launches that nodes have failed since it was started.
    # A node that failed it, perhaps by its own fault, and how.
    doubt: tuple[str, str] | None = None
    gang_env: tuple[str, ...] = ()  # For its next launch.
    delay: str = ""  # What holds up its launch, if its node has said.
    at_gate: bool = False  # Its node could start it at once.
    pull_failed: bool = False  # So its image is copied from another node, as a local one is.
    reserved: Resources = NOTHING  # It counts as at least this, while its limits are being raised.

    @classmethod
    def draft(cls, spec: Spec) -> "Container":
        """Return a container that is in no registry, for asking where such a one could run."""
        return cls(Definition("", "", "", 0.0, spec), Status())

    @property
    def id(self) -> str:
        return self.definition.id

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def spec(self) -> Spec:
        return self.definition.spec

    @property
    def group(self) -> str:
        spec = self.spec
        return spec.group or spec.array or (spec.gang.name if spec.gang else self.name)

    @property
    def uses(self) -> tuple[tuple[str, str], ...]:
        uses, claimed = self.definition.spec.uses, self.status.claimed
        return (*uses, *((VOLUME, name) for _, name in claimed)) if claimed else uses

    @property
    def writes(self) -> tuple[str, ...]:
        """The volumes that it mounts writable, by their own names."""
        if not self.spec.sticky:
            return self.spec.writes
        names = {each.name: "" for each in self.spec.sticky} | dict(self.status.claimed)
        return tuple(filter(None, (names.get(name, name) for name in self.spec.writes)))

    @property
    def unclaimed(self) -> tuple[SharedRecord, ...]:
        """Its sticky volumes that have yet to be found or made."""
        claimed = dict(self.status.claimed)
        return tuple(each for each in self.spec.sticky if each.name not in claimed)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower goes first."""
        return (-self.spec.priority, self.status.turn)

    @property
    def active(self) -> bool:
        """Started and not yet ended. This is what Docker calls running."""
        return self.status.phase not in (Phase.CREATED, Phase.EXITED)

    @property
    def wanted(self) -> bool:
        return self.active and not self.status.stopped

    @property
    def movable(self) -> bool:
        """It is to be replaced when its node goes."""
        return self.wanted and self.spec.reschedule_after is not None

    def name_of(self, other: "Container") -> str:
        """What this one's user may be told of another."""
        return other.name if self.spec.knows(other.spec) else ANOTHERS
