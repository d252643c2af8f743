"""The packaging and the manual are in step with the code."""

import dataclasses
import sys

from stower.cli.base.config import SECTIONS
from tests.support.tools import ROOT, run


def test_client_commands_import_nothing_slow():
    modules = ", ".join(
        f"stower.cli.{name}"
        for name in ("jobs.run", "jobs.containers", "cluster.status", "launch.local")
    )
    loaded = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert not {"twisted", "grpc", "google.protobuf"} & set(loaded)


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/operating.md").read_text()
    names = [
        f.name for kinds in SECTIONS.values() for kind in kinds for f in dataclasses.fields(kind)
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []
