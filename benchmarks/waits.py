"""Waits on an overloaded cluster, by size and by user, with and without holds and backfill."""

import csv
import json
import math
import random
import tempfile
from pathlib import Path

from benchmarks.result import Result
from stower.common.text.units import show_seconds
from tests.support import tools

NODES, CPUS = 16, 16
HOURS, LOAD = 24, 1.1
# Each user's sizes in CPUs. All three ask for the same amount of work.
USERS = {"small": (1, 1, 2), "mixed": (1, 4, 8), "large": (8, 16)}
POLICIES = {
    "no holds": ["--holds=0"],
    "holds": ["--backfill=false"],
    "holds and backfill": [],
}


def tasks(seed=0):
    """Poisson arrivals. A task lasts 2 minutes to 2 hours, and its limit is up to twice that."""
    chance, mean_seconds = random.Random(seed), (7200 - 120) / math.log(60)
    for user, sizes in USERS.items():
        rate = LOAD * NODES * CPUS / len(USERS) / (mean_seconds * sum(sizes) / len(sizes))
        at = 0
        while (at := at + chance.expovariate(rate)) < HOURS * 3600:
            seconds = 120 * 60 ** chance.random()
            yield (
                user,
                chance.choice(sizes),
                round(at),
                round(seconds),
                round(seconds * chance.uniform(1.05, 2)),
            )


def simulate(folder, options):
    command = ("stower", "simulate", "--nodes=nodes.csv", "--tasks=tasks.csv", "--format=json")
    return json.loads(tools.run(*command, *options, cwd=folder, timeout=600).stdout)


def run():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nodes.csv").write_text(f"count,cpus\n{NODES},{CPUS}\n")
        with Path(folder, "tasks.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("user", "cpus", "submit", "duration", "time_limit"), *tasks()]
            )
        summaries = [simulate(folder, options) for options in POLICIES.values()]

    def row(work, figures, target="", met=None):
        others = "; ".join(
            f"{name}: {each}" for name, each in zip(POLICIES, figures[:2], strict=False)
        )
        return Result(work, figures[-1], others, target, met)

    for key, word in (("by_size", "size"), ("by_user", "user")):
        for groups in zip(*(summary[key] for summary in summaries), strict=True):
            waits = [
                [show_seconds(round(g["waits"][of], -1)) for of in ("mean", "longest")]
                for g in groups
            ]
            yield row(
                f"mean and longest wait, {word} {groups[0]['name']}", [" / ".join(w) for w in waits]
            )
    largest = [summary["by_size"][-1]["waits"]["mean"] for summary in summaries]
    yield row(
        "mean wait of the largest",
        [show_seconds(round(w, -1)) for w in largest],
        "less than with no holds",
        largest[-1] < largest[0],
    )
    everyone = [summary["all"]["waits"]["mean"] for summary in summaries]
    yield row(
        "mean wait of all",
        [show_seconds(round(w, -1)) for w in everyone],
        "less than with no backfill",
        everyone[-1] < everyone[1],
    )
    yield row("CPUs in use", [f"{summary['use']['cpus']['mean']:.1%}" for summary in summaries])
    yield row("fairness", [f"{summary['fairness']:.3f}" for summary in summaries])
