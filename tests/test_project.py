"""The packaging and the manual are in step with the code."""

import configparser
import dataclasses
import sys

from stower.cli.config import SECTIONS
from tests.support.tools import ROOT, run


def test_every_package_is_listed():
    """A forgotten one works in an editable install, and is missing from the wheel."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = [line.split()[-1] for line in setup["options"]["package_dir"].strip().splitlines()]
    found = {
        ".".join(["stower", *module.parent.relative_to(ROOT).parts])
        for folder in folders
        for module in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setup["options"]["packages"].split())


def test_client_commands_import_nothing_slow():
    modules = "stower.cli.run, stower.cli.containers, stower.cli.cluster, stower.cli.local"
    loaded = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert not {"twisted", "grpc", "google.protobuf"} & set(loaded)


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/operating.md").read_text()
    names = [
        f.name for kinds in SECTIONS.values() for kind in kinds for f in dataclasses.fields(kind)
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []
