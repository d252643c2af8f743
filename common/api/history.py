"""Reads the records of ended runs from a cluster."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stower.common.api.client import Api

# These are the fields of a run, in the order in which the cluster sends them.
FIELDS = (
    "id name user project array index gang gang_size job run attempt image cpus memory gpus node "
    "created_at queued_at started_at finished_at seconds exit_code outcome error suspended_seconds "
    "gpu_memory cpus_mean cpus_peak memory_mean memory_peak gpus_mean gpus_peak gpu_memory_mean "
    "gpu_memory_peak gpu_joules"
).split()


def read_history(
    api: Api,
    name: str | None = None,
    *,
    user: str | None = None,
    outcome: str | Iterable[str] | None = None,
    node: str | None = None,
    image: str | None = None,
    project: str | None = None,
    since: float | None = None,
    until: float | None = None,
    limit: int | None = None,
    last: bool = False,
) -> Iterator[dict[str, Any]]:
    """Return the runs as they arrive, the latest first. Times are in seconds since 1970.

    `name` is a container's name or id, an array or a gang. With `last`, return only the last run of
    each container of the latest submission of that name, in the order of indexes.
    """
    reply = api.open(
        "GET",
        "/stower/v1/history",
        name=name,
        user=user,
        outcome=outcome if outcome is None or isinstance(outcome, str) else ",".join(outcome),
        node=node,
        image=image,
        project=project,
        since=None if since is None else f"{since:.6f}",
        until=None if until is None else f"{until:.6f}",
        limit=limit,
        last=1 if last else None,
    )
    return _runs_in(reply)


def _runs_in(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The answer is a JSON list that has each run on a line of its own."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"{"):
                yield json.loads(line.removesuffix(b","))
