"""Reads the cases of cases.txt, and runs one against a plain engine and against Stower."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.differential.conftest import steady
from tests.support import registry
from tests.support.tools import PATH, ROOT, environment, run

HERE = Path(__file__).parent
NEVER = 99  # The exit status of a case whose wait did not end.


class Case(NamedTuple):
    name: str
    differs: str  # The words under which the manual explains the difference.
    script: str
    expected: str  # Of a case that differs: Stower's transcript.


CASES = [
    Case(name, differs, script, re.sub(r"(?m)^> ?", "", expected))
    for name, differs, script, expected in re.findall(
        r"^([^#>\s].*?)(?: \[differs: (.*)\])?\n((?:  .*\n)+)((?:>.*\n)*)",
        (HERE / "cases.txt").read_text(),
        re.M,
    )
]


def transcripts(on_both, cli, case):
    """Return the engine's transcript and Stower's: output, errors after "!", and the status."""

    def transcript(address):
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
            script = f". {HERE}/helpers.sh\n{case.script}"
            result = run("sh", "-c", script, env=env, cwd=folder, status=None, timeout=60)
        # CLI 20.10 logs this after a failed start, or not, by a race of its own.
        errors = [
            line for line in result.stderr.splitlines(True) if ": context canceled" not in line
        ]
        marked = "".join(f"! {line}" if line.strip() else "!\n" for line in errors)
        return steady(f"{result.stdout}{marked}exit {result.returncode}\n")

    plain, ours = on_both(transcript)
    assert not plain.endswith(f"exit {NEVER}\n") and "! sh: " not in plain, (
        f"a broken case: {plain}"
    )
    return plain, ours
