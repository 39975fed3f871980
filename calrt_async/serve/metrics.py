"""Prometheus metrics of one app, in a registry of its own so that several apps can coexist."""

import collections
from collections.abc import Iterator
from http import HTTPStatus
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from calrt_async import Generator, Outputs
from calrt_async.scheduler.stats import Health
from calrt_async.serve.catalog import Catalog
from calrt_async.serve.triton import Tally

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics(Collector):
    def __init__(self, models: Catalog) -> None:
        self._models = models
        self.tallies: dict[str, Tally] = collections.defaultdict(Tally)
        """The same requests, as Triton counts them."""
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self._requests = self._counter(
            "requests", "Requests, by HTTP status; 499 means that the client left.", "status"
        )
        self._prompt = self._counter("prompt_tokens", "Tokens read, in requests that succeeded.")
        self._generated = self._counter("generated_tokens", "Tokens made, in the same.")
        self._total = self._histogram("request", "Time from a request's headers to its answer.")
        self._queue = self._histogram("queue", "Time that a request waited for a device.")
        self._compute = self._histogram("compute", "Measured time of computing a request.")
        self._first_token = self._histogram("first_token", "Time until a stream began.")

    def _counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(
            f"calrt_{name}", description, ["model", *labels], registry=self._registry
        )

    def _histogram(self, stage: str, description: str) -> prometheus.Histogram:
        name = f"calrt_{stage}_seconds"
        return prometheus.Histogram(
            name, description, ["model"], buckets=_SECONDS, registry=self._registry
        )

    def count(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, int(status)).inc()
        self.tallies[model].count(status == HTTPStatus.OK, seconds)
        if status == HTTPStatus.OK:
            self._total.labels(model).observe(seconds)

    def observe(self, model: str, outputs: Outputs, inferences: int) -> None:
        timing = outputs.timing
        self._queue.labels(model).observe(timing.queue)
        self._compute.labels(model).observe(timing.compute)
        self.tallies[model].observe(outputs, inferences)

    def observe_first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(model).observe(seconds)

    def count_tokens(self, model: str, prompt: int, generated: int = 0) -> None:
        self._prompt.labels(model).inc(prompt)
        if generated:
            self._generated.labels(model).inc(generated)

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
            counts = stats.queued, stats.running
            if isinstance(model, Generator):  # whose `stats` count steps, and not answers
                counts = model._waiting_and_running()
            queued.add_metric([name], counts[0])
            running.add_metric([name], counts[1])
            retried.add_metric([name], stats.retried)
            states |= stats.health
        for device, present in states.items():
            for state in get_args(Health):
                health.add_metric([device, state], state == present)
        yield from (queued, running, retried, health)
        yield from self._collect_reloads()

    def _collect_reloads(self) -> Iterator[Metric]:
        reloads = CounterMetricFamily(
            "calrt_reloads", "Changed files that loaded, or failed.", labels=["model", "outcome"]
        )
        for labels, count in self._models.reloads.copy().items():
            reloads.add_metric(labels, count)
        stale = GaugeMetricFamily(
            "calrt_model_stale", "1 while its changed files do not load.", labels=["model"]
        )
        for name in self._models:
            stale.add_metric([name], name in self._models.stale)
        yield from (reloads, stale)

    async def respond(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
