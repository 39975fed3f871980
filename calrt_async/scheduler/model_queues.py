"""All the queues of one model. The dispatcher's lock guards everything here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from calrt_async.scheduler.queues import Queue, QueueOptions
from calrt_async.scheduler.stats import Meter
from calrt_async.scheduler.step_queue import StepQueue

if TYPE_CHECKING:
    from calrt_async.devices.deployment import Deployment
    from calrt_async.scheduler.slots import Slots


class ModelQueues:
    """A model's queues, and the counts of its requests."""

    def __init__(
        self, name: str, pool: dict[Slots, Deployment], overall: Meter, options: QueueOptions
    ) -> None:
        self.name = name
        self.meter = Meter()
        self.meters = (overall, self.meter)
        self.main = Queue(self, pool, options)
        plain = QueueOptions(capacity=options.capacity)
        self.pinned = {each: Queue(self, {slots: each}, plain) for slots, each in pool.items()}
        """Requests on device buffers queue by device, so that none holds up another's."""
        self.stepping = {each: StepQueue(self, slots, each, plain) for slots, each in pool.items()}
        """So do the steps of sessions."""
        self.queues = [self.main, *self.pinned.values(), *self.stepping.values()]
        self.uncounted: list[float] = []
        """The times of brief requests, which are added without the lock and counted in bulk."""

    def close(self, reason: str) -> None:
        for queue in self.queues:
            queue.closed = queue.closed or reason

    def leave(self, slots: Slots, reason: str) -> None:
        """Take no more jobs for a device. If it is the last, it still gets those that wait."""
        deployment = self.main.pool[slots]
        self.pinned[deployment].closed = self.stepping[deployment].closed = reason
        if others := {key: each for key, each in self.main.pool.items() if key is not slots}:
            self.main.pool = others
        else:
            self.close(reason)

    def forget(self, slots: Slots) -> None:
        """Drop the emptied queues of a device that was left."""
        self.pinned = {key: each for key, each in self.pinned.items() if slots not in each.pool}
        self.stepping = {key: self.stepping[key] for key in self.pinned}
        self.queues = [self.main, *self.pinned.values(), *self.stepping.values()]

    def count_brief_requests(self) -> None:
        latencies = self.uncounted[:]
        del self.uncounted[: len(latencies)]
        for meter in (*self.meters, next(iter(self.main.pool)).meter):  # a pool has none
            meter.completed += len(latencies)
            meter.latencies += latencies
