"""What a user has asked of a container."""

from enum import Enum

import msgspec

from stower.common.docker.labels import USER
from stower.common.model.protocol import SharedData, Upload
from stower.common.model.resources import WHOLE, Port, Resources
from stower.common.model.values import EMPTY, Payload, Value, replace
from stower.framework.core.model.options import JobOptions
from stower.framework.core.model.shared import SharedRecord

CONTAINER = "container"  # This is a kind in `Spec.uses`, as networks and volumes are.

DEFAULT_STOP_TIMEOUT = 10
_BYTES_PER_WEIGHT = 4 << 10
_ITEM_BYTES = 200  # A label or an upload takes about this much memory.
MOST_UPLOADS = 1000


class Restart(Enum):
    NO = "no"
    ALWAYS = "always"
    UNLESS_STOPPED = "unless-stopped"
    ON_FAILURE = "on-failure"


class Flavor(Value, frozen=True):
    name: str
    resources: Resources


class Spec(JobOptions, frozen=True):
    """What the scheduler needs to know of a container, besides the job options that it inherits.

    Everything else is in `config`, which only the runtime reads.
    """

    image: str
    # Where the size depends on the node, this is the size at the container's last placement.
    resources: Resources
    ports: tuple[Port, ...] = ()
    reschedule_after: float | None = None  # If set, the container may be replaced on another node.
    auto_remove: bool = False
    restart: Restart = Restart.NO
    restart_limit: int = 0  # This limits the restarts of ON_FAILURE; 0 means no limit.
    stop_timeout: int = DEFAULT_STOP_TIMEOUT  # A negative time-out means no limit.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    config: Payload = EMPTY
    api_version: str = ""
    platform: str = ""
    # These describe the image that the name meant when the container was created. Engines differ
    # in the id that they give one image.
    image_ids: tuple[str, ...] = ()
    image_fingerprint: str = ""
    image_architecture: str = ""
    image_on_engines: str = ""  # What engines call the image, if that differs from `image`.
    image_digest: str = ""  # Other nodes can pull that very image by this, if a registry has it.
    registry_auth: Payload = EMPTY
    # Each pair is the kind and the name of a network, volume or container that this one uses.
    uses: tuple[tuple[str, str], ...] = ()
    # An ordinary user made the container, so it may use and name only what that user owns.
    confined: bool = False
    array: str = ""
    index: int = 0  # This is the container's position in its array.
    count: int = 0  # Its array was submitted with so many members.
    flavors: tuple[Flavor, ...] = ()  # The preferred flavor comes first.
    writes: tuple[str, ...] = ()  # These volumes are mounted writable. The names are the user's.
    sticky: tuple[SharedRecord, ...] = ()  # Each is the template of one sticky volume.
    all_gpus: bool = False  # The container takes all the GPUs that its node has.
    gpu_ids: tuple[str, ...] = ()  # Only the cards with these UUIDs will do.
    fresh_runs: bool = False  # No files are kept between runs, so the next may be on any node.
    uploads: tuple[Upload, ...] = ()  # Every attempt begins with these files.
    # The node's paths that it mounts, and the user that it then runs as. They are not in `config`.
    shared_data: SharedData | None = None
    size_notes: tuple[str, ...] = ()  # Each says how a shorthand such as -c 2 was read.

    @property
    def shared_targets(self) -> list[str]:
        """The container has its shared data at these paths."""
        return [each.target for each in self.shared_data.binds] if self.shared_data else []

    def grace(self, timeout: int | None = None) -> float | None:
        """Return the seconds from the stop signal to SIGKILL when a user stops the container.

        `timeout` replaces the container's own. None means that SIGKILL never follows.
        """
        timeout = self.stop_timeout if timeout is None else timeout
        return float(timeout) if timeout >= 0 else None

    @property
    def interruptible(self) -> bool:
        return self.preemptible or self.reschedule_after is not None

    @property
    def is_service(self) -> bool:
        """Whether the container runs until somebody stops it."""
        return self.restart in (Restart.ALWAYS, Restart.UNLESS_STOPPED)

    @property
    def may_run_again(self) -> bool:
        """Whether Stower may give the container a fresh run that its user did not ask for."""
        return self.interruptible or self.retries > 0

    @property
    def gang_indexes(self) -> range:
        """The indexes of its gang's members, if its array is divided into whole gangs."""
        if self.gang is None or self.count % self.gang.size or not self.count:
            return range(0)
        first = self.index - self.index % self.gang.size
        return range(first, first + self.gang.size)

    @property
    def has_independent_members(self) -> bool:
        """Whether a member of its array can be admitted and placed before the others exist."""
        has_links = any(kind == CONTAINER for kind, _ in self.uses)
        return not (self.gang or self.sticky or self.split or has_links)

    @property
    def has_gpus_by_node(self) -> bool:
        """Whether its amount of GPUs depends on the node that it gets."""
        return self.all_gpus or bool(self.gpu_memory)

    @property
    def least(self) -> Resources:
        """Return the smallest size that the container could get. A hold keeps room for this."""
        if self.has_gpus_by_node:
            return replace(self.resources, milli_gpus=WHOLE if self.all_gpus else 1)
        sizes = (each.resources for each in self.flavors)
        return min(sizes, key=lambda r: (r.milli_gpus, *r.amounts()), default=self.resources)

    @property
    def weight(self) -> int:
        """Return how many ordinary containers take as much of the framework's memory as this."""
        items = len(self.labels) + len(self.uploads)
        return 1 + (len(self.config.data) + _ITEM_BYTES * items) // _BYTES_PER_WEIGHT

    @property
    def is_private(self) -> bool:
        """Whether an ordinary user may read its reasons, which then must not tell of others."""
        return self.confined or USER in self.labels

    @property
    def network_user(self) -> str:
        """Return whose default network the container is on. The operators share one, named ""."""
        return self.user if self.is_private else ""

    def knows(self, other: "Spec") -> bool:
        return other.user == self.user or not self.is_private

    @property
    def image_reference(self) -> str:
        return self.image_on_engines or self.image

    @property
    def image_is_local(self) -> bool:
        return bool(self.image_ids) and not self.image_digest
