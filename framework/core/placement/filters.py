"""Whether a container can run on a node, and if not, why not."""

from collections.abc import Iterator
from enum import Enum

from stower.common.images import split_name
from stower.common.protocol import IMAGE
from stower.common.resources import gpus_fit
from stower.framework.core.container import Container, Removal
from stower.framework.core.ledger import Account
from stower.framework.core.placement.need import Need, names
from stower.framework.core.rules import Rule

_MOST_VERDICTS = 256


class Obstacle(Enum):
    """A node is ruled out by the first of these that applies."""

    ELSEWHERE = "elsewhere"
    NO_RUNTIME = "no runtime"
    CONSTRAINT = "constraint"
    TOO_SMALL = "too small"
    UNREACHABLE = "unreachable"
    DRAINING = "draining"
    FAILED_IT = "failed it"
    NO_IMAGE = "no image"
    NOT_HELD = "not held"
    RUNTIME_DOWN = "runtime down"
    FAILING = "failing"
    AFFINITY = "affinity"
    PORT = "port"
    DEVICE = "device"
    GPUS = "gpus"
    CPUS = "cpus"
    MEMORY = "memory"
    HOLD = "hold"  # `Holds` says this: it depends on who asks.
    WITHHELD = "withheld"


SHORT_OF_ROOM = (Obstacle.GPUS, Obstacle.CPUS, Obstacle.MEMORY)


def never(need: Need, account: Account) -> Obstacle | None:
    """What rules a node out for as long as it is as its operator described it."""
    node = account.node
    if node is None:
        return Obstacle.UNREACHABLE
    if need.runtime not in node.runtimes:
        return Obstacle.NO_RUNTIME
    if need.constraints and broken_constraint(need.constraints, account):
        return Obstacle.CONSTRAINT
    return None if node.capacity.covers(need.resources) else Obstacle.TOO_SMALL


def unsuited(need: Need, account: Account) -> Obstacle | None:
    """What rules a node out however much room is freed on it."""
    if need.waits or (need.node and need.node != account.name):
        return Obstacle.ELSEWHERE
    if found := never(need, account):
        return found
    if not account.ready:
        return Obstacle.UNREACHABLE
    if account.draining:
        return Obstacle.DRAINING
    if account.name == need.not_on:
        return Obstacle.FAILED_IT
    if need.local_image and not held_image(need, account):
        return Obstacle.NO_IMAGE
    if need.must_hold and not all(key in account.holdings for key in need.must_hold):
        return Obstacle.NOT_HELD
    if account.node and need.runtime in account.node.runtimes_down:
        return Obstacle.RUNTIME_DOWN
    return Obstacle.FAILING if account.failing else None


def obstacle(need: Need, account: Account) -> Obstacle | None:
    if found := unsuited(need, account):
        return found
    book, asked = account.book, need.resources
    free = book.free
    if need.affinities and broken_affinity(need, account):
        return Obstacle.AFFINITY
    if need.ports and book.taken_port(need.ports):
        return Obstacle.PORT
    if need.devices and not gpus_fit(asked.milli_gpus, own_gaps(need, account)):
        return Obstacle.DEVICE
    if asked.milli_gpus and not (
        free.milli_gpus >= asked.milli_gpus and gpus_fit(asked.milli_gpus, book.gaps)
    ):
        return Obstacle.GPUS
    if free.milli_cpus < asked.milli_cpus:
        return Obstacle.CPUS
    if free.memory < asked.memory:
        return Obstacle.MEMORY
    return Obstacle.WITHHELD if account.withheld else None


def own_gaps(need: Need, account: Account) -> list[int]:
    return [gap for device, gap in enumerate(account.book.gaps) if device in need.devices]


def held_image(need: Need, account: Account) -> str | None:
    return next((each for each in need.image_ids if (IMAGE, each) in account.holdings), None)


def broken_constraint(rules: tuple[Rule, ...], account: Account) -> Rule | None:
    verdicts, node = account.verdicts, account.node
    if rules not in verdicts:
        if len(verdicts) >= _MOST_VERDICTS:
            verdicts.clear()
        verdicts[rules] = next(
            (r for r in rules if node and not r.soft and not r.admits(node)), None
        )
    return verdicts[rules]


def broken_affinity(need: Need, account: Account) -> Rule | None:
    return next((r for r in need.affinities if not r.soft and not _is_met(r, account)), None)


def unmet_wishes(need: Need, account: Account) -> int:
    """How many of its soft rules a node fails."""
    node = account.node
    return sum(rule.soft and not (node and rule.admits(node)) for rule in need.constraints) + sum(
        rule.soft and not _is_met(rule, account) for rule in need.affinities
    )


def named_by(affinity: Rule, account: Account) -> Iterator[Container]:
    """One that has ended still attracts, since its files are here. It no longer repels."""
    for each in (*account.plans, *account.residents):
        if affinity.negated:
            counts = each in account.plans or bool(each.status.claim.resources)
        else:
            counts = each.status.removal is Removal.NONE
        if counts and names(affinity, each):
            yield each


def _is_met(affinity: Rule, account: Account) -> bool:
    if affinity.key == "image":
        return affinity.finds(_image_names(account)) != affinity.negated
    return any(named_by(affinity, account)) != affinity.negated


def _image_names(account: Account) -> Iterator[str]:
    for (kind, image_id), holding in account.holdings.items():
        if kind == IMAGE:
            digits = image_id.removeprefix("sha256:")
            yield from (image_id, digits, digits[:12], *holding.names)
            yield from (split_name(name)[0] for name in holding.names)
