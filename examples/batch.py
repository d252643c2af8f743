"""Runs a batch of jobs that is larger than the cluster, and shows how they were packed.

stower up --node count=2,cpus=2,memory=1g -- python examples/batch.py
"""

import json
import subprocess
import sys

SIZES = [1, 0.5, 0.5, 0.25, 2, 0.25, 1, 0.5, 0.25, 0.25, 1.5, 0.5]  # In CPUs.


def stower(*arguments, check=True):
    result = subprocess.run(["stower", *arguments], capture_output=True, text=True)
    if check and result.returncode:
        sys.exit(result.stderr)
    return result


def show(command):
    print(f"\n$ stower {command}\n{stower(command).stdout}", end="", flush=True)


def choose_image(nodes):
    """Containers if the nodes have an engine that can run busybox, and else plain processes."""
    has_engine = any("docker" in node["runtimes"] for node in nodes)
    works = has_engine and not stower("run", "--rm", "busybox", "true", check=False).returncode
    return "busybox" if works else "host"


def main():
    nodes = json.loads(stower("nodes", "--format", "json").stdout)
    image = choose_image(nodes)
    total = sum(node["total"]["cpus"] for node in nodes)
    print(f"{len(SIZES)} jobs want {sum(SIZES):g} CPUs of {total:g}. Their image is {image}.")
    names = [f"job-{number}" for number in range(1, len(SIZES) + 1)]
    for name, cpus in zip(names, SIZES, strict=True):
        stower("create", "--name", name, "--cpus", str(cpus), image, "sleep", "2")
    stower("start", *names)
    show("nodes")
    show("queue")
    statuses = stower("wait", *names).stdout.split()
    show("offers")
    stower("rm", *names)
    print(f"\n{statuses.count('0')} of {len(names)} jobs succeeded.")
    return int(statuses.count("0") != len(names))


if __name__ == "__main__":
    sys.exit(main())
