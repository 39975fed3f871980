"""Prometheus metrics of one app, in a registry of its own so that several apps can coexist."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from calrt_async.scheduler.stats import Health

if TYPE_CHECKING:
    from calrt_async import Model, Timing

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics(Collector):
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self._requests = prometheus.Counter(
            "calrt_requests",
            "Inference requests, by HTTP status; 499 means that the client left.",
            ["model", "status"],
            registry=self._registry,
        )
        self._total = self._histogram("request", "Time from a request's headers to its answer.")
        self._queue = self._histogram("queue", "Time that a request waited for a device.")
        self._compute = self._histogram("compute", "Measured time of computing a request.")

    def _histogram(self, stage: str, description: str) -> prometheus.Histogram:
        name = f"calrt_{stage}_seconds"
        return prometheus.Histogram(
            name, description, ["model"], buckets=_SECONDS, registry=self._registry
        )

    def count(self, model: str, status: int) -> None:
        self._requests.labels(model, int(status)).inc()

    def observe(self, model: str, seconds: float, timing: Timing) -> None:
        self._total.labels(model).observe(seconds)
        self._queue.labels(model).observe(timing.queue)
        self._compute.labels(model).observe(timing.compute)

    def collect(self) -> Iterator[Metric]:
        """Read the gauges from the models when scraped, at no cost to requests."""
        queued = GaugeMetricFamily("calrt_queued_requests", "In the queue now.", labels=["model"])
        running = GaugeMetricFamily("calrt_running_requests", "On a device now.", labels=["model"])
        retried = CounterMetricFamily(
            "calrt_retried_requests",
            "Queued again, as a device failed or was lost.",
            labels=["model"],
        )
        health = GaugeMetricFamily(
            "calrt_device_health",
            "1 for the state that a device is in.",
            labels=["device", "state"],
        )
        states: dict[str, str] = {}
        for name, model in self._models.items():
            stats = model.stats()
            queued.add_metric([name], stats.queued)
            running.add_metric([name], stats.running)
            retried.add_metric([name], stats.retried)
            states |= stats.health
        for device, present in states.items():
            for state in get_args(Health):
                health.add_metric([device, state], state == present)
        yield from (queued, running, retried, health)

    def response(self) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
