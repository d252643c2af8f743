"""All that decides where a container can run."""

from stower.common.protocol import runtime_for
from stower.common.resources import Port, Resources
from stower.common.values import Value
from stower.framework.core.container import Container
from stower.framework.core.rules import Rule


class Need(Value, frozen=True, cache_hash=True):
    runtime: str
    resources: Resources
    ports: tuple[Port, ...] = ()
    node: str = ""  # The only node that will do, if there is one.
    image_ids: tuple[str, ...] = ()  # A node with one of these is preferred.
    local_image: str = ""  # If set, no other node will do.
    uses: tuple[tuple[str, str], ...] = ()
    devices: tuple[int, ...] = ()  # The only GPUs that will do, if there are such.
    not_on: str = ""  # A node that has just failed it.
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Rule, ...] = ()
    own: tuple[Rule, ...] = ()  # Those of its affinities that name containers like itself.
    strategy: str = ""
    confined: bool = False

    # What `uses` comes to at present. `Ties.resolve` fills these in, and `node`.
    tied_by: str = "its files are"
    must_hold: tuple[tuple[str, str], ...] = ()
    waits: str = ""  # Why no node will do.

    @classmethod
    def of(cls, container: Container) -> "Need":
        spec, status = container.spec, container.status
        pinned = status.on_node
        local = not pinned and (spec.image_is_local or container.pull_failed)
        return cls(
            runtime_for(spec.image),
            spec.resources.at_least(container.reserved) if container.reserved else spec.resources,
            spec.ports,
            node=status.node if pinned else "",
            image_ids=() if pinned else spec.image_ids,
            local_image=spec.image if local else "",
            uses=spec.uses,
            devices=status.devices if pinned else (),
            not_on=container.doubt[0] if container.doubt and not pinned else "",
            constraints=spec.constraints,
            affinities=spec.affinities,
            own=tuple(rule for rule in spec.affinities if names(rule, container)),
            strategy=spec.strategy,
            confined=spec.confined,
        )


def names(affinity: Rule, container: Container) -> bool:
    """Whether it is about this container: by name or id, or else by a label."""
    if affinity.user and affinity.user != container.spec.user:
        return False
    if affinity.key == "container":
        return affinity.finds((container.name, container.id, container.id[:12]))
    return affinity.key != "image" and affinity.finds(affinity.in_labels(container.spec.labels))
