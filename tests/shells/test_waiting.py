"""Giving up on work that takes too long."""

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import Clock

from stower.common.runtime.waiting import within


def wait_for(work, clock):
    outcome = []
    waiting = Deferred.fromCoroutine(within(clock, 10, work)).addBoth(outcome.append)
    return waiting, outcome


def test_work_is_given_up_at_its_time():
    clock = Clock()
    _, outcome = wait_for(Deferred(), clock)
    clock.pump([1] * 9)
    assert outcome == []
    clock.advance(1)
    assert outcome[0].check(TimeoutError)


def test_an_answer_that_came_during_our_own_pause_is_taken():
    clock, work = Clock(), Deferred()
    _, outcome = wait_for(work, clock)
    clock.advance(600)
    work.callback("answer")
    assert (outcome, clock.getDelayedCalls()) == (["answer"], [])


def test_a_cancellation_is_no_time_out():
    clock = Clock()
    waiting, outcome = wait_for(Deferred(), clock)
    waiting.cancel()
    assert outcome[0].check(CancelledError) and clock.getDelayedCalls() == []
