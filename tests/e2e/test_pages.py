"""The manual's commands print what it shows, its links lead somewhere, and it names all.

This file runs the pages that need no engine. test_manual.py runs those that do.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from stower import client
from stower.cli.commands import ALL_COMMANDS
from stower.framework import providers
from stower.framework.api import routes
from tests.support import nvidia
from tests.support.pages import blocks, matches, reader_shell
from tests.support.serving import free_port
from tests.support.tools import ROOT, one_line, program, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITHOUT_SET_UP = """
    quickstart slurm using code sweeps pipelines distributed notebook placement suspending history
    volumes python operating systemd lab reservations watching failures sites pool security
    isolation frameworks replay simulating
""".split()
# An `sh` block needs what a page's shell lacks, such as a real image, a terminal or a cloud. These
# tests cover what such blocks show.
COVERED_BY = {
    "cluster": ".ci/packages tests/e2e/test_rotation.py tests/e2e/test_login.py",
    "code": "tests/e2e/test_uploads.py",
    "commands": "tests/e2e/test_command_line.py",
    "distributed": "tests/e2e/test_distributed.py",
    "drivers": "tests/drivers/test_contract.py",
    "failures": "tests/e2e/test_manual.py",
    "gpus": "tests/e2e/test_gpu_commands.py tests/e2e/test_gpu_watch.py",
    "notebook": "tests/e2e/test_forward.py",
    "operating": "tests/e2e/test_manual.py",
    "placement": "tests/e2e/test_scheduling.py",
    "pool": "tests/e2e/test_pool.py tests/e2e/test_simulate.py",
    "quickstart": ".ci/packages tests/e2e/test_engines.py",
    "reference": ".ci/packages",
    "shared-data": "tests/e2e/test_shared_data.py",
    "slurm": "tests/e2e/test_simulate.py",  # No test runs Slurm's own commands.
    "suspending": "tests/e2e/test_suspension.py",
    "sweeps": "tests/cores/test_retries.py",
    "systemd": "tests/e2e/test_manual.py",
    "using": "tests/e2e/test_login.py tests/e2e/test_host_streams.py",
    "volumes": "tests/e2e/test_data.py",
    "watching": "tests/e2e/test_dashboard.py",
}
# Like a training job, this program takes 6 GiB of its card, in the eyes of the stand-in for NVML.
TRAINER = """
import fcntl, json, os, pathlib, time
cards_file = pathlib.Path({cards!r})
with open(cards_file.with_suffix(".lock"), "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    cards = json.loads(cards_file.read_text())
    for index, card in enumerate(cards):
        if os.environ["CUDA_VISIBLE_DEVICES"] in (card["uuid"], str(index)):
            card["processes"].append(dict(pid=os.getpid(), memory=6 << 30, busy=30))
    cards_file.with_suffix(".new").write_text(json.dumps(cards))
    cards_file.with_suffix(".new").replace(cards_file)
time.sleep(600)
"""


def test_the_readme():
    with reader_shell() as shell:
        (shell.folder / ".venv/bin").mkdir(parents=True)
        (shell.folder / ".venv/bin/activate").touch()
        shutil.copytree(ROOT / "examples", shell.folder / "examples")
        shell.follow("README.md")


@pytest.mark.parametrize("name", WITHOUT_SET_UP)
def test_a_guide(name):
    ports = {port: str(free_port()) for port in ("8000", "9000", "9464")}
    with reader_shell(replace=ports) as shell:
        (shell.folder / "examples").symlink_to(ROOT / "examples")
        shell.follow(f"docs/{name}.md")


def a100s(count):
    facts = {"model": "NVIDIA A100", "memory": 40 << 30, "watts": 140}
    return [{"uuid": each, **facts, "processes": []} for each in nvidia.CARDS[:count]]


@pytest.fixture
def nvml(tmp_path_factory):
    """A folder with the stand-in for NVML, and with trainer.py, which uses one of its cards."""
    folder = nvidia.install(tmp_path_factory.mktemp("nvml"))
    (folder / "trainer.py").write_text(TRAINER.format(cards=str(folder / "cards.json")))
    return folder


def test_the_guide_to_gpus(nvml):
    nvidia.describe(nvml, a100s(2))
    with reader_shell(STOWER_EXECUTOR_SAMPLE_INTERVAL="0.1s") as shell:
        shutil.copy(nvml / "trainer.py", shell.folder / "train.py")
        shell.follow("docs/gpus.md", after={"stower down": f"export PYTHONPATH={nvml}"})


def test_the_guide_to_gpu_nodes(nvml):
    cards = a100s(4)
    nvidia.describe(nvml, cards)
    cards[2]["xids"] = [79]
    (nvml / "sick.json").write_text(json.dumps(cards))
    after = {
        "stower gpus": f"CUDA_VISIBLE_DEVICES=1 python3 {nvml}/trainer.py &",
        "stower gpus | grep occupied": f"mv {nvml}/sick.json {nvml}/cards.json",
    }
    variables = {"PYTHONPATH": str(nvml), "STOWER_EXECUTOR_SAMPLE_INTERVAL": "0.1s"}
    with reader_shell(**variables) as shell:
        shell.follow("docs/gpu-nodes.md", after=after)


@pytest.mark.parametrize(
    ("shown", "printed", "is_match"),
    [
        pytest.param("a 5f1c0e7a92bd", "a   b03d77c1e8aa", True, id="ids and padding may differ"),
        pytest.param("2 seconds ago", "Less than a second ago", True, id="times may differ"),
        pytest.param("a\n...\nd", "a\nb\nc\nd", True, id="dots stand for any text"),
        pytest.param("N  DISK FREE  X\na  9 GiB      1", "N  DISK FREE  X\na  1 TiB      1", True),
        pytest.param("N  DISK FREE  X\na  9 GiB      1", "N  DISK FREE  X\na  9 GiB      2", False),
        pytest.param("needs 1 GPU", "needs 2 GPU", False, id="a number must be the same"),
        pytest.param("a", "a\nb", False, id="no line may be left out"),
        pytest.param("", "a warning", False, id="no output means none"),
    ],
)
def test_what_counts_as_the_shown_output(shown, printed, is_match):
    assert matches(shown, printed) == is_match


def test_a_wrong_output_or_a_failure_fails_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.pages._IS_UPDATING", False)
    page = tmp_path / "page.md"
    with reader_shell() as shell:
        for commands, complaint in [("$ echo a\nb\n", "printed:\na"), ("$ false\n", "with 1")]:
            page.write_text(f"```console\n{commands}```\n")
            with pytest.raises(AssertionError, match=complaint):
                shell.follow(page)


def test_every_page_with_commands_has_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    untested = [
        page.name
        for page in PAGES
        if f'{page.name}"' not in tests
        and (
            (blocks(page, "console") and page.stem not in WITHOUT_SET_UP)
            or (blocks(page, "sh") and page.stem not in COVERED_BY)
        )
    ]
    assert untested == []
    named = " ".join(COVERED_BY.values()).split()
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_systemd_accepts_the_units(tmp_path):
    units = run("stower", "units", tmp_path).stdout.split()
    assert len(units) == 3
    for unit in units:
        assert f"ExecStart={program('stower')} " in Path(unit).read_text()
    # An unknown option is only a warning, and so are the faults of this machine's own units.
    verdict = run(program("systemd-analyze"), "verify", *units)
    assert "stower" not in verdict.stdout + verdict.stderr
    assert "cannot write" in one_line(run("stower", "units", tmp_path / "missing", status=1))


def test_the_reference_lists_all_that_is_public():
    own = (r for r in routes.FOR_USERS | routes.FOR_OPERATORS if "/stower/v1" in r)
    public = [
        *ALL_COMMANDS,
        *(route.replace("/stower/v1", "") for route in own),
        *client.__all__,
        *providers.__all__,
    ]
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in public if f"`{name}`" not in page] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        text = target.read_text() if anchor and target.exists() else ""
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        if not target.exists() or (anchor and anchor not in slugs):
            broken.append(f"{path}#{anchor}")
    assert broken == []
