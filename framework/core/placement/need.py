"""All that decides where a container can run."""

from collections.abc import Sequence
from enum import Enum

from stower.common.model.protocol import VOLUME, runtime_for
from stower.common.model.resources import WHOLE, Port, Resources
from stower.common.model.values import Value, replace
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account
from stower.framework.core.model.options import Split
from stower.framework.core.model.policy import UNLIMITED
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.shared import SharedRecord
from stower.framework.core.model.spec import Flavor
from stower.framework.core.residents import values_of


class CopyBlocker(Enum):
    """Why an image cannot be copied to one more node at present."""

    NO_SOURCE = "no source"
    BUSY = "busy"


class Need(Value, frozen=True, cache_hash=True):
    runtime: str
    resources: Resources
    ports: tuple[Port, ...] = ()
    node: str = ""  # The only node that will do, if there is one.
    image_ids: tuple[str, ...] = ()  # A node with one of these is preferred.
    image_fingerprint: str = ""
    image_architecture: str = ""
    local_image: str = ""  # The image's name, if a node that lacks it needs a copy from another.
    uses: tuple[tuple[str, str], ...] = ()
    devices: tuple[int, ...] = ()  # The only GPUs that will do, if there are such.
    gpu_ids: tuple[str, ...] = ()  # The same by identity. `on` finds their positions.
    all_gpus: bool = False  # `resources` is then the least that it could get. See `on`.
    not_on: str = ""  # A node that has just failed it.
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Rule, ...] = ()
    own: tuple[Rule, ...] = ()  # Those of its affinities that name containers like itself.
    strategy: str = ""
    confined: bool = False
    interruptible: bool = False  # It would lose nothing but time with a spot machine.
    supervisor: bool = False
    writes: tuple[str, ...] = ()
    sticky: tuple[SharedRecord, ...] = ()  # The volumes that it has yet to claim.
    flavors: tuple[Flavor, ...] = ()  # By preference. `resources` is then that of the least.
    split: Split | None = None
    group: tuple[str, str] = ("", "")  # If it is split: its user, and its name.

    # What it comes to at present. `Needs.resolve` fills these in, and `node`.
    disk: int = 0  # For the volumes that it uses and that have no node yet.
    region: str | None = None
    tied_by: str = "its files are"
    must_hold: tuple[tuple[str, str], ...] = ()
    waits: str = ""  # Why no node will do.
    most_gpus: int = UNLIMITED  # With `all_gpus`: what its user's quota allows it at all.
    gpus_left: int = UNLIMITED  # With `all_gpus`: what is left of that quota at present.
    copy_blocker: CopyBlocker | None = None

    @classmethod
    def of(cls, container: Container) -> "Need":
        spec, status = container.spec, container.status
        pinned = status.on_node and not spec.fresh_runs
        pull_failed = container.pull_failed and bool(spec.image_ids)
        local = not pinned and (spec.image_is_local or pull_failed)
        need = cls(
            runtime_for(spec.image),
            spec.resources.at_least(container.reserved) if container.reserved else spec.resources,
            spec.ports,
            node=status.node if pinned else "",
            image_ids=() if pinned else spec.image_ids,
            image_fingerprint="" if pinned else spec.image_fingerprint,
            image_architecture=spec.image_architecture if local else "",
            local_image=spec.image if local else "",
            uses=container.uses,
            devices=status.devices if pinned else (),
            gpu_ids=status.gpu_ids if pinned else spec.gpu_ids,
            not_on=container.doubt[0] if container.doubt and not pinned else "",
            constraints=spec.constraints,
            affinities=spec.affinities,
            own=tuple(rule for rule in spec.affinities if names(rule, container)),
            strategy=spec.strategy,
            confined=spec.confined,
            interruptible=spec.interruptible and not _has_volumes(container),
            supervisor=spec.supervisor,
            writes=container.writes,
        )
        if spec.sticky:
            sticky = container.unclaimed
            rules = (rule for each in sticky for rule in each.terms.constraints)
            need = replace(need, sticky=sticky, constraints=(*need.constraints, *rules))
        if spec.flavors and not pinned:
            need = replace(need, flavors=spec.flavors, resources=spec.least)
        if spec.all_gpus and not pinned:
            need = replace(need, all_gpus=True, resources=replace(need.resources, milli_gpus=WHOLE))
        if spec.split and not pinned:
            need = replace(need, split=spec.split, group=(spec.user, container.group))
        return need

    @property
    def image_key(self) -> str:
        return self.image_fingerprint or self.image_ids[0]

    def on(self, account: Account) -> "Need":
        """Return the need as it is on one node: with the number of GPUs, or the very cards."""
        if self.all_gpus:
            gpus = max(min(account.book.capacity.milli_gpus, self.most_gpus), WHOLE)
            return replace(self, resources=replace(self.resources, milli_gpus=gpus))
        if self.gpu_ids:
            return replace(self, devices=account.devices_named(self.gpu_ids))
        return self

    def narrowed(self, flavor: Flavor) -> "Need":
        return replace(self, resources=flavor.resources, flavors=(flavor,))

    def sizes(self) -> Sequence["Need"]:
        """In each of its flavors, by preference."""
        return list(map(self.narrowed, self.flavors)) if self.flavors else (self,)


def _has_volumes(container: Container) -> bool:
    return bool(container.spec.sticky) or any(kind == VOLUME for kind, _ in container.uses)


def names(affinity: Rule, container: Container) -> bool:
    """Whether it is about this container: by name or id, or else by a label."""
    if affinity.user and affinity.user != container.spec.user:
        return False
    return affinity.finds(values_of(container, affinity))
