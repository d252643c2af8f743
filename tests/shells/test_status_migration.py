"""Statuses of the flat format, in the phases that a release's fixtures cannot catch at rest."""

import json

import msgspec
import pytest

from stower.common.model.values import payload_from_json
from stower.common.stores import formats
from stower.framework.core.model.status import Status

ON_NODE = {"node": "n1", "instance": "i", "on_node": True, "started_at": 5.0}
RUNNING = ON_NODE | {"phase": "running", "task": "t-1"}
TERM = {"node": "n1", "task": "t-1", "signal": 0, "grace_seconds": 10.0}
NO_GRACE = {"node": "n1", "task": "t-1", "signal": 0}
LIMIT = "it reached its time limit of 5s"


def migrated(old):
    ((_, _, value),) = formats.migrated([("statuses", "id", json.dumps(old).encode())], 1)
    return msgspec.json.decode(value, type=Status, dec_hook=payload_from_json)


@pytest.mark.parametrize(
    ("old", "desired", "phase", "stops"),
    [
        pytest.param({}, "stop", "created", [], id="never started"),
        pytest.param({"task": "t-1", "node": "n1"}, "stop", "installing", [], id="being installed"),
        pytest.param(
            {"task": "t-1", "start_again": True}, "run", "installing", [], id="started then"
        ),
        pytest.param(ON_NODE | {"phase": "restarting"}, "run", "restarting", [], id="backing off"),
        pytest.param(
            RUNNING | {"stopped": True, "kill": TERM}, "stop", "running", ["user"], id="stop"
        ),
        pytest.param(
            RUNNING | {"stopped": True, "kill": TERM, "start_again": True},
            "run",
            "running",
            ["user"],
            id="restart",
        ),
        pytest.param(
            RUNNING | {"stopped": True, "kill": TERM, "cause": LIMIT},
            "run",
            "running",
            ["time-limit"],
            id="timed out",
        ),
        pytest.param(
            RUNNING | {"moving": True, "kill": TERM}, "run", "running", ["eviction"], id="preempted"
        ),
        pytest.param(
            RUNNING | {"moving": True, "kill": NO_GRACE},
            "run",
            "running",
            [],
            id="preempted with no end in sight",
        ),
        pytest.param(
            {"phase": "launching", "task": "t-1", "kill": {"node": "n1", "task": "t-1"}},
            "run",
            "launching",
            ["gang-retry"],
            id="called off",
        ),
        pytest.param(
            RUNNING | {"removal": "asked", "stopped": True}, "remove", "running", [], id="rm -f"
        ),
    ],
)
def test_a_run_that_is_under_way(old, desired, phase, stops):
    status = migrated(old)
    found = [stop.reason.value for stop in status.stops]
    assert (status.desired.value, status.phase.value, found) == (desired, phase, stops)


@pytest.mark.parametrize(
    ("old", "outcome"),
    [
        ({}, "succeeded"),
        ({"exit_code": 3}, "failed"),
        ({"exit_code": 137, "oom_killed": True}, "out-of-memory"),
        ({"exit_code": 143, "stopped": True}, "stopped"),
        ({"exit_code": 143, "stopped": True, "error": LIMIT}, "timed-out"),
        ({"exit_code": 255, "lost": True}, "lost"),
    ],
)
def test_a_result_keeps_its_status_and_gets_an_outcome(old, outcome):
    status = migrated(ON_NODE | {"phase": "exited", "finished_at": 9.0} | old)
    found = (status.result.outcome.value, status.exit_code, status.started_at, status.finished_at)
    assert found == (outcome, old.get("exit_code", 0), 5.0, 9.0)
