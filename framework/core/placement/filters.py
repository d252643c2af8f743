"""Whether a container can run on a node, and if not, why not."""

from collections.abc import Iterator
from enum import Enum

from stower.common.docker.images import split_name
from stower.common.model.protocol import DOCKER, GPUS, IMAGE
from stower.common.model.resources import WHOLE, gpus_fit, split_gpus
from stower.framework.core.container import Container, Removal
from stower.framework.core.ledger import Account
from stower.framework.core.model.rules import Rule
from stower.framework.core.model.shared import Access, SharedRecord
from stower.framework.core.placement.need import CopyBlocker, Need, names

_MOST_VERDICTS = 256
COUNTLESS = 1 << 40


class Obstacle(Enum):
    """A node is ruled out by the first of these that applies."""

    ELSEWHERE = "elsewhere"
    NO_RUNTIME = "no runtime"
    CONSTRAINT = "constraint"
    SPOT = "spot"
    HAS_GPUS = "has gpus"
    NO_CARD = "no card"
    ENGINE_LACKS_GPUS = "engine lacks gpus"
    TOO_SMALL = "too small"
    SMALL_DISK = "small disk"
    REGION = "region"
    UNREACHABLE = "unreachable"
    DRAINING = "draining"
    CLOSED = "closed"
    LEAVING = "leaving"
    FAILED_IT = "failed it"
    NO_IMAGE = "no image"
    ARCHITECTURE = "architecture"
    COPY_FAILED = "copy failed"
    COPIES_BUSY = "copies busy"
    NOT_HELD = "not held"
    RUNTIME_DOWN = "runtime down"
    FAILING = "failing"
    DISK = "disk"
    AFFINITY = "affinity"
    PORT = "port"
    QUOTA = "quota"
    DEVICE = "device"
    GPUS = "gpus"
    CPUS = "cpus"
    MEMORY = "memory"
    COMPANY = "company"  # It would not do for those that have to follow.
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
    if account.spot and not need.interruptible:
        return Obstacle.SPOT
    if account.for_sale and node.capacity.milli_gpus and not need.resources.milli_gpus:
        return Obstacle.HAS_GPUS
    if need.gpu_ids and len(account.devices_named(need.gpu_ids)) < len(need.gpu_ids):
        return Obstacle.NO_CARD
    if need.resources.milli_gpus and need.runtime == DOCKER and GPUS in node.engine_lacks:
        return Obstacle.ENGINE_LACKS_GPUS
    if not node.capacity.covers(need.resources):
        return Obstacle.TOO_SMALL
    if (need.disk or need.sticky) and node.disk < disk_asked(need):
        return Obstacle.SMALL_DISK
    return None if need.region is None or need.region == account.region else Obstacle.REGION


def unsuited(need: Need, account: Account) -> Obstacle | None:
    """What rules a node out however much room is freed on it."""
    if need.waits or (need.node and need.node != account.name):
        return Obstacle.ELSEWHERE
    if found := never(need, account):
        return found
    if not account.ready:
        return Obstacle.UNREACHABLE
    if account.draining or account.leaving:
        return Obstacle.LEAVING if account.leaving else Obstacle.DRAINING
    if account.closed:
        return Obstacle.CLOSED
    if account.name == need.not_on:
        return Obstacle.FAILED_IT
    if lacks_local_image(need, account) and (found := _copy_obstacle(need, account)):
        return found
    if need.must_hold and not all(key in account.holdings for key in need.must_hold):
        return Obstacle.NOT_HELD
    if account.node and need.runtime in account.node.runtimes_down:
        return Obstacle.RUNTIME_DOWN
    if account.failing:
        return Obstacle.FAILING
    short = (need.disk or need.sticky) and account.free_disk < disk_asked(need, account)
    return Obstacle.DISK if short else None


def obstacle(need: Need, account: Account) -> Obstacle | None:
    if found := unsuited(need, account):
        return found
    need = need.on(account)
    book, asked = account.book, need.resources
    free = book.free
    if need.affinities and broken_affinity(need, account):
        return Obstacle.AFFINITY
    if need.ports and book.taken_port(need.ports):
        return Obstacle.PORT
    if asked.milli_gpus > need.gpus_left:
        return Obstacle.QUOTA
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


def disk_asked(need: Need, account: Account | None = None) -> int:
    """On a given node, less what its spare volumes save."""
    new = (each for each in need.sticky if not (account and spare_for(each, account)))
    return need.disk + sum(each.terms.size for each in new)


def spare_for(template: SharedRecord, account: Account) -> SharedRecord | None:
    for spare in account.spares.get(template.family, {}).values():
        if (
            spare.terms.size >= template.terms.size
            and spare.terms.access is not Access.READ_ONLY
            and spare.runtime in ("", template.runtime)
            and not spare.tentative
            and (not spare.made or spare.key in account.holdings)
        ):
            return spare
    return None


def places(need: Need, account: Account, empty: bool = False) -> int:
    """How many such containers a node could take: now, or if it were `empty`."""
    if never(need, account) if empty else obstacle(need, account):
        return 0
    need = need.on(account)
    book, asked = account.book, need.resources
    alone = need.ports or any(rule.negated and not rule.soft for rule in need.own)
    count = (book.capacity if empty else book.free).holds(asked, 1 if alone else COUNTLESS)
    devices, part = split_gpus(asked.milli_gpus)
    if devices:
        gaps = [WHOLE] * len(book.gaps) if empty else book.gaps
        if need.devices:
            gaps = [gap for device, gap in enumerate(gaps) if device in need.devices]
        count = min(count, sum(max(gap, 0) // part for gap in gaps) // devices)
    if account.node and (size := sum(each.terms.size for each in need.sticky)):
        spares = min(len(account.spares.get(each.family, ())) for each in need.sticky)
        on_disk = account.node.disk // size if empty else account.free_disk // size + spares
        count = min(count, max(on_disk, 1))
    return count


def own_gaps(need: Need, account: Account) -> list[int]:
    return [gap for device, gap in enumerate(account.book.gaps) if device in need.devices]


def held_image(need: Need, account: Account) -> str | None:
    return account.held_image(need.image_ids, need.image_fingerprint)


def lacks_local_image(need: Need, account: Account) -> bool:
    return bool(need.local_image) and not held_image(need, account)


def _copy_obstacle(need: Need, account: Account) -> Obstacle | None:
    """Return what keeps a container's image from being copied to a node that lacks it."""
    architecture = account.node.architecture if account.node else ""
    if architecture and need.image_architecture not in ("", architecture):
        return Obstacle.ARCHITECTURE
    if need.image_key in account.incoming_images:
        return None
    if need.copy_blocker is CopyBlocker.NO_SOURCE:
        return Obstacle.NO_IMAGE
    if need.image_key in account.failed_images:
        return Obstacle.COPY_FAILED
    return Obstacle.COPIES_BUSY if need.copy_blocker is CopyBlocker.BUSY else None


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
    for rule in need.affinities:
        if not rule.soft and not _is_met(rule, account):
            return rule
    return None


def unmet_wishes(need: Need, account: Account) -> int:
    """How many of its soft rules a node fails."""
    node = account.node
    return sum(rule.soft and not (node and rule.admits(node)) for rule in need.constraints) + sum(
        rule.soft and not _is_met(rule, account) for rule in need.affinities
    )


def named_by(affinity: Rule, account: Account) -> Iterator[Container]:
    """One that has ended still attracts, since its files are here. It no longer repels."""
    residents = account.residents if account.residents.may_answer_to(affinity) else ()
    for each in (*account.plans, *residents):
        if affinity.negated:
            counts = each in account.plans or bool(each.status.claim.resources)
        else:
            counts = each.status.removal is Removal.NONE
        if counts and names(affinity, each):
            yield each


def _is_met(affinity: Rule, account: Account) -> bool:
    if affinity.key == "image":
        return affinity.finds(_image_names(account)) != affinity.negated
    possible = account.plans or account.residents.may_answer_to(affinity)
    return bool(possible and any(named_by(affinity, account))) != affinity.negated


def _image_names(account: Account) -> Iterator[str]:
    for (kind, image_id), holding in account.holdings.items():
        if kind == IMAGE:
            digits = image_id.removeprefix("sha256:")
            yield from (image_id, digits, digits[:12], *holding.names)
            yield from (split_name(name)[0] for name in holding.names)
