"""The types of machine: what a node of each would be, and which are not to be had now."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stower.common.config.settings import MachineType
from stower.common.docker.labels import POOL_TYPE, SPOT
from stower.common.model.protocol import DOCKER, HOST, Node
from stower.common.model.resources import Resources
from stower.common.model.values import replace
from stower.common.runtime.step import Context, back_off
from stower.framework.core.ledger import Account
from stower.framework.core.model.events import Effect
from stower.framework.core.model.policy import Policy
from stower.framework.core.placement.filters import Obstacle, never, unsuited
from stower.framework.core.placement.need import Need

OUT_SECONDS = 60.0
UNSUITED_SECONDS = 600.0
LONGEST_OUT_SECONDS = 3600.0


def node_of(name: str, settings: MachineType) -> Node:
    """What its executor is told to be."""
    labels = settings.labels | {POOL_TYPE: name} | ({SPOT: "true"} if settings.spot else {})
    room = Resources(settings.cpus, settings.memory, settings.gpus)
    return Node(
        name, room, "", (DOCKER, HOST), site=settings.site, labels=labels, disk=settings.disk
    )


@dataclass(slots=True, eq=False)
class Type:
    name: str
    price: int
    promised: Account
    real: Account  # As the last of its machines joined.
    out_until: float = 0.0
    trouble: str = ""  # Why it is out.
    strikes: int = 0
    refused_at: float = -math.inf  # Unless one has been bought since.

    @property
    def shortfall(self) -> str:
        promised, real = self.promised.node, self.real.node
        if promised is None or real is None:
            return ""
        if not real.capacity.covers(promised.capacity):
            return f"promises {promised.capacity} but joined with {real.capacity}"
        whole = (real.runtimes, real.disk) == (promised.runtimes, promised.disk)
        if whole and promised.labels.items() <= real.labels.items():
            return ""
        return "joined without a runtime, a label or the disk that it promises"


class Types:
    def __init__(self, context: Context[Effect], policy: Policy) -> None:
        self._context = context
        self._policy = policy
        kinds = policy.pool.types if policy.pool else {}
        self.by_name: dict[str, Type] = {}
        for name, each in sorted(
            kinds.items(), key=lambda p: (p[1].price, -p[1].memory, -p[1].cpus, -p[1].disk, p[0])
        ):
            account = self._account(node_of(name, each))
            self.by_name[name] = Type(name, each.price, account, account)

    def _account(self, node: Node) -> Account:
        named = replace(self._policy.with_site(node), name=f"type {node.labels[POOL_TYPE]}")
        return Account.imagined(named, self._policy.region(node.site), for_sale=True)

    def set_runtimes(self, runtimes: tuple[str, ...]) -> None:
        for each in self.by_name.values():
            assert each.promised.node is not None
            each.promised = each.real = self._account(
                replace(each.promised.node, runtimes=runtimes)
            )

    def joined(self, name: str, node: Node) -> None:
        """Count on no more than it has delivered, or it would be bought again and again in vain."""
        if (kind := self.by_name.get(name)) is None or (promised := kind.promised.node) is None:
            return
        real = replace(
            promised,
            capacity=promised.capacity - promised.capacity.beyond(node.capacity),
            runtimes=tuple(each for each in promised.runtimes if each in node.runtimes),
            labels=node.labels | {POOL_TYPE: name},
            disk=min(promised.disk, node.disk),
        )
        if real != kind.real.node:
            kind.real = self._account(real)

    def judge(self, name: str, account: Account, needs: Iterable[Need]) -> None:
        """What keeps those that a machine was bought for off it may keep them off the next."""
        if (kind := self.by_name.get(name)) is None:
            return
        still_suited = (
            need for need in needs if not (need.node or need.waits or never(need, kind.real))
        )
        if found := next(filter(None, (unsuited(need, account) for need in still_suited)), None):
            first = OUT_SECONDS if found is Obstacle.RUNTIME_DOWN else UNSUITED_SECONDS
            self.strike(name, f"{account.name} joined, and was of no use: {found.value}", first)
        else:
            kind.strikes, kind.refused_at = 0, -math.inf

    def holding(self, need: Need) -> list[Type]:
        """Cheapest first, whether or not they are out."""
        return [each for each in self.by_name.values() if not never(need, each.real)]

    def is_out(self, kind: Type) -> bool:
        return kind.out_until > self._context.now

    def take_out(self, name: str, trouble: str, seconds: float = OUT_SECONDS) -> None:
        if kind := self.by_name.get(name):
            kind.out_until = max(kind.out_until, self._context.now + seconds)
            kind.trouble, kind.refused_at = trouble, self._context.now

    def strike(
        self,
        name: str,
        trouble: str,
        first: float = OUT_SECONDS,
        longest: float = LONGEST_OUT_SECONDS,
    ) -> None:
        """For what is likely to happen again. Each time it is out for twice as long."""
        if (kind := self.by_name.get(name)) and not self.is_out(kind):
            kind.strikes += 1
            self.take_out(name, trouble, back_off(kind.strikes, first, longest))
