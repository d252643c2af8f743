"""Kubernetes and Nomad. Each module is run where it has only a loopback, and prints JSON."""

import contextlib
import json
import subprocess
import sys

import psutil

from tests.support.tools import ROOT, run, until

BIN = ROOT / "build/peers/bin"


def measure(name, *arguments):
    script = f'ip link set lo up && exec "$0" -m benchmarks.peers.{name} "$@"'
    return json.loads(
        run(
            "unshare",
            "--net",
            "sh",
            "-c",
            script,
            sys.executable,
            *arguments,
            cwd=ROOT,
            timeout=3000,
        ).stdout
    )


def check_isolated():
    assert list(psutil.net_if_addrs()) == ["lo"], "a peer must have nothing to reach"


def start(stack, folder, name, *arguments, **options):
    check_isolated()
    log = stack.enter_context((folder / f"{name}.log").open("w"))
    process = psutil.Popen(
        [BIN / name, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=folder,
        **options,
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def answers(call):
    def attempt():
        with contextlib.suppress(OSError, IndexError):
            return call()

    return until(attempt, seconds=120, pause=0.2)
