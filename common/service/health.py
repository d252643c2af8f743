"""What a daemon tells those who watch it: that it lives, whether it is ready, and its metrics."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stower.common.http.exchange import HttpError, Request, Response

STORE_WARNING = "WARNING: store: "  # Begins the warning of `docker info` about the database.
_TEXT = {"content-type": "text/plain; charset=utf-8"}


class Metric(NamedTuple):
    """A label's values must come from a fixed set: never from what users or nodes are called."""

    name: str  # One that ends in `_total` is a counter.
    meaning: str
    value: float | Mapping[str, float]
    label: str = ""  # With a mapping. For a histogram it is `le`, and the counts are cumulative.
    total: float = 0.0  # Of what a histogram has observed.


async def _no_metrics() -> Iterable[Metric]:
    return ()


class Health:
    def __init__(self) -> None:
        self.why_not_ready: Callable[[], str] = lambda: "it is starting"  # Why it is not ready.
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
    import prometheus_client as client  # A daemon that nobody scrapes is spared its memory.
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
