"""Converts Mesos's resources. Its scalars have three decimals, so we count in thousandths."""

from collections.abc import Iterable

from stower.common.model.resources import Claim, Port, Resources
from stower.common.text.units import MIB
from stower.framework.drivers.mesos.core.messages import Json, Resource

_PROTOCOLS = ("tcp", "udp", "sctp")  # Mesos allocates a port number for all protocols at once.


def usable(resources: Iterable[Resource], role: str) -> list[Resource]:
    """Return the resources that are unreserved, or reserved for the role or one of its parents."""

    def is_usable(each: Resource) -> bool:
        holder = each.reservations[-1].get("role") if each.reservations else each.role
        return each.revocable is None and (holder == "*" or f"{role}/".startswith(f"{holder}/"))

    return list(filter(is_usable, resources))


def total(resources: Iterable[Resource]) -> Resources:
    amounts = dict.fromkeys(("cpus", "mem", "gpus"), 0)
    for each in resources:
        if each.name in amounts:
            amounts[each.name] += _milli(each)
    return Resources(amounts["cpus"], amounts["mem"] * MIB // 1000, amounts["gpus"])


def claim(resources: list[Resource]) -> Claim:
    ranges = (span for each in resources if each.name == "ports" for span in each.ranges.range)
    numbers = (n for span in ranges for n in range(max(span.begin, 1), min(span.end, 65535) + 1))
    return Claim(total(resources), whole_ports(numbers))


def whole_ports(numbers: Iterable[int]) -> tuple[Port, ...]:
    return tuple(Port(number, protocol) for number in numbers for protocol in _PROTOCOLS)


def with_port(resources: Iterable[Resource], number: int) -> Resource | None:
    ports = (each for each in resources if each.name == "ports")
    return next((p for p in ports if any(r.begin <= number <= r.end for r in p.ranges.range)), None)


def in_thousandths(resources: Resources) -> dict[str, int]:
    """Memory is rounded down, so that tasks that fit by our count fit by Mesos's too."""
    memory = resources.memory * 1000 // MIB
    return {"cpus": resources.milli_cpus, "mem": memory, "gpus": resources.milli_gpus}


class OfferedResources:
    """What is left of some offers. Reservations are spent first, since only we can use them."""

    def __init__(self, resources: Iterable[Resource]) -> None:
        self._resources = sorted(resources, key=lambda each: -len(each.reservations))
        self._left = list(map(_milli, self._resources))
        self._ports: set[int] = set()

    def take(self, wanted: Claim) -> list[Json] | None:
        """Spend and return the resources for a claim. If they do not suffice, spend nothing."""
        left = list(self._left)
        taken = []
        for name, amount in in_thousandths(wanted.resources).items():
            missing = amount
            for at, each in enumerate(self._resources):
                if each.name == name and (part := min(missing, left[at])):
                    missing = missing - part
                    left[at] = left[at] - part
                    taken.append(_part_of(each, "scalar", {"value": part / 1000}))
            if missing:
                return None
        numbers = {port.number for port in wanted.ports}
        for number in sorted(numbers):
            if number in self._ports or not (source := with_port(self._resources, number)):
                return None
            taken.append(_part_of(source, "ranges", {"range": [{"begin": number, "end": number}]}))
        self._left = left
        self._ports = self._ports | numbers
        return taken


def _part_of(source: Resource, kind: str, value: Json) -> Json:
    reservations = {"reservations": source.reservations} if source.reservations else {}
    return {"name": source.name, "type": kind.upper(), kind: value, **reservations}


def _milli(resource: Resource) -> int:
    return round(resource.scalar.value * 1000)
