"""Random faults on the simulated cluster, and proof that its judge would notice a bug."""

import sys
from typing import get_args

import pytest
from msgspec.structs import replace
from twisted.internet.defer import Deferred

from stower.common.model import node_resources, protocol
from stower.common.runtime import loop
from stower.executor.core import gpu_guard
from stower.executor.core import tasks as executor_tasks
from stower.framework.core import core
from stower.framework.core.controllers import evacuation, updates
from stower.framework.core.lifecycle import (
    blocking,
    conditions,
    exits,
    gangs,
    remnants,
    reports,
    stops,
    suspensions,
)
from stower.framework.core.lifecycle import nodes as framework_nodes
from stower.framework.core.lifecycle.removals import Removals
from stower.framework.core.model.events import Answer, AnyCommand, HoldMachine
from stower.framework.core.model.options import JobOptions
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.shared import Slot
from stower.framework.core.model.status import Desired, Phase, Status
from stower.framework.core.placement import admission, filters, hold_keeper, holds, parking, volumes
from stower.framework.core.queries import reasons
from stower.framework.core.state import jobs, sticky
from stower.master.core import allocator, frameworks, nodes
from stower.master.core import tasks as master_tasks
from tests.sim import run as simulation
from tests.sim.faults import Faults
from tests.sim.violation import Violation
from tests.sim.wide_user import VALUES
from tests.support.tools import ROOT, environment, run

pytestmark = pytest.mark.usefixtures("quiet")

# A preemption is no `die`, and the simulated engine has no OOM killer.
UNTOLD_OUTCOMES = (Outcome.PREEMPTED, Outcome.OUT_OF_MEMORY)
# Trying a bug's seed first only saves time. A passing test prints the seed that caught its bug.
SEEDS_OF_RARE_BUGS = {
    "a_claim_ends_with_its_run": 72,
    "a_failed_launch_keeps_its_disk": 60,
    "a_gang_outlives_a_failed_member": 10,
    "a_job_is_resumed_onto_a_card_that_is_taken": 317,
    "a_kill_is_sent_only_once": 6,
    "a_launch_does_not_look_at_its_cards": 10,
    "a_parked_class_misses_a_change": 14,
    "a_preempted_job_is_never_queued_to_resume": 31,
    "a_query_teaches_the_ranking": 135,
    "a_stale_copy_is_left_running": 28,
    "an_empty_disk_proves_that_nothing_ran": 11,
    "an_order_to_freeze_is_sent_only_once": 167,
    "any_stop_turns_the_time_limit_off": 717,
    "drain_does_not_wait_for_the_old_copy": 166,
    "holds_ignore_what_ties_a_gang": 579,
    "no_epoch_check": 218,
    "no_epoch_check_for_nodes": 13,
    "no_policy_restarts": 8,
    "nothing_is_rescheduled": 94,
    "the_grace_period_has_no_ceiling": 351,
    "volumes_never_keep_anyone_waiting": 14,
}


@pytest.fixture
def quiet(caplog):
    """The faults fill the log with failed writes and calls. Other errors are still checked."""
    caplog.set_level("CRITICAL", "stower.common.runtime.loop")
    caplog.set_level("ERROR")


def test_a_quick_set_of_seeds_is_clean_and_reaches_every_fault_and_end():
    reached = sum(
        (simulation.reached(simulation.simulate(seed)) for seed in range(200)), simulation.Counter()
    )
    expected = [f"fault: {kind}" for kind in Faults.kinds()]
    expected += [
        f"command: {kind.__name__}" for kind in get_args(AnyCommand) if kind is not HoldMachine
    ]
    expected += [f"outcome: {each.value}" for each in Outcome if each not in UNTOLD_OUTCOMES]
    expected += [f"task {state.value}" for state in protocol.TaskState if state.final]
    assert [
        what
        for what in [
            *expected,
            "replacements",
            "preemptions",
            "retries",
            *("suspend user", "suspend preemption", "suspend idle", "resume", "suspend-failed"),
            "runs after others",
            "gang members run",
            "claims taken over",
            "runs on late nodes",
            "images copied",
            "runs with all GPUs",
            "runs on a named card",
            "runs with shared data",
            "launches that lacked a path",
        ]
        if not reached[what]
    ] == []


def test_the_random_user_sets_every_job_option():
    # A gang has several members, so the user submits it in a way of its own.
    assert set(JobOptions.__struct_fields__) - set(VALUES) == {"gang"}


def test_a_seed_gives_the_same_trace_under_any_hash_seed():
    program = (
        "import hashlib, logging; from tests.sim.run import simulate; logging.disable(50);"
        "print(hashlib.sha256(repr([simulate(s).steps for s in range(20)]).encode()).hexdigest())"
    )
    digests = {
        run(sys.executable, "-c", program, cwd=ROOT, env=environment(PYTHONHASHSEED=each)).stdout
        for each in "12"
    }
    assert len(digests) == 1


def act_before_commit(patch):
    async def commit_later(self, writes):
        self._reactor.callLater(0, lambda: Deferred.fromCoroutine(commit(self, writes)))

    commit = loop.Loop._commit
    patch.setattr(loop.Loop, "_commit", commit_later)


def no_epoch_check(patch):
    def register(self, link, request):
        self._cluster.framework(request.name).epoch = 0
        return original(self, link, request)

    original = frameworks.Frameworks.register
    patch.setattr(frameworks.Frameworks, "register", register)


def double_release(patch):
    def release_again(self, key, claim):
        if old := self.claims.get(key):  # Or the book's own check would speak before the judge.
            self.used = self.used.at_least(old.resources)
        freed = original(self, key, claim)
        if old and claim is None:
            self.used = self.used.beyond(old.resources)
        return freed

    original = node_resources.NodeResources.set
    patch.setattr(node_resources.NodeResources, "set", release_again)


def start_without_proceed(patch):
    def prepared(self, attempt):
        attempt.confirmed = True
        original(self, attempt)

    original = executor_tasks.Tasks.prepared
    patch.setattr(executor_tasks.Tasks, "prepared", prepared)


def unreachable_is_dead(patch):
    def end_all(self, member):
        for entry in member.tasks.values():
            if not entry.update.state.final:
                self._end(member, entry, protocol.TaskState.LOST, "unreachable")

    patch.setattr(master_tasks.Tasks, "drop_unconfirmed", end_all)


def an_empty_disk_proves_that_nothing_ran(patch):
    patch.setattr(
        master_tasks, "_fate_of_unknown_task", lambda *_: (protocol.TaskState.DROPPED, "")
    )
    patch.setattr(framework_nodes.NodeLifecycle, "_lose_files", lambda *_: None)


def no_reconciliation(patch):
    patch.setattr(master_tasks.Tasks, "reconcile", lambda *_: None)


def a_kill_is_sent_only_once(patch):
    def repeat_orders(self, container):
        if container.status.desired is Desired.REMOVE:
            original(self, container)

    original = framework_nodes.NodeLifecycle._repeat_orders
    patch.setattr(framework_nodes.NodeLifecycle, "_repeat_orders", repeat_orders)


def offers_outlive_their_room(patch):
    def room_changed(self, member, freed):
        self._reindex(member)
        self._mark_gained_room(member.name)

    patch.setattr(allocator.Allocator, "room_changed", room_changed)


def stale_outside_claims(patch):
    def admit(self, link, request, snapshot):
        known = self._cluster.nodes.get(request.node.name)
        kept = (
            [
                protocol.ClaimChanged(known.name, n, known.resources.claims[f"outside:{n}"])
                for n in known.outside
            ]
            if known
            else []
        )
        original(self, link, request, kept + snapshot)

    original = nodes.Nodes._admit
    patch.setattr(nodes.Nodes, "_admit", admit)


def a_stale_copy_is_left_running(patch):
    def send_remove(self, container):
        if "." not in container.id:
            original(self, container)

    original = Removals.send_remove
    patch.setattr(Removals, "send_remove", send_remove)


def a_removal_is_never_acknowledged(patch):
    def removed(self, event):
        original(self, event)
        self._context.step.effects.pop()

    original = reports.Reports.removed
    patch.setattr(reports.Reports, "removed", removed)


def no_epoch_check_for_nodes(patch):
    def refusal(self, request):
        return original(self, replace(request, epoch=1 << 62))

    original = nodes.Nodes._refusal
    patch.setattr(nodes.Nodes, "_refusal", refusal)


def nothing_is_rescheduled(patch):
    patch.setattr(evacuation.Evacuation, "_replace_at", lambda *_: None)


def drain_does_not_wait_for_the_old_copy(patch):
    def run_stage(self):
        lifecycle = self._lifecycle
        with patch.context() as inner:
            inner.setattr(
                lifecycle.stops, "interrupt", lambda c, *_: lifecycle.relocate(c, "moved")
            )
            inner.setattr(remnants.Remnants, "_add", lambda it, c: it._state.add_container(c))
            original(self)

    original = evacuation.Evacuation.run
    patch.setattr(evacuation.Evacuation, "run", run_stage)


def a_claim_ends_with_its_run(patch):
    def new_slot(self, container):
        return Slot(container.spec.user, container.name, container.status.attempts)

    patch.setattr(sticky.StickyIndex, "slot_for", new_slot)


def volumes_never_keep_anyone_waiting(patch):
    patch.setattr(volumes, "_why_unusable", lambda *_: "")


def a_failed_launch_keeps_its_disk(patch):
    patch.setattr(core, "refund_failed_launches", lambda _: None)


def undelivered_output_is_removed(patch):
    patch.setattr(Removals, "keep_for_its_output", lambda *_: None)


def no_policy_restarts(patch):
    patch.setattr(exits, "policy_restarts", lambda *_: False)


def any_stop_turns_the_time_limit_off(patch):
    def interrupt(self, container, *arguments):
        if not container.status.stops:
            original(self, container, *arguments)

    original = stops.Stops.interrupt
    patch.setattr(stops.Stops, "interrupt", interrupt)


def the_grace_period_has_no_ceiling(patch):
    def interrupt(self, container, reason, message=""):
        self.stop(container, reason, grace=container.spec.grace(), message=message)

    patch.setattr(stops.Stops, "interrupt", interrupt)


def holds_ignore_what_ties_a_gang(patch):
    patch.setattr(holds, "tied_members", lambda *_: {})
    patch.setattr(admission, "tied_members", lambda *_: {})
    patch.setattr(hold_keeper.HoldKeeper, "drop_unused", lambda *_: None)


def a_parked_class_misses_a_change(patch):
    patch.setattr(parking.Parking, "wake", lambda *_: None)


def a_query_teaches_the_ranking(patch):
    def of_live(self, container):
        self.view.caches.ranking.note(container.spec)
        return original(self, container)

    original = reasons.Reasons.of_live
    patch.setattr(reasons.Reasons, "of_live", of_live)


def reads_are_ahead_of_the_disk(patch):
    def handle(self, *arguments):
        step = original(self, *arguments)
        self._stored.apply(step.writes)
        return step

    original = core.FrameworkCore.handle
    patch.setattr(core.FrameworkCore, "handle", handle)
    patch.setattr(core.FrameworkCore, "committed", lambda *_: None)


def a_follower_misses_an_end(patch):
    patch.setattr(conditions.Conditions, "_followers_to_review", lambda *_: {})


def a_failure_counts_as_a_success(patch):
    def outcome_of(status):
        outcome = original(status)
        return Outcome.SUCCEEDED if outcome is Outcome.FAILED else outcome

    original = jobs._outcome_of
    patch.setattr(jobs, "_outcome_of", outcome_of)


def a_launching_member_takes_no_place(patch):
    patch.setattr(jobs, "_IN_FLIGHT", (Phase.QUEUED, Phase.RUNNING))


def a_throttled_member_is_forgotten(patch):
    def fill(self, array):
        original(self, array)
        array.throttled.clear()

    original = blocking.Blocking._fill
    patch.setattr(blocking.Blocking, "_fill", fill)


def retries_never_run_out(patch):
    patch.setattr(exits, "is_retried", lambda container, _: container.spec.retries > 0)


def a_gang_outlives_a_failed_member(patch):
    patch.setattr(gangs.Gangs, "_stop", lambda *_: None)


def a_copy_is_stored_after_the_launch(patch):
    def add_upload(self, command):
        container = self._find(command.id)
        uploads = (*container.spec.uploads, command.upload)
        self._state.set_spec(container, replace(container.spec, uploads=uploads))
        self._context.emit(Answer(command.request))

    patch.setattr(updates.UpdateCommands, "add_upload", add_upload)


def a_launch_does_not_look_at_its_cards(patch):
    patch.setattr(gpu_guard.GpuGuard, "reason_against", lambda *_: "")


def a_preempted_job_is_never_queued_to_resume(patch):
    patch.setattr(Status, "awaits_thaw", False)


def an_order_to_freeze_is_sent_only_once(patch):
    def repeat_orders(self, container):
        with patch.context() as meanwhile:
            meanwhile.setattr(suspensions.Suspensions, "send_order", lambda *_: None)
            original(self, container)

    original = framework_nodes.NodeLifecycle._repeat_orders
    patch.setattr(framework_nodes.NodeLifecycle, "_repeat_orders", repeat_orders)


def a_job_is_resumed_onto_a_card_that_is_taken(patch):
    patch.setattr(filters, "own_gaps", lambda *_: [1000] * 8)
    patch.setattr(node_resources.NodeResources, "taken_device", lambda *_: None)


@pytest.mark.parametrize(
    "plant",
    [
        act_before_commit, no_epoch_check, double_release, start_without_proceed,
        unreachable_is_dead, an_empty_disk_proves_that_nothing_ran, no_reconciliation,
        a_kill_is_sent_only_once, offers_outlive_their_room, stale_outside_claims,
        a_stale_copy_is_left_running, a_removal_is_never_acknowledged, no_epoch_check_for_nodes,
        nothing_is_rescheduled, drain_does_not_wait_for_the_old_copy, no_policy_restarts,
        a_claim_ends_with_its_run, volumes_never_keep_anyone_waiting,
        a_failed_launch_keeps_its_disk, undelivered_output_is_removed,
        any_stop_turns_the_time_limit_off, the_grace_period_has_no_ceiling,
        holds_ignore_what_ties_a_gang, a_parked_class_misses_a_change,
        a_query_teaches_the_ranking, reads_are_ahead_of_the_disk, a_follower_misses_an_end,
        a_failure_counts_as_a_success, a_launching_member_takes_no_place,
        a_throttled_member_is_forgotten, retries_never_run_out, a_gang_outlives_a_failed_member,
        a_copy_is_stored_after_the_launch, a_launch_does_not_look_at_its_cards,
        a_preempted_job_is_never_queued_to_resume, an_order_to_freeze_is_sent_only_once,
        a_job_is_resumed_onto_a_card_that_is_taken,
    ],
)  # fmt: skip
def test_a_planted_bug_is_caught_with_a_seed_that_replays_it(monkeypatch, plant):
    plant(monkeypatch)
    first_seed = SEEDS_OF_RARE_BUGS.get(plant.__name__, 0)
    with pytest.raises(simulation.Failed) as first:
        list(map(simulation.reached, map(simulation.simulate, [first_seed, *range(1000)])))
    assert isinstance(first.value.__cause__, Violation)
    seed = int(str(first.value).split()[1].rstrip(","))
    with pytest.raises(simulation.Failed) as again:
        simulation.simulate(seed)
    assert str(again.value) == str(first.value)
    print(str(first.value).partition("\n")[0])
