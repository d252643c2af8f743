"""The framework's metrics. docs/watching.md lists them."""

import itertools

from stower.common.model.resources import WHOLE, Resources
from stower.common.service.health import Metric
from stower.framework.api.server.app_state import AppState
from stower.framework.api.server.counters import WAIT_SECONDS
from stower.framework.api.server.node_summary import NODE_STATES
from stower.framework.core.container import Phase
from stower.framework.core.pool.machines import Stage


async def measure(app: AppState) -> list[Metric]:
    count = await app.census.take()
    core, tally, now = app.core, app.tally, app.reactor.seconds()
    phases = {
        p.value: core.registry.phases[p, False] + core.registry.phases[p, True] for p in Phase
    }
    oldest = min((line.containers[0].status.queued_at for line in core.planner.queue), default=now)
    waits = zip(
        (*map(str, map(float, WAIT_SECONDS)), "+Inf"),
        itertools.accumulate(tally.waits),
        strict=True,
    )
    events = {name.replace(" ", "_"): number for name, number in tally.events.items()}
    statuses = {f"{digit}xx": tally.statuses[digit] for digit in range(1, 6)}
    machines = core.pool.machines
    stages = {stage.value: sum(m.record.stage is stage for m in machines) for stage in Stage}
    return [
        Metric("nodes", "Nodes.", {state: count.states[state] for state in NODE_STATES}, "state"),
        Metric("capacity", "What all nodes have.", _amounts(core.ledger.capacity), "resource"),
        Metric("used", "What is claimed on them, by anyone.", _amounts(count.used), "resource"),
        Metric("containers", "Containers.", phases, "phase"),
        Metric("queue_oldest_seconds", "The longest wait of those that are next.", now - oldest),
        Metric(
            "wait_seconds", "From joining the queue until running.", dict(waits), "le", tally.waited
        ),
        Metric("container_events_total", "What has happened to containers.", events, "event"),
        Metric("requests_total", "Answers of the API.", statuses, "status"),
        Metric("pool_machines", "Machines that were bought.", stages, "stage"),
        Metric("pool_cost_total", "What they have cost.", machines.spent(now) / 1e6),
        Metric(
            "pool_troubles", "Kinds of call that the provider fails.", len(core.pool.desk.troubles)
        ),
    ]


def _amounts(room: Resources) -> dict[str, float]:
    return {
        "cpus": room.milli_cpus / WHOLE,
        "memory_bytes": room.memory,
        "gpus": room.milli_gpus / WHOLE,
    }
