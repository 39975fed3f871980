"""What waits, and where it may run. The dispatcher's lock guards everything here."""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from calrt_async.scheduler.stats import Meter

if TYPE_CHECKING:
    from calrt_async.devices.buffers.buffer import BufferJob
    from calrt_async.devices.deployment import Deployment
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.devices.request import RunningRequest
    from calrt_async.scheduler.batching import Batching
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.outputs import Outputs


class Slots:
    """A device's slots, and the counts of its requests."""

    def __init__(self, device: OpenDevice) -> None:
        self.device = device
        self.count = device.info.slots or device.threads
        self.taken: set[RunningRequest] = set()
        self.last_started = 0.0
        self.meter = Meter()

    @property
    def load(self) -> tuple[int, float]:
        return len(self.taken), self.last_started


class ModelQueues:
    """A model's queues, and the counts of its requests."""

    def __init__(
        self,
        name: str,
        pool: dict[Slots, Deployment],
        overall: Meter,
        capacity: int,
        batching: Batching | None,
    ) -> None:
        self.name = name
        self.capacity = capacity
        self.meter = Meter()
        self.meters = (overall, self.meter)
        self.main = Queue(self, pool, batching)
        self.pinned = {each: Queue(self, {slots: each}, None) for slots, each in pool.items()}
        """Requests on device buffers queue by device, so that none holds up another's."""
        self.queues = [self.main, *self.pinned.values()]
        self.closed: str | None = None
        """Why it takes no more requests."""
        self.uncounted: list[float] = []
        """The times of brief requests, which are added without the lock and counted in bulk."""

    def count_brief_requests(self) -> None:
        latencies = self.uncounted[:]
        del self.uncounted[: len(latencies)]
        for meter in (*self.meters, next(iter(self.main.pool)).meter):  # a pool has none
            meter.completed += len(latencies)
            meter.latencies += latencies


class Job:
    """One request, from its acceptance until its future settles."""

    __slots__ = (
        "batch_key",
        "buffers",
        "copied",
        "failovers",
        "future",
        "generation",
        "inputs",
        "priority",
        "queue",
        "rows",
        "submitted",
    )
    future: Future[Outputs]
    generation: int
    """The device's, when a request on buffers was accepted."""

    def __init__(self, queue: Queue, inputs: Sequence[Any], priority: float) -> None:
        self.queue = queue
        self.inputs = inputs
        self.priority = priority
        self.submitted = time.perf_counter()
        self.copied = False
        self.buffers: BufferJob | None = None
        self.batch_key: Hashable | None = None
        self.rows = 0
        self.failovers = 0


class Queue:
    """Waiting jobs: by falling priority, then in order of arrival.

    Jobs past the capacity are callers of `infer` that wait for room. They keep their place in
    line, but hold no copy of their inputs.
    """

    def __init__(
        self, model: ModelQueues, pool: dict[Slots, Deployment], batching: Batching | None
    ) -> None:
        self.model = model
        self.pool = pool
        self.batching = batching
        self.sole = next(iter(pool.values())) if len(pool) == 1 and batching is None else None
        """Where a request surely runs, and by itself."""
        self.size = 0
        self.time_used = 0.0
        """On the dispatcher's fairness clock. The queue that has used least goes next."""
        self.last_cost = 0.001
        self._levels: dict[float, OrderedDict[Job, None]] = {}

    def __iter__(self) -> Iterator[Job]:
        for priority in sorted(self._levels, reverse=True):
            yield from self._levels[priority]

    def add(self, job: Job, *, first: bool = False) -> None:
        level = self._levels.get(job.priority)
        if level is None:
            level = self._levels[job.priority] = OrderedDict()
        level[job] = None
        if first:
            level.move_to_end(job, last=False)
        self.size += 1

    def remove(self, job: Job) -> bool:
        level = self._levels.get(job.priority)
        if level is None or job not in level:
            return False
        del level[job]
        if not level:
            del self._levels[job.priority]
        self.size -= 1
        return True

    def all_lost(self) -> bool:
        for slots in self.pool:  # noqa: SIM110 (a generator costs more, on every request)
            if not slots.device.lost:
                return False
        return True

    def free_slots(self) -> Slots | None:
        """Those of the least loaded device with one free; of equals, the longest rested."""
        best = None
        for slots in self.pool:
            device = slots.device
            if len(slots.taken) >= slots.count or device.lost or device.suspensions:
                continue
            if best is None or slots.load < best.load:
                best = slots
        return best

    def next_jobs(self) -> tuple[list[Job], float]:
        """The jobs of the next run, and how much longer to wait for more to join them."""
        head = next(iter(self._levels[max(self._levels)]))
        if self.batching is None or head.batch_key is None:
            return [head], 0.0
        limit = self.batching.max_rows
        jobs: list[Job] = []
        rows = 0
        for job in itertools.islice(self, max(self.model.capacity, limit)):
            if job.batch_key == head.batch_key:
                if rows + job.rows > limit:
                    return jobs, 0.0
                jobs.append(job)
                rows += job.rows
                if rows == limit:
                    return jobs, 0.0
        if self.model.closed:
            return jobs, 0.0
        oldest = min(job.submitted for job in jobs)
        return jobs, oldest + self.batching.max_wait - time.perf_counter()
