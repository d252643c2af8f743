"""Prints the summary of a simulation as text."""

from stower.cli.base.output import print_table
from stower.common.text.units import plural, printable, show_money, show_seconds
from stower.simulation.report import Summary

_TITLES = {"cpus": "CPUs", "memory": "Memory", "gpus": "GPUs"}


def print_summary(summary: Summary) -> None:
    timed = summary["seconds"] is not None
    counts = [
        f"{summary['placed']} placed",
        f"{summary['unplaced']} {'never placed' if timed else 'passed over'}",
    ]
    counts += [f"{summary[word]} {word}" for word in ("refused", "preemptions") if summary[word]]
    took = f", in {show_seconds(summary['seconds'])}" if timed else ""
    nodes = plural(summary["nodes"], "node") + (" and a pool" if summary["pool"] else "")
    print(f"{plural(summary['tasks'], 'task')} on {nodes}{took}: {', '.join(counts)}.")
    if any((lost := summary["lost_hours"]).values()):
        hours = f"{lost['gpus']:,.1f} GPU-hours and {lost['cpus']:,.1f} CPU-hours"
        print(f"Preemptions threw away {hours} of work.")
    if summary["first_refusal"]:
        print(printable(f"The first to be refused was {summary['first_refusal']}"))
    print()
    titles = ("mean", "peak") if timed else ("asked", "allocated")
    uses = (
        [_TITLES[name], *(f"{use[title]:.2%}" for title in titles)]
        for name, use in summary["use"].items()
    )
    print_table(_costs(summary) if summary["pool"] else [["USE", *map(str.upper, titles)], *uses])
    for title, groups in (
        ("SIZE", [*summary["by_size"], summary["all"]]),
        ("USER", summary["by_user"]),
    ):
        if len(groups) > 1:
            print()
            wait_titles = ["MEAN WAIT", "MEDIAN", "95%", "LONGEST"] if timed else []
            print_table(
                [
                    [title, "TASKS", "PLACED", *wait_titles],
                    *(_cells(each, timed) for each in groups),
                ]
            )
    if summary["fairness"] is not None:
        print(f"\nFairness: {summary['fairness']:.3f} (Jain's index over users who wait).")
    elif timed:
        print("\nFairness: no two users waited at the same time.")


def _costs(summary: Summary) -> list[list[object]]:
    pool, alone = summary["pool"], summary["pool"]["one_each"]
    mean, _, high, longest = _cells(summary["all"], timed=True)[3:]
    wait = show_seconds(alone["wait"])
    return [
        ["", "COST", "MACHINES", "MEAN WAIT", "95%", "LONGEST"],
        [
            "the pool",
            show_money(pool["cost"]),
            f"{pool['bought']}, {pool['peak']} at once",
            mean,
            high,
            longest,
        ],
        ["one for each task", show_money(alone["cost"]), alone["bought"], wait, wait, wait],
    ]


def _cells(group: Summary, timed: bool) -> list[object]:
    waits = [show_seconds(round(each, 1)) for each in group["waits"].values()] or [""] * 4
    counts = [group["name"], group["tasks"], group["placed"]]
    return counts + waits if timed else counts
