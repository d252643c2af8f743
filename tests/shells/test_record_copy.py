"""The copy from which an executor makes its database again."""

from stower.executor.store import RecordCopy

ROWS = [("containers", "a.1", b'{"long": "value"}'), ("tasks", "b", b"{}")]


def test_the_copy_follows_changes_and_loses_only_a_damaged_record(tmp_path):
    copy = RecordCopy(tmp_path / "records")
    copy.replace([*ROWS, ("tasks", "c", b"{}")])
    copy.change({("containers", "a.1"): b'{"x": 1}', ("tasks", "b"): None})
    (copy.folder / "tasks.c").write_bytes(b"\0\xff")
    assert RecordCopy(copy.folder).whole_rows() == [("containers", "a.1", b'{"x": 1}')]
    copy.replace(ROWS)
    assert sorted(copy.whole_rows()) == ROWS
    assert not (copy.folder / "tasks.c").exists()


def test_a_copy_that_has_fallen_behind_is_not_used_until_it_has_caught_up(tmp_path):
    copy = RecordCopy(tmp_path / "records")
    copy.replace(ROWS[:1])
    (obstacle := copy.folder / "tasks.b").mkdir()
    copy.change({("tasks", "b"): b"{}"})
    assert copy.whole_rows() == []
    obstacle.rmdir()
    copy.change({})
    assert sorted(copy.whole_rows()) == ROWS
