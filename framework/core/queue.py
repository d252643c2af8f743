"""Containers that wait, in lines of one shape each, so that a line is judged only once."""

from collections.abc import Iterator
from dataclasses import dataclass

from sortedcontainers import SortedKeyList

from stower.common.protocol import runtime_for
from stower.common.resources import Port, Resources
from stower.common.values import Value
from stower.framework.core.container import Container


class Need(Value, frozen=True):
    """All that decides where a container can run."""

    runtime: str
    resources: Resources
    ports: tuple[Port, ...] = ()
    node: str = ""  # The only node that will do, if there is one.
    image_ids: tuple[str, ...] = ()  # A node with one of these is preferred.
    local_image: str = ""  # If set, no other node will do.
    uses: tuple[tuple[str, str], ...] = ()
    devices: tuple[int, ...] = ()  # The only GPUs that will do, if there are such.
    not_on: str = ""  # A node that has just failed it.

    # What `uses` comes to at present. `Ties.resolve` fills these in, and `node`.
    tied_by: str = "its files are"
    must_hold: tuple[tuple[str, str], ...] = ()
    waits: str = ""  # Why no node will do.

    @classmethod
    def of(cls, container: Container) -> "Need":
        spec, status = container.spec, container.status
        runtime, resources = runtime_for(spec.image), spec.resources.at_least(container.reserved)
        if status.on_node:
            return cls(
                runtime, resources, spec.ports, status.node, uses=spec.uses, devices=status.devices
            )
        local = spec.image if spec.image_is_local or container.pull_failed else ""
        return cls(
            runtime,
            resources,
            spec.ports,
            "",
            spec.image_ids,
            local,
            spec.uses,
            not_on=container.doubt[0] if container.doubt else "",
        )


@dataclass(slots=True, eq=False)
class Line:
    need: Need
    containers: "SortedKeyList[Container, tuple[int, int]]"
    blocked: bool = False  # It fitted nowhere, so only a node that opens up can help.
    wanted_on: tuple[int, tuple[str, ...] | None] | None = None  # Cached by `demand`.


class Queue:
    def __init__(self) -> None:
        self._lines: dict[Need, Line] = {}
        self._line_of: dict[Container, Line] = {}

    def __contains__(self, container: Container) -> bool:
        return container in self._line_of

    def __iter__(self) -> Iterator[Line]:
        return iter(self._lines.values())

    def __len__(self) -> int:
        return len(self._line_of)

    def add(self, container: Container) -> None:
        need = Need.of(container)
        if need not in self._lines:
            self._lines[need] = Line(need, SortedKeyList(key=lambda each: each.rank))
        line = self._line_of[container] = self._lines[need]
        line.containers.add(container)

    def remove(self, container: Container) -> None:
        line = self._line_of.pop(container)
        line.containers.remove(container)
        if not line.containers:
            del self._lines[line.need]
