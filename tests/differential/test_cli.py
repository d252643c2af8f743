"""The cases of cases.txt, with each Docker CLI."""

import re
import tempfile
from pathlib import Path

import pytest

from tests.support import registry
from tests.support.tools import PATH, ROOT, docker_cli, environment, run

HERE = Path(__file__).parent
CASES = re.findall(
    r"^([^#\s].*?)(?: \[differs(?: in (\S+))?: (.*)\])?\n((?:  .*\n)+)",
    (HERE / "cases.txt").read_text(),
    re.M,
)


def test_there_are_enough_cases_and_each_difference_is_in_the_manual():
    assert len({name for name, *_ in CASES}) == len(CASES) >= 150
    manual = (ROOT / "docs/docker.md").read_text()
    assert [words for _, _, words, _ in CASES if words not in manual] == []


@pytest.mark.parametrize(
    ("only_in", "differs", "script"), [pytest.param(*c[1:], id=c[0]) for c in CASES]
)
@pytest.mark.parametrize("version", [28, "20.10"])
def test_case(on_both, version, only_in, differs, script):
    cli = docker_cli(version)

    def outcome(address):
        with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
            Path(home, "docker").symlink_to(cli)
            env = environment(
                PATH=f"{home}:{PATH}",
                DOCKER_HOST=address,
                DOCKER_CONFIG=home,
                PUBLIC="127.0.0.1:5000",
                PRIVATE="127.0.0.1:5001",
                PASSWORD=registry.PASSWORD,
                TERMINAL=str(ROOT / "tests/support/terminal.py"),
            )
            script_with_helpers = f". {HERE}/helpers.sh\n{script}"
            result = run(
                "sh", "-c", script_with_helpers, env=env, cwd=folder, status=None, timeout=60
            )
        # CLI 20.10 logs this after a failed start, or not, by a race of its own.
        errors = [line for line in result.stderr.split("\n") if ": context canceled" not in line]
        return [result.returncode, result.stdout.split("\n"), errors]

    plain, ours = on_both(outcome)
    assert plain[0] != 99 and not any(line.startswith("sh: ") for line in plain[2]), "a broken case"
    if differs and only_in in ("", str(version)):
        assert ours[0] != 99, f"a wait that never ends is not the difference: {ours}"
        assert ours != plain, "it no longer differs: say so in the manual"
    else:
        assert ours == plain, f"\nengine: {plain}\nStower: {ours}"
