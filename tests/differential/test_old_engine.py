"""The first cases of each command, and all about images, with CLI 20.10 on engines 20.10."""

import itertools

import pytest

from tests.differential.cases import CASES, transcripts
from tests.support.tools import docker_cli

ABOUT_IMAGES = ("images", "build", "commit", "registry")
# Stower gives these errors in the words of today's engine.
REWORDED = ("images: in use", "registry: push of an unknown image")


def chosen_cases():
    alike = (case for case in CASES if not case.differs and case.name not in REWORDED)
    for command, cases in itertools.groupby(alike, lambda case: case.name.partition(":")[0]):
        yield from itertools.islice(cases, None if command in ABOUT_IMAGES else 1)


@pytest.mark.parametrize("case", list(chosen_cases()), ids=lambda case: case.name)
def test_case(on_both_old, case):
    plain, ours = transcripts(on_both_old, docker_cli(old=True), case)
    assert ours == plain, f"\nengine:\n{plain}\nStower:\n{ours}"
