"""Networks and volumes, as they are stored."""

from enum import Enum

from stower.common.docker.names import given_name
from stower.common.model.values import EMPTY, Payload, Value
from stower.framework.core.model.rules import Rule

Key = tuple[str, str]  # This is a kind, and an id or a name.
Family = tuple[str, str]  # This is an owner, and the name by which a volume can be claimed.


class VolumeState(Enum):
    UNPLACED = "unplaced"
    PENDING = "pending"
    READY = "ready"
    UNREACHABLE = "unreachable"
    LOST = "lost"


class Access(Enum):
    MULTI_WRITER = "multi-writer"
    SINGLE_WRITER = "single-writer"
    READ_ONLY = "read-only"


class Terms(Value, frozen=True):
    """What a user asks of a volume."""

    size: int = 0
    constraints: tuple[Rule, ...] = ()
    access: Access = Access.MULTI_WRITER
    sticky: str = ""  # The volume can be claimed by this name in place of its own.


class Slot(Value, frozen=True):
    """A place in a group, which one container after another may fill."""

    user: str
    group: str
    number: int


class SharedRecord(Value, frozen=True):
    """A network or a named volume, stored in "shared". It is made with its first container."""

    kind: str
    name: str  # This is its name on a node.
    id: str
    created_at: float
    config: Payload = EMPTY
    node: str = ""
    instance: str = ""
    owner: str = ""

    # The other fields are for volumes only.
    terms: Terms = Terms()
    runtime: str = ""  # This is its first container's runtime. The other cannot reach its files.
    tentative: bool = False  # The volume has its node only by a launch that may yet fail.
    made: bool = False  # Its node has reported it.
    used: bool = False  # A container has run with it, so there is data to lose.
    left_on: tuple[str, ...] = ()  # It was released from these nodes, which may have a copy.
    claim: Slot | None = None
    holder: str = ""  # This container was the last in that slot, and may be long gone.

    @property
    def key(self) -> Key:
        return (self.kind, self.name)

    @property
    def given_name(self) -> str:
        """Its name as its owner writes it."""
        return given_name(self.owner, self.name)

    @property
    def access(self) -> Access:
        return Access.SINGLE_WRITER if self.claim else self.terms.access

    @property
    def family(self) -> Family:
        """A sticky mount may claim any volume of its own family."""
        return (self.owner, self.terms.sticky or self.given_name)


class Abandoned(Value, frozen=True):
    """A volume that was given up while its node was away. It is stored in "abandoned"."""

    node: str
    name: str
