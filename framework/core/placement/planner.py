"""Serves the queue in its order: chooses nodes among all, before any is offered.

A line that finds no room may have victims stopped for it. Otherwise it is passed over, and gets a
hold before anyone behind it is placed, or once it has stood first for a moment.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from stower.common.model.resources import Resources
from stower.common.runtime.step import Context
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect, ImageCopied
from stower.framework.core.model.options import Split
from stower.framework.core.model.policy import Policy
from stower.framework.core.placement.chooser import Chooser, Seat
from stower.framework.core.placement.filters import (
    held_image,
    lacks_local_image,
    obstacle,
    places,
    unsuited,
)
from stower.framework.core.placement.holds import Hold, Holds
from stower.framework.core.placement.image_copies import ImageCopies
from stower.framework.core.placement.need import Need
from stower.framework.core.placement.needs import Needs
from stower.framework.core.placement.plans import Plans
from stower.framework.core.placement.preemption import Eviction, Preemption
from stower.framework.core.placement.queue import Line, Queue
from stower.framework.core.placement.quotas import OverQuota, Quotas
from stower.framework.core.placement.ranking import Ranking
from stower.framework.core.placement.shares import Shares
from stower.framework.core.placement.sites import Sites
from stower.framework.core.registry import Registry
from stower.framework.core.ties import Ties
from stower.framework.core.volumes.claims import Claims
from stower.framework.core.volumes.storage import Storage

# Open plans. This bounds the length of a step and of a demand, however many come at once.
MOST_PLANS = 400
MOST_SORTED = 64  # If more nodes than this have opened up, the kept rankings are the quicker way.
# So long after a change, lines that still wait look again for victims, and the first gets a hold.
# A queue that moves faster than this is spared that work.
REVIEW_SECONDS = 1.0
# A hold that has lasted this long takes one more node, and so on at doubling intervals, since it
# may be waiting for something that never ends.
WIDEN_SECONDS, LONGEST_WIDEN_SECONDS = 600.0, 30 * 86400.0


@dataclass(slots=True)
class _News:
    """What has changed since the last round."""

    opened: list[Account]
    grown: set[Line]
    review: bool

    def hopeful(self, lines: Iterable[Line]) -> set[Line]:
        opened, grown = self.opened, self.grown
        return {line for line in lines if line in grown or _may_fit(line, opened)}


class Planner:
    def __init__(
        self,
        context: Context[Effect],
        registry: Registry,
        ledger: Ledger,
        catalog: Catalog,
        ties: Ties,
        storage: Storage,
        claims: Claims,
        policy: Policy,
    ) -> None:
        self._registry = registry
        self._context = context
        self._ledger = ledger
        self._ties = ties
        self.policy = policy
        self.queue = Queue()
        self.shares = Shares(ledger, policy)
        self.ranking = Ranking(ledger)
        self.holds = Holds(context, registry, ledger, self.ranking, self.shares, policy)
        sites = Sites(registry, ledger, policy)
        self.copies = ImageCopies(context, ledger, catalog.images)
        self.needs = Needs(ledger, ties, storage, sites, self.ranking, self.copies, self.shares)
        self.chooser = Chooser(
            ledger,
            catalog,
            claims,
            self.needs,
            sites,
            self.ranking,
            self.holds,
            self.shares,
            policy.strategy,
        )
        self.preemption = Preemption(context, registry, ledger, self.shares, self.holds)
        self.plans = Plans(context, ledger, self.shares, self.copies, policy.offer_seconds)
        self.over_quota: dict[Line, OverQuota] = {}
        self.is_behind = False  # Some lines have not been served, for too many plans are open.
        # What the last rounds came to, for the caller to take.
        self.arrivals: dict[Container, None] = {}  # Joined or rejoined the queue.
        self.gangs: list[list[Seat]] = []
        self._grown: set[Line] = set()
        # These lines found no node at a time when no copy of their image could begin.
        self.copy_blocked_lines: set[Line] = set()
        self._review = False
        self._seekers = False  # Whether a line that waits has affinities.
        registry.listeners.append(self._neighbour_changed)

    def add(self, container: Container) -> None:
        line = self.queue.add(container)
        self._grown.add(line)
        self.arrivals[container] = None
        self._seekers |= bool(container.spec.affinities)
        line.blocked &= not line.gang and container.spec.time_limit is None

    def remove(self, container: Container) -> None:
        if container in self.plans:
            self.plans.end(container, None)
        else:
            line = self.queue.remove(container)
            self.holds.left(line, container, None)
            line.blocked &= not line.gang
            self.shares.eased = True  # Others may have waited behind it for a quota.

    def need(self, container: Container) -> Need:
        return self.needs.of(container)

    def has_other_node(self, container: Container) -> bool:
        need = self.need(container)
        return any(not unsuited(need, account) for account in self._ledger.possible())

    def has_victims(self, container: Container) -> bool:
        line = self.queue.line_of[container]
        if line not in self.holds.of_line:
            return False
        return line.containers.index(container) < self.holds.firm(line)

    def reconsider(self, container: Container) -> None:
        """Call when what a container needs has changed. It keeps its place, if it has one."""
        if container in self.queue or container in self.plans:
            self.remove(container)
            self.add(container)

    def bring_plans_to(self, account: Account, room: Resources) -> None:
        """Room in hand is better than room that we have only asked for."""
        if account in self.holds.on_node:
            return
        for container, seat in list(self.plans.seats.items()):
            need = self.need(container)
            free = not (container.spec.gang or seat.choice.ground == "preemption")
            if (
                free
                and self.chooser.is_indifferent(need)
                and room.covers(need.resources)
                and not obstacle(need, account)
                and not lacks_local_image(need, account)
            ):
                room -= need.resources
                self.plans.end(container, None)
                self.plans.make(self.chooser.seat_on(account, container, need, "offer"))

    def serve_on(self, account: Account, containers: Iterable[Container]) -> None:
        """A machine that was bought for these has joined. They go before the rest of the queue."""
        self.ranking.learn()
        for container in containers:
            line = self.queue.line_of.get(container)
            if line and not line.gang and not Quotas(self.shares).stop(line):
                self._take(line, self.chooser.seats_on(account, line, container))

    def image_copied(self, event: ImageCopied) -> None:
        if (target := self.copies.finish(event)) is not None:
            for container in self.plans.copy_ended(target):
                self.add(container)

    def run(self) -> None:
        """Plan for all that fits."""
        for line in list(self.copy_blocked_lines):
            if not line.containers or not self._is_copy_blocked(line):
                self.copy_blocked_lines.remove(line)
                line.blocked = False  # Any node may take its image now.
        for container in self.plans.revoke_broken():
            self.add(container)
        if self.plans.awaiting_image and self._ledger.opened:
            self._recall_from_copies()
        if changed := self._ties.take_changes():
            for line in self.queue:
                line.blocked &= not (line.gang or self._ties.is_affected(line.need, changed))
        if self.queue:
            self.ranking.learn()
        while not self.is_behind or len(self.plans.seats) <= MOST_PLANS // 2:
            self._round()
            if not self._ledger.opened:  # Or a hold has ended, or a plan may have met an affinity.
                break

    def _recall_from_copies(self) -> None:
        """Queue containers again that wait for a copy while a node with their image has room."""
        opened = [each for each in self._ledger.opened if each not in self.holds.on_node]
        by_image: dict[tuple[str, ...], list[Container]] = {}
        for container, seat in self.plans.awaiting_image.items():
            if not container.spec.gang and seat.choice.ground in ("pack", "best-fit"):
                by_image.setdefault(container.spec.image_ids, []).append(container)
        for containers in by_image.values():
            need = self.need(containers[0])
            room = sum(places(need, each) for each in opened if held_image(need, each))
            for container in containers[:room]:
                self.reconsider(container)

    def _round(self) -> None:
        self.holds.check()
        self.is_behind = False
        if (news := self._take_news()) is None:
            return
        for line in self.over_quota:  # They have not seen the nodes that opened meanwhile.
            line.blocked = False
        self.over_quota = {}
        self._ledger.revision += 1
        passed = self._serve_in_order(news)
        if self.is_behind:
            self._put_back(news)
            return
        self._seekers = any(line.need.affinities or line.gang for line in self.queue)
        if news.review:
            self._hold_first(passed)
        elif any(line.blocked for line in self.queue):
            self._review_later()

    def _take_news(self) -> _News | None:
        """None, if a round could change nothing."""
        opened, self._ledger.opened = list(self._ledger.opened), {}
        grown, self._grown = self._grown, set()
        review, self._review = self._review, False
        eased, self.shares.eased = self.shares.eased, False
        if not (opened or grown or review or eased or any(not line.blocked for line in self.queue)):
            return None
        if eased:  # A hold may now yield.
            opened = list(dict.fromkeys([*opened, *self.holds.on_node]))
        return _News(opened, grown, review)

    def _put_back(self, news: _News) -> None:
        self._grown, self._review = news.grown, news.review
        self._ledger.opened |= dict.fromkeys(news.opened)

    def _serve_in_order(self, news: _News) -> list[Line]:
        """Serve lines while any may fit. Return those passed over since the last was served."""
        opened, grown, review = news.opened, news.grown, news.review
        quotas, passed = Quotas(self.shares), list[Line]()
        whole = review or self.policy.quota("") is not None  # Then each line has a verdict due.
        hopeful = set(self.queue) if whole else news.hopeful(self.queue)
        for line in self.shares.in_order(self.queue) if hopeful else ():
            if not hopeful:
                break
            if len(self.plans.seats) >= MOST_PLANS:
                self.is_behind = True
                break
            if over := quotas.stop(line):
                self.over_quota[line], line.blocked = over, True
                self.holds.drop(self.holds.of_line.get(line, ()))
            elif line.missing:
                line.blocked = True
            elif not self._serve(line, opened, passed):
                if self.preemption.exposed and (review or line in grown):
                    self._preempt(line)
                passed.append(line)
                hopeful.discard(line)
            elif line.blocked and not whole and not self._seekers:  # The room that opened shrinks.
                hopeful = news.hopeful(hopeful)
        return passed

    def _serve(self, line: Line, opened: list[Account], passed: list[Line]) -> bool:
        seats = self._seats(line, opened)
        if seats and passed:
            made = list(filter(self._hold, passed))
            passed.clear()
            seats = self._seats(line, opened) if made else seats
        line.blocked |= not seats
        if not seats and self._is_copy_blocked(line):
            self.copy_blocked_lines.add(line)
        self._take(line, seats)
        return bool(seats)

    def _is_copy_blocked(self, line: Line) -> bool:
        needs = map(Need.of, line.front()) if line.gang else [line.need]
        return any(need.local_image and self.copies.blocker(need) for need in needs)

    def _take(self, line: Line, seats: list[Seat]) -> None:
        for container, account, *_ in seats:
            self.queue.remove(container)
            self.holds.left(line, container, account)
        for seat in seats:
            self.plans.make(seat)
            if self._seekers:
                self._ledger.wake(seat.account)
        if seats and line.gang:
            self.gangs.append(seats)

    def _seats(self, line: Line, opened: list[Account]) -> list[Seat]:
        if _needs_all_nodes(line, opened):
            return self.chooser.seats(line)
        fitting = [each for each in opened if each.book.fits(line.need.resources)]
        return self.chooser.seats(line, fitting) if fitting else []

    def _hold(self, line: Line) -> bool:
        if not self.holds.may_be_made_for(line):
            return False
        if not (found := self.holds.find(line, self.chooser.members(line.front()))):
            line.rested_until = self._context.now + REVIEW_SECONDS
        else:
            self._widen_later(found[0], WIDEN_SECONDS)
            self._retry(found)
        self.holds.add(found)
        return bool(found)

    def _hold_first(self, passed: list[Line]) -> None:
        for line in passed:
            if line in self.holds.of_line or self._hold(line):
                break

    def _retry(self, holds: list[Hold]) -> None:
        """The arrangement that was found for a gang may be free already."""
        if holds[0].line.gang:
            self._ledger.wake(holds[0].account)

    def _widen_later(self, first: Hold, seconds: float) -> None:
        def widen() -> None:
            if first in self.holds.of_line.get(first.line, ()) and seconds < LONGEST_WIDEN_SECONDS:
                self.holds.add(self.holds.find(first.line, [(first.container, first.need)]))
                self._widen_later(first, 2 * seconds)

        self._context.after(seconds, ("widen", first.line), widen)

    def evictions(self, line: Line) -> list[Eviction]:
        """What could be stopped for those in a line that have no victims yet."""
        served = self.holds.firm(line)
        if line.gang:
            if served or line.seeks_itself:
                return []
            found = self.preemption.find(line, self.chooser.members(line.front()))
            return found if len(found) == line.gang.size else []
        need = self.needs.resolve(line.need, line.containers[0])
        most = self.shares.supervisor_places(need.resources) if need.supervisor else None
        waiting = line.containers.islice(served, most)
        # The first to use a network or volume goes only where the others can follow.
        homes = self.needs.homes_for(need) if need.uses and not need.node else None
        return self.preemption.find(line, ((each, need) for each in waiting), homes)

    def _preempt(self, line: Line) -> None:
        if evictions := self.evictions(line):
            self.holds.drop(hold for hold in self.holds.of_line.get(line, ()) if not hold.firm)
            self._retry([hold for hold, _ in evictions])
        for hold, victims in evictions:
            self.holds.add([hold])
            for victim in victims:
                self._registry.move_off(victim, preemptions=victim.status.preemptions + 1)
                self._registry.notify(victim, "preempt", preemptor=victim.name_of(hold.container))

    def _review_later(self) -> None:
        if "review" not in self._context.timers:
            self._context.after(REVIEW_SECONDS, "review", lambda: setattr(self, "_review", True))

    def _neighbour_changed(self, container: Container) -> None:
        if self._seekers and container.status.node:
            self._ledger.wake(self._ledger.account(container.status.node))
        if container.spec.preemptible and self.queue:
            self._review_later()


def _needs_all_nodes(line: Line, opened: list[Account]) -> bool:
    """Otherwise only those that have opened up can take it."""
    if not line.blocked or len(opened) > MOST_SORTED:
        return True
    need = line.need
    # A change on one node may open others to these: by a quota, or by a group's whereabouts.
    moved = line.gang or need.flavors or need.all_gpus or need.split is Split.ONE_REGION
    return bool(opened and (moved or (need.own and any(not rule.negated for rule in need.own))))


def _may_fit(line: Line, opened: list[Account]) -> bool:
    asked = line.need.resources
    return _needs_all_nodes(line, opened) or any(each.book.free.covers(asked) for each in opened)
