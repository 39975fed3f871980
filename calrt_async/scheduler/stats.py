"""Counts and latencies, in bounded memory."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Literal

import attrs

LATENCY_WINDOW = 2048

Health = Literal["healthy", "out", "lost"]


@attrs.frozen(kw_only=True)
class Stats:
    """The requests of a runtime, a model or a device at one moment. Times are in seconds."""

    submitted: int
    """All that were accepted: the sum of the next six."""
    completed: int
    failed: int
    cancelled: int
    running: int
    queued: int
    waiting: int
    """Calls of `infer` that wait for room in a full queue."""
    rejected: int
    """Calls of `submit` that raised `QueueFullError`."""
    batches: int
    """Completed runs that merged several requests."""
    latency_p50: float | None
    """From call to result, over the last 2,048 completed requests. None before the first."""
    latency_p90: float | None
    latency_p99: float | None
    retried: int
    """How often a request went back to its queue, because a device failed it or was lost."""
    health: Mapping[str, Health] = attrs.field(hash=False)
    """Of each device, by name. One that is "out" keeps failing, so pools only probe it."""


class Meter:
    """Written and read under the dispatcher's lock."""

    __slots__ = ("batches", "cancelled", "completed", "failed", "latencies", "rejected", "retried")

    def __init__(self) -> None:
        self.completed = self.failed = self.cancelled = self.rejected = self.batches = (
            self.retried
        ) = 0
        self.latencies: deque[float] = deque(maxlen=LATENCY_WINDOW)

    def read(
        self, *, running: int, queued: int, waiting: int, health: Mapping[str, Health]
    ) -> Stats:
        ordered = sorted(self.latencies)

        def percentile(share: float) -> float | None:
            return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None

        return Stats(
            submitted=self.completed + self.failed + self.cancelled + running + queued + waiting,
            completed=self.completed,
            failed=self.failed,
            cancelled=self.cancelled,
            running=running,
            queued=queued,
            waiting=waiting,
            rejected=self.rejected,
            batches=self.batches,
            retried=self.retried,
            health=health,
            latency_p50=percentile(0.5),
            latency_p90=percentile(0.9),
            latency_p99=percentile(0.99),
        )
