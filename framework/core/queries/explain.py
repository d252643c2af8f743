"""Answers `stower why`: why a container waits, or why it runs where it does."""

import math
from collections.abc import Iterator

from stower.common.model.protocol import FreezerState, Idleness
from stower.common.model.values import replace
from stower.common.text.units import plural, show_bytes, show_seconds, some
from stower.framework.core.model.answers import Ahead, Cause, Explanation
from stower.framework.core.model.container import OTHER_USERS_CONTAINER, ContainerView
from stower.framework.core.model.slices import Sliced
from stower.framework.core.model.status import Choice, Phase, Running, StopReason, SuspendCause
from stower.framework.core.placement.diagnosis import MOST_NAMED
from stower.framework.core.placement.filters import Obstacle
from stower.framework.core.placement.holds import hold_due
from stower.framework.core.placement.preemption import find_evictions
from stower.framework.core.queries.advice import what_would_help
from stower.framework.core.queries.queue import QueueQueries
from stower.framework.core.queries.reasons import Reasons
from stower.framework.core.state.condition_words import why_pending
from stower.framework.core.state.container import Container
from stower.framework.core.state.equivalence_class import EquivalenceClass, class_key
from stower.framework.core.state.job import Verdict

_GROUNDS = {
    "pack": "the node that fits with the least loss of room that others could use",
    "spread": "the emptiest node that fits",
    "best-fit": "the node that fits with the least left over",
    "group": "the node with most room for those that share its network or volume",
    "image": "a node with both room and its image",
    "spare": "a node with room and with a volume that it could claim",
    "site": "the best node of the site whose turn it was in its group",
    "offer": "a node with room that was on offer",
    "reservation": "a node that is reserved for its user",
    "hold": "the node that was held for it",
    "preemption": "the node on which others were preempted for it",
}
_COUNTED_AT_ONCE = 500


def show_choice(choice: Choice, node: str) -> str:
    kind, _, tie = choice.ground.partition(":")
    if not kind:
        return f"started directly on {node}"
    flavor = f", as the flavor {choice.flavor}" if choice.flavor else ""
    return f"{f'where {tie}' if tie else _GROUNDS[kind]}, with {choice.free} free before it{flavor}"


class Explainer:
    def __init__(self, reasons: Reasons, queue: QueueQueries) -> None:
        self.reasons = reasons
        self.view = reasons.view
        self._queue = queue

    def why(self, stored: ContainerView) -> Sliced[Explanation]:
        status, name = stored.status, stored.name
        if status.is_starting:
            container = self.reasons.live(stored)
            if container and container.status.phase is Phase.BLOCKED:
                return (
                    yield from self.blocked(container, "queued", self.reasons.blocked(container))
                )
            if container and (eq_class := self.view.state.queue.class_of.get(container)):
                return (yield from self.waiting(eq_class, container, "queued"))
            return Explanation(name, "starting", (yield from self.reasons.of(stored)), status.node)
        if status.awaits_thaw and (container := self.reasons.live(stored)):
            eq_class = self.view.state.queue.class_of[container]
            return (yield from self.waiting(eq_class, container, "suspended"))
        if isinstance(status.run, Running) and status.run.frozen_at:
            notes = self._notes(stored)
            return Explanation(name, "suspended", _until(stored), status.node, notes=tuple(notes))
        if stored.phase is Phase.CREATED:
            return Explanation(name, "created", status.error or "it has not been started")
        reason, notes = show_choice(status.choice, status.node), self._notes(stored)
        if stored.phase is not Phase.RUNNING:
            if status.node:
                notes.append(f"It ran on {status.node}: {reason}.")
            reason = status.error or f"it exited with {status.exit_code}"
            if status.awaits_gang:
                notes.append("Its gang may run again, so it waits for the other members to end.")
        return Explanation(name, stored.phase.value, reason, status.node, notes=tuple(notes))

    def blocked(
        self, container: Container, state: str, reason: str, newcomers: int = 0
    ) -> Sliced[Explanation]:
        notes, advice = self._notes(container), []
        if container.status.is_deferred and not container.status.conditions_met:
            notes += self._other_conditions(container, reason)
        if gang := container.spec.gang:
            groups = self.view.state.groups
            missing = (
                gang.size - len(groups.blocked_gangs.get(class_key(container), ())) - newcomers
            )
            if missing > 0:
                others = [
                    m.name
                    for m in groups.gang_of(container.spec)
                    if m.status.started_at and not m.status.is_waiting
                ]
                if others and container.status.started_at:
                    notes.append("A gang starts only as a whole.")
                    advice.append(f"restarting {some(others)} too")
                else:
                    advice.append(
                        f"starting {missing} more with stower.gang={gang.name}:{gang.size}"
                    )
        explanation = Explanation(
            container.name, state, reason, notes=tuple(notes), help=tuple(advice)
        )
        if container.is_held_back:  # Such a container has no place in the queue yet.
            return explanation
        return (yield from self._with_position(explanation, container))

    def waiting(
        self, eq_class: EquivalenceClass, container: Container, state: str
    ) -> Sliced[Explanation]:
        notes = (*self._notes(container), *self._hold_notes(eq_class, container))
        reason, over, diagnosis = yield from self.reasons.judge(eq_class, container)
        causes = diagnosis.causes if diagnosis else []
        explanation = Explanation(
            container.name,
            state,
            self.reasons.with_pool(container, reason),
            ruled_out=tuple(
                Cause(c.obstacle.value, len(c.nodes), c.text, c.details) for c in causes
            ),
            notes=notes,
        )
        explanation = yield from self._with_position(explanation, container)
        advice = list(what_would_help(self.view, eq_class, container, over, diagnosis))
        is_reserved = bool(causes) and all(each.obstacle is Obstacle.RESERVED for each in causes)
        if explanation.ahead and over is None and not is_reserved:
            leave = ", if the operator allows you one" if container.spec.confined else ""
            highest = self._queue.highest_priority()
            advice.append(f"a priority above {highest}, which would put it first{leave}")
        sites, known = {}, self.view.state.ledger.sites
        if diagnosis and causes and not diagnosis.need.node and len(known) > 1:
            for site in sorted(known)[:MOST_NAMED]:
                if eq_class:  # The class may have been placed during a pause.
                    sites[site] = str(
                        (yield from self.reasons.diagnose(eq_class, container, site))[1]
                    )
        return replace(explanation, help=tuple(advice), sites=sites)

    def _other_conditions(self, container: Container, reason: str) -> list[str]:
        """Return a note for each `--after` that is pending, except the one in the reason."""
        jobs, index, notes = self.view.state.jobs, container.spec.index, []
        for dependency in container.spec.dependencies:
            if jobs.verdict(dependency, index) is Verdict.PENDING:
                text = why_pending(dependency, jobs.named_by(dependency), index)
                if text != reason:
                    notes.append(f"{text.replace('it', 'It also', 1)}.")
        return notes

    def _with_position(self, explanation: Explanation, container: Container) -> Sliced[Explanation]:
        is_draft = container not in self.view.state.containers
        length, position, ahead = len(self._queue) + is_draft, 1, []
        spec, rival = container.spec, None
        for other in self._queue.in_order(self.view.now, container if is_draft else None):
            if other.id == container.id:
                break
            if position <= MOST_NAMED:
                ahead.append(_ahead(other, container))
            if other.spec.priority == spec.priority and other.spec.user != spec.user:
                rival = rival or other
            position += 1
            if position % _COUNTED_AT_ONCE == 0:
                yield
        notes = (*explanation.notes, *self._share_notes(container, rival))
        return replace(
            explanation, position=position, queue_length=length, ahead=tuple(ahead), notes=notes
        )

    def _share_notes(self, container: ContainerView, rival: ContainerView | None) -> Iterator[str]:
        """`rival` is the first container ahead that has the same priority and another user."""
        if rival is None:
            return
        ours, theirs = (
            self._queue.share_of(c.spec.user, self.view.now) for c in (container, rival)
        )
        weight = f", divided by the weight {ours.weight:g}" if ours.weight != 1 else ""
        other = ""
        if container.spec.knows(rival.spec):
            other = f", and that of {theirs.user} at {theirs.fair_share:.1%}"
        yield (
            f"The fair share of {ours.user} stands at {ours.fair_share:.1%} ({ours.share:.1%} now "
            f"and {ours.past_share:.1%} from the past{weight}){other}."
        )

    def _notes(self, container: ContainerView) -> list[str]:
        status = container.status
        notes = [f"Its size: {note}." for note in container.spec.size_notes]
        if status.task and not self.view.node(status.node).ready:
            notes.append(
                f"{status.node} is unreachable. This lasts until it returns or is forgotten."
            )
        if status.attempt > 1:
            notes.append(f"This is attempt {status.attempt}; `stower history` has the others.")
        if status.preemptions:
            notes.append(f"It has been preempted {plural(status.preemptions, 'time')}.")
        if container.is_being_evicted and container.wanted:
            notes.append("It is being stopped, and will join the queue again.")
        if status.is_stopping_for(StopReason.TIME_LIMIT):
            notes.append("It has reached its time limit, and is being stopped.")
        elif isinstance(run := status.run, Running) and run.deadline:
            left = show_seconds(max(run.deadline - (run.frozen_at or self.view.now), 0))
            course = f"rests, with {left} left" if run.frozen_at else f"ends in {left}"
            notes.append(f"Its time limit {course}.")
        if isinstance(run := status.run, Running):
            notes += _suspension_notes(container, run)
        notes += (f"Its sticky volume {given} is {name}." for given, name in status.claimed)
        if status.claim.devices:
            notes.append(f"It has GPU {', '.join(map(str, status.claim.devices))}.")
        return notes

    def _hold_notes(self, eq_class: EquivalenceClass, container: Container) -> Iterator[str]:
        view = self.view
        if own := view.holds.of(eq_class):
            nodes = some(sorted({hold.node.name for hold in own}), MOST_NAMED)
            holder = "its gang" if eq_class.gang else eq_class.first.name
            left = hold_due(view, eq_class) - view.now
            when = "once containers that have no time limit end"
            if left < math.inf:
                when = f"within {show_seconds(max(left, 0))}"
            yield f"Room is held on {nodes} for {holder}, and will be free {when}."
        if container not in view.state.containers:
            evictions = find_evictions(view, eq_class)
            if victims := [container.name_of(v) for each in evictions for v in each.victims]:
                yield f"It would preempt {some(victims, MOST_NAMED)}."


def _until(container: ContainerView) -> str:
    """Say what ends the suspension of a container that is not in the queue."""
    if container.status.freezer_state is FreezerState.THAWING:
        return "it is being resumed"
    if container.status.suspend_cause is SuspendCause.IDLE:
        return "it was idle, and waits for `stower resume` or a forwarded connection"
    return "it waits for `stower resume`"


def _suspension_notes(container: ContainerView, run: Running) -> Iterator[str]:
    if run.frozen_at:
        yield f"It keeps {show_bytes(run.whole_claim.resources.memory)} of memory."
    elif run.freezer_state is FreezerState.FREEZING:
        yield "It is being suspended."
    elif run.suspension and run.suspension.error:
        yield f"It could not be suspended: {run.suspension.error}."
    if run.idleness is not Idleness.ACTIVE:
        timeout = show_seconds(container.spec.idle_timeout or 0)
        yield f"It is idle, and is near its idle time-out of {timeout}."


def _ahead(other: ContainerView, container: ContainerView) -> Ahead:
    spec = other.spec
    if spec.priority > container.spec.priority:
        because = "higher priority"
    else:
        because = "earlier" if other.status.turn < container.status.turn else "smaller share"
    if not container.spec.knows(spec):
        return Ahead(OTHER_USERS_CONTAINER, "", spec.priority, because)
    return Ahead(other.name, spec.user, spec.priority, because)
