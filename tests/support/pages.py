"""Runs the `console` blocks of a page of the manual, and checks the output that they show.

A command begins with "$ ". It goes on after a line that ends with a backslash, and in lines that
begin with "> ". The lines up to the next command are its output, with standard error. A page's
commands run in order, in one shell. Any other block that follows `<!-- file: NAME -->` is saved
under that name when the shell gets there.

The comparison ignores ids, times and padding, and `...` stands for any text. With UPDATE_PAGES=1 in
the environment, output that differs is written into the page, to be reviewed as a diff.
"""

import contextlib
import getpass
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.cluster import processes_in
from tests.support.serving import free_port
from tests.support.tools import ROOT, environment, run

# The manual's reader is called Ada, and works in her home folder.
READER, HOME = "ada", "/home/ada"
_IS_UPDATING = bool(os.environ.get("UPDATE_PAGES"))
_BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)
# These commands change nothing, so they are repeated until the cluster has caught up with the page.
_QUERY = re.compile(
    r"curl |(ssh \S+ |ann |bob )?(stower|docker) (arrays|doctor|gpus(?! --clear)|history|inspect"
    r"|logs|nodes|pool|ps|queue|reservations|shares|sites|top|usage|user list|volumes$|why)"
)
# A job may pass through the queue for a moment, so this line counts only where a page shows it.
_QUEUED = re.compile(r"^stower: Queued\b.*\n", re.MULTILINE)
_VARYING = {
    "ID": r"\b([0-9a-f]{64}|[0-9a-f]{12})\b",
    "MACHINE": r"-[0-9a-f]{9}-",
    "COST": r"[\d.]+(?= so far)",
    "DATE": r"\b\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d([.,]\d+)?)?(Z|\+00:00)?)?",
    "TIME": r"\b(\d+(\.\d+)?(ms|[smhd]))+\b"
    r"|\b(\d+|([Ll]ess than|[Aa]bout) an?) (second|minute|hour|day)s?\b",
}
# What these columns of a table show depends on the machine, or on how long the jobs have taken.
_MEASURED_COLUMNS = re.compile(r"(?<=  )(DISK FREE|COST|(CPU|GIB|GPU)(-H| USED))(  +|$)")


@dataclass
class Step:
    command: str
    shown: str = ""
    position: int = 0  # This is where the shown output begins in the page.


def blocks(page, language):
    found = _BLOCK.findall((ROOT / page).read_text())
    return [body for _, kind, body in found if kind == language]


def _steps(text):
    for block in _BLOCK.finditer(text):
        name, language, body = block.groups()
        if name:
            yield Step(f"printf %s {shlex.quote(body)} > {name}")
        elif language == "console":
            assert body.startswith("$ "), f"a console block must begin with a command:\n{body}"
            for found in _COMMAND.finditer(body):
                command = found[1].replace("\n> ", "\n").strip()
                yield Step(command, found[2], block.start(3) + found.start(2))


def _without_measured_columns(text):
    lines, spans = [], []
    for line in text.splitlines():
        if headings := list(_MEASURED_COLUMNS.finditer(line)):
            spans = [slice(each.start(), each.end() if each[4] else None) for each in headings]
            lines.append(line)
            continue
        characters = list(line)
        for span in reversed(spans):
            del characters[span]
        lines.append("".join(characters))
    return "\n".join(lines)


def _masked(text):
    text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", READER, _without_measured_columns(text))
    for name, pattern in _VARYING.items():
        text = re.sub(pattern, name, text)
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def matches(shown, printed):
    if not _QUEUED.search(shown):
        printed = _QUEUED.sub("", printed)
    # A line of dots may also stand for no line at all.
    parts = re.split(r"\n?^\.\.\.$\n?|\.\.\.(?!\.)", _masked(shown), flags=re.MULTILINE)
    return bool(re.fullmatch(".*".join(map(re.escape, parts)), _masked(printed), re.DOTALL))


class Shell:
    """One bash, in which variables and the working directory last from a command to the next."""

    def __init__(self, folder, env, replace=None, inside=(), shown_as=None):
        """`replace` maps the page's words, such as a port, to those that are used in their place.

        `inside` is a command that runs the shell, such as `nsenter`. `shown_as` maps paths in the
        output to those that the page shows.
        """
        self.folder = folder
        self._replace = replace or {}
        self._restore = {used: word for word, used in self._replace.items()} | {str(folder): HOME}
        self._restore |= shown_as or {}
        self._outputs = tempfile.TemporaryDirectory(prefix="outputs-")
        self._count = 0
        self._bash = subprocess.Popen(
            [*inside, "bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=env | {"TZ": "UTC"},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._bash, self._outputs, contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)

    def run(self, command):
        """Return the command's exit status, and a function that reads what it has printed."""
        self._count += 1
        output = Path(self._outputs.name, str(self._count))
        command = _substituted(command, self._replace)
        print(f"{{ {command}\n}} </dev/null >{output} 2>&1; echo $?", file=self._bash.stdin)
        self._bash.stdin.flush()
        status = int(self._bash.stdout.readline())
        return status, lambda: _substituted(output.read_text(), self._restore)

    def follow(self, page, after=None):
        """Run a page. `after` maps words of a command to a further one that must succeed."""
        path, changes, unused = ROOT / page, [], dict(after or {})
        text = path.read_text()
        for step in _steps(text):
            printed = self._output_of(step)
            if not matches(step.shown, printed):
                report = f"{page}: $ {step.command}\nThe page shows:\n{step.shown}"
                assert _IS_UPDATING, f"{report}The command printed:\n{printed}"
                changes.append((step, printed))
            for words in [words for words in unused if words in step.command]:
                status, read = self.run(unused.pop(words))
                assert status == 0, f"{page}: after {words}:\n{read()}"
        assert not unused, f"{page} has no command with {list(unused)}"
        if changes:
            path.write_text(_updated(text, changes))

    def _output_of(self, step):
        """Run a step. A command that shows no output must succeed, since nothing else checks it."""
        deadline = time.monotonic() + (3 if _IS_UPDATING else 60)
        is_query, is_in_background = _QUERY.match(step.command), step.command.endswith("&")
        status, read = self.run(step.command)
        while (is_query or is_in_background) and time.monotonic() < deadline:
            if matches(step.shown, read()):
                break
            time.sleep(0.1)
            if is_query:
                status, read = self.run(step.command)
        assert status == 0 or read(), f"`{step.command}` exited with {status}"
        return read()


@contextlib.contextmanager
def reader_shell(replace=None, **variables):
    """A shell in an empty folder, whose default cluster is a new one that has no engine."""
    # pytest's folders are too deep for a socket, so pages would show a link in a socket's place.
    with tempfile.TemporaryDirectory(prefix="page-", ignore_cleanup_errors=True) as top:
        (home := Path(top, "home")).mkdir()
        ports = f"--port={free_port()} --master-port={free_port()}"
        replace = {"stower init --": f"stower init {ports} --"} | (replace or {})
        env = environment(XDG_STATE_HOME=f"{top}/state", **variables)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        shown_as = {f"{top}/state": f"{HOME}/.local/state"}
        try:
            with Shell(home, env, replace, shown_as=shown_as) as shell:
                yield shell
        finally:
            if processes_in(top):
                run("stower", "down", env=env, status=None)
            for process in processes_in(top):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _substituted(text, words):
    if not words:
        return text
    longest_first = sorted(words, key=len, reverse=True)
    pattern = rf"(?<!\d)({'|'.join(map(re.escape, longest_first))})(?!\d)"
    return re.sub(pattern, lambda found: words[found[0]], text)


def _updated(text, changes):
    for step, printed in reversed(changes):
        lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
        # The reader's name is padded to the width of the real one, to keep a table's columns.
        login = getpass.getuser()
        lines = re.sub(rf"\b{login}\b(?=  )", READER.ljust(len(login)), lines)
        lines = re.sub(rf"(?<!')\b{login}\b", READER, lines)
        text = text[: step.position] + lines + text[step.position + len(step.shown) :]
    return text
