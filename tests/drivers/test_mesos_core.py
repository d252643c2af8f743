"""The order and timing of calls to Mesos, its framing, and its own documents."""

import json
import re
from pathlib import Path

import msgspec
import pytest
import pytest_twisted

from stower.common.config.settings import MesosSettings
from stower.common.model.protocol import (
    Accept,
    Decline,
    Demand,
    Kill,
    Offer,
    Shape,
    Task,
    TaskState,
    Update,
)
from stower.common.model.resources import Claim, Resources
from stower.common.model.values import Payload
from stower.framework.core.model.events import ClusterLost, Confirm
from stower.framework.drivers.mesos.core import events, messages
from stower.framework.drivers.mesos.core.core import MesosCore
from stower.framework.drivers.mesos.core.offers import LONG_FILTER_SECONDS, REVIVE_SECONDS
from stower.framework.drivers.mesos.recordio import records
from tests.support.mesos import resources, schema
from tests.support.mesos.resources import bag

AGENT = {
    "agent_info": {"hostname": "n1", "id": {"value": "S1"}},
    "active": True,
    "total_resources": resources.show(bag(cpus=4)),
}
CONNECTED = events.Connected(
    "F1", msgspec.convert({"get_agents": {"agents": [AGENT]}}, messages.State)
)
BLOCKED = Demand((Shape(Resources(9000), 1),))
PLANNED = Demand((Shape(Resources(3000), 1, ("n1",)),))
TASK = Task("t-1", Claim(Resources(3000)), "image", container="a.0123", alias="a")
LIMITED = b'{"HostConfig": {"Memory": 67108864}}'


def offer(id, cpus):
    one = {
        "id": {"value": id},
        "agent_id": {"value": "S1"},
        "resources": resources.show(bag(cpus=cpus)),
    }
    return msgspec.convert({"offers": [one]}, messages.Offers)


def status(state, **more):
    return messages.Update(
        messages.Status(messages.Id("t-1"), state, agent_id=messages.Id("S1"), **more)
    )


class Driver:
    def __init__(self):
        self.now, self.core = 1000.0, MesosCore(1000.0, [], MesosSettings())
        self.do(CONNECTED)

    def do(self, *happened, after=0):
        self.now += after
        return self.core.handle(self.now, *happened).effects

    def calls(self, *happened, after=0):
        effects = self.do(*happened, after=after)
        return [(each.type, each.body) for each in effects if isinstance(each, events.Call)]

    def kinds(self, *happened, after=0):
        return [kind for kind, _ in self.calls(*happened, after=after)]

    def launch(self, task=TASK):
        self.do(PLANNED, offer("O1", 4), Accept("n1", ("O1",), (task,)), BLOCKED)


@pytest.fixture
def driver():
    return Driver()


def states(effects):
    return [each.state for each in effects if isinstance(each, Update)]


def test_two_offers_of_one_agent_are_accepted_together(driver):
    driver.do(PLANNED)
    assert driver.do(offer("O1", 2), offer("O2", 2), offer("O2", 2)) == [
        Offer(id, "n1", Resources(2000)) for id in ("O1", "O2")
    ]
    [(kind, body)] = driver.calls(Accept("n1", ("O1", "O2"), (TASK,)))
    [info] = body["operations"][0]["launch"]["task_infos"]
    assert (kind, len(body["offer_ids"]), resources.read(info["resources"])) == (
        "ACCEPT",
        2,
        bag(cpus=3),
    )


def test_an_accept_with_a_rescinded_offer_is_not_sent_and_the_other_goes_back(driver):
    driver.do(PLANNED, offer("O1", 2), offer("O2", 2), messages.Rescind(messages.Id("O1")))
    effects = driver.do(Accept("n1", ("O1", "O2"), (TASK,)))
    assert states(effects) == [TaskState.DROPPED]
    assert (effects[-1].type, effects[-1].body["offer_ids"]) == ("DECLINE", [{"value": "O2"}])


def test_filters_are_long_only_while_a_revival_could_end_them(driver):
    def filter_of(id):
        [(_, body)] = driver.calls(offer(id, 4), Decline((id,)))
        return body["filters"]["refuse_seconds"]

    assert driver.kinds(BLOCKED) == ["REVIVE"]
    assert filter_of("O1") == 1
    assert driver.kinds(after=REVIVE_SECONDS) == []
    assert filter_of("O2") == LONG_FILTER_SECONDS
    assert driver.kinds(PLANNED) == ["REVIVE"]
    assert driver.kinds(Demand(), after=1) == []
    assert driver.kinds(after=REVIVE_SECONDS) == ["SUPPRESS"]


def test_an_update_is_acknowledged_only_once_it_is_stored_and_applied_once(driver):
    driver.launch()
    update, confirm = driver.do(status("TASK_RUNNING", uuid="u1"))
    assert (update.state, confirm) == (TaskState.RUNNING, Confirm(1))
    [(kind, body)] = driver.calls(confirm)
    assert (kind, body["uuid"]) == ("ACKNOWLEDGE", "u1")
    assert driver.do(status("TASK_RUNNING", uuid="u1")) == [Confirm(2)]
    assert driver.do(status("TASK_RUNNING", reason="REASON_RECONCILIATION")) == []


def test_reconciliation_is_repeated_ever_more_slowly_until_it_is_answered(driver):
    driver.launch()
    driver.do(status("TASK_RUNNING"), ClusterLost("gone"))
    asked = [body["tasks"] for kind, body in driver.calls(CONNECTED) if kind == "RECONCILE"]
    assert asked == [[{"task_id": {"value": "t-1"}, "agent_id": {"value": "S1"}}], []]
    assert [second for second in range(1, 20) if driver.kinds(after=1)] == [2, 6, 14]
    assert states(driver.do(status("TASK_UNREACHABLE"))) == []
    assert driver.kinds(after=60) == []


def test_a_kill_that_has_arrived_is_not_repeated_within_its_grace(driver):
    driver.launch()
    driver.do(status("TASK_RUNNING"))
    assert driver.kinds(Kill("n1", TASK.id, 0, 100)) == ["KILL"]
    driver.do(status("TASK_KILLING"))
    assert driver.kinds(Kill("n1", TASK.id, 0, 100), after=100) == []
    assert driver.kinds(Kill("n1", TASK.id)) == ["KILL"]


@pytest.mark.parametrize(
    ("update", "state", "code"),
    [
        (status("TASK_FINISHED"), TaskState.EXITED, 0),
        (status("TASK_FAILED", message="Container exited with status 3"), TaskState.EXITED, 3),
        (
            status("TASK_FAILED", message="Command terminated with signal Aborted (core dumped)"),
            TaskState.EXITED,
            134,
        ),
        (status("TASK_FAILED", reason="REASON_CONTAINER_LIMITATION_MEMORY"), TaskState.EXITED, 137),
        (status("TASK_FAILED", reason="REASON_RECONCILIATION"), TaskState.LOST, 0),
        (status("TASK_FAILED", reason="REASON_CONTAINER_LAUNCH_FAILED"), TaskState.DROPPED, 0),
        (status("TASK_DROPPED", reason="REASON_INVALID_OFFERS"), TaskState.DROPPED, 0),
        (status("TASK_ERROR"), TaskState.FAILED, 0),
    ],
)
def test_the_end_of_a_task_that_was_never_seen_running(driver, update, state, code):
    driver.launch()
    last = [each for each in driver.do(update) if isinstance(each, Update)][-1]
    assert (last.state, last.exit_code) == (state, code)


@pytest.mark.parametrize(
    ("config", "stopped", "message", "oom_killed"),
    [
        pytest.param(LIMITED, False, "Container exited with status 137", True, id="Docker's"),
        pytest.param(LIMITED, False, "Command terminated with signal Killed", True, id="a command"),
        pytest.param(LIMITED, False, "Container exited with status 1", False, id="another status"),
        pytest.param(LIMITED, True, "Container exited with status 137", False, id="we stopped it"),
        pytest.param(b"{}", False, "Container exited with status 137", False, id="it has no limit"),
    ],
)
def test_an_oom_kill_is_told_from_its_exit_status(driver, config, stopped, message, oom_killed):
    driver.launch(msgspec.structs.replace(TASK, config=Payload(config)))
    driver.do(status("TASK_RUNNING"))
    if stopped:
        driver.do(Kill("n1", TASK.id))
    effects = driver.do(status("TASK_FAILED", message=message))
    [end] = [each for each in effects if isinstance(each, Update)]
    assert (end.state, end.oom_killed) == (TaskState.EXITED, oom_killed)


async def read(*pieces):
    async def body():
        for piece in pieces:
            yield piece

    return [record async for record in records(body())]


@pytest_twisted.ensureDeferred
async def test_records_are_the_same_whole_and_byte_by_byte():
    data = b"3\na\nb0\n11\n12\n456789ab2\nx"
    expected = [b"a\nb", b"", b"12\n456789ab"]
    assert await read(data) == await read(*(bytes([byte]) for byte in data)) == expected


@pytest.mark.parametrize("data", [b"\n", b"-1\n", b"1 \nx", b"9" * 12 + b"\n", b"x" * 30])
@pytest_twisted.ensureDeferred
async def test_what_is_not_recordio_is_refused(data):
    with pytest.raises(ConnectionError, match="not RecordIO"):
        await read(data)


needs_source = pytest.mark.skipif(not schema.SOURCE, reason="MESOS_SOURCE names no checkout")


@needs_source
def test_the_schema_finds_a_wrong_field_and_a_missing_one():
    assert schema.mistakes("scheduler.Call", {"type": "KILL", "kill": {"task": {}}})
    assert schema.mistakes("scheduler.Call", {"type": "KILL", "kill": {}})


@needs_source
def test_the_events_in_mesoss_manual_are_understood():
    """Some of its examples are not JSON, or not what its own schema allows. Those are left out."""
    understood = set()
    for page, kind in (("scheduler", "scheduler.Event"), ("operator", "master.Event")):
        text = Path(schema.SOURCE, f"docs/{page}-http-api.md").read_text()
        for start in re.finditer(r'\{\s*"type"\s*:', text):
            try:
                example, _ = json.JSONDecoder().raw_decode(
                    re.sub(r",(\s*[]}])", r"\1", text[start.start() :])
                )
            except ValueError:
                continue
            if not schema.mistakes(kind, example) and msgspec.convert(example, messages.Event).body:
                understood.add(example["type"])
    assert understood >= {"SUBSCRIBED", "RESCIND", "AGENT_ADDED", "AGENT_REMOVED"}
