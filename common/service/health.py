"""What a daemon reports to monitoring: its liveness, its readiness and its metrics."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stower.common.http.exchange import HttpError, Request, Response

# This prefix marks the warning in `docker info` that is about the database.
STORE_WARNING = "WARNING: store: "
_TEXT = {"content-type": "text/plain; charset=utf-8"}


class Metric(NamedTuple):
    """One metric. A label's values must be a fixed set, and never names of users or nodes."""

    name: str  # A name that ends in `_total` is a counter's.
    meaning: str
    value: float | Mapping[str, float]
    label: str = ""  # The label for a mapping's keys. A histogram has `le`, and cumulative counts.
    total: float = 0.0  # The sum of a histogram's observations.


async def _no_metrics() -> Iterable[Metric]:
    return ()


class Health:
    def __init__(self) -> None:
        self.why_not_ready: Callable[[], str] = lambda: "it is starting"
        self.measure: Callable[[], Awaitable[Iterable[Metric]]] = _no_metrics

    async def serve(self, request: Request) -> Response:
        if request.method in ("GET", "HEAD"):
            if request.path == "/metrics":
                ready = Metric(
                    "ready", "Whether this daemon can do its work.", not self.why_not_ready()
                )
                return _exposition([ready, *await self.measure()])
            if request.path in ("/healthz", "/readyz"):
                reason = self.why_not_ready() if request.path == "/readyz" else ""
                return Response(503 if reason else 200, f"{reason or 'ok'}\n".encode(), dict(_TEXT))
        raise HttpError(404, "here are only GET /metrics, /healthz and /readyz")


def _exposition(metrics: list[Metric]) -> Response:
    # Importing this late saves memory in a daemon that nobody scrapes.
    import prometheus_client as client
    from prometheus_client import core

    def family(metric: Metric) -> Any:
        name, meaning, value, label, total = metric
        name = f"stower_{name}"
        if label == "le" and isinstance(value, Mapping):
            return core.HistogramMetricFamily(name, meaning, list(value.items()), total)
        kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        if not isinstance(value, Mapping):
            return kind(name, meaning, value)
        found = kind(name, meaning, labels=[label])
        for key, amount in value.items():
            found.add_metric([key], amount)
        return found

    class Collector:
        def collect(self) -> Iterator[Any]:
            yield from map(family, metrics)
            yield from client.PROCESS_COLLECTOR.collect()

    headers = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
    return Response(200, client.generate_latest(Collector()), headers)
