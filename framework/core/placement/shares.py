"""What each user has of the cluster, and the order of the queue that follows from it.

Higher priority goes first. Within a priority it is the user with the least dominant share for their
weight, and then whoever has waited longest.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stower.common.model.resources import NOTHING, WHOLE, Resources
from stower.common.model.values import replace
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.policy import UNLIMITED, Policy
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.filters import COUNTLESS, broken_constraint
from stower.framework.core.placement.queue import Line

_MOST_REMEMBERED = 1024


class Shares:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._ledger = ledger
        self._policy = policy
        self._counted: dict[Container, Resources] = {}
        self._used: dict[str, Resources] = {}
        self.supervisors: Counter[Resources] = Counter()  # How many there are of each size.
        self.pool_quota = COUNTLESS  # In machines.
        self._fewest: dict[Hashable, int] = {}  # A cache for `_fewest_gpus`.
        self._fewest_as_of = 0
        self.eased = False  # Whether anyone's use has fallen since the last round.

    def count(self, container: Container, resources: Resources) -> None:
        """Say what a container takes, by a plan or a task."""
        if resources == (before := self._counted.get(container, NOTHING)):
            return
        user = container.spec.user
        _put(self._counted, container, resources)
        _put(self._used, user, self.used(user) + resources - before)
        self.eased |= bool(before)
        if container.spec.supervisor:
            self.supervisors.update(filter(None, [resources]))
            self.supervisors -= Counter([before])

    def supervisor_places(
        self, size: Resources, more: Mapping[Resources, int] | None = None
    ) -> int:
        """How many more of this size may start, beside `more`. The first always may.

        Each takes one of the places that the cluster, with its pool at the limit, has for its size.
        """
        taken = self.supervisors + Counter(more)
        used = sum(count / self._concurrency(each) for each, count in taken.items())
        left = (self._policy.supervisor_fraction - used) * self._concurrency(size)
        return max(math.floor(left + 1e-9), int(not taken))

    def _concurrency(self, size: Resources) -> int:
        each_type = (
            (each.book.capacity.holds(size, COUNTLESS), most)
            for each, most in self._ledger.for_sale.items()
        )
        bought = min(
            (places * min(most, self.pool_quota) for places, most in each_type if places), default=0
        )
        return max(self._ledger.fixed.holds(size, COUNTLESS) + bought, 1)

    def users(self) -> list[str]:
        return list(self._used)

    def used(self, user: str) -> Resources:
        return self._used.get(user, NOTHING)

    def share(self, user: str, amount: Resources | None = None) -> float:
        """The user's weighted share: as it is, or if they had this amount."""
        amount = self.used(user) if amount is None else amount
        return amount.dominant_share(self._ledger.capacity) / self._policy.weight(user)

    def gpu_limits(self, spec: Spec) -> tuple[int, int]:
        """Return the most whole GPUs that the quota allows a container: at all, and at present.

        The members of a gang run together, so they divide the quota among them.
        """
        if (quota := self._policy.quota(spec.user)) is None or quota.milli_gpus == UNLIMITED:
            return UNLIMITED, UNLIMITED
        each = quota.milli_gpus // (spec.gang.size if spec.gang else 1)
        return each - each % WHOLE, quota.milli_gpus - self.used(spec.user).milli_gpus

    def least(self, container: Container) -> Resources:
        """Return the least that a waiting container would take of its user's quota."""
        spec = container.spec
        if not spec.all_gpus:
            return spec.least
        if container.status.on_node and not spec.fresh_runs:
            return spec.resources
        most, _ = self.gpu_limits(spec)
        return replace(spec.resources, milli_gpus=max(min(self._fewest_gpus(spec), most), WHOLE))

    def _fewest_gpus(self, spec: Spec) -> int:
        """Return the least amount of GPUs on any node or type of machine that would do."""
        ledger, size = self._ledger, spec.least

        def fewest(accounts: Iterable[Account]) -> int:
            able = (a for a in accounts if a.node and a.book.capacity.covers(size))
            suited = (a for a in able if not broken_constraint(spec.constraints, a))
            return min((each.book.capacity.milli_gpus for each in suited), default=UNLIMITED)

        if self._fewest_as_of != ledger.descriptions or len(self._fewest) > _MOST_REMEMBERED:
            self._fewest_as_of, self._fewest = ledger.descriptions, {}
        if (key := (size, spec.constraints)) not in self._fewest:
            self._fewest[key] = fewest(ledger.accounts.values())
        found = min(self._fewest[key], fewest(ledger.for_sale))
        return WHOLE if found == UNLIMITED else found

    def over_quota(self, user: str, more: Resources) -> Resources:
        quota = self._policy.quota(user)
        if quota is None:
            return NOTHING
        excess = (self.used(user) + more).beyond(quota).amounts()
        return Resources(
            *(over * bool(asked) for over, asked in zip(excess, more.amounts(), strict=True))
        )

    def exceeds_quota(self, user: str, asked: Resources) -> bool:
        """Whether it would, even if the user had nothing else."""
        quota = self._policy.quota(user)
        return quota is not None and not quota.covers(asked)

    def in_order(self, lines: Iterable[Line]) -> Iterator[Line]:
        """A line comes again for as long as it has shrunk since it last came."""
        heads: dict[str, list[tuple[int, int, Line]]] = {}
        for line in lines:
            heads.setdefault(line.user, []).append((-line.priority, line.turn, line))

        def standing(user: str) -> tuple[int, float, int, str]:
            rank, turn, _ = heads[user][0]
            return (rank, self.share(user) if len(heads) > 1 else 0, turn, user)

        for heap in heads.values():
            heapq.heapify(heap)
        users = sorted(map(standing, heads))
        while users:
            user = heapq.heappop(users)[-1]
            line = heapq.heappop(heads[user])[-1]
            length = len(line.containers)
            yield line
            if 0 < len(line.containers) < length:
                heapq.heappush(heads[user], (-line.priority, line.turn, line))
            if heads[user]:
                heapq.heappush(users, standing(user))

    def forecast(self, lines: Iterable[Sequence[Container]]) -> Iterator[Container]:
        """The order in which they would start, were there room for all and did nothing end.

        Each line is one user's, and is in order.
        """
        by_user: defaultdict[str, list[Sequence[Container]]] = defaultdict(list)
        for line in filter(None, lines):
            by_user[line[0].spec.user].append(line)

        def standings(user: str) -> Iterator[tuple[int, float, int, str, Container]]:
            used = self.used(user)
            for each in heapq.merge(*by_user[user], key=lambda each: each.rank):
                rank, turn = each.rank
                yield (rank, self.share(user, used) if len(by_user) > 1 else 0, turn, user, each)
                used += each.spec.resources

        return (standing[-1] for standing in heapq.merge(*map(standings, by_user)))


def _put(amounts: dict[Any, Resources], key: object, amount: Resources) -> None:
    if amount:
        amounts[key] = amount
    else:
        del amounts[key]
