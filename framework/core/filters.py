"""Whether a container can run on a node, and if not, why not."""

from enum import Enum

from stower.common.protocol import IMAGE
from stower.common.resources import WHOLE, Claim
from stower.framework.core.ledger import Account
from stower.framework.core.queue import Need


class Obstacle(Enum):
    """A node is ruled out by the first of these that applies."""

    ELSEWHERE = "elsewhere"
    NO_RUNTIME = "no runtime"
    TOO_SMALL = "too small"
    UNREACHABLE = "unreachable"
    DRAINING = "draining"
    FAILED_IT = "failed it"
    NO_IMAGE = "no image"
    NOT_HELD = "not held"
    RUNTIME_DOWN = "runtime down"
    FAILING = "failing"
    PORT = "port"
    CPUS = "cpus"
    MEMORY = "memory"
    GPUS = "gpus"
    DEVICE = "device"
    WITHHELD = "withheld"


def unsuited(need: Need, account: Account) -> Obstacle | None:
    """What rules a node out however much room is freed on it."""
    node = account.node
    if need.waits or (need.node and need.node != account.name):
        return Obstacle.ELSEWHERE
    if node is None:
        return Obstacle.UNREACHABLE
    if need.runtime not in node.runtimes:
        return Obstacle.NO_RUNTIME
    if not node.capacity.covers(need.resources):
        return Obstacle.TOO_SMALL
    if not account.ready:
        return Obstacle.UNREACHABLE
    if account.draining:
        return Obstacle.DRAINING
    if account.name == need.not_on:
        return Obstacle.FAILED_IT
    if need.local_image and not held_image(need, account):
        return Obstacle.NO_IMAGE
    if not all(key in account.holdings for key in need.must_hold):
        return Obstacle.NOT_HELD
    if need.runtime in node.runtimes_down:
        return Obstacle.RUNTIME_DOWN
    if account.failing:
        return Obstacle.FAILING
    return None


def held_image(need: Need, account: Account) -> str | None:
    return next((each for each in need.image_ids if (IMAGE, each) in account.holdings), None)


def obstacle(need: Need, account: Account) -> Obstacle | None:
    if found := unsuited(need, account):
        return found
    book, asked = account.book, need.resources
    free = book.free
    if book.taken_port(need.ports):
        return Obstacle.PORT
    if free.milli_cpus < asked.milli_cpus:
        return Obstacle.CPUS
    if free.memory < asked.memory:
        return Obstacle.MEMORY
    if (
        asked.milli_gpus
        and min(free.milli_gpus, WHOLE * len(book.free_devices())) < asked.milli_gpus
    ):
        return Obstacle.GPUS
    if need.devices and not set(need.devices) <= set(book.free_devices()):
        return Obstacle.DEVICE
    return Obstacle.WITHHELD if account.withheld else None


def claim_on(account: Account, need: Need) -> Claim:
    """The claim that `need` would make on a node that has no obstacle to it."""
    count = need.resources.milli_gpus // WHOLE
    return Claim(
        need.resources,
        need.ports,
        need.devices or (account.book.free_devices()[:count] if count else ()),
    )
