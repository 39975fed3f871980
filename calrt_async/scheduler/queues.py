"""What waits, and where it may run. The dispatcher's lock guards everything here."""

from __future__ import annotations

import itertools
import time
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from calrt_async.scheduler.batching import Batching, first_share

if TYPE_CHECKING:
    from calrt_async.devices.buffers.buffer import BufferJob
    from calrt_async.devices.deployment import Deployment
    from calrt_async.errors import DeviceError
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.scheduler.slots import Slots
    from calrt_async.scheduler.stats import Meter

_load, _place = attrgetter("load"), attrgetter("place")
_arrivals = itertools.count()
_NOWHERE: Mapping[Slots, str] = MappingProxyType({})


@attrs.frozen(kw_only=True)
class QueueOptions:
    capacity: int
    batching: Batching | None = None
    grace_period: float = 0.0
    """Seconds for which jobs outlive the loss of their last device."""


class QueueOwner(Protocol):
    """The model that a queue belongs to."""

    name: str
    meters: tuple[Meter, Meter]
    uncounted: list[float]

    def count_brief_requests(self) -> None: ...


class Job:
    """One request, from its acceptance until its future settles."""

    __slots__ = (
        "batch_key",
        "buffers",
        "due",
        "error",
        "failed_on",
        "future",
        "generation",
        "inputs",
        "inputs_stay",
        "losses",
        "place",
        "positions",
        "queue",
        "rows",
        "submitted",
        "withdrawn",
    )
    future: Future[Outputs]
    generation: int
    """The device's, when a request on buffers was accepted."""

    def __init__(self, queue: Queue, inputs: Sequence[Any], priority: float) -> None:
        self.queue = queue
        self.inputs = inputs
        self.place = -priority, next(_arrivals)
        """Its place in line, which it also returns to if it is queued again."""
        self.submitted = time.perf_counter()
        self.inputs_stay = False
        """Whether its inputs cannot change: they are copies, or their owner is blocked."""
        self.withdrawn = False
        self.buffers: BufferJob | None = None
        self.batch_key: Hashable | None = None
        self.rows = self.positions = 0
        self.due = 0.0
        """When it stops waiting for a batch to fill."""
        self.losses = 0
        """How often a device was lost under it."""
        self.failed_on = _NOWHERE
        """The devices that failed it in some other way, each with what it said."""
        self.error: DeviceError | None = None
        """The loss that sent it back to the queue, which is its outcome if no device returns."""


class Queue:
    """Waiting jobs: by falling priority, then in order of arrival.

    Jobs past the capacity are callers of `infer` that wait for room. They keep their place in
    line, but hold no copy of their inputs.
    """

    def __init__(
        self, model: QueueOwner, pool: dict[Slots, Deployment], options: QueueOptions
    ) -> None:
        self.model = model
        self.pool = pool
        """Replaced, and never changed, so that it can be read without the lock."""
        self.capacity, self.batching = options.capacity, options.batching
        self.grace_period = options.grace_period
        self.gathers = self.batching is not None
        """Whether a job may have to wait for others, though a worker is free."""
        self.sole = next(iter(pool.values())) if len(pool) == 1 and not self.batching else None
        """Where a request surely runs, and by itself."""
        self.closed: str | None = None
        """Why it takes no more jobs."""
        self.time_used = 0.0
        """On the dispatcher's fairness clock. The queue that has used least goes next."""
        self.last_cost = 0.001
        self.jobs: deque[Job] = deque()
        """In the order of their places."""

    def __contains__(self, job: Job) -> bool:
        return self._position(job) is not None

    def add(self, job: Job) -> None:
        jobs = self.jobs
        if not jobs or jobs[-1].place < job.place:
            jobs.append(job)
        else:
            insort(jobs, job, key=_place)

    def discard(self, job: Job) -> None:
        if (position := self._position(job)) is not None:
            del self.jobs[position]

    def _position(self, job: Job) -> int | None:
        jobs = self.jobs
        if jobs and jobs[0] is job:
            return 0
        position = bisect_left(jobs, job.place, key=_place)
        return position if position < len(jobs) and jobs[position] is job else None

    def all_lost(self) -> bool:
        for slots in self.pool:  # noqa: SIM110 (a generator costs more, on every request)
            if not slots.device.lost:
                return False
        return True

    def untried(self, job: Job) -> list[Slots]:
        """The devices that are there, and have not failed this job."""
        return [each for each in self.pool if not (each.device.lost or each in job.failed_on)]

    def free_slots(self, job: Job) -> Slots | None:
        """Those of the least loaded device with room; of equals, the one that has rested longest.

        A job waits for a better device rather than take one that has failed it or is out, but
        takes those if it has no other.
        """
        if len(self.pool) == 1:
            (slots,) = self.pool
            return slots if slots.has_room() else None
        fit = self.untried(job) or list(self.pool)
        fit = [slots for slots in fit if slots.is_trusted()] or fit
        return min([slots for slots in fit if slots.has_room()], key=_load, default=None)

    def batch_for(self, head: Job, running: Iterable[Job]) -> tuple[list[Job], float]:
        """The jobs of the next run, and how much longer to wait for more to join them.

        `running` has a job of each of this queue's runs.
        """
        if self.batching is None or head.batch_key is None:
            return [head], 0.0
        reach = max(self.capacity, self.batching.max_rows)
        jobs, is_full = self.batching.choose(head, partial(itertools.islice, self.jobs, reach))
        patience = min([job.due for job in jobs]) - time.perf_counter()
        if patience > 0 and not (is_full or self.closed):
            return jobs, patience
        if len(jobs) < len(self.jobs):
            return jobs, 0.0
        free = sum([slots.count - len(slots.taken) for slots in self.pool if slots.has_room()])
        return first_share(jobs, free), 0.0
