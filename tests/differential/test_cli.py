"""Every case of cases.txt, with today's CLI on today's engines."""

import pytest

from tests.differential.cases import CASES, transcripts
from tests.support.tools import ROOT, docker_cli


def test_there_are_enough_cases_and_each_difference_is_spelled_out_and_in_the_manual():
    assert len({case.name for case in CASES}) == len(CASES) >= 150
    manual = (ROOT / "docs/docker.md").read_text()
    assert [case.differs for case in CASES if case.differs not in manual] == []
    assert [case.name for case in CASES if bool(case.differs) != bool(case.expected)] == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(on_both, case):
    plain, ours = transcripts(on_both, docker_cli(), case)
    if case.differs:
        assert ours != plain, "it no longer differs: say so in the manual"
    assert ours == (case.expected or plain), f"\nengine:\n{plain}\nStower:\n{ours}"
