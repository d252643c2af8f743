"""How much of a production cluster's GPUs is allocated, beside the figures published with FGD.

The data is Alibaba's cluster-trace-gpu-v2023. The method and the figures are from Weng et al.,
"Beware of Fragmentation", USENIX ATC 2023, and the results in their simulator's repository.
"""

import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.result import Result

SEEDS = range(10)
ARRIVED = (1.0, 1.3)
# In percent, at each of ARRIVED: best fit, and FGD.
PUBLISHED = {
    "default": ((92.86, 93.08), (95.23, 95.39)),
    "gpushare100": ((84.62, 85.01), (86.64, 86.90)),
    "multigpu40": ((95.10, 95.23), (96.91, 96.99)),
    "gpuspec33": ((80.39, 93.09), (87.84, 94.55)),
    "cpu250": ((91.21, 91.45), (93.20, 93.41)),
}
COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "gpu_spec")


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def asks(task):
    return int(task["num_gpu"]) * int(task["gpu_milli"])


def workload(rows, milli_gpus, seed):
    """Shuffled, then thinned or grown with copies of its rows, until it asks for so much."""
    chance = random.Random(seed)
    tasks = chance.sample(rows, len(rows))
    asked = sum(map(asks, tasks))
    while asked > milli_gpus:
        asked -= asks(tasks.pop(chance.randrange(len(tasks))))
    while asked + asks(copy := chance.choice(rows)) <= milli_gpus:
        tasks.append(copy)
        asked += asks(copy)
    return [task | {"name": f"t{number}"} for number, task in enumerate(tasks)]


def one_run(traces, name, strategy, seed):
    """The percentages that are allocated, and the run's seconds and bytes."""
    nodes = traces / "openb_node_list_gpu_node.csv"
    total = 1000 * sum(int(node["gpu"]) for node in read(nodes))
    tasks = workload(read(traces / f"openb_pod_list_{name}.csv"), ARRIVED[-1] * total, seed)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "tasks.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(tasks)
        command = [sys.executable, "-m", "stower.cli", "simulate", f"--nodes={nodes}"]
        command += ["--tasks=tasks.csv", "--placements=placed.csv", f"--strategy={strategy}"]
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0
        placed = {row["name"] for row in read(Path(folder, "placed.csv"))}
    percentages = []
    for part in ARRIVED:
        arrived = allocated = 0
        for task in tasks:
            if arrived < part * total:
                arrived += asks(task)
                allocated += asks(task) * (task["name"] in placed)
        percentages.append(100 * allocated / total)
    return percentages, seconds, usage.ru_maxrss * 1024


def run(traces):
    costs = []
    for name, (best_fit, fgd) in PUBLISHED.items():
        for strategy, published in (("pack", fgd), ("best-fit", best_fit)):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                runs = [pool.submit(one_run, traces.absolute(), name, strategy, s) for s in SEEDS]
            outcomes = [each.result() for each in runs]
            costs += [outcome[1:] for outcome in outcomes]
            for at, (part, theirs) in enumerate(zip(ARRIVED, published, strict=True)):
                figures = [outcome[0][at] for outcome in outcomes]
                ours, error = (
                    statistics.fmean(figures),
                    statistics.stdev(figures) / len(figures) ** 0.5,
                )
                packs = strategy == "pack"
                yield Result(
                    f"GPUs allocated by {strategy}: {name}, {part:.0%} arrived",
                    f"{ours:.2f}% ± {error:.2f}",
                    f"{theirs:.2f}% ({'FGD' if packs else 'best fit'})",
                    "more" if packs else "within 1",
                    ours > theirs if packs else abs(ours - theirs) < 1,
                )
    seconds, size = map(max, zip(*costs, strict=True))
    yield Result("the slowest of these runs", f"{seconds:.0f} s", "", "under 60 s", seconds < 60)
    yield Result(
        "the largest of these runs", f"{size / 1e6:.0f} MB", "", "under 500 MB", size < 5e8
    )
