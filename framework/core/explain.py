"""Says why a container waits or runs where it does, and what would become of one not yet made."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

import msgspec

from stower.common.model.values import Value
from stower.common.runtime.step import Context
from stower.common.text.units import plural, show_bytes, show_milli, show_seconds, some
from stower.framework.core.container import Choice, Container, Phase
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.advice import advice
from stower.framework.core.placement.chooser import Seat
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.quotas import OverQuota, Quotas
from stower.framework.core.placement.reasons import MOST_NAMED, NO_NODES, Survey, why_no_node

_GROUNDS = {
    "pack": "the node that fits with the least loss of room that others could use",
    "spread": "the emptiest node that fits",
    "best-fit": "the node that fits with the least left over",
    "group": "the node with most room for those that share its network or volume",
    "image": "a node with both room and its image",
    "spare": "a node with room and with a volume that it could claim",
    "site": "the best node of the site whose turn it was in its group",
    "offer": "a node with room that was on offer",
    "hold": "the node that was held for it",
    "preemption": "the node on which others were preempted for it",
}

Reasons = dict[Hashable, str]


class Ahead(Value, frozen=True):
    name: str
    user: str
    priority: int
    because: str


class Cause(Value, frozen=True):
    cause: str
    count: int
    text: str
    nodes: dict[str, str]  # Some of them, each with what is true of it.


class Explanation(Value, frozen=True, omit_defaults=False):
    name: str
    state: str
    reason: str
    node: str = ""
    position: int = 0
    queue_length: int = 0
    ahead: tuple[Ahead, ...] = ()
    ruled_out: tuple[Cause, ...] = ()
    notes: tuple[str, ...] = ()
    help: tuple[str, ...] = ()
    sites: dict[str, str] = msgspec.field(default_factory=dict)  # What rules out some of them.


def show_choice(choice: Choice, node: str) -> str:
    kind, _, tie = choice.ground.partition(":")
    if not kind:
        return f"started directly on {node}"
    flavor = f", as the flavor {choice.flavor}" if choice.flavor else ""
    return f"{f'where {tie}' if tie else _GROUNDS[kind]}, with {choice.free} free before it{flavor}"


class Explainer:
    def __init__(
        self,
        context: Context[Effect],
        ledger: Ledger,
        planner: Planner,
        pool_says: Callable[[Container], str],
    ) -> None:
        self._pool_says = pool_says
        self._context = context
        self._ledger = ledger
        self._planner = planner
        self._reasons: tuple[int, Reasons] = (0, {})

    def reason(self, container: Container, earlier: Reasons | None = None) -> str:
        """In one line: why a container that has been started does not run yet.

        A listing keeps `earlier`, so that it looks at the nodes once for each line of the queue.
        """
        status, planner = container.status, self._planner
        if status.phase is Phase.LAUNCHING:
            if not self._ledger.account(status.node).ready:
                return f"starting on {status.node}, which is unreachable"
            if container.delay:
                return f"starting on {status.node}: {container.delay}"
            gated = container.spec.gang and not status.released
            return f"starting on {status.node}{', with the rest of its gang' if gated else ''}"
        if seat := planner.plans.awaiting_image.get(container):
            return f"copying the image {container.spec.image} to {seat.account.name}"
        if container in planner.plans:
            return f"waiting for an offer of {planner.plans.seats[container].account.name}"
        line = planner.queue.line_of.get(container) or self._line_for([container])
        if self._reasons[0] != self._ledger.revision:
            self._reasons = (self._ledger.revision, {})
        # A hold may bar some of a line and not others.
        traits = (container.spec.longest, container.spec.confined, *container.spec.labels.items())
        key, known = (line, traits if planner.holds.on_node else ()), self._reasons[1]
        if earlier is not None and key in earlier:
            return self._with_pool(container, earlier[key])
        if key not in known:
            known[key] = self._reason(line, container, planner.over_quota.get(line))
            self._reasons = (self._ledger.revision, known)  # A gang's trial counts as a change.
        if earlier is not None:
            earlier[key] = known[key]
        return self._with_pool(container, known[key])

    def _with_pool(self, container: Container, reason: str) -> str:
        said = self._pool_says(container) if self._ledger.connected else ""
        return said if said and reason == NO_NODES else "; ".join(filter(None, (said, reason)))

    def _reason(self, line: Line, container: Container, over: OverQuota | None) -> str:
        planner = self._planner
        text = why_no_node(planner.need(container), self._ledger)
        if text and not (text == NO_NODES and (line.missing or over)):
            return text
        if line.gang and line.missing:
            return (
                f"gang {line.gang.name} has {len(line.containers)} of its {line.gang.size} members"
            )
        if over is not None:
            return self._quota(line, over)
        survey, placed = self._survey(line, container)
        text = (
            f"gang {line.gang.name} has room for {placed} of {line.gang.size}; then {survey}"
            if line.gang
            else str(survey)
        )
        firm = {hold.account.name for hold in planner.holds.of_line.get(line, ()) if hold.firm}
        return f"{text}; preempting on {some(sorted(firm))}" if firm else text

    def _quota(self, line: Line, over: OverQuota) -> str:
        if not over.excess:
            count = self._planner.shares.supervisors.total()
            part = self._planner.policy.supervisor_fraction
            return f"supervisors may take {part:.0%} of the cluster, and that is used up by {count}"
        used, quota = self._planner.shares.used(line.user), self._planner.policy.quota(line.user)
        assert quota is not None
        units = zip(
            over.excess.amounts(), used.amounts(), quota.amounts(), ("CPU", "", "GPU"), strict=True
        )
        limits = " and ".join(
            f"{show_milli(has)} of {show_milli(most)} {unit}"
            if unit
            else f"{show_bytes(has)} of {show_bytes(most)}"
            for excess, has, most, unit in units
            if excess
        )
        first = "" if over.line is line else f", and {over.line.containers[0].name} is next for it"
        return f"over quota: {line.user} has {limits}{first}"

    def _survey(
        self, line: Line, container: Container, site: str | None = None
    ) -> tuple[Survey, int]:
        """For a gang: of its first member that finds no room, with the number of those before."""
        chooser = self._planner.chooser
        with chooser.trial() as seats:
            for member, _ in chooser.members(line.front()) if line.gang else ():
                container = member
                sizes = [each.resources for each in member.spec.flavors]
                least = sizes.index(member.spec.least) if sizes else None
                if not chooser.try_seat(seats, line, member, flavor=least):
                    break
            need = self._planner.need(container)

            def held_for(account: Account) -> str:
                hold = self._planner.holds.barring(line, container, need, account)
                if hold is None:
                    return ""
                first = hold.line.containers[0]
                known_gang = container.spec.knows(first.spec) and hold.line.gang
                return f"gang {known_gang.name}" if known_gang else container.name_of(first)

            settling = need.uses and not (need.node or need.waits)
            homes = set(self._planner.needs.homes_for(need)) if settling else None
            return Survey(need, self._ledger, held_for, site, homes), len(seats)

    def why(self, container: Container) -> Explanation:
        status, name = container.status, container.name
        if container in self._planner.queue:
            line = self._planner.queue.line_of[container]
            return self._waiting(line, container, self._planner.over_quota.get(line))
        if status.phase in (Phase.QUEUED, Phase.LAUNCHING):
            return Explanation(name, "starting", self.reason(container), status.node)
        if status.phase is Phase.CREATED:
            return Explanation(name, "created", status.error or "it has not been started")
        reason, notes = show_choice(status.choice, status.node), self._story(container)
        if status.phase is not Phase.RUNNING:
            notes += [f"It ran on {status.node}: {reason}."] * bool(status.node)
            reason = status.error or f"it exited with {status.exit_code}"
        return Explanation(name, status.phase.value, reason, status.node, notes=tuple(notes))

    def _story(self, container: Container) -> list[str]:
        status, notes = container.status, []
        if status.task and not self._ledger.account(status.node).ready:
            notes.append(
                f"{status.node} is unreachable. This lasts until it returns or is forgotten."
            )
        if status.preemptions:
            notes.append(f"It has been preempted {plural(status.preemptions, 'time')}.")
        if status.moving:
            notes.append("It is being stopped, and will join the queue again.")
        if status.deadline:
            left = show_seconds(max(status.deadline - self._context.now, 0))
            notes.append(f"Its time limit ends in {left}.")
        notes += (f"Its sticky volume {given} is {name}." for given, name in status.claimed)
        if status.claim.devices:
            notes.append(f"It has GPU {', '.join(map(str, status.claim.devices))}.")
        return notes

    def preview(self, containers: list[Container]) -> Explanation:
        """What would become of these, which are alike, if they were started now."""
        first, planner = containers[0], self._planner
        line = self._line_for(containers)
        ahead = list(
            itertools.takewhile(
                lambda each: each is not line, planner.shares.in_order([*planner.queue, line])
            )
        )
        quotas = Quotas(planner.shares)
        passed = [each for each in ahead if not quotas.stop(each)]
        over = quotas.stop(line)
        with self._holding(passed):
            seats = [] if over or line.missing else self._seats(line, containers)
            if not seats:
                return self._waiting(line, first, over)
        node = seats[0].account.name
        notes = []
        if len(containers) > 1:
            nodes = plural(len({seat.account for seat in seats}), "node")
            notes.append(f"{len(seats)} of {len(containers)} would start at once, on {nodes}.")
        reason = show_choice(seats[0].choice, node)
        return Explanation(first.name, "would start", reason, node, notes=tuple(notes))

    def _line_for(self, containers: list[Container]) -> Line:
        """A line that is in no queue. A gang's has the members that wait already."""
        line, real = Line.of(containers[0]), self._planner.queue.line_like(containers[0])
        for each in (*(real.containers if real and line.gang else ()), *containers):
            line.add(each)
        return line

    @contextlib.contextmanager
    def _holding(self, lines: list[Line]) -> Iterator[None]:
        """With the holds that these lines would get if someone were about to overtake them."""
        holds, made = self._planner.holds, []
        try:
            for line in filter(holds.may_be_made_for, lines):
                found = holds.find(line, self._planner.chooser.members(line.front()))
                holds.add(found)
                made += found
            yield
        finally:
            holds.drop(made, wake=False)

    def _seats(self, line: Line, containers: list[Container]) -> list[Seat]:
        planner = self._planner
        if line.gang:
            return planner.chooser.seats(line)
        with planner.chooser.trial() as seats:
            for number, each in enumerate(containers, 1):
                within = not planner.shares.over_quota(
                    line.user, planner.shares.least(each) * number
                )
                if not (within and planner.chooser.try_seat(seats, line, each)):
                    break
            return list(seats)

    def _waiting(self, line: Line, container: Container, over: OverQuota | None) -> Explanation:
        planner = self._planner
        real = container in planner.queue
        order = planner.shares.forecast(
            [*(each.containers for each in planner.queue), [container] * (not real)]
        )
        ahead = list(itertools.takewhile(lambda each: each is not container, order))
        survey, _ = self._survey(line, container)
        causes = () if why_no_node(survey.need, self._ledger) else survey.causes
        several = causes and not survey.need.node and len(self._ledger.sites) > 1
        sites = sorted(self._ledger.sites)[:MOST_NAMED] if several else ()
        return Explanation(
            container.name,
            "queued" if real else "would wait",
            self._with_pool(container, self._reason(line, container, over)),
            position=len(ahead) + 1,
            queue_length=len(planner.queue) + (not real),
            ahead=tuple(_ahead(each, container) for each in ahead[:MOST_NAMED]),
            ruled_out=tuple(
                Cause(c.obstacle.value, len(c.accounts), c.text, c.details) for c in causes
            ),
            notes=(*self._story(container), *self._hold_notes(line, container, real)),
            help=tuple(
                advice(line, container, survey, over, bool(ahead), planner, self._context.now)
            ),
            sites={site: str(self._survey(line, container, site)[0]) for site in sites},
        )

    def _hold_notes(self, line: Line, container: Container, real: bool) -> Iterator[str]:
        holds = self._planner.holds
        if own := holds.of_line.get(line):
            nodes = some(sorted({hold.account.name for hold in own}), MOST_NAMED)
            who = "its gang" if line.gang else line.containers[0].name
            left = holds.due(line) - self._context.now
            when = (
                f"within {show_seconds(max(left, 0))}"
                if left < math.inf
                else "once containers that have no time limit end"
            )
            yield f"Room is held on {nodes} for {who}, and will be free {when}."
        if not real and not line.missing:
            victims = [
                container.name_of(each) for _, way in self._planner.evictions(line) for each in way
            ]
            if victims:
                yield f"It would preempt {some(victims, MOST_NAMED)}."


def _ahead(other: Container, container: Container) -> Ahead:
    spec = other.spec
    if spec.priority > container.spec.priority:
        because = "higher priority"
    else:
        because = "earlier" if other.status.turn < container.status.turn else "smaller share"
    return Ahead(
        container.name_of(other), spec.user * container.spec.knows(spec), spec.priority, because
    )
