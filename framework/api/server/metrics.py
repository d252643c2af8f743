"""The framework's metrics. docs/watching.md lists them."""

import itertools

from stower.common.model.resources import WHOLE, Resources
from stower.common.service.health import Metric
from stower.framework.api.server.app_state import AppState
from stower.framework.api.server.counters import WAIT_SECONDS
from stower.framework.core.model.answers import NODE_STATES
from stower.framework.core.model.machines import Stage
from stower.framework.core.model.status import PUBLIC_PHASES


async def measure(app: AppState) -> list[Metric]:
    count = await app.node_summary.take()
    queries, counters, now = app.queries, app.counters, app.reactor.seconds()
    counts, pool = queries.containers.count_by_phase(), queries.pool.status(now)
    phases = {each.value: counts[each, False] + counts[each, True] for each in PUBLIC_PHASES}
    longest_wait = queries.queue.longest_wait(now)
    waits = zip(
        (*map(str, map(float, WAIT_SECONDS)), "+Inf"),
        itertools.accumulate(counters.waits),
        strict=True,
    )
    events = {name.replace(" ", "_"): number for name, number in counters.events.items()}
    statuses = {f"{digit}xx": counters.statuses[digit] for digit in range(1, 6)}
    stages = {stage.value: sum(each.stage is stage for each in pool.machines) for stage in Stage}
    return [
        Metric("nodes", "Nodes.", {state: count.states[state] for state in NODE_STATES}, "state"),
        Metric(
            "capacity",
            "What all nodes have.",
            _amounts(queries.nodes.cluster().capacity),
            "resource",
        ),
        Metric("used", "What is claimed on them, by anyone.", _amounts(count.used), "resource"),
        Metric(
            "memory_overuse_bytes",
            "The part of the claimed memory that is in use beyond bookings.",
            sum(each.overuse for each in count.nodes),
        ),
        Metric("containers", "Containers.", phases, "phase"),
        Metric("queue_oldest_seconds", "The longest wait of those that are next.", longest_wait),
        Metric(
            "wait_seconds",
            "From joining the queue until running.",
            dict(waits),
            "le",
            counters.waited,
        ),
        Metric("container_events_total", "What has happened to containers.", events, "event"),
        Metric("requests_total", "Answers of the API.", statuses, "status"),
        Metric("pool_machines", "Machines that were bought.", stages, "stage"),
        Metric("pool_cost_total", "What they have cost.", pool.spent(now) / 1e6),
        Metric("pool_troubles", "Kinds of call that the provider fails.", len(pool.troubles)),
    ]


def _amounts(room: Resources) -> dict[str, float]:
    return {
        "cpus": room.milli_cpus / WHOLE,
        "memory_bytes": room.memory,
        "gpus": room.milli_gpus / WHOLE,
    }
