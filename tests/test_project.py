"""The client commands start quickly."""

import sys

from tests.support.tools import run


def test_client_commands_import_nothing_slow():
    modules = ", ".join(
        f"stower.cli.{name}"
        for name in ("jobs.run", "jobs.containers", "cluster.status", "launch.local")
    )
    loaded = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert not {"twisted", "grpc", "google.protobuf"} & set(loaded)
