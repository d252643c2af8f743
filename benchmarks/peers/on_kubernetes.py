"""Stower in kube-scheduler's place, on the same control plane."""

import json
import re
import sys
from pathlib import Path

from benchmarks import load
from benchmarks.peers.kubernetes import bindings, control_plane
from tests.support.framework import Framework

CONFIG = {"Image": "busybox", "HostConfig": {"NanoCpus": 10**9}}


def peak_memory(process):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


def measure(framework, bound, each):
    """An array is answered once it is stored, as a pod is. A start would wait for a kubelet."""

    def connect():
        return load.Client.unix(framework.folder / "docker.sock")

    def submit(client, number):
        client.call("POST", f"/stower/v1/arrays?name=a{number}&count={each}", CONFIG)

    def all_of_them():
        load.from_clients(connect, submit, load.CONTAINERS // each)
        for _ in range(load.CONTAINERS):
            bound.get(timeout=120)

    rate, memory = load.CONTAINERS / load.timed(all_of_them), peak_memory(framework.daemon)
    framework.kill()
    framework.up()
    assert framework.connected().used() == load.CONTAINERS
    return {"rate": rate, "memory": max(memory, peak_memory(framework.daemon))}


def main(each):
    with (
        control_plane() as control,
        Framework("--driver=kubernetes", f"--kubeconfig={control.kubeconfig()}") as framework,
    ):
        print(json.dumps(measure(framework.connected(), bindings(control), int(each))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
