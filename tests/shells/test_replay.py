"""Offer streams, hand-written and recorded, replayed to the production core."""

import json

import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.common.errors import StowerError
from stower.common.model.protocol import Accept
from stower.common.runtime.loop import Loop
from stower.common.stores.sqlite import SqliteStore
from stower.framework import recording
from stower.framework.core.core import FrameworkCore
from stower.framework.core.model.policy import Policy
from stower.framework.core.model.saved import Saved
from stower.framework.replay import Replay
from tests.support.tools import ROOT, one_line, run

EXAMPLE = ROOT / "examples/offers.jsonl"
HEADER = '{"stower_recording": 1}\n'


def decisions(path):
    steps = list(Replay(path))
    assert not any(step.differs for step in steps)
    return [str(decision) for step in steps for decision, _ in step.decisions]


def test_the_example():
    assert decisions(EXAMPLE) == [
        "accept o1 on n1: a-1 b-1",
        "decline o2",
        "accept o3 o4 on n1: c-1",
    ]


@pytest_twisted.ensureDeferred
async def test_a_stream_through_the_real_loop_is_stored_before_it_is_sent_and_records_itself(
    tmp_path,
):
    store, stored_when_sent = SqliteStore(reactor, tmp_path / "framework.db"), []

    def perform(effect):
        if isinstance(effect, Accept):
            statuses = Saved.load(SqliteStore(reactor, tmp_path / "framework.db")).statuses.values()
            stored_when_sent.extend(t.id in {s.task for s in statuses} for t in effect.tasks)

    recorder = recording.Recorder(tmp_path / "again.jsonl", reactor.seconds(), Saved(), Policy())
    loop = Loop(
        reactor,
        FrameworkCore(reactor.seconds(), Saved(), Policy()),
        store,
        perform,
        recorder.observe,
    )
    for _, line in recording.read(EXAMPLE):
        if isinstance(line, recording.Entry):
            loop.submit(*line.events)
            await loop.settled()
    loop.stop()
    assert stored_when_sent == [True] * 3
    assert decisions(tmp_path / "again.jsonl") == decisions(EXAMPLE)


def test_an_offer_of_a_node_that_was_not_asked_for_is_used(tmp_path):
    nodes = [
        {"type": "node_changed", "node": {"name": n, "capacity": {"milli_cpus": 1000}}}
        for n in "mn"
    ]
    spec = {"image": "x", "resources": {"milli_cpus": 1000}}
    start = [
        {"type": "create_container", "id": "a", "name": "a", "spec": spec},
        {"type": "start_container", "id": "a"},
    ]
    offer = [{"type": "offer", "id": "o", "node": "n", "resources": {"milli_cpus": 1000}}]
    path = tmp_path / "stream"
    path.write_text(
        HEADER + "\n".join(json.dumps({"at": 0, "events": e}) for e in (nodes, start, offer))
    )
    assert decisions(path) == ["accept o on n: a-1"]


def test_a_difference_is_shown_and_fails(tmp_path):
    path = tmp_path / "changed"
    path.write_text(EXAMPLE.read_text().replace('["a-1", "b-1"]', '["a-1"]'))
    output = run("stower", "replay", path, status=1).stdout
    assert "accept o1 on n1: a-1 b-1   <- DIFFERS: not in the recording" in output
    assert "accept o1 on n1: a-1   <- DIFFERS: recorded" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "windows"
    path.write_bytes(EXAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert decisions(path) == decisions(EXAMPLE)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is empty"),
        ('{"at": 0}', "line 1: a recording begins with"),
        ('{"stower_recording": 3}', "line 1: this Stower reads formats 1 to 2, not 3"),
        (HEADER + '\n{"at": 0', "line 3: Input data was truncated"),
        (HEADER + '{"at": 5}\n{"at": 4}', "line 3: `at` goes back"),
        (HEADER + '{"at": 0, "events": [{"type": "ofer"}]}', r"line 2: .*'ofer'.*events\[0\].type"),
        (HEADER + '{"at": 0, "events": [{"type": "offer", "id": "o"}]}', "line 2: .* field `node`"),
        (
            HEADER
            + '{"at": 0, "events": [{"type": "offer", "id": "o", "node": "n", '
            + '"resources": {"memory": -1}}]}',
            r"line 2: negative amount.*events\[0\].resources",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, complaint):
    path = tmp_path / "bad"
    path.write_text(content)
    with pytest.raises(StowerError, match=complaint):
        list(Replay(path))


def test_a_missing_file_is_one_line(tmp_path):
    assert "No such file" in one_line(run("stower", "replay", tmp_path / "none", status=1))


def test_recording_does_not_write_into_another_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(StowerError, match="holds something else"):
        recording.Recorder(tmp_path / "notes", 0.0, Saved(), Policy())
    assert (tmp_path / "notes").read_text() == "mine"
