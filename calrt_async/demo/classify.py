"""Classifying the held-out digits on one device."""

import statistics
from time import perf_counter

import attrs
import numpy as np

from calrt_async import Model
from calrt_async.bench.scenarios import percentiles
from calrt_async.demo import held_out

IN_FLIGHT = 8


@attrs.frozen(kw_only=True)
class Score:
    """Times are in seconds. Latency includes the wait behind the other requests in flight."""

    correct: int
    samples: int
    throughput: float
    latency_p50: float
    latency_p99: float
    modelled: float | None
    device_share: float | None


async def classify(model: Model) -> Score:
    """Send every sample as a request of its own, `IN_FLIGHT` at a time."""
    images, labels = held_out()
    await model.infer(images[:1])  # the first request of a shape also plans for it

    start = perf_counter()
    answers = [outputs async for outputs in model.map(images[:, None], concurrency=IN_FLIGHT)]
    elapsed = perf_counter() - start

    guesses = [outputs["y"].argmax() for outputs in answers]
    timings = [outputs.timing for outputs in answers]
    latency = percentiles([timing.queue + timing.transfer + timing.compute for timing in timings])
    modelled = [timing.modelled for timing in timings if timing.modelled is not None]
    return Score(
        correct=int(np.sum(labels == guesses)),
        samples=len(labels),
        throughput=len(labels) / elapsed,
        latency_p50=latency.p50,
        latency_p99=latency.p99,
        modelled=statistics.fmean(modelled) if modelled else None,
        device_share=model.placement.device_share,
    )
