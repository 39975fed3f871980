"""What becomes of a job whose run has ended: a result, an error, or another try.

All of it happens under the dispatcher's lock, so whatever calls out is left as an effect.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from calrt_async.errors import DeviceError, DeviceLostError
from calrt_async.scheduler.batching import Unmixable
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.queues import Job, Queue
from calrt_async.scheduler.runs import Run
from calrt_async.scheduler.slots import MAX_STRIKES, Slots
from calrt_async.scheduler.stats import Meter
from calrt_async.scheduler.tracing import Trace

log = logging.getLogger(__name__)

Effects = list[Callable[[], object]]

MAX_LOSSES = 8
"""More than a pool has devices. Keeps a request that brings them down from going round for ever."""


class Outcomes:
    def __init__(self, requeue: Callable[[Job, Effects], None]) -> None:
        self.trace: Trace | None = None
        self._requeue = requeue

    def of_success(self, run: Run, effects: Effects) -> None:
        if run.slots.strikes:
            self.acquit(run.slots, run.started, effects)
        for job in run.waiting:
            # Only now is it sure that the fault lay with those devices, and not with the request.
            if job.failed_on:
                for slots, cause in job.failed_on.items():
                    self.strike(slots, cause, effects)
            effects.append(partial(job.future._succeed, self.complete(job, run)))
        if len(run.jobs) > 1:
            for meter in run.meters:
                meter.batches += 1

    def complete(self, job: Job, run: Run) -> Outputs:
        """Count a job's success, and give what its future is to be settled with."""
        outputs, latency = run.outputs(job), run.ended - job.submitted
        job.error = None
        for meter in run.meters:
            meter.completed += 1
            meter.latencies.append(latency)
        if self.trace is not None:
            queue_us = outputs.timing.queue * 1e6
            self._record(job, outcome="completed", device=outputs.device, queue_us=queue_us)
        return outputs

    def of_failure(self, run: Run, error: BaseException, effects: Effects) -> None:
        for job in reversed(run.waiting):
            if isinstance(error, Unmixable):
                self._requeue(job, effects)
            elif len(run.jobs) > 1:
                # One member may be to blame, so each gets a run, and an outcome, of its own.
                job.batch_key = None
                self._requeue(job, effects)
            else:
                self.retry_or_fail(job, error, run, effects)

    def retry_or_fail(
        self, job: Job, error: BaseException, run: Run, effects: Effects, *, retry: bool = True
    ) -> None:
        if not isinstance(error, DeviceError) or job.buffers is not None:
            retry = False
        elif isinstance(error, DeviceLostError):
            job.losses, job.error = job.losses + 1, error
            retry &= job.losses <= MAX_LOSSES + len(job.queue.pool)
        else:
            job.failed_on = {**job.failed_on, run.slots: str(error)}
            retry &= bool(job.queue.untried(job))
        if retry:
            for meter in run.meters:
                meter.retried += 1
            self._requeue(job, effects)
        else:
            self.fail(job, error, run.meters, effects)

    def fail(
        self, job: Job, error: BaseException, meters: Sequence[Meter], effects: Effects
    ) -> None:
        job.inputs = ()  # They may hold a session's state, which is not to outlast the step.
        effects.append(partial(job.future._fail, error))
        for meter in meters:
            meter.failed += 1
        self._record(job, outcome="failed")

    def fail_stranded(self, job: Job, effects: Effects) -> None:
        self.fail(job, job.error or _no_device_left(job.queue), job.queue.model.meters, effects)

    def count_cancelled(self, job: Job, meters: Sequence[Meter]) -> None:
        for meter in meters:
            meter.cancelled += 1
        self._record(job, outcome="cancelled")

    def strike(self, slots: Slots, cause: str, effects: Effects) -> None:
        if slots.strike():
            message = "%s is out of its pools after %d failures in a row; the last: %r"
            effects.append(partial(log.warning, message, slots.device.name, MAX_STRIKES, cause))

    def acquit(self, slots: Slots, started: float, effects: Effects) -> None:
        if slots.acquit(started):
            effects.append(partial(log.warning, "%s is back in its pools", slots.device.name))

    def _record(self, job: Job, **details: object) -> None:
        if (trace := self.trace) is not None:
            trace._add_overlapping("request", job.queue.model.name, job.submitted, **details)


def _no_device_left(queue: Queue) -> DeviceLostError:
    names = ", ".join(slots.device.name for slots in queue.pool)
    return DeviceLostError(f"model {queue.model.name!r} has no device left: lost {names}")
